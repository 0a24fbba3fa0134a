"""What drafts for a loaded model: its own drafter, or the one that a call of `generate` asks for."""

from typing import NamedTuple

from ..configs.validated import require
from ..engine.drafters import DraftModel, PromptLookup
from ..engine.request import Drafter
from ..export.plan import Plan
from .companions import Companions
from .executor import limits_of
from .generation_options import GenerationOptions
from .loaded import Loaded
from .speculation import DEFAULT_DRAFTS, check_speculation, check_vocabularies, draft_with


class Draft(NamedTuple):
    loaded: Loaded
    companions: Companions


class Drafting:
    def __init__(self, plan: Plan, companions: Companions) -> None:
        self._plan, self._companions, length = plan, companions, plan.config.speculation_length
        self.own: Drafter | None = PromptLookup(length) if length else None

    def length_for(self, option: str, asked: int | None = None) -> int:
        """How many tokens a draft model guesses. Raises if this model can't check them."""
        length = asked or self._plan.config.speculation_length or DEFAULT_DRAFTS
        check_speculation(self._plan.config, option, length)
        return length

    def adopt(self, draft: Draft, length: int) -> None:
        """Before this model is loaded, so that the draft leaves it room."""
        self.own = self._with_model(draft, "draft_model", length, self._plan)

    def choose(self, options: GenerationOptions, assistant: Draft | None) -> Drafter | None:
        if length := options.prompt_lookup_num_tokens:
            require(assistant is None, "prompt_lookup_num_tokens and assistant_model both ask to draft. Give one.")
            return PromptLookup(
                self.length_for(f"prompt_lookup_num_tokens={length}", length), options.max_matching_ngram_size
            )
        most = options.num_assistant_tokens
        if assistant is not None:
            return self._with_model(assistant, "assistant_model", self.length_for("assistant_model", most), None)
        if isinstance(self.own, PromptLookup):
            return PromptLookup(self.own.length, options.max_matching_ngram_size)
        if isinstance(self.own, DraftModel) and most:
            return self.own.with_length(self.length_for(f"num_assistant_tokens={most}", most))
        return self.own

    def close(self) -> None:
        if isinstance(self.own, DraftModel):
            self.own.close()

    def _with_model(self, draft: Draft, option: str, length: int, coming: Plan | None) -> DraftModel:
        limits = limits_of(self._plan)
        sizes = limits_of(draft.loaded.plan).vocabulary, limits.vocabulary
        check_vocabularies(option, sizes, draft.companions.working_tokenizer(), self._companions.working_tokenizer())
        return draft_with(draft.loaded, limits, length, coming)
