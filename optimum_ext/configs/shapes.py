"""The settings that shape a step: the batch, the lengths and their buckets, KV pages, sampling and experts."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from typing_extensions import Self

from .tasks import GENERATING_TASKS, OptionalTask
from .validated import Count, Number, Positive, Validated, require

# Most requests are shorter than this. It is Neuron's default length. A CPU or a GPU reserves KV for this many tokens of
# each sequence, and encodes a longer prompt in chunks of this many.
USUAL_LENGTH = 4096
DEFAULT_CHUNK = 512  # tokens, under is_chunked_prefill

_SMALLEST_BUCKET = 128
BUCKET_LISTS = ("context_encoding_buckets", "token_generation_buckets")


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
    task: OptionalTask = None
    """What the model is for, such as text-generation or feature-extraction. By default the checkpoint says."""
    batch_size: Positive = 1
    """How many sequences generate at once, or how many texts are encoded together."""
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
    def generates(self) -> bool:
        return self.task is None or self.task in GENERATING_TASKS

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

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        for name in BUCKET_LISTS:
            if buckets := getattr(self, name):
                require(
                    self.enable_bucketing,
                    f"{name}={list(buckets)} needs bucketing, but enable_bucketing=False. Use enable_bucketing=True.",
                )
                self._require_within_sequence(name, buckets[-1])
        return self


class BatchingSection(ShapesSection):
    continuous_batching: bool = False
    """Let requests join and leave between steps."""
    prefill_chunk_size: Count = 0
    """Tokens of a prompt encoded in one step. Giving it turns chunking on."""
    is_chunked_prefill: bool = Field(default_factory=lambda given: given["prefill_chunk_size"] > 0)
    """Encode long prompts in chunks, by default of 512 tokens."""
    is_prefix_caching: bool = False
    """Reuse the KV pages of prompts that begin alike."""
    pa_block_size: Positive = 32
    """Tokens in a KV page."""
    pa_num_blocks: Positive | None = None
    """Pages in the KV pool. By default enough for max_batch_size full sequences, as far as memory allows."""
    async_mode: bool = False
    """Launch the next step before the host reads this one. Turns on-device sampling on."""
    on_device_sampling: bool = Field(default_factory=lambda given: given["async_mode"])
    """Have the graph return token ids rather than logits."""
    max_topk: Positive = 256
    """How many of the best tokens on-device sampling chooses among."""
    output_logits: bool = False
    """With on-device sampling, return the logits as well."""
    speculation_length: Count = 0
    """The most draft tokens that a step checks for each row."""
    max_loras: Count = 0
    """Different LoRA adapters that one step can run. Any number can be loaded, and they take turns."""
    max_lora_rank: Positive = 16
    """The largest rank of such an adapter."""

    @property
    def ctx_batch_size(self) -> int:
        return 1 if self.continuous_batching and self.generates else self.batch_size

    @model_validator(mode="after")
    def _check_batching(self) -> Self:
        require(
            self.is_chunked_prefill or not self.prefill_chunk_size,
            f"prefill_chunk_size={self.prefill_chunk_size} needs chunking, but is_chunked_prefill=False. "
            "Use is_chunked_prefill=True or prefill_chunk_size=0.",
        )
        require(
            self.on_device_sampling or not self.async_mode,
            "async_mode=True needs on-device sampling, but on_device_sampling=False. Use on_device_sampling=True.",
        )
        rival = "async_mode" if self.async_mode else "on_device_sampling"
        require(
            not (self.speculation_length and self.on_device_sampling),
            f"speculation_length={self.speculation_length} checks drafts on the host, but {rival}=True samples tokens "
            f"on the device. Use speculation_length=0 or {rival}=False.",
        )
        require(
            self.speculation_length < self.n_active_tokens,
            f"speculation_length={self.speculation_length} needs rows of {self.speculation_length + 1} tokens, but "
            f"n_active_tokens={self.n_active_tokens}. Use speculation_length={self.n_active_tokens - 1} or less.",
        )
        return self


class ModelSection(BatchingSection):
    capacity_factor: Annotated[Number, Field(gt=0)] | None = None
    """Caps the prompt tokens that one expert takes. By default none is dropped."""
    glu_mlp: bool = True
    """Whether the MLPs are gated. It must agree with the checkpoint."""
    qk_layernorm: bool = False
    """Whether queries and keys are normalised. The checkpoint decides."""
    fused_qkv: bool = False
    """Accepted for optimum-neuron's sake: QKV is always fused."""

    @model_validator(mode="after")
    def _check_capacity(self) -> Self:
        require(
            self.capacity_factor is None or not self.is_prefix_caching,
            f"capacity_factor={self.capacity_factor} makes a token's result depend on how its prompt was cut, which "
            "is_prefix_caching=True changes. Use capacity_factor=None or is_prefix_caching=False.",
        )
        return self
