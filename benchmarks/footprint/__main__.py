"""Measures export time, start-up time and memory beside their bounds, and prints a table."""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from benchmarks.cpu import cpu_model
from benchmarks.method import MODEL_ID, NEW_TOKENS, PARAMETERS, PROMPT_TOKENS, SEQUENCE_LENGTH
from benchmarks.processes import progress, run
from benchmarks.report import row

BATCH_SIZE, PAGE_SIZE = 4, 32
KV_BYTES_A_TOKEN = 32 * 2 * 5 * 64 * 2  # layers, keys and values, heads, head size, bf16
PROMPT_LENGTHS = (1024, 2048, 4096)


def probe(*arguments: object) -> Any:
    progress(f"probing {arguments[0]}")
    return json.loads(run(sys.executable, "-m", "benchmarks.footprint.probes", *arguments))


def export(checkpoint: Path, artifact: Path) -> tuple[float, int]:
    """The whole command's seconds, and how many things it compiled."""
    progress(f"exporting {artifact.name}")
    flags = ("--batch_size", BATCH_SIZE, "--sequence_length", SEQUENCE_LENGTH, "--json")
    started = time.perf_counter()
    report = json.loads(run(sys.executable, "-m", "optimum_ext", "export", "-m", checkpoint, *flags, artifact))
    return time.perf_counter() - started, len(report["compiled"])


def fine_tune(checkpoint: Path, folder: Path) -> Path:
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(checkpoint / "model.safetensors")
    save_file({name: tensor * 1.01 for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def measure(checkpoint: Path, folder: Path) -> list[tuple[str, ...]]:
    os.environ["OPTIMUM_EXT_CACHE"] = str(folder / "cache")
    artifact = folder / "first"
    first_seconds, first_built = export(checkpoint, artifact)
    other_seconds, other_built = export(fine_tune(checkpoint, folder / "fine-tune"), folder / "second")
    ours, peer = (
        probe("start", "optimum-ext", artifact, BATCH_SIZE),
        probe("start", "transformers", checkpoint, BATCH_SIZE),
    )
    bound = 1.2 * 2 * PARAMETERS + BATCH_SIZE * (PROMPT_TOKENS + NEW_TOKENS) * KV_BYTES_A_TOKEN + 700e6
    pool = probe("pool", artifact, BATCH_SIZE * SEQUENCE_LENGTH // PAGE_SIZE)

    def beside_peer(key: str, unit: str, scale: float, digits: int) -> str:
        return f"{ours[key] / scale:,.{digits}f} {unit}, {ours[key] / peer[key]:.2f} times transformers'"

    rows: list[tuple[str, ...]] = [
        ("first export, with an empty cache", f"{first_seconds:.0f} s, {first_built} builds", "120 s"),
        ("another checkpoint with the same config", f"{other_seconds:.0f} s, {other_built} builds", "0 builds"),
        ("from the artifact to the first token, after the imports", beside_peer("seconds", "s", 1, 2), "3 s"),
        ("peak memory of loading and generating", beside_peer("peak", "MB", 1e6, 0), f"{bound / 1e6:,.0f} MB"),
        ("a decode step with ten times the KV pool", f"{pool:.2f} times as long", "the same"),
    ]
    lengths = " / ".join(f"{length:,}" for length in PROMPT_LENGTHS)
    for backend in ("cpu", "eager"):
        added = " / ".join(f"{probe('prompt', artifact, backend, length) / 1e6:,.0f}" for length in PROMPT_LENGTHS)
        rows.append((f"memory that a prompt of {lengths} tokens adds, {backend}", f"{added} MB", "linear"))
    return rows


def main() -> None:
    checkpoint = Path(snapshot_download(MODEL_ID, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(checkpoint, Path(folder))
    print(row("", "measured", "bound"), "|---|---|---|", *(row(*cells) for cells in rows), sep="\n")
    print(f"\n- {MODEL_ID} in bf16, on {os.cpu_count()} cores of {cpu_model()}.")


if __name__ == "__main__":
    main()
