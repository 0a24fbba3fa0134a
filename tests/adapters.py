"""LoRA adapters of several ranks and targets on one base, with PEFT as the reference for each."""

import copy
import re

import peft
import torch

from tests.checkpoints import TOLERANCE, pad, prompt, reference_steps
from tests.families import build_family

SLOTS = {"max_loras": 3, "max_lora_rank": 8}
NAMES = ["wide", "__base__", "narrow", "uneven", "wide"]
PROMPTS = [prompt(length, seed) for seed, length in enumerate((9, 5, 14, 1, 3))]


def build_adapters(folder, family="llama", base=None, **options):
    """Save a base in `folder`/base and three adapters beside it. Returns a model of transformers' or PEFT's by name."""
    base = base or build_family(folder / "base", family, **options)
    kinds = torch.nn.Linear, peft.tuners.lora.layer.Conv1D
    layers = [name for name, module in base.named_modules() if type(module) in kinds]
    only_merged = r"lm_head|embed_out|router|\.gate$|kv_b_proj|(mixer|mamba).out_proj|per_layer_model"
    layers = [name for name in layers if not re.search(only_merged, name)]
    configs = {
        "wide": {"r": 8, "target_modules": layers},
        "narrow": {"r": 1, "target_modules": layers[1::3]},
        "uneven": {"r": 5, "target_modules": layers[::2], "use_rslora": True, "rank_pattern": {layers[0]: 3}},
    }
    references = {"__base__": base}
    for seed, (name, config) in enumerate(configs.items()):
        tuned = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(lora_alpha=3, **config)).eval()
        generator = torch.Generator().manual_seed(seed)
        for parameter in (parameter for parameter in tuned.parameters() if parameter.requires_grad):
            parameter.data.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
        tuned.save_pretrained(folder / name)
        references[name] = tuned.requires_grad_(False)
    return references


def with_adapters(model, folder):
    for name in ("wide", "narrow", "uneven"):
        model.load_adapter(folder / name, adapter_name=name)
    return model


def assert_each_row_has_its_adapter(model, references, count=3, atol=TOLERANCE):
    inputs = pad(PROMPTS, "left") | {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 1}
    free = model.generate(**inputs, adapter_names=NAMES)
    logits = model.generate(**inputs, adapter_names=NAMES, return_dict_in_generate=True, output_logits=True).logits
    for row, (name, ids) in enumerate(zip(NAMES, PROMPTS, strict=True)):
        tokens, expected = reference_steps(references[name], ids, count)
        assert free[row, -count:].tolist() == tokens
        torch.testing.assert_close(torch.stack(logits)[:, row].cpu(), expected, atol=atol, rtol=0)
