"""Measurements that each need a process of their own. Usage: probes NAME MODEL ARGUMENTS... Prints one JSON value."""

import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.method import NEW_TOKENS, PROMPT_TOKENS
from benchmarks.models import MODELS, Model

POOL_ROUNDS, POOL_STEPS = 20, 8
LONG_CONTEXT, SHORT_PROMPT = 131_072, 32


def peak_bytes() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def generate(model: Any, tokens: range, rows: int, length: int, new_tokens: int) -> None:
    ids = torch.randint(tokens.start, tokens.stop, (rows, length))
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, min_new_tokens=new_tokens)


def start(spec: Model, engine: str, folder: str, rows: str) -> dict[str, float]:
    """Seconds from the end of the imports to the first token, and the peak memory of going on to generate."""
    loader: Any
    if engine == "transformers":
        import transformers

        # By name: the Auto class would import the architecture on the clock.
        loader = getattr(transformers, spec.architecture)
    else:
        from optimum_ext import NeuronModelForCausalLM as loader

    started = time.perf_counter()
    model = loader.from_pretrained(folder, dtype=torch.bfloat16)
    generate(model, spec.ordinary_tokens, 1, PROMPT_TOKENS, 1)
    seconds = time.perf_counter() - started
    generate(model, spec.ordinary_tokens, int(rows), PROMPT_TOKENS, NEW_TOKENS)
    return {"seconds": seconds, "peak": peak_bytes()}


def weights(spec: Model, folder: str) -> int:
    """The bytes that the loaded weights hold."""
    from optimum_ext import NeuronModelForCausalLM
    from optimum_ext.runner.weights import PlacedWeights

    placed = NeuronModelForCausalLM.from_pretrained(folder).loaded_model().weights
    assert isinstance(placed, PlacedWeights)
    return placed.nbytes


def pool(spec: Model, folder: str, pages: str) -> float:
    """A decode step's time with ten times the pages, over its time with that many. The two take turns."""
    from optimum_ext import NeuronModelForCausalLM, SamplingParams

    models = [NeuronModelForCausalLM.from_pretrained(folder, pa_num_blocks=int(pages) * times) for times in (1, 10)]
    for model in models:
        model.engine.add_request([spec.ordinary_tokens.start] * PROMPT_TOKENS, SamplingParams(ignore_eos=True))
        model.engine.step()

    def seconds(model: NeuronModelForCausalLM) -> float:
        started = time.perf_counter()
        for _ in range(POOL_STEPS):
            model.engine.step()
        return time.perf_counter() - started

    return median(seconds(models[1]) / seconds(models[0]) for _ in range(POOL_ROUNDS))


def context(spec: Model, folder: str) -> float:
    """A short request's time at the default length of a model with a long context, over its time at 4,096, by turns."""
    from optimum_ext import NeuronModelForCausalLM

    longer = {"max_position_embeddings": LONG_CONTEXT}
    models = [
        NeuronModelForCausalLM.from_pretrained(folder, config_overrides=longer, sequence_length=length)
        for length in (None, 4096)
    ]

    def seconds(model: NeuronModelForCausalLM) -> float:
        started = time.perf_counter()
        generate(model, spec.ordinary_tokens, 1, SHORT_PROMPT, POOL_STEPS)
        return time.perf_counter() - started

    return median(seconds(models[0]) / seconds(models[1]) for _ in range(POOL_ROUNDS))


def prompt(spec: Model, folder: str, backend: str, length: str) -> int:
    """What a prompt adds to the peak memory of a model that has already run."""
    from optimum_ext import NeuronModelForCausalLM

    settings = {"batch_size": 1, "sequence_length": int(length) + 1, "enforce_eager": backend == "eager"}
    model = NeuronModelForCausalLM.from_pretrained(folder, **settings)  # type: ignore[arg-type]
    generate(model, spec.ordinary_tokens, 1, 1, 1)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    before = peak_bytes()
    generate(model, spec.ordinary_tokens, 1, int(length), 1)
    return peak_bytes() - before


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](MODELS[sys.argv[2]], *sys.argv[3:])))
