"""Times one engine on a checkpoint, in this process. Each speed is added to a file as soon as it is known."""

import json
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from benchmarks.engines.generate_api import greedy
from benchmarks.method import (
    DECODE_STEPS,
    NEW_TOKENS,
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    SEQUENCE_LENGTH,
    Generate,
    Rows,
    check_new_tokens,
)

BATCH_SIZE = 32
WORKLOADS = DECODE, BATCH, PREFILL = "decode", f"batch {BATCH_SIZE}", "prefill"
_TOKENS = range(100, 40_000)
_WARM_UP_RUNS = 2  # torch.compile records its CUDA graphs only after a first run


def _through_generate(model: Any, **options: Any) -> Generate:
    def generate(prompts: Rows, new_tokens: int) -> None:
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        output = greedy(model, torch.tensor(prompts, device=model.device), pad_token_id=0, **lengths, **options).cpu()
        check_new_tokens([output.shape[1] - len(prompts[0])], new_tokens)

    return generate


def _optimum_ext(folder: str, device: str, **settings: Any) -> Generate:
    from optimum_ext import NeuronModelForCausalLM

    settings |= {"batch_size": BATCH_SIZE, "sequence_length": SEQUENCE_LENGTH, "torch_dtype": "bfloat16"}
    return _through_generate(
        NeuronModelForCausalLM.from_pretrained(folder, target=device, require_compiled=True, **settings)
    )


def _transformers(folder: str, device: str, **options: Any) -> Generate:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return _through_generate(model.to(device), **options)


def _vllm(folder: str, device: str) -> Generate:
    vllm = import_module("vllm")
    shapes = {"max_model_len": SEQUENCE_LENGTH, "max_num_seqs": BATCH_SIZE}
    engine = vllm.LLM(folder, skip_tokenizer_init=True, dtype="bfloat16", enable_prefix_caching=False, **shapes)

    def generate(prompts: Rows, new_tokens: int) -> None:
        params = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        check_new_tokens((len(output.outputs[0].token_ids) for output in outputs), new_tokens)

    return generate


SETTINGS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "async": {"async_mode": True},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
}
PEERS: dict[str, Callable[[str, str], Generate]] = {
    "transformers": _transformers,
    "vllm": _vllm,
    # With a static cache, generate compiles the decode step and replays it as a CUDA graph.
    "transformers-compiled": partial(_transformers, cache_implementation="static"),
}
ENGINES: dict[str, Callable[[str, str], Generate]] = {
    **{name: partial(_optimum_ext, **settings) for name, settings in SETTINGS.items()},
    **PEERS,
}


def installed_peers() -> list[str]:
    return [name for name in PEERS if find_spec(name.partition("-")[0])]


def speeds(generate: Generate, rounds: int) -> Iterator[tuple[str, float]]:
    """Each workload's tokens a second, from the best of its rounds. Decode comes first, in case time runs out."""

    def seconds(rows: int, prompt_tokens: int, new_tokens: int) -> float:
        times = []
        for _ in range(_WARM_UP_RUNS + rounds):
            prompts, start = [random.choices(_TOKENS, k=prompt_tokens) for _ in range(rows)], perf_counter()
            generate(prompts, new_tokens)  # which waits for the GPU, since it reads the tokens
            times.append(perf_counter() - start)
        return min(times[_WARM_UP_RUNS:])

    for workload, rows in ((DECODE, 1), (BATCH, BATCH_SIZE)):
        last, first = (seconds(rows, PROMPT_TOKENS, new_tokens) for new_tokens in (NEW_TOKENS, 1))
        yield workload, rows * DECODE_STEPS / (last - first)
    yield PREFILL, PREFILL_TOKENS / seconds(1, PREFILL_TOKENS, 1)


def main(name: str, folder: str, device: str, rounds: str, results: str) -> None:
    for measured in speeds(ENGINES[name](folder, device), int(rounds)):
        with Path(results).open("a") as file:
            print(json.dumps(measured), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
