"""Tiny random checkpoints, built by transformers, which is also the reference for what they compute."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from optimum_ext import NeuronModelForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 2e-3
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
VOCABULARY, BOS, EOS = 259, 0, 1

# No size is a multiple of a vector's width.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"


def build(folder, model_type="llama", seed=0, tokenizer=False, save=None, **options):
    """Save a model with every norm and bias random, and weights large enough that attention isn't uniform."""
    rope, original = options.get("rope_scaling") or {}, "original_max_position_embeddings"
    if IS_TRANSFORMERS_4 and rope.get("rope_type") == "longrope":  # it looks for this only at the top
        options = {original: rope[original]} | options
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type} to compare with")
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(SIZES | options))).eval()
    randomize(model, seed)
    model.save_pretrained(folder, **(save or {}))
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return model.requires_grad_(False)


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    learned = [(name, buffer) for name, buffer in model.named_buffers() if re.search("e_score|layer_scalar", name)]
    for name, tensor in (*model.named_parameters(), *learned):
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):  # from a state that lasts a token or two to one that lasts a hundred
            tensor.data.copy_(-3 + 1.5 * noise)
        elif name.endswith("sinks"):
            tensor.data.copy_(3 + 2 * noise)
        else:
            tensor.data.copy_(1 + 0.3 * noise if re.search("norm|ln_|scale$|layer_scalar", name) else 0.2 * noise)


def byte_tokenizer():
    symbols = ["<s>", "</s>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **specials)


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in values.items() if name not in drop}))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def prompt(length, seed=0):
    """[1, length], with no special token."""
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed * 1000 + length))


def pad(prompts, side):
    """Keywords for `generate`, padded with EOS."""
    width = max(ids.shape[1] for ids in prompts)

    def padded(row, value):
        gap = width - row.shape[1]
        return torch.nn.functional.pad(row, (gap, 0) if side == "left" else (0, gap), value=value)

    return {
        "input_ids": torch.cat([padded(ids, EOS) for ids in prompts]),
        "attention_mask": torch.cat([padded(torch.ones_like(ids), 0) for ids in prompts]),
    }


def reference_steps(reference, ids, count):
    """Greedy tokens and each step's logits, each from an uncached forward of the whole sequence."""
    logits = []
    for _ in range(count):
        logits.append(reference(ids, use_cache=False).logits[0, -1])
        ids = torch.cat((ids, logits[-1].argmax().view(1, 1)), dim=1)
    return ids[0, -count:].tolist(), torch.stack(logits)


def eager(name, **settings):
    return NeuronModelForCausalLM.from_pretrained(
        name, target="cpu", enforce_eager=True, sequence_length=32, **settings
    )


def assert_same_logits(model, reference):
    torch.testing.assert_close(model(prompt(9)).logits, reference(prompt(9)).logits, atol=TOLERANCE, rtol=0)


def assert_each_row_as_if_alone(model, reference, prompts, count=6, side="left"):
    """Both ways that `generate` runs: freely, and in step for a caller who wants the logits."""
    inputs = pad(prompts, side) | {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": EOS}
    free = model.generate(**inputs)
    in_step = model.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    assert torch.equal(free, in_step.sequences)
    assert torch.equal(free[:, :-count], inputs["input_ids"])
    for row, ids in enumerate(prompts):
        tokens, logits = reference_steps(reference, ids, count)
        assert free[row, -count:].tolist() == tokens
        torch.testing.assert_close(torch.stack(in_step.logits)[:, row], logits, atol=TOLERANCE, rtol=0)
