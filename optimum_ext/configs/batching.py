"""How requests share steps and pages, and where tokens are drawn."""

from pydantic import Field, model_validator
from typing_extensions import Self

from .shapes import ShapesSection
from .validated import Count, Positive, require

DEFAULT_CHUNK = 512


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

    @property
    def ctx_batch_size(self) -> int:
        return 1 if self.continuous_batching else self.batch_size

    @property
    def _chunk(self) -> int:
        """The most tokens that one row encodes in one call."""
        return min(self.max_context_length, self.n_active_tokens, self.prefill_chunk_size or self.max_context_length)

    @property
    def _sequence_pages(self) -> int:
        """The pages of one full sequence."""
        return -(-self.sequence_length // self.pa_block_size)

    @property
    def _pages(self) -> int:
        """In the KV pool, beside the scratch page. On a CPU or a GPU, memory may allow fewer."""
        return self.pa_num_blocks or self.max_batch_size * self._sequence_pages

    @model_validator(mode="after")
    def _settle_chunks(self) -> Self:
        require(
            self.is_chunked_prefill or not self.prefill_chunk_size,
            f"prefill_chunk_size={self.prefill_chunk_size} needs chunking, but is_chunked_prefill=False. "
            "Use is_chunked_prefill=True or prefill_chunk_size=0.",
        )
        if self.is_chunked_prefill and not self.prefill_chunk_size:
            self.__dict__["prefill_chunk_size"] = DEFAULT_CHUNK
            self.model_fields_set.discard("prefill_chunk_size")
        return self


class SamplingSection(BatchingSection):
    on_device_sampling: bool = Field(default_factory=lambda given: given["async_mode"])
    """Have the graph return token ids rather than logits."""
    max_topk: Positive = 256
    """How many of the best tokens on-device sampling draws from."""
    output_logits: bool = False
    """With on-device sampling, return the logits as well."""
    speculation_length: Count = 0
    """Draft tokens checked in one step."""

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        require(
            self.on_device_sampling or not self.async_mode,
            "async_mode=True needs on-device sampling, but on_device_sampling=False. Use on_device_sampling=True.",
        )
        rival = "async_mode" if self.async_mode else "on_device_sampling"
        require(
            not (self.speculation_length and self.on_device_sampling),
            f"speculation_length={self.speculation_length} checks drafts on the host, but {rival}=True draws tokens on "
            f"the device. Use speculation_length=0 or {rival}=False.",
        )
        require(
            self.speculation_length < self.n_active_tokens,
            f"speculation_length={self.speculation_length} needs rows of {self.speculation_length + 1} tokens, but "
            f"n_active_tokens={self.n_active_tokens}. Use speculation_length={self.n_active_tokens - 1} or less.",
        )
        return self
