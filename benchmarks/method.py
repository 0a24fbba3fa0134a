"""The workloads and how they are timed. Runs in the peers' environment too, so it needs only the standard library."""

import random
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

MODEL_ID = "HuggingFaceTB/SmolLM2-360M-Instruct"
PARAMETERS = 361_821_120
VOCAB_SIZE = 49_152
SPECIAL_TOKENS = 17
# Two operations a weight. Prefill applies the head to its last token only, decode to every token.
PREFILL_OPERATIONS = 0.63e9
DECODE_OPERATIONS = 0.72e9

BATCH_SIZE = 16
SEQUENCE_LENGTH = 2048
PREFILL_TOKENS = 512
PROMPT_TOKENS = 32
NEW_TOKENS = 64
# The first new token comes out of the prompt's pass, whose time is taken off.
DECODE_STEPS = NEW_TOKENS - 1
WARM_UPS = 1
RUNS = WARM_UPS + 3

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


def best(seconds: Iterable[float]) -> float:
    return min(list(seconds)[WARM_UPS:])


def speeds_from_seconds(prefill: float, decode: float, batch_16: float) -> Speeds:
    return Speeds(PREFILL_TOKENS / prefill, DECODE_STEPS / decode, BATCH_SIZE * DECODE_STEPS / batch_16)


def measure_speeds(generate: Generate) -> Speeds:
    """`generate(prompts, n)` must add exactly `n` greedy tokens to each of the prompts, `[batch, tokens]`."""

    def seconds(batch: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = [random.choices(range(SPECIAL_TOKENS, VOCAB_SIZE), k=prompt_tokens) for _ in range(batch)]
        start = time.perf_counter()
        generate(prompts, new_tokens)
        return time.perf_counter() - start

    def best_seconds(batch: int, prompt_tokens: int, new_tokens: int) -> float:
        return best(seconds(batch, prompt_tokens, new_tokens) for _ in range(RUNS))

    def decode_seconds(batch: int) -> float:
        # The best of each term, not the best difference, which would reward a disturbed first token.
        return best_seconds(batch, PROMPT_TOKENS, NEW_TOKENS) - best_seconds(batch, PROMPT_TOKENS, 1)

    return speeds_from_seconds(best_seconds(1, PREFILL_TOKENS, 1), decode_seconds(1), decode_seconds(BATCH_SIZE))


def check_new_tokens(produced: Iterable[int], wanted: int) -> None:
    """An engine that stopped early would look fast."""
    if (counts := set(produced)) != {wanted}:
        raise RuntimeError(f"Asked for {wanted} new tokens a row, but got {sorted(counts)}.")
