"""Measures the size of quantized weights and the memory of exporting them beside their bounds, and prints a table."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

from benchmarks.footprint.commands import export, probe
from benchmarks.models import SMOLLM2
from benchmarks.report import row

MAX_SHARES = {"int8": 0.55, "int4": 0.36}


class Sizes(NamedTuple):
    disk: int
    memory: int
    export_peak: int


def measure(quantization: str | None) -> Sizes:
    options = ("--disable_validation", "--overwrite", *(("--quantization", quantization) if quantization else ()))
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder, quantization or "bf16")
        done = export(SMOLLM2.checkpoint(), artifact, *options)
        if done.builds:  # the compiler's memory doesn't grow with the weights, and isn't what the bound is about
            done = export(SMOLLM2.checkpoint(), artifact, *options)
        disk = sum(file.stat().st_size for file in (artifact / "weights").iterdir())
        return Sizes(disk, probe("weights", SMOLLM2, artifact), done.peak_bytes)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def rows(name: str, sizes: Sizes, bf16: Sizes, peak_bound: float) -> Iterator[str]:
    most = MAX_SHARES[name]
    for place, size, whole in (("on disk", sizes.disk, bf16.disk), ("in memory", sizes.memory, bf16.memory)):
        measured = f"{megabytes(size)}, {size / whole:.3f} of bf16's {megabytes(whole)}"
        yield row(f"{name} weights {place}", measured, f"{most}", "yes" if size <= most * whole else "no")
    met = "yes" if sizes.export_peak <= peak_bound else "no"
    yield row(f"peak memory of exporting to {name}", megabytes(sizes.export_peak), megabytes(peak_bound), met)


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.footprint.quantized", description=__doc__).parse_args()
    largest = max(tensor.nbytes for tensor in load_file(SMOLLM2.checkpoint() / "model.safetensors").values())
    bf16 = measure(None)
    lines = [line for name in MAX_SHARES for line in rows(name, measure(name), bf16, 4 * largest + 1e9)]
    print(row("", "measured", "bound", "met"), "|---|---|---|---|", *lines, sep="\n")
    print(f"\n- {SMOLLM2.id}. An export's bound is 4 times the largest tensor's {megabytes(largest)}, plus 1 GB.")
    print(f"- Exports have a warm compile cache and no validation. In bf16 one peaks at {megabytes(bf16.export_peak)}.")


if __name__ == "__main__":
    main()
