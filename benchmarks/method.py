"""The workloads and how they are timed. Runs in OpenVINO's environment too, so it needs only the standard library."""

import random
import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterable, Sequence
from functools import partial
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

LONG_PROMPT_TOKENS = 4096
LONG_SEQUENCE_LENGTH = LONG_PROMPT_TOKENS + NEW_TOKENS
LONG_WARM_UP_TOKENS = 128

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
    """The seconds of one run of each workload. A decode run has two: to its first token, and to its last."""

    prefill: float
    decode_first: float
    decode_last: float
    batch_16_first: float
    batch_16_last: float


class LongSeconds(NamedTuple):
    """One long run's seconds: to the first token, and from there to the last."""

    prefill: float
    decode: float


class LongSpeeds(NamedTuple):
    prefill: float
    decode: float


def add_rounds_option(parser: ArgumentParser, meaning: str = "of which the best counts") -> None:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ArgumentTypeError(f"needs at least 1, but got {text}")
        return int(text)

    parser.add_argument("--rounds", type=count, default=ROUNDS, help=f"{meaning} (default: %(default)s)")


def best_speeds(rounds: Iterable[Sequence[float]]) -> Speeds:
    # The best of each term, not the best difference, which would reward a disturbed first token.
    best = Seconds(*map(min, zip(*rounds, strict=True)))
    return Speeds(
        PREFILL_TOKENS / best.prefill,
        DECODE_STEPS / (best.decode_last - best.decode_first),
        BATCH_SIZE * DECODE_STEPS / (best.batch_16_last - best.batch_16_first),
    )


def time_call(generate: Generate, tokens: range, batch: int, prompt_tokens: int, new_tokens: int) -> float:
    """Time `generate(prompts, n)` on random prompts. It must add exactly `n` greedy tokens to each."""
    prompts = [random.choices(tokens, k=prompt_tokens) for _ in range(batch)]
    start = time.perf_counter()
    generate(prompts, new_tokens)
    return time.perf_counter() - start


def time_decode(generate: Generate, tokens: range, batch: int = 1) -> tuple[float, float]:
    """Seconds to the first token and to the last, after a warm-up."""
    seconds = partial(time_call, generate, tokens, batch, PROMPT_TOKENS)
    seconds(WARM_UP_TOKENS)
    return seconds(1), seconds(NEW_TOKENS)


def time_workloads(generate: Generate, tokens: range) -> Seconds:
    seconds, decode = partial(time_call, generate, tokens), partial(time_decode, generate, tokens)
    seconds(1, PREFILL_TOKENS, 1)  # warms up
    return Seconds(seconds(1, PREFILL_TOKENS, 1), *decode(1), *decode(BATCH_SIZE))


def best_long_speeds(rounds: Iterable[Sequence[float]]) -> LongSpeeds:
    best = LongSeconds(*map(min, zip(*rounds, strict=True)))
    return LongSpeeds(LONG_PROMPT_TOKENS / best.prefill, DECODE_STEPS / best.decode)


def time_long_context(generate: Callable[[Rows, int], LongSeconds], tokens: range) -> LongSeconds:
    """Time a long prompt. `generate` times itself, as two long runs would differ mostly by their prompts' noise."""
    generate([random.choices(tokens, k=LONG_WARM_UP_TOKENS)], WARM_UP_TOKENS)
    return generate([random.choices(tokens, k=LONG_PROMPT_TOKENS)], NEW_TOKENS)


def check_new_tokens(produced: Iterable[int], wanted: int) -> None:
    """Refuse a run that stopped early, which would look fast."""
    if (counts := set(produced)) != {wanted}:
        raise RuntimeError(f"Asked for {wanted} new tokens a row, but got {sorted(counts)}.")
