"""Batch, lengths, and the buckets that lengths are rounded up to."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from typing_extensions import Self

from .validated import Positive, Validated, require

# Most requests are shorter than this. It is Neuron's default length. A CPU or a GPU reserves KV for this many tokens of
# each sequence, and encodes a longer prompt in chunks of this many.
USUAL_LENGTH = 4096

_SMALLEST_BUCKET = 128
_LISTS = ("context_encoding_buckets", "token_generation_buckets")


def default_buckets(longest: int) -> tuple[int, ...]:
    """Powers of two from 128, leaving out one that lies just below `longest`, and then `longest`."""
    powers = range(int(math.log2(_SMALLEST_BUCKET)), round(math.log2(longest)))
    return (*(2**power for power in powers), longest)


def split_list(value: Any) -> Any:
    """Take "128,256" and ["128,256"] as well as a list of numbers."""
    items = [value] if isinstance(value, str | int) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
        return " ".join(items).strip("[]").replace(",", " ").split()
    return items


def _ascending(buckets: tuple[int, ...]) -> tuple[int, ...]:
    if not buckets:
        raise ValueError("it should hold at least one length")
    return tuple(sorted(set(buckets)))


Buckets = Annotated[tuple[Positive, ...], BeforeValidator(split_list), AfterValidator(_ascending)]


class ShapesSection(Validated):
    batch_size: Positive = 1
    """Rows of the token-generation graph."""
    max_batch_size: Positive = Field(default_factory=lambda given: given["batch_size"])
    """Sequences in flight at once. By default batch_size."""
    sequence_length: Positive = 128
    """The most tokens of prompt plus output."""
    max_context_length: Positive = Field(default_factory=lambda given: given["sequence_length"])
    """The most tokens of a prompt. By default sequence_length."""
    n_active_tokens: Positive = Field(default_factory=lambda given: given["sequence_length"])
    """The most tokens of one row in one call. By default sequence_length."""
    padding_side: Literal["left", "right"] = "right"
    """The side that pipeline pads on. generate takes either."""

    @property
    def tkg_batch_size(self) -> int:
        return self.batch_size

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        require(
            self.max_batch_size >= self.batch_size,
            f"max_batch_size={self.max_batch_size} is below batch_size={self.batch_size}. "
            f"Use max_batch_size={self.batch_size} or more.",
        )
        self._require_within_sequence("max_context_length", self.max_context_length)
        self._require_within_sequence("n_active_tokens", self.n_active_tokens)
        return self

    def _require_within_sequence(self, name: str, length: int) -> None:
        require(
            length <= self.sequence_length,
            f"{name} asks for {length} tokens, but sequence_length={self.sequence_length}. "
            f"Use at most {self.sequence_length}, or sequence_length={length}.",
        )


def _buckets_up_to(length: str) -> Callable[[dict[str, Any]], tuple[int, ...] | None]:
    return lambda given: default_buckets(given[length]) if given["enable_bucketing"] else None


class BucketingSection(ShapesSection):
    enable_bucketing: bool = False
    """Pad to the smallest bucket that fits, rather than to one shape a graph."""
    context_encoding_buckets: Buckets | None = Field(default_factory=_buckets_up_to("max_context_length"))
    """Prompt lengths to pad to. Giving them turns bucketing on."""
    token_generation_buckets: Buckets | None = Field(default_factory=_buckets_up_to("sequence_length"))
    """Sequence lengths to pad to. Giving them turns bucketing on."""

    @classmethod
    def _implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"enable_bucketing": True} if any(name in given for name in _LISTS) else {}

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        for name in _LISTS:
            if buckets := getattr(self, name):
                require(
                    self.enable_bucketing,
                    f"{name}={list(buckets)} needs bucketing, but enable_bucketing=False. Use enable_bucketing=True.",
                )
                self._require_within_sequence(name, buckets[-1])
        return self
