"""An artifact's weights, read by docs/artifact.md alone, and transformers on them."""

import json

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_ext.export.writing import Output, write_artifact
from optimum_ext.plan.resolve import make_plan
from optimum_ext.plan.tensors import CheckedTensors

FORMATS = {
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "int4 in odd groups": {"quantization": "int4", "quantization_group_size": 7},
}
MIXED = {"quantization": "int8", "expert_quantization": "int4"}


def export(checkpoint, folder, **settings):
    """With no graphs, and for any back end."""
    plan = make_plan(checkpoint, {"target": "cpu", **settings})
    write_artifact(plan, Output(folder), CheckedTensors(plan).read, plan.source.small_files, {})
    return folder


def stored_weights(folder):
    tensors = {name: each for path in (folder / "weights").iterdir() for name, each in load_file(path).items()}
    for entry in json.loads((folder / "manifest.json").read_text())["quantized"]:
        k = torch.arange(entry["depth"])
        for name in entry["tensors"]:
            codes, group = tensors.pop(f"{name}.codes"), k // entry["group"]
            if entry["kind"] == "fp8":
                values = codes.view(torch.float8_e4m3fn).float()
            elif entry["kind"] == "int8":
                values = codes.float() - 128
            else:
                values = (codes[:, k // 2] >> 4 * (k % 2) & 15).float() - tensors.pop(f"{name}.zeros")[:, group]
            tensors[name] = values * tensors.pop(f"{name}.scales")[:, group].float()
    return tensors


def in_transformers(folder):
    """For a family whose checkpoints have Llama's names."""
    config, state = AutoConfig.from_pretrained(folder), stored_weights(folder)
    kind = AutoModelForCausalLM._model_mapping[type(config)]
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32).requires_grad_(False)


def mean_kl(expected, actual):
    return (expected.softmax(-1) * (expected.log_softmax(-1) - actual.log_softmax(-1))).sum(-1).mean().item()
