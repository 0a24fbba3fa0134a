"""The options and dtypes that the families share, against transformers, on both back ends."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints import (
    TOLERANCE,
    assert_each_row_as_if_alone,
    build,
    edit_json,
    edit_tensors,
    prompt,
)
from tests.families import LONGROPE, ORIGINAL

ROPES = {
    "base": None,
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64},
    "yarn": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128},
    "yarn-tuned": {
        "rope_type": "yarn",
        "factor": 4.0,
        ORIGINAL: 128,
        "beta_fast": 8.0,
        "beta_slow": 2.0,
        "truncate": False,
        "mscale": 2.0,
        "mscale_all_dim": 0.5,
    },
    "yarn-amplitude": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128, "attention_factor": 0.8},
}
PROMPTS = [prompt(3), prompt(41), prompt(1)]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 40}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    ],
    ids=["tied", "biases-gelu-head_dim", "sliding"],
)
def test_logits_match_transformers(model_type, options, load, tmp_path):
    reference = build(tmp_path, model_type, **options)
    edit_json(tmp_path / "config.json", drop=["layer_types"])
    assert_each_row_as_if_alone(load(tmp_path, batch_size=2, pa_block_size=5), reference, PROMPTS)


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling", "type"])
@pytest.mark.parametrize("name", ROPES)
def test_rope_scalings_match_transformers(name, spelling, load, tmp_path):
    scaling = ROPES[name]
    reference = build(tmp_path, rope_theta=500.0, rope_scaling=scaling and scaling | {"rope_theta": 500.0})
    forms = {
        "rope_parameters": {"rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": 500.0}},
        "rope_scaling": {"rope_scaling": scaling, "rope_theta": 500},
        "type": {
            "rope_scaling": scaling and {k.removeprefix("rope_"): v for k, v in scaling.items()},
            "rope_theta": 500,
        },
    }
    edit_json(tmp_path / "config.json", drop=["rope_parameters", "rope_scaling", "rope_theta"])
    edit_json(tmp_path / "config.json", **forms[spelling])
    assert_each_row_as_if_alone(load(tmp_path, sequence_length=128), reference, [prompt(70)], count=3)


@pytest.mark.parametrize("context", [33, 128])
def test_longrope_follows_each_rows_own_length(context, load, tmp_path):
    reference = build(tmp_path, rope_scaling=dict(LONGROPE))
    model = load(tmp_path, batch_size=4, sequence_length=128, max_context_length=context)
    assert_each_row_as_if_alone(model, reference, [prompt(length) for length in (20, 31, 32, 33)])


def test_a_sequence_longer_than_a_context_is_encoded_again_past_the_threshold(load, tmp_path):
    reference = build(tmp_path, rope_scaling=dict(LONGROPE))
    model = load(tmp_path, sequence_length=64, max_context_length=16)
    assert_each_row_as_if_alone(model, reference, [prompt(15)], count=20)


def test_partial_rotary_matches_transformers(load, tmp_path):
    """transformers' Llama has none, but its Phi-3 is a Llama with fused weights that does."""
    reference = build(tmp_path, "phi3", partial_rotary_factor=0.5, pad_token_id=None, rms_norm_eps=1e-6)

    def unfuse(tensors):
        for fused, parts in (("qkv", {"q": 72, "k": 24, "v": 24}), ("gate_up", {"gate": 100, "up": 100})):
            for name in [name for name in tensors if f".{fused}_proj" in name]:
                for part, tensor in zip(parts, tensors.pop(name).split(list(parts.values())), strict=True):
                    tensors[name.replace(fused, part)] = tensor.clone()

    edit_tensors(tmp_path, unfuse)
    edit_json(tmp_path / "config.json", model_type="llama")
    assert_each_row_as_if_alone(load(tmp_path), reference, PROMPTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_float32_as_transformers_is(dtype, load, llama, reference):
    ids = prompt(50)
    exact = reference(ids).logits[0]
    their_error = (AutoModelForCausalLM.from_pretrained(llama, dtype=dtype)(ids).logits[0] - exact).abs().mean()
    model = load(llama, torch_dtype=dtype)

    def force(seen, scores):
        return scores.index_fill(1, ids[:, seen.shape[1]], torch.inf)

    decoded = model.generate(
        ids[:, :1], max_new_tokens=49, logits_processor=[force], return_dict_in_generate=True, output_logits=True
    )
    assert TOLERANCE / 100 < (model(ids).logits[0] - exact).abs().mean() < 1.2 * their_error
    assert (torch.cat(decoded.logits) - exact[:-1]).abs().mean() < 1.2 * their_error


def test_key_biases_that_overflow_float16_scores_do_no_harm(load, tmp_path):
    reference = build(tmp_path, "qwen2")
    for layer in reference.model.layers:  # in the slowest-turning pair, where it shifts all of a query's scores alike
        layer.self_attn.q_proj.bias[5::12] = layer.self_attn.k_proj.bias[5::12] = 600
    reference.save_pretrained(tmp_path)
    ids = prompt(20)
    logits = load(tmp_path, torch_dtype="float16")(ids).logits
    assert logits.isfinite().all()
    assert torch.cosine_similarity(logits, reference(ids).logits, dim=-1).median() > 0.95
