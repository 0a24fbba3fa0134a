"""The SDK's kernels, through their stand-ins: where they are used, their trials, and their limits."""

import warnings

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.backends.neuron import trial
from optimum_ext.backends.neuron.kernels import SETTINGS
from tests.checkpoints import assert_each_row_as_if_alone, edit_tensors, prompt, reference_steps
from tests.families import build_family

load, export = NeuronModelForCausalLM.from_pretrained, NeuronModelForCausalLM.export
ALL = dict.fromkeys(SETTINGS.values(), True)
WIDE = {"hidden_size": 256, "head_dim": 12}
SHAPES = {"sequence_length": 256, "prefill_chunk_size": 16, "pa_block_size": 8, "enable_bucketing": False}
ROUTES = ["xla", pytest.param("native", marks=pytest.mark.full)]


def kernels_of(model):
    return set(model.loaded_model().backend.steps.options.kernels)


@pytest.fixture
def in_process(monkeypatch):
    """Trials without the seconds that a new process takes."""
    monkeypatch.setattr(trial, "call_in_child", lambda function, **_: function())


@pytest.mark.parametrize("route", ROUTES)
def test_a_model_on_all_the_kernels_generates_as_transformers_does(machine, tmp_path, route):
    reference = build_family(tmp_path, "qwen3_moe", **WIDE, attention_bias=True)  # its first layer is dense
    machine.install(route).with_kernels().plug_in("trn2")
    model = load(tmp_path, batch_size=2, **SHAPES, **ALL)
    assert kernels_of(model) == set(SETTINGS)
    launched = {(each["name"], each["grid"]) for each in machine.take("kernel")}
    assert launched == {(name, 2) for name in ("attention_cte", "paged_decode", "qkv", "mlp", "moe_tkg")}
    assert_each_row_as_if_alone(model, reference, [prompt(5), prompt(37)], count=4)


@pytest.mark.parametrize("family", ["mistral", "gemma4_text"])
@pytest.mark.full
def test_the_prompt_kernel_takes_later_chunks_under_a_window(machine, tmp_path, family):
    reference = build_family(tmp_path, family)
    machine.install("xla").with_kernels().plug_in("trn2")
    model = load(tmp_path, sequence_length=48, prefill_chunk_size=8, pa_block_size=4, attn_kernel_enabled=True)
    assert kernels_of(model) == {"prompt attention"}
    assert_each_row_as_if_alone(model, reference, [prompt(43)], count=2)


@pytest.mark.full
def test_a_request_that_gave_nan_leaves_nothing_for_the_decode_kernel_to_read(machine, tmp_path):
    reference, ids = build_family(tmp_path, "llama", num_hidden_layers=1), prompt(3)
    edit_tensors(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(torch.nan))
    machine.install("xla").with_kernels().plug_in("trn2")
    model = load(tmp_path, sequence_length=128, prefill_chunk_size=16, attn_kernel_enabled=True)
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    with pytest.warns(UserWarning, match="the best score is nan"):
        model.engine.generate([[0] * 20 + [5]], params)
    assert model.engine.generate([ids[0].tolist()], params)[0].token_ids == reference_steps(reference, ids, 4)[0]


def test_by_default_a_kernel_is_used_only_if_its_trial_passes(machine, tmp_path, monkeypatch, in_process):
    reference = build_family(tmp_path, "qwen3_moe", **WIDE)
    machine.install("xla").with_kernels().plug_in("trn2")
    monkeypatch.setenv("STAND_IN_WRONG", "qkv")
    monkeypatch.setenv("STAND_IN_BROKEN", "moe_tkg")
    for is_first in (True, False):
        with pytest.warns(UserWarning, match="failed its trial") as caught:
            model = load(tmp_path, **SHAPES)
        wrong, broken = (str(each.message) for each in caught if "trial" in str(each.message))
        assert all(words in wrong for words in ("QKV kernel", "away from the portable form", "To try again, delete"))
        assert "moe_tkg needs more SBUF" in broken
        assert (kernels_of(model), bool(machine.take("compile"))) == (set(SETTINGS) - {"QKV", "experts"}, is_first)
    assert_each_row_as_if_alone(model, reference, [prompt(21)], count=2)


@pytest.mark.full
@pytest.mark.parametrize("route", ["xla", "native"])
def test_an_export_with_no_device_has_the_programs_that_the_first_load_chooses(machine, tmp_path, route):
    reference = build_family(tmp_path / "in", "llama", num_hidden_layers=1)
    machine.install(route).with_kernels()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="optimum_ext")
        export(tmp_path / "in", target="trn2", sequence_length=128, torch_dtype="float32").save_pretrained(
            tmp_path / "o"
        )
        machine.plug_in("trn2").empty_caches()
        model = load(tmp_path / "o", trust_remote_code=True)
    assert (kernels_of(model), model.loaded_model().backend.built) == ({"prompt attention", "decode attention"}, [])
    assert len(machine.take("start")) == 5  # four trials, each in a process of its own, and then the model
    assert_each_row_as_if_alone(model, reference, [prompt(9)], count=3)


@pytest.mark.parametrize(
    "settings", [{"torch_dtype": "bfloat16"}, {"torch_dtype": "float16", "kv_cache_dtype": "int8"}]
)
@pytest.mark.full
def test_right_kernels_pass_their_trials_in_16_bits(machine, tmp_path, in_process, settings):
    build_family(tmp_path, "qwen3_moe", **WIDE)
    machine.install("xla").with_kernels().plug_in("trn2")
    lacking = {"decode attention"} if "kv_cache_dtype" in settings else set()
    assert kernels_of(load(tmp_path, **SHAPES, **settings)) == set(SETTINGS) - lacking


@pytest.mark.full
def test_programs_that_fail_to_compile_with_kernels_are_compiled_without(machine, llama, monkeypatch, tmp_path):
    machine.install("xla").with_kernels()
    monkeypatch.setattr(trial.Trial, "failure", lambda *_: None)
    monkeypatch.setenv("STAND_IN_BROKEN", "attention_cte")
    with pytest.warns(UserWarning, match="compiled without the SDK's kernels.*needs more SBUF"):
        export(llama, target="trn2", sequence_length=4, disable_validation=True).save_pretrained(tmp_path / "out")
    with pytest.raises(errors.CompilationError, match="needs more SBUF"):
        export(llama, target="trn2", sequence_length=4, attn_kernel_enabled=True)
    machine.install("xla", neuronx_cc=None).plug_in("trn2").empty_caches()
    assert kernels_of(load(tmp_path / "out", trust_remote_code=True, disable_validation=True)) == set()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"qkv_kernel_enabled": True}, "a multiple of 256, but layer 0 has 72"),
        ("llama", {"mlp_kernel_enabled": True, "quantization": "int8"}, "weights that aren't quantized"),
        ("llama", {"mlp_kernel_fuse_residual_add": True}, "needs the MLP kernel"),
        ("llama", {"attn_kernel_enabled": True, "target": "inf2"}, "needs trn2 or trn3"),
        (
            "llama",
            {"attn_kernel_enabled": True, "config_overrides": {"head_dim": 130}},
            "up to 128, but layer 0 has 130",
        ),
        (
            "llama",
            {"attn_kernel_enabled": True, "tp_degree": 4, "flash_decoding_enabled": True},
            "flash decoding splits",
        ),
        ("mpt", {"attn_kernel_enabled": True}, "has no ALiBi, but layer 0 has"),
        ("gpt_oss", {"attn_kernel_enabled": True}, "has no sinks, but layer 0 has"),
    ],
)
def test_a_kernel_that_is_asked_for_and_has_no_place_is_refused_by_name(tmp_path, family, settings, message):
    build_family(tmp_path, family)
    with pytest.raises(errors.UnsupportedSettingError, match=f"{next(iter(settings))}=True.*{message}"):
        export(tmp_path, defer_compile=True, **{"target": "trn2", "sequence_length": 16} | settings)
