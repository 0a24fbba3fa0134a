"""Choosing and loading what proposes a model's draft tokens: prompt lookup, a draft model or a draft head."""

import math
import os
from dataclasses import replace
from typing import Any, NamedTuple

from ..configs.neuron_config import NEURON_ONLY
from ..configs.tasks import TEXT_GENERATION
from ..configs.validated import require
from ..engine.core import EngineCore
from ..engine.drafters import DraftModel, PromptLookup
from ..engine.executor import reserved_states
from ..engine.request import Drafter
from ..errors import InputError
from ..plan.plan import Plan
from ..plan.resolve import make_plan
from .assets import ModelAssets
from .cache import pages_beside_draft, pages_with_room
from .draft_head import HeadDrafter
from .loading import LoadedModel
from .model_runner import limits_of

DEFAULT_DRAFTS = 4
_STATES_FOR_A_SEQUENCE = 3  # that a draft model's plan reserves at least, with its speculation_length of 1


class Draft(NamedTuple):
    loaded: LoadedModel
    assets: ModelAssets


class Drafting:
    """A model's default drafter, and the choice of another for one call of `generate`."""

    def __init__(self, plan: Plan, assets: ModelAssets) -> None:
        self._plan, self._assets, length = plan, assets, plan.config.speculation_length
        self.default: Drafter | None = PromptLookup(length) if length else None

    def length_for(self, option: str, asked: int | None = None) -> int:
        """How many tokens to draft a step. Raises, naming `option`, if this model can't check that many."""
        config = self._plan.config
        length = asked or config.speculation_length or DEFAULT_DRAFTS
        require(
            config.role != "prefill", f"{option} speeds up token generation, but role='prefill' has none. Leave it out."
        )
        rival = "async_mode" if config.async_mode else "on_device_sampling"
        require(
            not config.on_device_sampling,
            f"{option} has drafts checked on the host, but {rival}=True samples tokens on the device. "
            f"Leave it out, or load the model with {rival}=False.",
        )
        require(
            length <= config.speculation_length or not self._plan.backend_class.fixed_shapes,
            f"{option} drafts {length} tokens, but on Neuron that number is compiled in, and speculation_length="
            f"{config.speculation_length}. Load the model with speculation_length={length}.",
        )
        require(
            length < config.n_active_tokens,
            f"{option} needs rows of {length + 1} tokens, but n_active_tokens={config.n_active_tokens}. "
            f"Draft fewer, or load the model with n_active_tokens={length + 1}.",
        )
        return length

    def adopt(self, draft: Draft, length: int) -> int | None:
        """Make a draft model the default, before this model is loaded. Returns the KV pages that it leaves room for."""
        room = pages_beside_draft(self._plan, draft.loaded.plan)
        self.default = self._with_model(draft, "draft_model", length, coming=self._plan)
        return room

    def adopt_head(self, head: LoadedModel, core: EngineCore) -> None:
        """Make the model's draft head the default."""
        self.default = drafter = HeadDrafter(head, core.limits)
        core.add_draft_head(drafter)

    def choose(self, length: int, longest_match: int, assistant: Draft | None, most: int | None) -> Drafter | None:
        """The drafter for prompt_lookup_num_tokens, max_matching_ngram_size, assistant_model, num_assistant_tokens."""
        if length:
            require(assistant is None, "prompt_lookup_num_tokens and assistant_model both ask to draft. Give one.")
            return PromptLookup(self.length_for(f"prompt_lookup_num_tokens={length}", length), longest_match)
        if assistant is not None:
            return self._with_model(assistant, "assistant_model", self.length_for("assistant_model", most))
        if isinstance(self.default, PromptLookup):
            return PromptLookup(self.default.length, longest_match)
        if isinstance(self.default, DraftModel) and most:
            return DraftModel(self.length_for(f"num_assistant_tokens={most}", most), self.default.core)
        if isinstance(self.default, HeadDrafter) and most:
            return self.default.limited_to(most)
        return self.default

    def close(self) -> None:
        if isinstance(self.default, DraftModel):
            self.default.core.close()
        elif isinstance(self.default, HeadDrafter):
            self.default.close()

    def _with_model(self, draft: Draft, option: str, length: int, coming: Plan | None = None) -> DraftModel:
        """A drafter with a separate KV pool, for as many requests as this model holds, however the draft was loaded.

        Unless the pool is compiled in, memory may cut it, to one request at least. `coming` is this model's plan, if
        it has yet to be loaded.
        """
        self._check_vocabulary(draft, option)
        target = limits_of(self._plan)
        loaded = draft.loaded.with_settings(
            on_device_sampling=False, async_mode=False, capacity_factor=None, pa_block_size=target.page_size
        )
        pages, reserved = target.pages, target.reserved_pages
        if (room := pages_with_room(loaded.plan, coming)) is not None:
            pages, reserved = min(pages, max(room, target.pages_for(target.sequence_length))), min(reserved, room)
        states = loaded.plan.states  # a hybrid keeps one for each token that it may have to take back
        if states and not loaded.backend.fixed_shapes:
            states = reserved_states(target.max_batch_size, length, target.prefix_caching)
        limits = replace(
            limits_of(loaded.plan),
            states=states,
            reserved_states=states,
            batch_size=target.batch_size,
            max_batch_size=target.max_batch_size,
            continuous_batching=True,
            pages=pages,
            reserved_pages=reserved,
            prefix_caching=target.prefix_caching,
        )
        return DraftModel(length, loaded.new_core(limits))

    def _check_vocabulary(self, draft: Draft, option: str) -> None:
        """Refuse a draft model with other tokens. Tokenizers decide if both exist, as padding may make sizes differ."""
        theirs, ours = draft.assets.working_tokenizer(), self._assets.working_tokenizer()
        their_size, our_size = draft.loaded.plan.vocabulary, self._plan.vocabulary
        if theirs is None or ours is None:
            agree = their_size == our_size
        else:
            # A sample: whole vocabularies take longer to compare than a short answer takes.
            ids = list(range(0, min(len(theirs), len(ours)), 97))
            agree = theirs.convert_ids_to_tokens(ids) == ours.convert_ids_to_tokens(ids)
        require(
            agree,
            f"{option} has another vocabulary ({their_size:,} tokens) than the model ({our_size:,}), so its drafts "
            "would be of no use. Use a model with the same tokenizer.",
        )


def plan_draft(name: Any, target: Plan) -> Plan:
    """The plan for a draft model that is given by name. It runs where its target does, on the target's shapes."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"draft_model must be a name or a NeuronModelForCausalLM, not a {type(name).__name__}.")
    config, options, backend = target.config, target.source.options, target.backend_class
    require(
        config.speculation_length > 0 or "speculation_length" not in config.neuron_config.model_fields_set,
        f"draft_model asks for drafts, but speculation_length=0. Use speculation_length={DEFAULT_DRAFTS}.",
    )
    keywords = options.elsewhere(require_compiled=options.require_compiled).model_dump(exclude_none=True)
    keywords |= config.model_dump(include={"target", "enforce_eager", "batch_size"})
    if backend.fixed_shapes:  # its programs are compiled for this use, where catching up takes two tokens a row
        keywords |= config.model_dump(include={*NEURON_ONLY} & config.neuron_config.model_fields_set)
        keywords |= {"pa_block_size": config.pa_block_size, "pa_num_blocks": config.num_pages, "speculation_length": 1}
        keywords |= {"continuous_batching": True, "on_device_sampling": False}
        require(
            target.place.width == 1,
            "draft_model names a model for Neuron, which with tp_degree or ep_degree above 1 has no core for it. "
            "Load it with target='cpu' and give that, or leave it out to draft from the prompt.",
        )
    elif not backend.uses_host_memory:  # its engine is never used, so that engine's pool is the smallest
        keywords["batch_size"] = 1
    if not backend.uses_host_memory and (config.world_size > 1 or options.device_ids):
        keywords["device_ids"] = [target.device_id]
    keywords["task"] = TEXT_GENERATION
    plan = make_plan(name, keywords)
    if backend.fixed_shapes and plan.states:  # the slots are compiled in, and a hybrid needs one for each draft token
        needed = reserved_states(config.max_batch_size, config.speculation_length, config.is_prefix_caching)
        keywords["max_batch_size"] = math.ceil(needed / _STATES_FOR_A_SEQUENCE)
        plan = make_plan(name, keywords)
    wanted, length = min(config.sequence_length, plan.decoder.longest_sequence), plan.config.sequence_length
    if length == wanted or (length > wanted and not backend.fixed_shapes):
        return plan
    is_automatic = config.is_length_automatic and not backend.fixed_shapes  # then so is the draft's, to fit its memory
    return make_plan(name, keywords | {"sequence_length": None if is_automatic else wanted})
