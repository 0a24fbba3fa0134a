"""`NeuronModelForCausalLM`: generating, and `forward`."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, cast

from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..configs.tasks import GENERATING_TASKS
from ..configs.validated import require
from ..engine.adapters import BASE
from ..engine.core import EngineCore
from ..engine.engine import Engine
from ..errors import InputError, UnsupportedSettingError
from ..plan.tensors import CheckedTensors
from ..runner.adapters import read_adapter
from ..runner.drafting import Draft, Drafting, plan_draft
from ..runner.image_formats import IMAGE_FORMATS
from ..runner.images import ImageEncoder, ImageProcessor
from ..runner.loading import LoadedModel
from ..runner.prefixes import PrefixFiles
from .forward import Forward
from .generation import Generation, Hooks, new_seed
from .generation_options import engine_defaults, merge_options
from .inputs import FindImages, check_cache, heal, negative_prompts, pop_cache, read_prompts
from .pretrained import ModelName, NeuronPreTrainedModel
from .processors import host_sampler

_IMAGE_INPUTS = {name for each in IMAGE_FORMATS.values() for name in each.keys}


class NeuronModelForCausalLM(NeuronPreTrainedModel):
    """A causal language model on compiled graphs. Get one from `from_pretrained` or `export`."""

    tasks: ClassVar[tuple[str, ...]] = GENERATING_TASKS

    @cached_property
    def _drafting(self) -> Drafting:
        return Drafting(self.plan, self.assets)

    def _adopt_draft(self, draft_model: Any, loads: bool) -> int | None:
        length = self._drafting.length_for("draft_model")
        if isinstance(draft_model, NeuronPreTrainedModel):
            return self._drafting.adopt(_as_draft(draft_model, "draft_model"), length) if loads else None
        plan = plan_draft(draft_model, self.plan)
        if not loads:
            CheckedTensors(plan)
            return None
        named = NeuronModelForCausalLM(plan)
        return self._drafting.adopt(Draft(named.loaded_model(), named.assets), length)

    def _on_loaded(self, core: EngineCore, loaded: LoadedModel) -> None:
        assets, self._images = self.assets, None  # the engine's callbacks must not keep the model alive
        if loaded.draft:
            self._drafting.adopt_head(loaded.draft, core)
        if loaded.tower and (vision := self.plan.decoder.vision):
            processor = ImageProcessor(assets, core.limits.max_context_length)
            self._images = ImageEncoder(processor, loaded.tower, vision.token)
        self._engine = Engine(
            core,
            lambda: assets.tokenizer,
            lambda: engine_defaults(assets.generation_config),
            new_seed,
            PrefixFiles(self.plan, loaded.weights.digest),
            self._drafting.default,
            partial(host_sampler, core.limits, loaded.backend.host_sampler),
            partial(assets.guidance, core.limits.vocabulary),
            self._images,
        )
        self._forward = Forward(core, self.plan.config.output_logits, self._engine.find_adapters)

    @property
    def engine(self) -> Engine:
        """Generation a request at a time. A model exported with load_weights=False loads its weights at this point."""
        _ = self.core
        return self._engine

    @property
    def prefix_files(self) -> PrefixFiles:
        return cast(PrefixFiles, self.engine.prefix_files)

    @property
    def generation_config(self) -> GenerationConfig:
        return self.assets.generation_config

    @generation_config.setter
    def generation_config(self, config: GenerationConfig) -> None:
        self.assets.generation_config = config

    def load_adapter(
        self,
        model_id: ModelName,
        adapter_name: str = "default",
        *,
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> None:
        """Load a LoRA adapter from a folder or the Hub, for the rows that name it. The model needs `max_loras`."""
        if not isinstance(adapter_name, str) or adapter_name in ("", BASE):
            raise InputError(f"adapter_name={adapter_name!r:.80} can't name an adapter.")
        if adapter_name in (adapters := self.engine.adapters):
            raise InputError(f"An adapter named {adapter_name!r:.80} is already loaded. Delete it first.")
        adapters[adapter_name] = read_adapter(self.plan, model_id, revision, subfolder)

    def delete_adapter(self, adapter_name: str) -> None:
        """Forget an adapter. Requests that already have it run to their ends."""
        if self.engine.find_adapter(adapter_name) is None:
            raise InputError(f"{adapter_name!r} stands for the base, which is no adapter.")
        del self.engine.adapters[adapter_name]

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        negative_prompt_ids: Tensor | None = None,
        negative_prompt_attention_mask: Tensor | None = None,
        streamer: Any = None,
        tokenizer: Any = None,
        assistant_model: "NeuronModelForCausalLM | None" = None,
        assistant_tokenizer: Any = None,
        adapter_names: Sequence[str] | None = None,
        **options: Any,
    ) -> Any:
        """As transformers' `generate`: the input, padding and all, with the new tokens after it.

        Any number of rows runs, padded on either side, each as if it were alone. `adapter_names` has a loaded
        adapter's name, or "__base__", for each row.
        """
        try:
            core, cache, find_images = self._running_core(), pop_cache(options), self._pop_images(options)
            if isinstance(generation_config, Tensor) and attention_mask is None:  # optimum-neuron's order of arguments
                attention_mask, generation_config, logits_processor = generation_config, logits_processor, None
            if inputs is not None and input_ids is not None:
                raise InputError("The prompt is given twice, as inputs and as input_ids. Give it once.")
            merged = merge_options(self.generation_config, generation_config, options, core.limits.max_topk)
            batch = read_prompts(input_ids if inputs is None else inputs, attention_mask, merged, self.device)
            check_cache(cache, batch)
            if position_ids is not None:
                batch.check_positions(position_ids)
            if tokenizer is None and (merged.stop_strings or merged.token_healing):
                tokenizer = self.tokenizer
            adapters = self.engine.find_adapters(adapter_names, len(batch.ids), "adapter_names")
            if merged.token_healing:
                require(not any(adapters), "token_healing can't be used with adapter_names. Leave one out.")
                batch = heal(batch, self.generate, tokenizer)
            negatives = negative_prompts(batch, merged, negative_prompt_ids, negative_prompt_attention_mask)
            processors, criteria = LogitsProcessorList(logits_processor or ()), stopping_criteria or ()
            hooks = Hooks(processors, StoppingCriteriaList(criteria), streamer, prefix_allowed_tokens_fn)
            lookup = merged.prompt_lookup_num_tokens, merged.max_matching_ngram_size
            assistant = _assistant(assistant_model, assistant_tokenizer)
            drafter = self._drafting.choose(*lookup, assistant, merged.num_assistant_tokens)
            generation = Generation(core, self.loaded_model().backend.host_sampler, batch, merged, hooks)
            return generation.run(negatives, tokenizer, drafter, cache, find_images, adapters)
        finally:
            if streamer is not None:
                streamer.end()  # also on an error, or a thread that reads the stream would wait for ever

    def forward(
        self,
        input_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        seq_ids: Tensor | None = None,
        sampling_params: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """As transformers' `forward`: logits for every token, [batch, length, vocabulary] in float32, with zeros at
        padding. It also takes `labels`, `past_key_values`, `use_cache`, `logits_to_keep`, `return_dict`
        and `adapter_names`.

        With `seq_ids` it is one step of the sequences in those slots, as in optimum-neuron. That gives the last logits,
        [batch, 1, vocabulary], or with on-device sampling the tokens, [batch], or with `output_logits` too the pair.
        """
        self._running_core()
        return self._forward(
            input_ids, attention_mask, position_ids, seq_ids, sampling_params, self._pop_images(others), others
        )

    __call__ = forward

    def reset(self) -> None:
        """Empty the slots of the stateful `forward`, and give back their pages and those of `past_key_values`."""
        if self._loaded:
            self._forward.reset()

    def can_generate(self) -> bool:
        return True

    def close(self) -> None:
        """Give the weights' and the KV's memory back, and end the other ranks."""
        if self._loaded:
            self._loaded.close()  # first, so that a step in another thread ends
            self.core.close()
            self._drafting.close()
        super().close()

    def _pop_images(self, options: dict[str, Any]) -> FindImages | None:
        """Take a processor's tensors out of a call's keywords."""
        for name in ("mm_token_type_ids", "num_soft_tokens_per_image", "rows", "cols"):  # the tokens say as much
            options.pop(name, None)
        given = {name: value for name in _IMAGE_INPUTS if (value := options.pop(name, None)) is not None}
        if not given:
            return None
        if self._images is None:
            raise UnsupportedSettingError(
                f"{min(given)} is for images, but this model is loaded for text alone. "
                "Use NeuronModelForImageTextToText."
            )
        return partial(self._images.of_tensors, processed=given)


def _assistant(model: Any, tokenizer: Any) -> Draft | None:
    """transformers takes an `assistant_tokenizer` only for an assistant that has another vocabulary."""
    if model is None:
        return None
    if tokenizer is None:
        return _as_draft(model, "assistant_model")
    warnings.warn(
        "An assistant_model with an assistant_tokenizer can't draft for this model, so generate runs without "
        "it. The output is the same.",
        stacklevel=3,
    )
    return None


def _as_draft(model: Any, option: str) -> Draft:
    """A model that the caller has loaded and given as `option`, as a draft model."""
    if not isinstance(model, NeuronModelForCausalLM):
        raise InputError(
            f"{option} must be a NeuronModelForCausalLM, not a {type(model).__name__}. Load it with "
            "NeuronModelForCausalLM.from_pretrained."
        )
    if model.plan.backend_class.fixed_shapes:
        raise UnsupportedSettingError(
            f"{option} is loaded on Neuron, where its engine holds the only KV pool. Give its name as draft_model "
            "when loading this model, or load it with target='cpu'."
        )
    return Draft(model.loaded_model(), model.assets)
