"""Measures the size, KL and perplexity of 4-bit weights, beside llama.cpp's, and prints a table."""

import argparse
import difflib
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.formats import OURS
from benchmarks.job import Setting
from benchmarks.models import GPT2, GRANITE_MOE, SMOLLM2, Model, add_model_option
from benchmarks.peers import Peers, add_cache_option
from benchmarks.recording import record
from benchmarks.report import row

MODELS = {model.name: model for model in (SMOLLM2, GRANITE_MOE, GPT2)}
GGUFS = ("Q4_0", "IQ4_XS", "Q4_K_M")
CALIBRATION_CHARACTERS = 32_000  # of difflib.py, which shares nothing with the text that is scored


def measure(model: Model, cache: Path, text: Path) -> Iterator[str]:
    # Late, so that --help doesn't wait for torch.
    from benchmarks.entries import prepare
    from benchmarks.quality import Quality, Reference
    from optimum_ext.plan.resolve import make_plan

    kls: dict[str, str] = {}

    def line(name: str, size: int, quality: Quality | None) -> str:
        assert quality is not None
        share = size / (2 * model.parameters)
        megabytes, kl, perplexity = f"{size / 1e6:,.0f}", f"{quality.kl:.3f}", f"{quality.perplexity:.2f}"
        kls[name] = kl
        if model is SMOLLM2:
            record("four_bits", {"weights": name}, {"MB": megabytes, "KL": kl, "perplexity": perplexity})
        return row(name, megabytes, f"{share:.3f}", kl, perplexity)

    reference = Reference(model, cache)
    yield from (row(model.id, "MB", "of bf16's", "KL", "perplexity"), "|---|--:|--:|--:|--:|")
    yield line("transformers, float32", 4 * model.parameters, reference.quality_of(reference.log_probs))
    ours: dict[str, Setting] = {
        "int4": {},
        "int4, with calibration_file": {"calibration_file": str(text)},
        "int4, with quantization_group_size=32": {"quantization_group_size": 32},
    }
    for name, changes in ours.items():
        setting = {"torch_dtype": "bfloat16", "quantization": "int4", "sequence_length": 1024} | changes
        _, quality = prepare(OURS, setting, model, cache).visit("none", reference)
        yield line(name, make_plan(model.id, setting).weight_bytes, quality)
    if model is not SMOLLM2:
        record("four_bits_kl", {"KL of": model.name}, {name: kls[name] for name in ours})
    for weights in GGUFS if model is SMOLLM2 else ():
        _, quality = prepare("llama.cpp", {"weights": weights, "flash": "on"}, model, cache).visit("none", reference)
        yield line(f"llama.cpp, {weights}", Peers(cache).gguf_model(model, weights).stat().st_size, quality)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.four_bits", description=__doc__)
    add_model_option(parser, MODELS)
    add_cache_option(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "difflib.txt")).write_text(inspect.getsource(difflib)[:CALIBRATION_CHARACTERS])
        for line in measure(MODELS[arguments.model], arguments.cache_dir, text):
            print(line, flush=True)


if __name__ == "__main__":
    main()
