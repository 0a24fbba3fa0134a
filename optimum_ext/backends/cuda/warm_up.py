"""Steps that run at load, so that no request waits while a kernel is compiled and checked or a shape is recorded.

They go through the executor as a request's steps do, so all ranks run the same ones. Their rows lie on the scratch page
and in the scratch state slot, so they leave nothing in the cache.
"""

import warnings
from collections.abc import Iterator
from itertools import product
from time import monotonic
from typing import NamedTuple

import torch

from ..._progress import announce, logger
from ...configs.resolved import ResolvedConfig
from ...configs.shapes import USUAL_LENGTH
from ...engine.executor import Executor, Limits, Row, SamplingState, Want
from ...engine.sampling_params import SamplingParams
from ..buckets import Buckets

_SECONDS, _SERVER_SECONDS = 30, 180  # after which no further step starts
_PROMPT_TOKENS, _SERVER_PROMPT_TOKENS = 1024, 4096  # of the longest prompt. Experts change tiles at the most tokens


class Step(NamedTuple):
    """A step of `rows` rows, the first of which runs `tokens` tokens up to position `end`."""

    rows: int
    tokens: int
    end: int
    is_prompt: bool = False
    is_penalised: bool = False  # its inputs then include the tokens so far, which makes it another shape
    want: Want = Want.TOKEN  # logits go to the host for a grammar or a logits processor


def run_warm_up(executor: Executor, config: ResolvedConfig, limits: Limits, is_serving: bool) -> None:
    """Run the warm-up's steps until the time is up. A shape that is left out is prepared at its first use."""
    steps, seconds = list(_steps(config, limits, is_serving)), _SERVER_SECONDS if is_serving else _SECONDS
    announce(f"Warming up {len(steps)} shapes on the GPU")
    deadline = monotonic() + seconds
    for done, step in enumerate(steps):
        left = f"after {done} of {len(steps)} shapes. The first request that needs one of the others will wait for it."
        if monotonic() > deadline:
            (logger.warning if is_serving else logger.info)("The warm-up stopped at %d seconds, %s", seconds, left)
            return
        try:
            executor.launch(_rows(step, limits), None).read()
        except torch.OutOfMemoryError:
            warnings.warn(f"The warm-up ran out of GPU memory {left}", stacklevel=2)
            return


def _steps(config: ResolvedConfig, limits: Limits, is_serving: bool) -> Iterator[Step]:
    """Prompts that reach each choice of tiles, and then the decode shapes, those that most requests need first."""
    room = min(limits.sequence_length, limits.pages * limits.page_size)
    for tokens in _powers_of_two(min(limits.chunk, room, _SERVER_PROMPT_TOKENS if is_serving else _PROMPT_TOKENS)):
        yield Step(1, tokens, tokens, is_prompt=True, want=Want.TOKEN if limits.generates else Want.ALL_LOGITS)
    if limits.prefill_only or not limits.generates:
        return
    reach, buckets = room if is_serving else min(room, USUAL_LENGTH), Buckets.dense(config).generation_lengths
    ends = [min(bucket, reach) for before, bucket in zip((0, *buckets), buckets, strict=False) if before < reach]
    strides = sorted({1, 1 + config.speculation_length})
    for is_penalised, want in ((False, Want.TOKEN), (True, Want.TOKEN), (False, Want.LAST_LOGITS)):
        for end, tokens, rows in product(ends, strides, _powers_of_two(limits.batch_size)):
            if tokens < end and (tokens == 1 or (want is Want.TOKEN and not is_penalised)):  # drafts have one form
                yield Step(rows, tokens, end, is_penalised=is_penalised, want=want)


def _powers_of_two(last: int) -> list[int]:
    """The powers of two below `last`, and then `last`."""
    return [*(1 << power for power in range((last - 1).bit_length())), last]


def _rows(step: Step, limits: Limits) -> list[Row]:
    """The longest row decides a step's bucket, so the others are as short as they can be."""
    params = SamplingParams(temperature=0, repetition_penalty=1.1 if step.is_penalised else 1.0)

    def row(end: int) -> Row:
        return Row(
            tokens=[0] * step.tokens,
            start=end - step.tokens,
            total=end,
            pages=[[0] * limits.pages_for(end)] * len(limits.windows),
            want=step.want,
            sampling=SamplingState(params, [0] * end, prompt_length=end if step.is_prompt else 1, seed=0),
            drafts=0 if step.is_prompt else step.tokens - 1,
            saves=[(end, 0)] if limits.states else (),
        )

    return [row(step.end), *[row(step.tokens + 1)] * (step.rows - 1)]
