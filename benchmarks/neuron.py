"""Times a model on this instance's Neuron device, beside the two bounds of `plan`, and writes a report."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.cuda.shapes import SHAPES
from benchmarks.report import row
from optimum_ext import NeuronModelForCausalLM, SamplingParams
from optimum_ext.backends.neuron.host import usable_chip
from optimum_ext.configs.target import LATER_NEURON_CHIPS

_STEPS, _ROUNDS = 32, 3


def write_random_llama(folder: Path) -> None:
    """A checkpoint in the shape of Llama 3.1 8B, written a tensor at a time."""
    config = LlamaConfig(num_hidden_layers=32, max_position_embeddings=8192, **SHAPES["llama-8b"])
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    config.save_pretrained(folder)
    files = {name: f"{index}.safetensors" for index, name in enumerate(shapes)}
    for name, shape in shapes.items():
        weight = torch.empty(shape, dtype=torch.bfloat16).normal_(len(shape) == 1, 0.01)
        save_file({name: weight}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def command(*words: str) -> str:
    done = subprocess.run([sys.executable, "-m", "optimum_ext", *words], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def measure(model: Any, prompt_tokens: int) -> dict[str, float]:
    """The best of a few rounds, under the names of `plan`'s bounds. A decode's time is that of its further tokens."""

    def seconds(rows: int, new_tokens: int) -> float:
        params, times = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True), []
        for _ in range(_ROUNDS):
            prompts = [random.choices(range(model.config.vocab_size), k=prompt_tokens) for _ in range(rows)]
            start = perf_counter()
            model.engine.generate(prompts, params)
            times.append(perf_counter() - start)
        return min(times)

    batch = model.neuron_config.batch_size
    # A batch's rows start a step apart, so both of its runs last until all are generating.
    alone, together = ((seconds(rows, rows + _STEPS) - seconds(rows, rows)) / _STEPS for rows in (1, batch))
    return {
        "first_token_seconds": seconds(1, 1),
        "seconds_between_tokens": alone,
        "tokens_per_second": batch / together,
    }


def report(model: str, settings: dict[str, Any], prompt_tokens: int) -> Iterator[str]:
    yield f"```\n{command('doctor')}```\n\nSettings: `{json.dumps(settings)}`\n"
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]
    plan = json.loads(
        command("plan", "-m", model, *flags, f"--prompt_tokens={prompt_tokens}", "--trace_programs", "--json")
    )
    start = perf_counter()
    with NeuronModelForCausalLM.from_pretrained(model, **settings) as loaded:
        yield f"Compiling and loading {len(plan['graphs'])} programs took {perf_counter() - start:,.0f} s.\n"
        measured = measure(loaded, prompt_tokens)
    yield row(f"{plan['parameters']:,} parameters", "measured", "bound from the traced programs", "ideal bound")
    yield "|---|--:|--:|--:|"
    for name, label, scale in (
        ("first_token_seconds", f"first token of {prompt_tokens:,}, ms", 1e3),
        ("seconds_between_tokens", "between tokens, alone, ms", 1e3),
        ("tokens_per_second", f"tokens/s for {settings['batch_size']} rows", 1),
    ):
        columns = measured, plan["traced_bound"], plan["bound"]
        yield row(label, *(f"{column[name] * scale:,.2f}" if column else "" for column in columns))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neuron", description=__doc__)
    parser.add_argument(
        "--model", help="by default random weights in the shape of Llama 3.1 8B, which take 16 GB of disk"
    )
    parser.add_argument("--tp_degree", type=int, help="by default one chip's cores")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--prompt_tokens", type=int, default=1024)
    parser.add_argument("--report", type=Path, default=Path("neuron-report.md"), help="the file to add to")
    arguments = parser.parse_args(words)
    chip, why = usable_chip()
    if chip is None:
        parser.error(why)
    tokens, batch = arguments.prompt_tokens, arguments.batch_size
    length = 1 << (tokens + batch + _STEPS).bit_length()
    settings = {"target": chip, "tp_degree": arguments.tp_degree or (4 if chip in LATER_NEURON_CHIPS else 2)}
    settings |= {
        "batch_size": batch,
        "sequence_length": length,
        "prefill_chunk_size": tokens,
        "torch_dtype": "bfloat16",
    }
    settings |= {"context_encoding_buckets": tokens, "token_generation_buckets": length}
    settings |= {"vocab_parallel": True, "async_mode": True}
    with tempfile.TemporaryDirectory() as folder, arguments.report.open("a") as file:
        if not arguments.model:
            write_random_llama(Path(folder))
        with warnings.catch_warnings(record=True) as caught:
            try:
                for line in report(arguments.model or folder, settings, tokens):
                    print(line, file=file, flush=True)
            except Exception:
                print(f"```\n{traceback.format_exc()}```", file=file)
                raise
            finally:
                print(*(f"\n- Warning: {each.message}" for each in caught), file=file)
    print(f"The report is in {arguments.report}.")


if __name__ == "__main__":
    main()
