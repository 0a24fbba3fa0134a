"""The programs of a Neuron model: whole steps, each on one static shape. Each takes minutes to compile."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from ...configs.resolved import ResolvedConfig
from ...configs.shapes import DEFAULT_CHUNK

_SCORED_AT_ONCE = 128


@dataclass(frozen=True)
class Program:
    """`rows` of `stride` tokens, which attend over `positions`."""

    kind: str = field(compare=False)
    rows: int
    stride: int
    positions: int
    all_logits: bool = False  # of every token, and not of one a row
    samples: bool = False
    share: Fraction | None = None  # of a row's tokens that an expert has room for, under a capacity factor
    kernel: bool = False  # the SDK's attention, for which rows must start at position 0

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.rows}x{self.stride}_over_{self.positions}"

    @property
    def tokens(self) -> int:
        return self.rows * self.stride

    @property
    def wanted(self) -> int:
        """The tokens that get logits."""
        return self.tokens if self.all_logits else self.rows

    @property
    def generates(self) -> bool:
        return self.kind in ("token_generation", "speculation")

    @property
    def undropped(self) -> int:
        """The longest row that it can run with no assignment to an expert dropped."""
        return self.stride if self.share is None else min(self.stride, math.ceil(self.stride * self.share))


def programs_of(config: ResolvedConfig, share: Fraction | None) -> tuple[Program, ...]:
    """Some program can run any call that the engine makes. Prefix caching, which a command may turn on, adds none."""
    contexts, lengths = config.context_lengths, config.generation_lengths
    rows, chunk, samples = config.ctx_batch_size, config.chunk_size, config.on_device_sampling
    kernel = config.attn_kernel_enabled
    programs = [Program("context_encoding", rows, size, size, False, samples, share, kernel) for size in contexts]
    for stride in sorted({min(chunk, DEFAULT_CHUNK), chunk}):
        programs += [Program("chunk", rows, stride, size, False, samples, share) for size in lengths if size >= stride]
    if share is not None:  # a preempted sequence's own tokens are encoded again, and none of those may be dropped
        programs.append(Program("undropped_chunk", rows, chunk, lengths[-1], False, samples))
    if config.role != "prefill":
        programs += [Program("token_generation", config.tkg_batch_size, 1, size, False, samples) for size in lengths]
    if drafts := config.speculation_length:
        programs += [Program("speculation", config.tkg_batch_size, 1 + drafts, size, True) for size in lengths]
    programs = list(dict.fromkeys(programs))
    # A capacity is a share of a whole chunk, so under one a chunk can't be scored in pieces.
    scored = min(chunk, _SCORED_AT_ONCE) if share is None else chunk
    return (*programs, Program("scoring", 1, scored, lengths[-1], True, False, share))
