"""Measures export time, start-up time and memory beside their bounds, and prints a table."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.cpu import cpu_model
from benchmarks.footprint.commands import BATCH_SIZE, export, probe
from benchmarks.method import NEW_TOKENS, PROMPT_TOKENS, SEQUENCE_LENGTH
from benchmarks.models import MODELS, SMOLLM2, Model, add_model_option
from benchmarks.report import row

PAGE_SIZE, BF16_BYTES = 32, 2
PROMPT_LENGTHS = (1024, 2048, 4096)


def fine_tune(checkpoint: Path, folder: Path) -> Path:
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(checkpoint / "model.safetensors")
    save_file({name: tensor * 1.01 for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def memory_bound(model: Model) -> float:
    kv_values = BATCH_SIZE * (PROMPT_TOKENS + NEW_TOKENS) * model.kv_values_a_token
    return (1.2 * model.parameters + kv_values) * BF16_BYTES + 700e6


def measure(model: Model, folder: Path) -> list[tuple[str, ...]]:
    os.environ["OPTIMUM_EXT_CACHE"] = str(folder / "cache")
    checkpoint, artifact = model.checkpoint(), folder / "first"
    first_seconds, first_built, _ = export(checkpoint, artifact)
    ours = probe("start", model, "optimum-ext", artifact, BATCH_SIZE)
    peer = probe("start", model, "transformers", checkpoint, BATCH_SIZE)

    def beside_peer(key: str, unit: str, scale: float, digits: int) -> str:
        return f"{ours[key] / scale:,.{digits}f} {unit}, {ours[key] / peer[key]:.2f} times transformers'"

    first = ("first export, with an empty cache", f"{first_seconds:.0f} s, {first_built} builds")
    start = ("from the artifact to the first token, after the imports", beside_peer("seconds", "s", 1, 2))
    peak = ("peak memory of loading and generating", beside_peer("peak", "MB", 1e6, 0))
    bound = f"{memory_bound(model) / 1e6:,.0f} MB"
    # Only the memory bound scales with the model. The others are set for SmolLM2.
    if model is not SMOLLM2:
        return [(*first, ""), (*start, ""), (*peak, bound)]

    other_seconds, other_built, _ = export(fine_tune(checkpoint, folder / "fine-tune"), folder / "second")
    pool = probe("pool", model, artifact, BATCH_SIZE * SEQUENCE_LENGTH // PAGE_SIZE)
    context = probe("context", model, checkpoint)
    rows: list[tuple[str, ...]] = [
        (*first, "120 s"),
        ("another checkpoint with the same config", f"{other_seconds:.0f} s, {other_built} builds", "0 builds"),
        (*start, "3 s"),
        (*peak, bound),
        ("a decode step with ten times the KV pool", f"{pool:.2f} times as long", "the same"),
        ("a short request with 131,072 positions, against 4,096", f"{context:.2f} times as long", "the same"),
    ]
    lengths = " / ".join(f"{length:,}" for length in PROMPT_LENGTHS)
    for backend in ("cpu", "eager"):
        added = " / ".join(
            f"{probe('prompt', model, artifact, backend, length) / 1e6:,.0f}" for length in PROMPT_LENGTHS
        )
        rows.append((f"memory that a prompt of {lengths} tokens adds, {backend}", f"{added} MB", "linear"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    add_model_option(parser, [name for name, model in MODELS.items() if not model.random_config])
    model = MODELS[parser.parse_args().model]
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(model, Path(folder))
    print(row("", "measured", "bound"), "|---|---|---|", *(row(*cells) for cells in rows), sep="\n")
    print(f"\n- {model.id} in bf16, on {os.cpu_count()} cores of {cpu_model()}.")


if __name__ == "__main__":
    main()
