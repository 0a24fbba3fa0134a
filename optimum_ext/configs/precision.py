"""Dtypes and quantization."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from .validated import PathText, Positive, Validated, require

DTYPE_NAMES = ("float32", "bfloat16", "float16")
_SHORT_NAMES = {"fp32": "float32", "f32": "float32", "float": "float32", "bf16": "bfloat16"}
_SHORT_NAMES |= {"fp16": "float16", "f16": "float16", "half": "float16"}


def dtype_name(dtype: object) -> str:
    """The full name of a torch.dtype, or of any spelling of one."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


if TYPE_CHECKING:
    from torch import dtype as DType
else:
    DType = Annotated[Literal[DTYPE_NAMES], BeforeValidator(dtype_name)]

Quantization = Literal["int8", "int4", "fp8", "mxfp4"]


class PrecisionSection(Validated):
    torch_dtype: DType = "bfloat16"  # type: ignore[assignment]
    """The dtype of weights and KV."""
    rpl_reduce_dtype: DType = Field(default_factory=lambda given: given["torch_dtype"])
    """The dtype of the row-parallel sum. By default torch_dtype."""
    quantization: Quantization | None = None
    """The format of quantized weights."""
    expert_quantization: Quantization | None = Field(default_factory=lambda given: given["quantization"])
    """The format of the experts' weights. By default the same as quantization."""
    quantization_group_size: Positive | None = None
    """Weights that share a scale."""
    kv_cache_dtype: Literal["int8"] | None = None
    """The format of quantized KV."""
    kv_scale_dir: PathText | None = None
    """A folder of static KV scales."""
    embedding_on_disk: bool = False
    """Keep the embedding table memory-mapped on the host."""

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # A dtype is held as its name, so that torch loads only for someone who reads one back.
            value = super().__getattribute__(name)
            if name in ("torch_dtype", "rpl_reduce_dtype"):
                import torch

                return getattr(torch, value)
            return value

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        require(
            not self.quantization_group_size or bool(self.quantization or self.expert_quantization),
            f"quantization_group_size={self.quantization_group_size} needs quantized weights, but quantization=None. "
            "Use quantization='int8'.",
        )
        require(
            self.kv_scale_dir is None or self.kv_cache_dtype is not None,
            f"kv_scale_dir={self.kv_scale_dir!r} needs quantized KV, but kv_cache_dtype=None. "
            "Use kv_cache_dtype='int8'.",
        )
        return self
