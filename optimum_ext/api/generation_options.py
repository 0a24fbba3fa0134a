"""The options of transformers' `generate`: merging them, validating them, and refusing those that aren't supported."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from transformers import GenerationConfig, SynthIDTextWatermarkingConfig, WatermarkingConfig

from ..configs.validated import Count, Integer, Number, Positive, Validated, suggest
from ..engine.drafters import LONGEST_MATCH
from ..engine.sampling_params import SamplingParams, Share, StopStrings, is_idle
from ..engine.text import token_list
from ..errors import ConfigError, InputError, UnsupportedSettingError
from ..runner.assets import non_default_values, plain

_SignedIds = Annotated[tuple[int, ...], BeforeValidator(token_list)]  # eos_token_id=-1 is a way to have no EOS
_TokenSequence = Annotated[list[Count], Field(min_length=1)]

_FOR_SAMPLING = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


def _read_watermarking(config: Any) -> Any:
    """A generation_config.json holds the watermark's configuration as a mapping."""
    if isinstance(config, Mapping):
        try:
            config = (SynthIDTextWatermarkingConfig if "ngram_len" in config else WatermarkingConfig)(**config)
        except TypeError as cause:
            raise ValueError(str(cause)) from cause
    if not hasattr(config, "construct_processor"):
        raise ValueError("it should be a WatermarkingConfig or a SynthIDTextWatermarkingConfig")
    config.validate()
    return config


class ProcessorOptions(Validated):
    """The options that transformers' logits processors apply on the host. Each does nothing at its default."""

    sequence_bias: list[tuple[_TokenSequence, float]] = Field(default=[])
    encoder_repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    no_repeat_ngram_size: Integer = 0
    encoder_no_repeat_ngram_size: Integer = 0
    bad_words_ids: list[_TokenSequence] = Field(default=[])
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: _SignedIds = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[Integer, Number] | None = None
    suppress_tokens: _SignedIds = ()
    begin_suppress_tokens: _SignedIds = ()
    top_h: Annotated[Number, Field(gt=0, le=1)] | None = None
    typical_p: Annotated[Number, Field(gt=0)] = 1.0
    epsilon_cutoff: Number = 0.0
    eta_cutoff: Number = 0.0
    watermarking_config: Annotated[Any, BeforeValidator(_read_watermarking)] = None
    renormalize_logits: bool = False

    def changes_tokens(self, is_greedy: bool) -> bool:
        """Whether any of these options can change which token is sampled."""
        idle = {"renormalize_logits", *(_FOR_SAMPLING if is_greedy else ())}
        fields = ProcessorOptions.model_fields
        return any(getattr(self, name) != fields[name].default for name in fields.keys() - idle)

    def named_tokens(self) -> dict[str, list[int]]:
        """The token ids that must be in the vocabulary, by the option that names them."""
        return {
            "sequence_bias": [token for tokens, _ in self.sequence_bias for token in tokens],
            "bad_words_ids": [token for tokens in self.bad_words_ids for token in tokens],
            "forced_bos_token_id": token_list(self.forced_bos_token_id),
            "forced_eos_token_id": list(self.forced_eos_token_id),
        }


DEFAULT_NEW_TOKENS = 20  # as in transformers

_BEAM_SEARCH, _HIDDEN_STATES = "Beam search isn't implemented", "The compiled graphs give only logits"
# Options that we don't implement: the value, besides None, at which each does nothing, and why it is refused.
_REFUSED: dict[str, tuple[Any, str]] = {
    "num_beams": (1, _BEAM_SEARCH),
    "force_words_ids": (None, _BEAM_SEARCH),
    "constraints": (None, _BEAM_SEARCH),
    "penalty_alpha": (0, _HIDDEN_STATES),
    "dola_layers": (None, _HIDDEN_STATES),
    "output_attentions": (False, _HIDDEN_STATES),
    "output_hidden_states": (False, _HIDDEN_STATES),
    "inputs_embeds": (None, "The compiled graphs take only token ids"),
    "custom_generate": (None, "It needs a transformers model"),
}
# Options that change no result here: they tune transformers' machinery, or a method that is refused above.
_WITHOUT_EFFECT = frozenset(
    """use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    return_legacy_cache prefill_chunk_size continuous_batching_config synced_gpus logits_to_keep return_dict labels
    decoder_start_token_id early_stopping length_penalty num_beam_groups diversity_penalty is_assistant
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind target_lookbehind
    assistant_ensemble_weight assistant_early_exit use_mtp speculation_type token_type_ids use_model_defaults
    trust_remote_code transformers_version output_router_logits""".split()  # noqa: SIM905
)
# The options whose value is a list. Any other may come as a tensor of one element.
_LISTS = frozenset(
    """eos_token_id stop_strings sequence_bias bad_words_ids forced_eos_token_id suppress_tokens
    begin_suppress_tokens""".split()  # noqa: SIM905
)


class GenerationOptions(ProcessorOptions):
    """Every option of `generate` that has an effect here, with transformers' meaning and default."""

    max_new_tokens: Positive | None = None
    max_length: Positive | None = None
    min_new_tokens: Count | None = None
    min_length: Count = 0
    max_time: Number | None = None
    do_sample: bool = False
    temperature: Annotated[Number, Field(ge=0)] = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 50
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    repeat_last_n: Annotated[Integer, Field(ge=-1)] | None = None
    seed: Integer | None = None
    guidance_scale: Number = 1.0
    token_healing: bool = False
    bos_token_id: Integer | None = None
    eos_token_id: _SignedIds = ()
    pad_token_id: Integer | None = None
    stop_strings: StopStrings = ()
    num_return_sequences: Positive = 1
    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False
    prompt_lookup_num_tokens: Count = 0
    max_matching_ngram_size: Positive = LONGEST_MATCH
    num_assistant_tokens: Positive | None = None

    def new_tokens(self, width: int) -> int | None:
        """How many new tokens are asked for after an input of this width, padding and all."""
        if self.max_new_tokens or self.max_length is None:
            return self.max_new_tokens
        if self.max_length <= width:
            raise InputError(
                f"The input has {width} tokens, but max_length={self.max_length}. Use max_new_tokens, or a "
                f"max_length above {width}."
            )
        return self.max_length - width

    def sampling_params(self, width: int) -> SamplingParams:
        most = self.new_tokens(width) or DEFAULT_NEW_TOKENS
        least = max(0, self.min_length - width) if self.min_new_tokens is None else self.min_new_tokens
        return SamplingParams(
            max_tokens=most,
            min_tokens=min(least, most),
            temperature=self.temperature if self.do_sample else 0,
            **self.model_dump(include={"top_k", "top_p", "min_p", "repetition_penalty", "repeat_last_n"}),
        )


def _unsupported(values: Mapping[str, Any]) -> list[str]:
    """The refused options that would have an effect in transformers."""
    unused = set()
    if values.get("do_sample") or values.get("top_k") in (0, 1):
        unused |= {"penalty_alpha"}
    if not values.get("return_dict_in_generate"):
        unused |= {"output_attentions", "output_hidden_states"}
    given = [name for name in _REFUSED if name in values and name not in unused]
    return [name for name in given if not is_idle(plain(values[name]), _REFUSED[name][0])]


def engine_defaults(checkpoint: GenerationConfig) -> dict[str, Any]:
    """The checkpoint's generation values. `SamplingParams` and `host_sampler` apply them in the engine.

    A request has no way to switch off what neither applies, so that gets a warning and not a refusal.
    """
    values = non_default_values(checkpoint)
    names = _unsupported(values | {"return_dict_in_generate": False})
    for name, idle in (("guidance_scale", 1), ("token_healing", False)):  # only `generate` has these
        if not is_idle(values.get(name), idle):
            names.append(name)
    if names:
        warnings.warn(f"The engine doesn't apply {', '.join(names)} of the model's generation config.", stacklevel=2)
    return values


def _unwrapped(name: str, value: Any) -> Any:
    """An option's value, taken out of the one-element lists that a tensor became."""
    is_wrapped = name not in _LISTS and isinstance(value, list) and len(value) == 1
    return _unwrapped(name, value[0]) if is_wrapped else value


def merge_options(
    checkpoint: GenerationConfig, given: GenerationConfig | None, keywords: Mapping[str, Any], max_topk: int | None
) -> GenerationOptions:
    """Keywords override the given config, which overrides the checkpoint's."""
    if not isinstance(given, GenerationConfig | None):
        raise ConfigError(f"generation_config must be a GenerationConfig, not a {type(given).__name__}.")
    known = {*GenerationOptions.model_fields, *_REFUSED, *_WITHOUT_EFFECT}
    for name in sorted(keywords.keys() - known):
        raise ConfigError(f"generate has no option {name!r}.{suggest(name, known)}")
    implemented = GenerationOptions.model_fields
    keywords = {
        name: _unwrapped(name, plain(value)) if name in implemented else value for name, value in keywords.items()
    }
    asked = (non_default_values(given) if given else {}) | keywords
    values = non_default_values(checkpoint) | asked
    if asked.get("max_length") is not None and asked.get("max_new_tokens") is None:
        values.pop("max_new_tokens", None)
    for name in _unsupported(values):
        origin = "" if name in asked else " from the checkpoint's generation_config.json"
        shown = f"={values[name]!r}" if isinstance(values[name], int | float) else ""
        idle, reason = _REFUSED[name]
        raise UnsupportedSettingError(f"generate doesn't support {name}{shown}{origin}. {reason}. Use {name}={idle!r}.")
    if "top_k" in values and values["top_k"] is None:
        values["top_k"] = 0  # an explicit None lifts transformers' default of 50
    fields = {name: _unwrapped(name, value) for name, value in values.items() if name in implemented}
    options = GenerationOptions(**{name: value for name, value in fields.items() if value is not None})
    if max_topk and options.top_k > max_topk and "top_k" not in asked:  # only a default is lowered
        options = options.model_copy(update={"top_k": max_topk})
    if not options.do_sample:
        _check_greedy(options, keywords)
    return options


def _check_greedy(options: GenerationOptions, keywords: Mapping[str, Any]) -> None:
    if options.num_return_sequences > 1:
        raise ConfigError(
            f"num_return_sequences={options.num_return_sequences} would repeat one greedy result, as do_sample=False. "
            "Use do_sample=True."
        )
    filters = ("temperature", "top_k", "top_p", "min_p", *_FOR_SAMPLING)
    idle = [name for name in filters if keywords.get(name) not in (None, 0, 1)]
    if idle and "do_sample" not in keywords:
        warnings.warn(f"{' and '.join(idle)} can have no effect without do_sample=True.", stacklevel=4)
