"""Models of published shapes with random weights, so that nothing is downloaded. Values have no bearing on speed."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

SHAPES: dict[str, dict[str, Any]] = {
    "smollm2-360m": {
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "vocab_size": 49_152,
        "tie_word_embeddings": True,
    },
    "llama-8b": {
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "tie_word_embeddings": False,
    },
}


def build(shape: str) -> Any:
    """Build a transformers model of this shape on the GPU."""
    config = LlamaConfig(num_hidden_layers=32, max_position_embeddings=8192, **SHAPES[shape])
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(model: Any, folder: Path) -> None:
    """Write a checkpoint a tensor at a time, so that the host needn't hold the model."""
    model.config.save_pretrained(folder)
    files = {name: f"{index}.safetensors" for index, (name, _) in enumerate(model.named_parameters())}
    for name, weight in model.named_parameters():
        save_file({name: weight.detach().cpu()}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def bytes_read(model: Any) -> int:
    """The bytes that a decode step reads: all weights but an embedding that isn't the head too."""
    table = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return sum(weight.nbytes for weight in model.parameters()) - table
