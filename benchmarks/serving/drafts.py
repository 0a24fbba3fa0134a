"""What drafters cost when they are of no use, and what one step of a draft head takes."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from benchmarks.method import BATCH_SIZE, WARM_UP_TOKENS
from benchmarks.models import llama_config
from benchmarks.peers import Peers
from benchmarks.random_model import write_random_model
from benchmarks.serving import workloads
from benchmarks.serving.comparisons import Line, load, timed
from optimum_ext import NeuronModelForCausalLM, SamplingParams
from optimum_ext.engine.draft_policy import DraftPolicy

TOKENS, TURNS, LEAST_SHARE = 128, 4, 0.95
HIDDEN, WIDTH, KV_WIDTH, HEAD_TOKENS = 960, 2560, 320, 32_000


def write_head(folder: Path) -> Path:
    """An EAGLE-3 head for SmolLM2-360M, with random weights."""
    shapes: dict[str, tuple[int, ...]] = {
        "fc": (HIDDEN, 3 * HIDDEN),
        "lm_head": (HEAD_TOKENS, HIDDEN),
        "norm": (HIDDEN,),
    }
    block: dict[str, tuple[int, ...]] = {
        **{
            f"self_attn.{name}_proj": (size, 2 * HIDDEN)
            for name, size in (("q", HIDDEN), ("k", KV_WIDTH), ("v", KV_WIDTH))
        },
        **{"self_attn.o_proj": (HIDDEN, HIDDEN), "mlp.down_proj": (HIDDEN, WIDTH)},
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (WIDTH, HIDDEN)),
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (HIDDEN,)),
    }
    shapes |= {f"midlayer.{name}": shape for name, shape in block.items()}
    tensors = {f"{name}.weight": 0.05 * torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(tensors | {"d2t": torch.zeros(HEAD_TOKENS, dtype=torch.int64)}, folder / "model.safetensors")
    config = llama_config(1, HIDDEN, WIDTH, 15, 5) | {"draft_vocab_size": HEAD_TOKENS}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run(models: Mapping[str, NeuronModelForCausalLM], rows: int, turn: int, tokens: int = TOKENS) -> Counter[str]:
    """Each model's seconds for the same requests. They take turns a step at a time, so drift reaches all alike.

    The text is sampled, since greedy text soon repeats itself, which prompt lookup would gain from.
    """
    params, seconds = (
        SamplingParams(max_tokens=tokens, temperature=1, top_k=20, seed=turn, ignore_eos=True),
        Counter[str](),
    )
    for model, prompt in product(models.values(), workloads.passages((turn + 1) * rows)[-rows:]):
        model.engine.add_request(prompt, params)
    while running := {name: model.engine for name, model in models.items() if model.engine.has_unfinished()}:
        seconds.update({name: timed(engine.step) for name, engine in running.items()})
    return seconds


def drafts(peers: Peers) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        drafters: dict[str, dict[str, Any]] = {
            "none": {},
            "prompt lookup": {"speculation_length": workloads.LOOKUP_TOKENS},
            "an untrained head": {"draft_model": write_head(Path(scratch, "head"))},
            "an untrained model": {
                "draft_model": write_random_model(llama_config(30, 576, 1536, 9, 3), Path(scratch, "model"))
            },
        }
        for rows in (1, BATCH_SIZE):
            models = {name: load(batch_size=rows, **settings) for name, settings in drafters.items()}
            run(models, rows, TURNS, WARM_UP_TOKENS)
            seconds = sum((run(models, rows, turn) for turn in range(TURNS)), Counter[str]())
            for name in list(drafters)[1:]:
                share, stats = seconds["none"] / seconds[name], models[name].engine.stats
                measured = f"{seconds[name]:.1f} s against {seconds['none']:.1f} s; "
                measured += f"{stats.accepted_tokens} of {stats.draft_tokens} drafts right"
                yield Line(
                    f"batch {rows}, with {name}", measured, f"{share:.0%}", f"{LEAST_SHARE:.0%}", share >= LEAST_SHARE
                )
            yield head_step(models["an untrained head"], rows, seconds["none"] / TURNS / TOKENS)


def head_step(model: NeuronModelForCausalLM, rows: int, plain_step: float) -> Line:
    timeline = model.core.timeline
    timeline.events = events = list[dict[str, Any]]()
    with mock.patch.object(DraftPolicy, "choose", lambda _, most, __: dict.fromkeys(most, 1)):
        run({"head": model}, rows, 0, 32)
    seconds = median(event["dur"] for event in events if event["name"] == "draft") / 1e6
    measured = f"{seconds * 1e3:.1f} ms, and the model's {plain_step * 1e3:.1f} ms"
    return Line(f"batch {rows}, a step of the head", measured, f"{seconds / plain_step:.0%}")
