"""The share of a step that is not the model's arithmetic: scheduling, inputs, sampling, detokenising and outputs."""

import random
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import mean, median
from typing import Any
from unittest import mock

import torch

from benchmarks.engines import generate_api
from benchmarks.method import BATCH_SIZE, DECODE_STEPS, NEW_TOKENS, PROMPT_TOKENS
from benchmarks.models import SMOLLM2
from benchmarks.peers import Peers
from benchmarks.serving import workloads
from benchmarks.serving.comparisons import Line, load, timed
from optimum_ext import NeuronModelForCausalLM, SamplingParams

STEPS, HOST_ROUNDS, MOST = 48, 7, 0.05
WAYS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_k": 0, "top_p": 0.95, "repetition_penalty": 1.1},
}
UNTIMED = nullcontext()


class NativeCalls:
    """Stands in for the timeline's spans. It reads the clock around "model", and leaves the others switched off."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []

    def span(self, name: str, **details: Any) -> AbstractContextManager[None]:
        return self if name == "model" else UNTIMED

    def __enter__(self) -> None:
        self.starts.append(time.perf_counter())

    def __exit__(self, *error: object) -> None:
        self.ends.append(time.perf_counter())


@contextmanager
def native_calls(model: NeuronModelForCausalLM, count: int) -> Iterator[NativeCalls]:
    """Records the model's native calls, of which there must be `count`."""
    calls = NativeCalls()
    with mock.patch.object(model.engine.core.timeline, "span", calls.span):
        yield calls
    if len(calls.ends) != count:
        raise RuntimeError(f'Expected {count} spans named "model", one for each pass, but got {len(calls.ends)}.')


def host(peers: Peers) -> Iterator[Line]:
    """The host's share of a decode step in int4, which has the shortest step. The fastest round counts."""
    model = load(quantization="int4")

    def decode() -> tuple[float, float]:
        """Seconds a step, from the end of the prompt's call to the end of the last: in all, and between calls."""
        prompt = torch.tensor([random.choices(SMOLLM2.ordinary_tokens, k=PROMPT_TOKENS)])
        with native_calls(model, NEW_TOKENS) as calls:
            generate_api.greedy(model, prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
        between = mean(start - end for end, start in zip(calls.ends[:-1], calls.starts[1:], strict=True))
        return (calls.ends[-1] - calls.ends[0]) / DECODE_STEPS, between

    whole, outside = min(decode() for _ in range(HOST_ROUNDS))
    yield share("the host's share of an int4 decode step, greedy through `generate`", outside, whole)


def step(model: NeuronModelForCausalLM) -> tuple[float, float]:
    """Run a step, and return its seconds in all and in the native call."""
    with native_calls(model, 1) as calls:
        seconds = timed(model.engine.step)
    return seconds, calls.ends[0] - calls.starts[0]


def overhead(peers: Peers) -> Iterator[Line]:
    sides = [(way, where) for way in WAYS for where in ("host", "device")]
    for batch, waiting in ((1, 0), (BATCH_SIZE, 0), (BATCH_SIZE, workloads.WAITING)):
        models = [load(batch_size=batch, on_device_sampling=where == "device") for _, where in sides]
        for model, (way, _) in zip(models, sides, strict=True):
            for text in workloads.passages(batch + waiting):
                model.engine.add_request(text, SamplingParams(max_tokens=2 * STEPS, ignore_eos=True, **WAYS[way]))
            model.engine.step()  # the prompts
            model.engine.step()
        steps = list(zip(*([step(model) for model in models] for _ in range(STEPS)), strict=True))
        for (way, where), times in zip(sides, steps, strict=True):
            # Sampling is part of the native call, which takes so much longer than the first side's beside it.
            sampling = max(0.0, median(ours[1] - plain[1] for ours, plain in zip(times, steps[0], strict=True)))
            name = f"overhead at batch {batch}{f' with {waiting:,} waiting' if waiting else ''}, {way} on the {where}"
            outside = mean(seconds - native for seconds, native in times)
            yield share(name, outside, mean(seconds for seconds, _ in times), sampling)
        for model in models:
            model.close()


def share(name: str, outside: float, whole: float, sampling: float = 0.0) -> Line:
    added = f" + {sampling * 1e3:.2f}" if sampling else ""
    measured, figure = f"{outside * 1e3:.2f}{added} ms of {whole * 1e3:.1f} ms", (outside + sampling) / whole
    return Line(name, measured, f"{figure:.1%}", f"under {MOST:.0%}", figure < MOST, "int4" in name)
