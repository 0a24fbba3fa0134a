"""The base of every settings class: frozen, strict about names, and plain in its errors."""

import difflib
import os
import re
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from ..errors import ConfigError, IncompatibleConfigError


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number, not a switch")
    return value


def _read_integer(value: Any) -> Any:
    """Read a spreadsheet's integer. pydantic would refuse "1E+03", and take "1.000", a thousand in Europe, for 1."""
    if not isinstance(value, str):
        return _no_switch(value)
    if re.fullmatch(r"[1-9]\d{0,2}\.000", value.strip()):
        raise ValueError("its point may mark decimals or thousands. Write the number without one")
    return float(value) if re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value) else value


Integer = Annotated[int, BeforeValidator(_read_integer)]
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_read_integer)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_read_integer)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_switch)]
PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]

# Each of our names, with what transformers, NxD Inference and vLLM call the same thing. Spelling alone would mislead:
# the setting that looks most like max_num_batched_tokens is max_batch_size.
_OTHER_NAMES = {
    "cuda": "gpu",
    "target": "device device_map on_cpu",
    "sequence_length": "seq_len max_seq_len max_length n_positions max_model_len",
    "batch_size": "tkg_batch_size max_num_seqs",
    "max_batch_size": "kv_cache_batch_size",
    "continuous_batching": "is_continuous_batching",
    "context_encoding_buckets": "buckets",
    "is_prefix_caching": "enable_prefix_caching",
    "is_chunked_prefill": "enable_chunked_prefill",
    "prefill_chunk_size": "chunked_prefill_config max_num_batched_tokens",
    "pa_block_size": "block_size",
    "pa_num_blocks": "num_gpu_blocks_override gpu_memory_utilization",
    "on_device_sampling": "on_device_sampling_config",
    "max_topk": "global_topk",
    "async_mode": "async_scheduling",
    "tp_degree": "world_size moe_tp_degree",
    "pp_degree": "pipeline_parallel_size",
    "ep_degree": "moe_ep_degree enable_expert_parallel",
    "quantization": "quantized quantization_dtype quantization_type",
    "quantization_group_size": "quantization_block_size",
    "kv_cache_dtype": "kv_cache_quant kv_quant_config kv_quant_dtype",
    "speculation_length": "num_speculative_tokens",
    "max_loras": "lora_config enable_lora",
    "lora_modules": "lora_ckpt_path",
    "logical_nc_config": "logical_neuron_cores",
}
# The same for options of from_pretrained, which no config class has.
_OTHER_LOADING_NAMES = {
    "draft_model": "draft_model_path enable_eagle_speculation is_eagle3 speculative_config speculative_model",
    "cache_dir": "download_dir",
    "token": "hf_token",
    "config_overrides": "hf_overrides",
}
# NxD Inference's settings that we lack, and that are spelt like one of ours.
_NO_EQUIVALENT = ("cp_degree", "attention_dp_degree", "ctx_batch_size")
_MEANT = {theirs: ours for ours, names in (_OTHER_NAMES | _OTHER_LOADING_NAMES).items() for theirs in names.split()}


def _bare_name(name: str) -> str:
    """A keyword, a flag or a preset's key, spelt as a keyword: --seq-len becomes seq_len."""
    return name.lstrip("-").replace("-", "_")


def suggest(word: object, options: Iterable[str], likeness: float = 0.65) -> str:
    """A sentence that offers our name for another library's `word`, or else the nearest option, if one is near."""
    word, options = str(word).lower(), list(options)
    name = _bare_name(word)
    if name in _NO_EQUIVALENT:
        return " It is a setting of NxD Inference that has no equivalent here."
    negation = "no_" if name.startswith("no_") else ""  # as in --no-enable-prefix-caching
    meant = _MEANT.get(name.removeprefix(negation))
    nearest = [option for option in options if meant and _bare_name(option) == negation + meant]
    nearest = nearest or difflib.get_close_matches(word, options, 1, likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require(holds: bool, message: str) -> None:
    if not holds:
        raise IncompatibleConfigError(message)


def read_token(token: Any) -> Any:
    """Strip a Hub token, and refuse a bad one here, since the HTTP client's error would quote it."""
    if isinstance(token, bool | None):
        return token
    if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
        raise ConfigError("token is not valid: it should be one line of ASCII text.")
    return token.strip() or None


def fold_case(value: Any) -> Any:
    """A choice, or a list of choices, as we spell it. Any other value is returned as it is."""
    if isinstance(value, list | tuple):
        return [fold_case(item) for item in value]
    return value.strip().lower() if isinstance(value, str) else value


def _is_choice(annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return all(isinstance(option, str) and option.islower() for option in get_args(annotation))
    inner = [argument for argument in get_args(annotation) if argument not in (type(None), ...)]
    return bool(inner) and all(map(_is_choice, inner[:1] if get_origin(annotation) is Annotated else inner))


@cache
def _choice_fields(cls: type[BaseModel]) -> frozenset[str]:
    """The fields that take only words from a fixed list, whose case therefore means nothing."""
    return frozenset(name for name, field in cls.model_fields.items() if _is_choice(field.annotation))


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        values |= {name: fold_case(values[name]) for name in _choice_fields(type(self)) & values.keys()}
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = [problem for problem in error.errors() if problem["type"] != "default_factory_not_called"]
            for problem in problems:
                if isinstance(cause := problem.get("ctx", {}).get("error"), IncompatibleConfigError):
                    raise cause from None  # pydantic wraps what a validator raises
            raise ConfigError(" ".join(map(self._explain, problems))) from None

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
        if not problem["loc"]:
            return f"{reason}."
        name, value = problem["loc"][0], problem["input"]
        if problem["type"] == "extra_forbidden":
            owners = [other.__name__ for other in cls.__subclasses__() if name in other.model_fields]
            advice = f" {owners[0]} has." if owners else suggest(name, cls.model_fields)
            if (meant := _MEANT.get(str(name))) in _OTHER_LOADING_NAMES:
                advice = f" Did you mean {meant!r}, an option of from_pretrained?"
            return f"{cls.__name__} has no setting {name!r}.{advice}"
        options = problem["ctx"]["expected"].split("'")[1::2] if problem["type"] == "literal_error" else []
        return f"{name}={value!r} is not valid: {reason}.{suggest(value, options)}"
