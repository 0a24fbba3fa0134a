"""Writes checkpoints with random weights, and SmolLM2's tokenizer."""

import shutil
from pathlib import Path
from typing import Any

from benchmarks.models import SMOLLM2

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def write_random_model(values: dict[str, Any], folder: Path) -> Path:
    # Late, so that --help doesn't wait for torch.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    source = SMOLLM2.checkpoint()
    config = AutoConfig.for_model(**values, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)
    return folder
