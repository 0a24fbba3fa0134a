"""The options of transformers' `generate`: merged, checked, and turned into the engine's terms."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from transformers import GenerationConfig

from ..configs.validated import Count, Integer, Number, Positive, Validated, suggest
from ..engine.drafters import LONGEST_MATCH
from ..engine.sampling_params import SamplingParams, Share, StopStrings
from ..engine.text import token_list
from ..errors import ConfigError, InputError, UnsupportedSettingError

DEFAULT_NEW_TOKENS = 20  # as in transformers

# Options that we don't implement, with the value, besides None, at which they do nothing.
_REFUSED: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "renormalize_logits": False,
    "remove_invalid_values": False,
    "token_healing": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "synced_gpus": False,
    "use_mtp": False,
}
_REFUSED |= dict.fromkeys(
    """top_h bad_words_ids force_words_ids constraints sequence_bias suppress_tokens begin_suppress_tokens dola_layers
    forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty watermarking_config
    assistant_tokenizer assistant_early_exit speculation_type prefix_allowed_tokens_fn
    negative_prompt_ids negative_prompt_attention_mask inputs_embeds position_ids past_key_values custom_generate
    cache_config prefill_chunk_size""".split()  # noqa: SIM905
)
# Options that change no result here: they tune transformers' own machinery, or a method that is refused above.
_WITHOUT_EFFECT = frozenset(
    """use_cache cache_implementation max_cache_len compile_config disable_compile low_memory return_legacy_cache
    continuous_batching_config bos_token_id decoder_start_token_id early_stopping length_penalty is_assistant
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_lookbehind
    target_lookbehind assistant_ensemble_weight token_type_ids use_model_defaults
    transformers_version""".split()  # noqa: SIM905
)


class GenerationOptions(Validated):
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
    eos_token_id: Annotated[tuple[int, ...], BeforeValidator(token_list)] = ()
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
        """How many are asked for after an input of this width, padding and all."""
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


def set_values(config: GenerationConfig) -> dict[str, Any]:
    """What differs from a blank config, which in transformers 4 already holds every default."""
    blank = vars(GenerationConfig())
    return {name: value for name, value in vars(config).items() if name[0] != "_" and value != blank.get(name)}


def _unsupported(values: Mapping[str, Any]) -> list[str]:
    def is_idle(value: Any, idle: Any) -> bool:
        return value is None or (isinstance(value, int | float | list) and value in (idle, []))

    return [name for name, idle in _REFUSED.items() if not is_idle(values.get(name), idle)]


def engine_defaults(checkpoint: GenerationConfig) -> dict[str, Any]:
    """A request has no way to switch these options off, so they draw a warning and not a refusal."""
    values = set_values(checkpoint)
    if names := _unsupported(values):
        warnings.warn(f"The engine doesn't apply {', '.join(names)} of the model's generation config.", stacklevel=2)
    return values


def merge_options(
    checkpoint: GenerationConfig, given: GenerationConfig | None, keywords: Mapping[str, Any], max_topk: int | None
) -> GenerationOptions:
    """Keywords override the given config, which overrides the checkpoint's."""
    if not isinstance(given, GenerationConfig | None):
        raise ConfigError(f"generation_config must be a GenerationConfig, not a {type(given).__name__}.")
    known = {*GenerationOptions.model_fields, *_REFUSED, *_WITHOUT_EFFECT}
    for name in sorted(keywords.keys() - known):
        raise ConfigError(f"generate has no option {name!r}.{suggest(name, known)}")
    asked = (set_values(given) if given else {}) | dict(keywords)
    values = set_values(checkpoint) | asked
    if asked.get("max_length") is not None and asked.get("max_new_tokens") is None:
        values.pop("max_new_tokens", None)
    for name in _unsupported(values):
        origin = "" if name in asked else " from the checkpoint's generation_config.json"
        shown = f"={values[name]!r}" if isinstance(values[name], int | float) else ""
        raise UnsupportedSettingError(f"generate doesn't support {name}{shown}{origin}. Use {name}={_REFUSED[name]!r}.")
    if "top_k" in values and values["top_k"] is None:
        values["top_k"] = 0  # an explicit None lifts transformers' default of 50
    own = {name: value for name, value in values.items() if name in GenerationOptions.model_fields}
    options = GenerationOptions(**{name: value for name, value in own.items() if value is not None})
    if max_topk and options.top_k > max_topk and "top_k" not in asked:  # a default gives way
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
    idle = [name for name in ("temperature", "top_k", "top_p", "min_p") if keywords.get(name) not in (None, 0, 1)]
    if idle and "do_sample" not in keywords:
        warnings.warn(f"{' and '.join(idle)} can have no effect without do_sample=True.", stacklevel=4)
