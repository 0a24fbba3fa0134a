"""The share of a step that is not the model's arithmetic: scheduling, inputs, sampling, detokenising and outputs."""

from collections.abc import Iterator
from statistics import mean, median
from typing import Any

from benchmarks.method import BATCH_SIZE
from benchmarks.peers import Peers
from benchmarks.serving import workloads
from benchmarks.serving.comparisons import Line, load, timed
from optimum_ext import NeuronModelForCausalLM, SamplingParams

STEPS, MOST = 48, 0.05
WAYS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_k": 0, "top_p": 0.95, "repetition_penalty": 1.1},
}


def step(model: NeuronModelForCausalLM) -> tuple[float, float, float]:
    """Seconds in all, in the blocks, and in the head."""
    events: list[dict[str, Any]] = []
    model._core.timeline.events = events
    seconds = timed(model.engine.step)
    blocks, head = (sum(own["dur"] for own in events if own["name"] == name) / 1e6 for name in ("blocks", "head"))
    return seconds, blocks, head


def overhead(peers: Peers) -> Iterator[Line]:
    for batch, waiting in ((1, 0), (BATCH_SIZE, 0), (BATCH_SIZE, workloads.WAITING)):
        models = [load(batch_size=batch, on_device_sampling=on_device) for on_device in (False, True)]
        for way, options in WAYS.items():
            params = SamplingParams(max_tokens=2 * STEPS, ignore_eos=True, **options)
            texts = workloads.passages(batch + waiting)
            added = [(model.engine, model.engine.add_request(text, params)) for model in models for text in texts]
            host, device = zip(*[[step(model) for model in models] for _ in range(2 + STEPS)][2:], strict=True)
            for engine, request_id in added:
                engine.abort(request_id)
            # The device draws inside its head, which takes so much longer than the plain one beside it.
            drawing = max(0.0, median(own[2] - plain[2] for own, plain in zip(device, host, strict=True)))
            for where, steps, more in (("host", host, 0.0), ("device", device, drawing)):
                whole = mean(own[0] for own in steps)
                added_time = mean(seconds - blocks - head for seconds, blocks, head in steps) + more
                yield Line(
                    f"overhead at batch {batch}{f' with {waiting:,} waiting' * bool(waiting)}, {way} on the {where}",
                    f"{added_time * 1e3:.2f} ms of {whole * 1e3:.1f} ms",
                    f"{added_time / whole:.1%}",
                    f"under {MOST:.0%}",
                    added_time / whole < MOST,
                )
