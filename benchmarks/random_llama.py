"""Writes checkpoints of a Llama with random weights, and SmolLM2's vocabulary."""

import shutil
from pathlib import Path

from benchmarks.models import SMOLLM2, Shape

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def write_random_llama(shape: Shape, folder: Path) -> Path:
    # Late, so that --help doesn't wait for torch.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    source = SMOLLM2.checkpoint()
    config = AutoConfig.from_pretrained(source)
    config.update(shape._asdict() | {"head_dim": shape.hidden_size // shape.num_attention_heads})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)
    return folder
