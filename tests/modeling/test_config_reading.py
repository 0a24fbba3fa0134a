"""Odd and ambiguous config.json files, held to what transformers 5 loads from the same folder."""

import json
import shutil
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.backends.neuron.portability import OpRules
from optimum_ext.modeling import Hyperparameters
from optimum_ext.modeling.layers.mlp import ACTIVATIONS
from optimum_ext.modeling.registry import build_decoder
from tests.checkpoints import IS_TRANSFORMERS_4, TOLERANCE, build, edit_json, prompt
from tests.families import FAMILIES, LONGROPE, ORIGINAL

needs_transformers_5 = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="version 4 reads config.json differently")

YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
AMPLITUDES = {"short_mscale": 1.1, "long_mscale": 1.3}
ROPE_KEYS = ["rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq", ORIGINAL]


def without(section, key):
    return {name: value for name, value in section.items() if name != key}


ROPES = {
    "absent": {},
    "yarn-original-twice": {"rope_scaling": YARN, ORIGINAL: 16},
    "yarn-original-at-top": {"rope_scaling": without(YARN, ORIGINAL), ORIGINAL: 16},
    "yarn-attn_factor": {"rope_scaling": YARN | {"attn_factor": 0.87}},
    "yarn-untruncated": {"rope_scaling": YARN | {"truncate": False}},
    "yarn-nulls": {"rope_scaling": YARN | {"truncate": None, "attention_factor": None, "beta_fast": 0}},
    "llama3-original-twice": {"rope_scaling": LLAMA3, ORIGINAL: 16},
    "longrope-original-twice": {"rope_scaling": LONGROPE, ORIGINAL: 64},
    "longrope-original-inside": {"rope_scaling": LONGROPE},
    "longrope-original-at-top": {"rope_scaling": without(LONGROPE, ORIGINAL), ORIGINAL: 32},
    "theta-twice": {"rope_scaling": LINEAR | {"rope_theta": 70.0}, "rope_theta": 900.0},
    "type-twice": {"rope_scaling": YARN | {"type": "linear"}},
    "older-type": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "no-type": {"rope_scaling": {"factor": 4.0}},
    "both-sections": {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 70.0}},
    "empty-section": {"rope_scaling": {}, "rope_parameters": {"rope_type": "default", "rope_theta": 70.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "proportional": {"rope_scaling": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5}},
}
# The families that read RoPE in a way of their own. transformers refuses the cases that are left out for each.
ROPE_CASES = {
    "llama": list(ROPES),
    "gemma3_text": [name for name in ROPES if name not in ("both-sections", "empty-section")],
    "phi3": [name for name in ROPES if name.startswith("longrope")],
    "phimoe": ["yarn-original-twice", "llama3-original-twice", "longrope-original-at-top"],
}
OTHER_ROPE_CASES = {
    name: list(ROPES) for name in FAMILIES if name not in (*ROPE_CASES, "gpt2", "mpt", "nemotron_h")
} | {
    "gemma4_text": ["absent"],  # it takes only a section for each kind of layer
    # transformers 5 loses a rope_theta at the top for the sliding layers, where version 4 and we don't.
    "olmo3": [name for name in ROPE_CASES["gemma3_text"] if name != "theta-twice"],
}
# Sizes at which a family that rotates a part of each head rotates 12 values, as LONGROPE's factors need.
ROTATING_12 = {
    **{name: {"qk_rope_head_dim": 12} for name in ("deepseek_v3", "glm4_moe_lite")},
    **{name: {"head_dim": 48} for name in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")},
    "glm4_moe": {"head_dim": 24},
    "gpt_neox": {"hidden_size": 288},
    "minimax_m2": {"head_dim": 12, "rotary_dim": 12},
}


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(
        folder, target="cpu", enforce_eager=True, **({"sequence_length": 64} | settings)
    )


def assert_as_transformers_loads_it(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "config.json has")
        model = eager(folder)
    expected = AutoModelForCausalLM.from_pretrained(folder)(prompt(48)).logits
    torch.testing.assert_close(model(prompt(48)).logits, expected, atol=TOLERANCE, rtol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a copy of a family's checkpoint that rotates 12 values and has no RoPE options, with a changed config."""
    folders = {}

    def copy(model_type, destination, **changes):
        if model_type not in folders:
            folders[model_type] = tmp_path_factory.mktemp(model_type)
            options = json.loads(json.dumps(FAMILIES[model_type]))
            if "head_dim" in options or model_type == "mixtral":  # transformers' Mixtral needs it for a scaling
                options["head_dim"] = 12
            build(folders[model_type], model_type, **options | ROTATING_12.get(model_type, {}))
            edit_json(folders[model_type] / "config.json", drop=ROPE_KEYS)
        shutil.copytree(folders[model_type], destination, dirs_exist_ok=True)
        edit_json(destination / "config.json", **changes)
        return destination

    return copy


@needs_transformers_5
@pytest.mark.parametrize(
    ("model_type", "case"),
    [(model_type, case) for model_type, cases in ROPE_CASES.items() for case in cases]
    + [pytest.param(name, case, marks=pytest.mark.full) for name, cases in OTHER_ROPE_CASES.items() for case in cases],
)
def test_rope_options_are_read_from_where_transformers_reads_them(model_type, case, saved, tmp_path):
    options = ROPES[case]
    if model_type == "phimoe":
        options = options | {"rope_scaling": options["rope_scaling"] | {ORIGINAL: 40} | AMPLITUDES}
        if "longrope" in case:
            options["rope_scaling"] = without(options["rope_scaling"], ORIGINAL)
    if model_type == "ministral3":  # transformers needs these two in any section
        needed = {"llama_4_scaling_beta": 0.1, ORIGINAL: 32}
        options = {
            key: needed | value if isinstance(value, dict) and value else value for key, value in options.items()
        }
    assert_as_transformers_loads_it(saved(model_type, tmp_path, **options))


@needs_transformers_5
@pytest.mark.parametrize(
    "options",
    [
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": LLAMA3}, ORIGINAL: 16},
        {"rope_parameters": {"full_attention": {"rope_theta": 70.0}}, "rope_scaling": YARN, "rope_theta": 900.0},
        {"rope_parameters": {"full_attention": {"type": "linear", "factor": 4.0}, "sliding_attention": None}},
        {"rope_parameters": {"sliding_attention": {"rope_theta": 70.0}}, "rope_local_base_freq": 900.0},
    ],
)
def test_gemmas_sections_are_read_as_transformers_reads_them(options, saved, tmp_path):
    assert_as_transformers_loads_it(saved("gemma3_text", tmp_path, **options))


def test_longrope_with_two_thresholds_is_refused(saved, tmp_path):
    sections = {"full_attention": LONGROPE, "sliding_attention": LONGROPE | {ORIGINAL: 16}}
    with pytest.raises(errors.UnsupportedArchitectureError, match=f"different {ORIGINAL}"):
        eager(saved("gemma3_text", tmp_path, rope_parameters=sections))


@pytest.mark.parametrize(
    "options", [{"rope_scaling": YARN | {"attn_factor": 0.87}}, {"rope_scaling": YARN, ORIGINAL: 16}]
)
def test_gemma_with_yarn_passes_the_check_in_either_version_of_transformers(options, saved, tmp_path):
    assert eager(saved("gemma3_text", tmp_path, **options)).verify().passed


def test_the_newer_spelling_passes_the_check_in_either_version_of_transformers(saved, tmp_path):
    assert eager(saved("llama", tmp_path, rope_parameters=YARN | {"rope_theta": 70.0})).verify().passed


@pytest.mark.parametrize(
    ("model_type", "case", "message"),
    [
        ("llama", "both-sections", "rope_theta=70.0 in rope_parameters"),
        ("llama", "no-type", "factor=4.0, which is passed over"),
        ("gemma3_text", "older-type", "factor=4.0, which is passed over"),
    ],
)
def test_a_rope_option_that_transformers_drops_is_pointed_out(model_type, case, message, saved, tmp_path):
    with pytest.warns(UserWarning, match=message):
        eager(saved(model_type, tmp_path, **ROPES[case]))


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_nothing_in_the_checkpoint_overrules_an_override_of_the_scaling(model_type, saved, tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(saved(model_type, tmp_path / "expected", rope_scaling=YARN))
    overrides = {"rope_scaling": without(YARN, "rope_type") | {"type": "yarn"}}
    model = eager(saved(model_type, tmp_path / "given", **{ORIGINAL: 16}), config_overrides=overrides)
    torch.testing.assert_close(model(prompt(48)).logits, expected(prompt(48)).logits, atol=TOLERANCE, rtol=0)


@pytest.mark.filterwarnings("ignore:sequence_length=65 is beyond")
def test_dynamic_rope_runs_up_to_the_length_at_which_it_starts_to_change(saved, tmp_path):
    assert_as_transformers_loads_it(saved("llama", tmp_path, max_position_embeddings=64, **ROPES["dynamic"]))
    with pytest.raises(errors.IncompatibleConfigError, match=r"dynamic.*sequence_length=64"):
        eager(tmp_path, sequence_length=65)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {"num_attention_heads": 3}),
        ("ernie4_5_moe", {"num_experts_per_tok": 1}),
        ("llama", {"rms_norm_eps": 0.0}),
        ("smollm3", {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
        pytest.param("phi3", {"partial_rotary_factor": 0.45}, marks=needs_transformers_5),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_other_odd_options_are_read_as_transformers_reads_them(model_type, changes, saved, tmp_path):
    assert_as_transformers_loads_it(saved(model_type, tmp_path, **changes))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_config_that_leaves_everything_out_is_transformers_default_model(model_type):
    spelled_out = json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    bare, full = (build_decoder(Hyperparameters(values)) for values in ({"model_type": model_type}, spelled_out))
    assert [repr(module.layer) for module in bare.modules] == [repr(module.layer) for module in full.modules]
    assert (bare.longest_sequence, bare.tied) == (full.longest_sequence, full.tied)


@pytest.mark.parametrize("name", sorted(set(ACT2FN) - {"prelu", "xielu"}))  # those two have weights
def test_an_activation_is_transformers_and_can_run_on_neuron(name):
    x = torch.linspace(-30, 30, 601)
    with OpRules(()):
        ours = ACTIVATIONS[name](x)
    torch.testing.assert_close(ours, ACT2FN[name](x))


def test_a_model_with_a_rarer_activation_matches_transformers(saved, tmp_path):
    assert_as_transformers_loads_it(saved("llama", tmp_path, hidden_act="quick_gelu"))
