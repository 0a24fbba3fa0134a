"""Measures what digests and decryption add to loading, and what embedding_on_disk and close() give back."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.cpu import cpu_model
from benchmarks.models import SMOLLM2
from benchmarks.processes import progress, run
from benchmarks.serving.comparisons import Line, greedy, print_lines, timed
from optimum_ext import NeuronModelForCausalLM
from optimum_ext.artifact.manifest import Manifest

ROUNDS, LOADS = 7, 20
MOST_FOR_DIGESTS, MOST_FOR_DECRYPTION = 0.5, 1.5  # seconds a GB
SETTINGS: dict[str, Any] = {"target": "cpu", "require_compiled": True}
PROMPT = "The capital of France is Paris, and the capital of Italy is"


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def load_and_close(folder: Path, **options: Any) -> float:
    """Load the model, answer a prompt, and return the resident megabytes before it is closed."""
    with NeuronModelForCausalLM.from_pretrained(folder, **options) as model:
        model.engine.generate(PROMPT, greedy(32))
        return resident_megabytes()


def export(folder: Path) -> float:
    """Export SmolLM2 with its head untied, plain and encrypted. Returns the embedding table's megabytes."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2.id, dtype="bfloat16")
    source.lm_head.weight = type(table := source.lm_head.weight)(table.detach().clone())
    source.config.tie_word_embeddings = False
    source.save_pretrained(folder / "source")
    AutoTokenizer.from_pretrained(SMOLLM2.id).save_pretrained(folder / "source")
    (folder / "key").write_bytes(os.urandom(32))
    with NeuronModelForCausalLM.from_pretrained(folder / "source", **SETTINGS) as model:
        model.save_pretrained(folder / "plain", disable_validation=True)
        model.save_pretrained(folder / "encrypted", disable_validation=True, key_file=folder / "key")
    return table.nbytes / 1e6


def loading(folder: Path) -> Iterator[Line]:
    def load(name: str, **options: Any) -> None:
        NeuronModelForCausalLM.from_pretrained(folder / name, **options)

    def unchecked() -> None:
        """Load without computing the files' digests or the tensors'."""
        with mock.patch.object(Manifest, "matches"), mock.patch("optimum_ext.runner.weights.digest_tensor", id):
            load("plain")

    sides = unchecked, partial(load, "plain"), partial(load, "encrypted", key_file=folder / "key")
    bare, plain, encrypted = map(median, zip(*([timed(side) for side in sides] for _ in range(ROUNDS)), strict=True))
    size = sum(path.stat().st_size for path in (folder / "plain/weights").iterdir()) / 1e9
    for name, ours, theirs, most in (
        ("digests", plain, bare, MOST_FOR_DIGESTS),
        ("decryption", encrypted, plain, MOST_FOR_DECRYPTION),
    ):
        measured, added = f"{ours:.2f} s against {theirs:.2f} s, for {size:.2f} GB", (ours - theirs) / size
        yield Line(
            f"loading with {name} and without", measured, f"{added:.2f} s a GB", f"at most {most}", added <= most
        )


def memory(folder: Path, table: float) -> Iterator[Line]:
    def probe(loads: int, **options: Any) -> list[list[float]]:
        return json.loads(
            run(sys.executable, "-m", __spec__.name, "--probe", json.dumps([str(folder), loads, options]))
        )

    rounds, ((on_disk, _),) = probe(LOADS), probe(1, embedding_on_disk=True)
    (held, first), saved = rounds[0], rounds[0][0] - on_disk
    measured = f"{on_disk:,.0f} MB against {held:,.0f}, with a table of {table:.0f}"
    yield Line(
        "memory with embedding_on_disk", measured, f"{saved / table:.2f} of the table", "1", saved > 0.95 * table
    )
    second, last = rounds[1][1], rounds[-1][1]
    measured = f"{first:,.0f} MB after the first, {second:,.0f} after the second and {last:,.0f} after the last"
    yield Line(f"{LOADS} loads and closes", measured, f"{last / first - 1:+.1%}", "flat", last < 1.02 * first)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.artifacts", description=__doc__)
    parser.add_argument("--probe", type=json.loads, help=argparse.SUPPRESS)
    if probe := parser.parse_args().probe:  # in a process that has done nothing else
        place, loads, options = probe
        print(
            json.dumps([[load_and_close(Path(place, "plain"), **options), resident_megabytes()] for _ in range(loads)])
        )
        return
    with tempfile.TemporaryDirectory() as scratch:
        progress("Exporting")
        table = export(folder := Path(scratch))
        print_lines([*loading(folder), *memory(folder, table)], "artifacts")
    print(f"\n- {SMOLLM2.id} in bf16 with its head untied, from the system's file cache, on {cpu_model()}.")


if __name__ == "__main__":
    main()
