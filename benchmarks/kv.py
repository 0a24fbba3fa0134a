"""Measures the KL divergence of int8 KV under bf16 weights, with dynamic and static scales, and prints a table."""

import argparse
import difflib
import inspect
import sys
import tempfile
from pathlib import Path

from benchmarks.entries import prepare
from benchmarks.formats import BF16, OURS
from benchmarks.job import Setting
from benchmarks.models import SMOLLM2
from benchmarks.peers import add_cache_option
from benchmarks.processes import progress, run
from benchmarks.quality import Reference
from benchmarks.recording import marked, record
from benchmarks.report import row

MAX_KL = 0.003
CALIBRATION_CHARACTERS = 16_000


def calibrate(folder: Path) -> Path:
    """Make KV scales from difflib's source. The later `pydoc_data.topics` would repeat parts of the scored text."""
    progress("calibrating")
    text, scales = folder / "calibration.txt", folder / "scales"
    text.write_text(inspect.getsource(difflib)[:CALIBRATION_CHARACTERS], encoding="utf-8")
    run(sys.executable, "-m", "optimum_ext", "calibrate", "-m", SMOLLM2.id, "--input_file", text, scales)
    return scales


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kv", description=__doc__)
    add_cache_option(parser)
    cache = parser.parse_args().cache_dir
    reference = Reference(SMOLLM2, cache)

    def line(name: str, setting: Setting, bound: float | None = MAX_KL) -> str:
        _, quality = prepare(OURS, BF16.ours(SMOLLM2) | setting, SMOLLM2, cache).visit("none", reference)
        assert quality is not None
        kl = quality.kl
        progress(f"{name}: KL {kl:.5f}")
        record("kv", {"KV": name}, {"KL": marked(f"{kl:.4f}", bound is None or kl <= bound)})
        return row(name, f"{kl:.5f}", *(("", "") if bound is None else (f"{bound}", "yes" if kl <= bound else "no")))

    lines = [line("bf16", {}, None), line("int8, dynamic scales", {"kv_cache_dtype": "int8"})]
    with tempfile.TemporaryDirectory() as folder:
        scales = calibrate(Path(folder))
        lines.append(line("int8, static scales", {"kv_cache_dtype": "int8", "kv_scale_dir": str(scales)}))
    print(row("KV", "KL", "bound", "met"), "|---|--:|--:|---|", *lines, sep="\n")
    print(f"\n- {SMOLLM2.id} in bf16. Static scales are from {CALIBRATION_CHARACTERS:,} characters of difflib.py.")


if __name__ == "__main__":
    main()
