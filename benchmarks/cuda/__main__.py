"""Measures the cuda back end beside transformers' generate, and against the GPU's bandwidth, and prints tables."""

import argparse
import gc
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.cuda.shapes import SHAPES, build, bytes_read, save
from benchmarks.engines.generate_api import greedy
from benchmarks.method import (
    DECODE_STEPS,
    NEW_TOKENS,
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    add_rounds_option,
    check_new_tokens,
)
from benchmarks.processes import progress
from benchmarks.report import row
from optimum_ext import NeuronModelForCausalLM

BATCH_SIZE = 32
LEAST_RATIO, LEAST_SHARE = 3, 0.7
SETTINGS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "async": {"async_mode": True},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
}
# Rows, a prompt's tokens and new tokens: prefill, and then each decode to its first token and to its last.
RUNS = [(1, PREFILL_TOKENS, 1), *((rows, PROMPT_TOKENS, new) for rows in (1, BATCH_SIZE) for new in (1, NEW_TOKENS))]


def seconds(model: Any, rows: int, prompt_tokens: int, new_tokens: int) -> float:
    prompts = torch.randint(100, 40_000, (rows, prompt_tokens), device=model.device)
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = greedy(model, prompts, max_new_tokens=new_tokens, min_new_tokens=new_tokens, pad_token_id=0).cpu()
    check_new_tokens([output.shape[1] - prompt_tokens], new_tokens)
    return time.perf_counter() - start


def speeds(model: Any, rounds: int) -> tuple[float, float, float]:
    """Tokens a second in prefill, decode and batched decode. One more round warms up."""
    times = [[seconds(model, *run) for run in RUNS] for _ in range(1 + rounds)]
    prefill, first, last, batch_first, batch_last = map(min, zip(*times[1:], strict=True))
    return (
        PREFILL_TOKENS / prefill,
        DECODE_STEPS / (last - first),
        BATCH_SIZE * DECODE_STEPS / (batch_last - batch_first),
    )


def bandwidth() -> float:
    """The GPU's memory bandwidth: the better of a sum and a copy, in bytes read and written a second."""
    source, copy = torch.rand(2, 1 << 29, device="cuda")

    def rate(run: Any, size: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        return size / start.elapsed_time(end) * 1e3

    runs = ((source.sum, source.nbytes), (partial(copy.copy_, source), 2 * source.nbytes))
    return max(rate(*run) for run in runs * 20)


def measure(shape: str, names: Sequence[str], rounds: int, limit: float) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        progress(f"{shape}: transformers")
        save(peer := build(shape), Path(folder))
        theirs, size = speeds(peer, rounds), bytes_read(peer)
        del peer
        yield from (row(f"{shape}, tokens/s", "prefill", "decode", f"batch {BATCH_SIZE}"), "|---|--:|--:|--:|")
        yield row("transformers", *(f"{speed:,.0f}" for speed in theirs))
        for name in names:
            progress(f"{shape}: {name}")
            gc.collect()
            shapes: dict[str, Any] = {"batch_size": BATCH_SIZE, "sequence_length": 2048, "torch_dtype": "bfloat16"}
            with NeuronModelForCausalLM.from_pretrained(
                folder, target="cuda", require_compiled=True, **shapes, **SETTINGS[name]
            ) as model:
                ours = speeds(model, rounds)
            ratios = [speed / other for speed, other in zip(ours, theirs, strict=True)]
            cells = (f"{speed:,.0f} ({ratio:.1f}x)" for speed, ratio in zip(ours, ratios, strict=True))
            yield row(f"optimum-ext, {name}", *cells)
            if name == "bf16":
                verdicts = ("yes" if ratio >= LEAST_RATIO else "no" for ratio in ratios[1:])
                yield row(f"target met: {LEAST_RATIO}x", "", *verdicts)
            if "quantization" not in SETTINGS[name] and shape == "llama-8b":
                share = ours[1] * size / limit
                verdict = "yes" if share >= LEAST_SHARE else "no"
                yield row(f"of the bandwidth; target met: {LEAST_SHARE:.0%}", "", f"{share:.0%}; {verdict}", "")
    yield ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--settings", nargs="+", choices=SETTINGS, default=["bf16", "async"], help="(default: %(default)s)"
    )
    add_rounds_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"It needs a GPU, and torch {torch.__version__} finds none.")
    limit = bandwidth()
    for shape in arguments.shapes:
        for line in measure(shape, arguments.settings, arguments.rounds, limit):
            print(line, flush=True)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"- {torch.cuda.get_device_name()}, whose memory moves {limit / 1e9:,.0f} GB/s. {versions}.")


if __name__ == "__main__":
    main()
