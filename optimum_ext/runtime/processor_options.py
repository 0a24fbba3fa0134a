"""The options of transformers' `generate` that its logits processors apply on the host."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from transformers import SynthIDTextWatermarkingConfig, WatermarkingConfig

from ..configs.validated import Count, Integer, Number, Validated
from ..engine.text import token_list

TokenIds = Annotated[tuple[int, ...], BeforeValidator(token_list)]
_TokenSequence = Annotated[list[Count], Field(min_length=1)]

_FOR_SAMPLING = frozenset({"top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"})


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
    """Each option has transformers' meaning, and does nothing at its default."""

    sequence_bias: list[tuple[_TokenSequence, float]] = Field(default=[])
    encoder_repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    no_repeat_ngram_size: Integer = 0
    encoder_no_repeat_ngram_size: Integer = 0
    bad_words_ids: list[_TokenSequence] = Field(default=[])
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: TokenIds = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[Integer, Number] | None = None
    suppress_tokens: TokenIds = ()
    begin_suppress_tokens: TokenIds = ()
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
