"""Choosing and loading what proposes a model's draft tokens: prompt lookup or a draft model."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

from ..configs.neuron_config import NEURON_ONLY
from ..configs.validated import require
from ..engine.drafters import DraftModel, PromptLookup
from ..engine.executor import Limits
from ..engine.request import Drafter
from ..errors import InputError
from ..plan.plan import Plan
from ..plan.resolve import make_plan
from .assets import ModelAssets
from .cache import pages_beside_draft, pages_with_room
from .loading import LoadedModel
from .model_runner import limits_of

DEFAULT_DRAFTS = 4


class Draft(NamedTuple):
    loaded: LoadedModel
    assets: ModelAssets


class Drafting:
    """A model's default drafter, and the choice of another for one call of `generate`."""

    def __init__(self, plan: Plan, assets: ModelAssets) -> None:
        self._plan, self._assets, length = plan, assets, plan.config.speculation_length
        self.default: Drafter | None = PromptLookup(length) if length else None
        self.room: int | None = None  # the KV pages that this model has room for, if a draft model shares its memory

    def length_for(self, option: str, asked: int | None = None) -> int:
        """How many tokens to draft a step. Raises, naming `option`, if this model can't check that many."""
        length = asked or self._plan.config.speculation_length or DEFAULT_DRAFTS
        _check_speculation(self._plan, option, length)
        return length

    def adopt(self, draft: Draft, length: int) -> None:
        """Make a draft model the default. This comes before the model is loaded, so that both get room for KV."""
        self.room = pages_beside_draft(self._plan, draft.loaded.plan)
        self.default = self._with_model(draft, "draft_model", length, self._plan)

    def choose(self, length: int, longest_match: int, assistant: Draft | None, most: int | None) -> Drafter | None:
        """The drafter for prompt_lookup_num_tokens, max_matching_ngram_size, assistant_model, num_assistant_tokens."""
        if length:
            require(assistant is None, "prompt_lookup_num_tokens and assistant_model both ask to draft. Give one.")
            return PromptLookup(self.length_for(f"prompt_lookup_num_tokens={length}", length), longest_match)
        if assistant is not None:
            return self._with_model(assistant, "assistant_model", self.length_for("assistant_model", most), None)
        if isinstance(self.default, PromptLookup):
            return PromptLookup(self.default.length, longest_match)
        if isinstance(self.default, DraftModel) and most:
            return self.default.with_length(self.length_for(f"num_assistant_tokens={most}", most))
        return self.default

    def close(self) -> None:
        if isinstance(self.default, DraftModel):
            self.default.close()

    def _with_model(self, draft: Draft, option: str, length: int, coming: Plan | None) -> DraftModel:
        limits = limits_of(self._plan)
        sizes = limits_of(draft.loaded.plan).vocabulary, limits.vocabulary
        _check_vocabularies(option, sizes, draft.assets.working_tokenizer(), self._assets.working_tokenizer())
        return _draft_with(draft.loaded, limits, length, coming)


def _check_speculation(plan: Plan, name: str, length: int) -> None:
    """Refuse drafts of this length if the model can't check them. `name` is the option that asks for them."""
    config = plan.config
    require(config.role != "prefill", f"{name} speeds up token generation, but role='prefill' has none. Leave it out.")
    rival = "async_mode" if config.async_mode else "on_device_sampling"
    require(
        not config.on_device_sampling,
        f"{name} has drafts checked on the host, but {rival}=True samples tokens on the device. "
        f"Leave it out, or load the model with {rival}=False.",
    )
    require(
        length <= config.speculation_length or not plan.backend_class.fixed_shapes,
        f"{name} drafts {length} tokens, but on Neuron that number is compiled in, and speculation_length="
        f"{config.speculation_length}. Load the model with speculation_length={length}.",
    )
    require(
        length < config.n_active_tokens,
        f"{name} needs rows of {length + 1} tokens, but n_active_tokens={config.n_active_tokens}. "
        f"Draft fewer, or load the model with n_active_tokens={length + 1}.",
    )


def _check_vocabularies(name: str, sizes: tuple[int, int], draft: Any, target: Any) -> None:
    """Refuse a draft model with other tokens. Tokenizers decide if both exist, as padding may make sizes differ."""
    if draft is None or target is None:
        agree = sizes[0] == sizes[1]
    else:
        # A sample: whole vocabularies take longer to compare than a short answer takes.
        ids = list(range(0, min(len(draft), len(target)), 97))
        agree = draft.convert_ids_to_tokens(ids) == target.convert_ids_to_tokens(ids)
    require(
        agree,
        f"{name} has another vocabulary ({sizes[0]:,} tokens) than the model ({sizes[1]:,}), so its drafts would be "
        "of no use. Use a model with the same tokenizer.",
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
    if (
        backend.fixed_shapes
    ):  # its pool and programs are compiled for this use, where catching up takes two tokens a row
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
    plan = make_plan(name, keywords)
    wanted, length = min(config.sequence_length, plan.decoder.longest_sequence), plan.config.sequence_length
    if length == wanted or (length > wanted and not backend.fixed_shapes):
        return plan
    is_automatic = config.is_length_automatic and not backend.fixed_shapes  # then so is the draft's, to fit its memory
    return make_plan(name, keywords | {"sequence_length": None if is_automatic else wanted})


def _draft_with(draft: LoadedModel, target: Limits, length: int, coming: Plan | None) -> DraftModel:
    """A drafter with a separate KV pool, for as many requests as the target holds, however the draft was loaded.

    Unless the pool is compiled in, memory may cut it, to one request at least. `coming` is the target, if it has yet to
    be loaded.
    """
    plain = draft.with_settings(
        on_device_sampling=False, async_mode=False, capacity_factor=None, pa_block_size=target.page_size
    )
    pages, reserved = target.pages, target.reserved_pages
    if (room := pages_with_room(plain.plan, coming)) is not None:
        pages = min(pages, max(room, -(-target.sequence_length // target.page_size)))
        reserved = min(reserved, room)
    limits = replace(
        limits_of(plain.plan),
        batch_size=target.batch_size,
        max_batch_size=target.max_batch_size,
        continuous_batching=True,
        pages=pages,
        reserved_pages=reserved,
        page_size=target.page_size,
        prefix_caching=target.prefix_caching,
    )
    return DraftModel(length, plain.new_core(limits))
