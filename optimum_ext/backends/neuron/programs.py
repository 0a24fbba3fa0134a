"""The programs of a Neuron model: whole steps, each on one static shape. Each takes minutes to compile."""

import itertools
import math
from dataclasses import dataclass, field
from fractions import Fraction

from ...configs.resolved import ResolvedConfig
from ...configs.shapes import DEFAULT_CHUNK
from ..buckets import batch_buckets

_SCORED_AT_ONCE = 128


@dataclass(frozen=True)
class Program:
    """One compiled shape: `rows` of `stride` tokens, which attend over `positions`."""

    kind: str = field(compare=False)
    rows: int
    stride: int
    positions: int
    all_logits: bool = False  # of every token, and not of one a row
    samples: bool = False
    share: Fraction | None = None  # of a row's tokens that an expert has room for, under a capacity factor
    is_fresh: bool = False  # its rows start at position 0, so it reads no pages
    is_greedy: bool = False  # it samples each row's largest logit, and skips the rest of the sampler

    @property
    def name(self) -> str:
        return f"{self.label}_{self.rows}x{self.stride}_over_{self.positions}"

    @property
    def label(self) -> str:
        return f"greedy_{self.kind}" if self.is_greedy else self.kind

    @property
    def tokens(self) -> int:
        return self.rows * self.stride

    @property
    def wanted(self) -> int:
        """The number of tokens that get logits."""
        return self.tokens if self.all_logits else self.rows

    @property
    def generates(self) -> bool:
        return self.kind in ("token_generation", "speculation")

    @property
    def undropped(self) -> int:
        """The longest row that the program can run without dropping an assignment to an expert."""
        return self.stride if self.share is None else min(self.stride, math.ceil(self.stride * self.share))


def programs_of(config: ResolvedConfig, share: Fraction | None) -> tuple[Program, ...]:
    """The programs of a config, which cover every call that the engine makes, with prefix caching or without."""
    contexts, lengths = config.context_lengths, config.generation_lengths
    rows, chunk, samples = config.ctx_batch_size, config.chunk_size, config.on_device_sampling
    if not config.generates:
        shapes = list(itertools.product(batch_buckets(rows), contexts))
        programs = [Program("encoding", count, size, size, True, is_fresh=True) for count, size in shapes]
        if chunk < config.max_context_length:
            programs += [Program("chunk", count, chunk, lengths[-1], True) for count in batch_buckets(rows)]
        return tuple(programs)
    programs = [Program("context_encoding", rows, size, size, False, samples, share, True) for size in contexts]
    for stride in sorted({min(chunk, DEFAULT_CHUNK), chunk}):
        programs += [Program("chunk", rows, stride, size, False, samples, share) for size in lengths if size >= stride]
    if share is not None:  # a preempted sequence's generated tokens are encoded again, and none of those may be dropped
        programs.append(Program("undropped_chunk", rows, chunk, lengths[-1], False, samples))
    shapes = list(itertools.product(batch_buckets(config.tkg_batch_size), lengths))
    if config.role != "prefill":
        for is_greedy, (count, size) in itertools.product(sorted({False, samples}), shapes):
            programs.append(Program("token_generation", count, 1, size, samples=samples, is_greedy=is_greedy))
    if drafts := config.speculation_length:
        programs += [Program("speculation", count, 1 + drafts, size, True) for count, size in shapes]
    programs = list(dict.fromkeys(programs))
    # A capacity is a share of a whole chunk, so under one a chunk can't be scored in pieces.
    scored = min(chunk, _SCORED_AT_ONCE) if share is None else chunk
    return (*programs, Program("scoring", 1, scored, lengths[-1], True, False, share))
