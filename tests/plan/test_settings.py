"""What is chosen for the user, and what is refused."""

import pytest
import torch
from transformers import AutoConfig

from optimum_ext import IncompatibleConfigError, NeuronConfig, NeuronModelForCausalLM, NxDNeuronConfig, errors
from tests.checkpoints import edit_json

load, get_config = NeuronModelForCausalLM.from_pretrained, NeuronModelForCausalLM.get_neuron_config


def test_what_is_left_unsaid_is_chosen(checkpoint):
    config = get_config(checkpoint, batch_size=4)
    assert (config.torch_dtype, config.sequence_length, config.checkpoint_id) == (torch.float32, 512, str(checkpoint))
    assert (config.enable_bucketing, config.continuous_batching, config.model_fields_set) == (
        True,
        True,
        {"batch_size"},
    )
    assert not config.replace(batch_size=1).continuous_batching
    assert NeuronConfig.from_dict(config.to_dict()) == config
    edit_json(checkpoint / "config.json", max_position_embeddings=100_000)
    assert get_config(checkpoint, target="cpu").sequence_length == 100_000
    assert get_config(checkpoint, target="trn2").sequence_length == 4096


def test_a_choice_gives_way_to_what_the_user_says(checkpoint):
    edit_json(checkpoint / "config.json", max_position_embeddings=100_000)
    assert get_config(checkpoint, target="trn2", max_context_length=8192).sequence_length == 8192
    assert get_config(checkpoint, target="trn2").replace(token_generation_buckets=[128, 6000]).sequence_length == 6000
    config = get_config(checkpoint, batch_size=4, continuous_batching=False, enable_bucketing=False)
    assert (config.ctx_batch_size, config.context_encoding_buckets) == (4, None)


def test_keywords_override_a_config_and_widen_its_class(llama):
    model = load(llama, neuron_config=NeuronConfig(batch_size=2, sequence_length=64), batch_size=3, export=True)
    assert (model.neuron_config.batch_size, model.neuron_config.sequence_length) == (3, 64)
    assert type(get_config(llama, attn_kernel_enabled=True)) is NxDNeuronConfig


def test_optimum_neurons_keywords_are_understood(llama):
    config = get_config(llama, tensor_parallel_size=2, instance_type="trn1n", auto_cast_type="fp16", token=None)
    assert (config.tp_degree, config.target, config.torch_dtype) == (2, "trn1", torch.float16)
    base = AutoConfig.from_pretrained(llama)
    assert NeuronModelForCausalLM.export(llama, get_config(llama, config=base), config=base).config.hidden_size == 72


@pytest.mark.parametrize(
    "setting",
    [
        {"neuron_route": "xla"},
        {"logical_nc_config": 2},
        {"cc_pipeline_tiling_factor": 4},
        {"optlevel": 3},
        {"compiler_workdir": "logs"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_for_another_target_is_refused_by_name(setting, llama):
    with pytest.raises(errors.UnsupportedSettingError, match=next(iter(setting))):
        load(llama, **setting)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ep_degree", 2),
        ("capacity_factor", 1.5),
        ("expert_quantization", "int4"),
        ("glu_mlp", False),
        ("qk_layernorm", True),
        ("pp_degree", 3),
    ],
)
def test_a_setting_that_contradicts_the_model_is_refused(name, value, llama):
    with pytest.raises(IncompatibleConfigError, match=f"{name}={value!r}.*model.*Use {name}="):
        get_config(llama, **{name: value})


def test_a_named_target_is_never_replaced_but_a_saved_one_is(artifact, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(errors.DeviceError, match="target='cuda'"):
        load(artifact, target="cuda")
    edit_json(artifact / "neuron_config.json", target="cuda")
    with pytest.warns(UserWarning, match="changed after export"), pytest.warns(UserWarning, match="made for cuda"):
        assert load(artifact).neuron_config.target == "cpu"


def test_more_positions_than_the_model_knows_draw_a_warning(llama):
    with pytest.warns(UserWarning, match="sequence_length=600 is beyond the 512"):
        get_config(llama, sequence_length=600)


def test_a_pool_that_cannot_fit_is_refused(llama):
    with pytest.raises(errors.DeviceError, match="pa_num_blocks"):
        load(llama, pa_num_blocks=2**30, sequence_length=512, pa_block_size=2**20)
