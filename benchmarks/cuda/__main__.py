"""Measures the cuda back end against the GPU's bandwidth, beside the peers that are installed, and prints tables."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.cuda.engines import DECODE, PEERS, SETTINGS, WORKLOADS, installed_peers
from benchmarks.cuda.shapes import SHAPES, build, bytes_read, save
from benchmarks.method import add_rounds_option
from benchmarks.processes import progress
from benchmarks.report import row

LEAST_SHARE = 0.85
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}


class Result(NamedTuple):
    speeds: dict[str, float]  # tokens a second, for the workloads that it finished
    problem: str | None  # why it didn't finish the others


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


def run_engine(name: str, folder: Path, rounds: int, seconds: float, device: str = "cuda") -> Result:
    """Time an engine in a new process. That and any that it has started are stopped after `seconds`."""
    results, problem = folder / f"{name}.jsonl", None
    results.write_text("")
    command = [sys.executable, "-m", "benchmarks.cuda.engines", name, str(folder), device, str(rounds), str(results)]
    with subprocess.Popen(command, stdout=sys.stderr, env=os.environ | OFFLINE, start_new_session=True) as process:
        try:
            if status := process.wait(seconds):
                problem = f"failed with status {status}"
        except subprocess.TimeoutExpired:
            problem = f"was stopped after {seconds:.0f} seconds"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return Result(dict(map(json.loads, results.read_text().splitlines())), problem)


def measure(shape: str, names: Sequence[str], rounds: int, deadline: float) -> tuple[dict[str, Result], int]:
    """Each engine's result, and the bytes of weights that a decode step reads."""
    with tempfile.TemporaryDirectory() as folder:
        progress(f"{shape}: writing random weights")
        save(model := build(shape), Path(folder))
        size, results = bytes_read(model), {}
        del model
        torch.cuda.empty_cache()
        for done, name in enumerate(names):
            progress(f"{shape}: {name}")
            # Nearly twice an equal share of what is left, since most engines need less and pass the rest on.
            seconds = 2 * max(0, deadline - time.monotonic()) / (len(names) - done + 1)
            results[name] = run_engine(name, Path(folder), rounds, seconds)
    return results, size


def table(shape: str, results: Mapping[str, Result], size: int, limit: float) -> Iterator[str]:
    """`size` is the bytes that a decode step reads in bfloat16, and `limit` the bandwidth."""
    peers = [result.speeds for name, result in results.items() if name in PEERS]
    fastest = {workload: max((speeds.get(workload, 0) for speeds in peers), default=0) for workload in WORKLOADS}
    yield row(f"{shape}, tokens/s (times the fastest peer)", *WORKLOADS, "decode's share of the bandwidth")
    yield "|---|--:|--:|--:|--:|"
    for name, (speeds, _) in results.items():
        cells = dict.fromkeys(WORKLOADS, "not measured")
        for workload, speed in speeds.items():
            is_compared = name in SETTINGS and fastest[workload]
            cells[workload] = f"{speed:,.0f}" + (f" ({speed / fastest[workload]:.2f}x)" if is_compared else "")
        has_share = DECODE in speeds and "quantization" not in SETTINGS.get(name, {})
        share = f"{speeds[DECODE] * size / limit:.0%}" if has_share else ""
        yield row(name if name in PEERS else f"optimum-ext, {name}", *cells.values(), share)
    yield ""
    yield f"- A step reads {size / 1e9:.2f} GB of weights. The target for an 8B shape is {LEAST_SHARE:.0%}."
    yield from (f"- {name} {result.problem}." for name, result in results.items() if result.problem)


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    default = "(default: %(default)s)"
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b", help=default)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["bf16", "async"], help=default)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=installed_peers(), help=default)
    parser.add_argument("--minutes", type=float, default=9, help=f"that the engines share {default}")
    add_rounds_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"It needs a GPU, and torch {torch.__version__} finds none.")
    limit, names = bandwidth(), [*arguments.settings, *arguments.peers]
    results, size = measure(arguments.shape, names, arguments.rounds, start + 60 * arguments.minutes)
    print(*table(arguments.shape, results, size, limit), sep="\n")
    packages = ["torch", "triton", "transformers", *{"vllm"}.intersection(installed_peers())]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"- {torch.cuda.get_device_name()}, whose memory moves {limit / 1e9:,.0f} GB/s. {versions}.")
    if any(results[name].problem for name in arguments.settings):
        sys.exit(1)


if __name__ == "__main__":
    main()
