"""The workloads and how they are timed. Runs in OpenVINO's environment too, so it needs only the standard library."""

import random
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

BATCH_SIZE = 16
SEQUENCE_LENGTH = 2048
PREFILL_TOKENS = 512
PROMPT_TOKENS = 32
NEW_TOKENS = 64
# The first new token comes out of the prompt's pass, whose time is taken off.
DECODE_STEPS = NEW_TOKENS - 1
# Engines take turns, one timed run a round: a shared host's speed drifts by more than they differ.
ROUNDS = 3
WARM_UP_TOKENS = 8

PIECES = 4
PIECE_TOKENS = 512
SCORED_TOKENS = PIECE_TOKENS // 2

Rows = list[list[int]]
Generate = Callable[[Rows, int], None]


class Speeds(NamedTuple):
    """One figure for each workload, in tokens a second unless it is a ratio."""

    prefill: float
    decode: float
    batch_16: float


class Seconds(NamedTuple):
    """One run of each workload. A decode run has two: to its first token, and to its last."""

    prefill: float
    decode_first: float
    decode_last: float
    batch_16_first: float
    batch_16_last: float


def best_speeds(rounds: Iterable[Seconds]) -> Speeds:
    # The best of each term, not the best difference, which would reward a disturbed first token.
    best = Seconds(*map(min, zip(*rounds, strict=True)))
    return Speeds(
        PREFILL_TOKENS / best.prefill,
        DECODE_STEPS / (best.decode_last - best.decode_first),
        BATCH_SIZE * DECODE_STEPS / (best.batch_16_last - best.batch_16_first),
    )


def time_workloads(generate: Generate, tokens: range) -> Seconds:
    """`generate(prompts, n)` must add exactly `n` greedy tokens to each prompt. Prompts are drawn from `tokens`."""

    def seconds(batch: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = [random.choices(tokens, k=prompt_tokens) for _ in range(batch)]
        start = time.perf_counter()
        generate(prompts, new_tokens)
        return time.perf_counter() - start

    def decode(batch: int) -> tuple[float, float]:
        seconds(batch, PROMPT_TOKENS, WARM_UP_TOKENS)
        return seconds(batch, PROMPT_TOKENS, 1), seconds(batch, PROMPT_TOKENS, NEW_TOKENS)

    seconds(1, PREFILL_TOKENS, 1)  # warms up
    return Seconds(seconds(1, PREFILL_TOKENS, 1), *decode(1), *decode(BATCH_SIZE))


def check_new_tokens(produced: Iterable[int], wanted: int) -> None:
    """An engine that stopped early would look fast."""
    if (counts := set(produced)) != {wanted}:
        raise RuntimeError(f"Asked for {wanted} new tokens a row, but got {sorted(counts)}.")
