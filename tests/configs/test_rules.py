import pytest
import torch
from pydantic import ValidationError

from optimum_ext import IncompatibleConfigError, NeuronConfig, NxDNeuronConfig


def test_defaults_are_cautious():
    config = NeuronConfig()
    assert (config.batch_size, config.sequence_length, config.torch_dtype) == (1, 128, torch.bfloat16)
    assert (config.target, config.enable_bucketing, config.context_encoding_buckets) == (None, False, None)
    assert config.weights_to_skip_layout_optimization == []


@pytest.mark.parametrize(
    ("given", "derived"),
    [
        ({"batch_size": 4}, {"max_batch_size": 4, "ctx_batch_size": 4, "tkg_batch_size": 4}),
        ({"batch_size": 4, "continuous_batching": True}, {"ctx_batch_size": 1, "tkg_batch_size": 4}),
        ({"sequence_length": 300}, {"max_context_length": 300, "n_active_tokens": 300}),
        ({"tp_degree": 2, "pp_degree": 3, "ep_degree": 4}, {"world_size": 24, "local_ranks_size": 24}),
        ({"torch_dtype": "fp16"}, {"rpl_reduce_dtype": torch.float16}),
        ({"quantization": "int8"}, {"expert_quantization": "int8"}),
        ({"quantization": "int8", "expert_quantization": None}, {"expert_quantization": None}),
        ({"async_mode": True}, {"on_device_sampling": True}),
        ({"is_chunked_prefill": True}, {"prefill_chunk_size": 512}),
        ({"prefill_chunk_size": 64}, {"is_chunked_prefill": True}),
        ({"context_encoding_buckets": [64, 32, 64]}, {"enable_bucketing": True, "context_encoding_buckets": (32, 64)}),
        ({"token_generation_buckets": "64, 128"}, {"token_generation_buckets": (64, 128)}),
        ({"target": "trn1n"}, {"target": "trn1", "logical_nc_config": 1}),
        ({"target": "trn2"}, {"logical_nc_config": 2}),
        ({"batch_size": "3", "max_batch_size": None}, {"max_batch_size": 3}),
    ],
)
def test_values_follow_from_others(given, derived):
    config = NxDNeuronConfig(**given)
    assert {name: getattr(config, name) for name in derived} == derived


@pytest.mark.parametrize(
    ("longest", "buckets"),
    [(64, (64,)), (128, (128,)), (513, (128, 256, 513)), (800, (128, 256, 512, 800)), (1024, (128, 256, 512, 1024))],
)
def test_default_buckets_are_powers_of_two_then_the_longest(longest, buckets):
    config = NeuronConfig(enable_bucketing=True, sequence_length=longest)
    assert config.context_encoding_buckets == config.token_generation_buckets == buckets


@pytest.mark.parametrize("name", ["bf16", "bfloat16", "torch.bfloat16", "BF16", torch.bfloat16])
def test_a_dtype_reads_back_as_torchs(name):
    assert NeuronConfig(torch_dtype=name).torch_dtype is torch.bfloat16


def test_a_config_is_frozen_and_hashable():
    assert len({NeuronConfig(), NeuronConfig(batch_size=1), NeuronConfig(context_encoding_buckets=[64])}) == 2
    with pytest.raises(ValidationError, match="frozen"):
        NeuronConfig().batch_size = 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batchsize": 2}, "'batchsize'.*'batch_size'"),
        ({"target": "gpu"}, "Did you mean 'cuda'"),
        ({"qkv_kernel_enabled": True}, "NxDNeuronConfig has"),
        ({"target": "trn"}, "target='trn'.*Did you mean 'trn"),
        ({"torch_dtype": "bfloat"}, "torch_dtype.*Did you mean 'bfloat16'"),
        ({"torch_dtype": torch.int8}, "torch_dtype"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": True}, "batch_size=True"),
        ({"sequence_length": 1.5}, "sequence_length=1.5"),
        ({"capacity_factor": float("nan")}, "capacity_factor"),
        ({"context_encoding_buckets": []}, "context_encoding_buckets"),
        ({"context_encoding_buckets": [0]}, "context_encoding_buckets"),
    ],
)
def test_a_bad_value_is_named_with_the_nearest_right_one(given, message):
    with pytest.raises(ValueError, match=message) as raised:
        NeuronConfig(**given)
    assert not isinstance(raised.value, IncompatibleConfigError)


@pytest.mark.parametrize(
    "given",
    [
        {"speculation_length": 3, "on_device_sampling": True},
        {"speculation_length": 3, "async_mode": True},
        {"async_mode": True, "on_device_sampling": False},
        {"qkv_kernel_enabled": True, "target": "inf2"},
        {"mlp_kernel_enabled": True, "target": "trn1"},
        {"logical_nc_config": 2, "target": "inf2"},
        {"neuron_route": "native", "target": "inf2"},
        {"neuron_route": "xla", "target": "cpu"},
        {"max_context_length": 256, "sequence_length": 128},
        {"n_active_tokens": 256, "sequence_length": 128},
        {"token_generation_buckets": [256], "sequence_length": 128},
        {"context_encoding_buckets": [64], "enable_bucketing": False},
        {"max_batch_size": 2, "batch_size": 4},
        {"start_rank_id": 1, "local_ranks_size": 1},
        {"prefill_chunk_size": 64, "is_chunked_prefill": False},
        {"capacity_factor": 1.5, "is_prefix_caching": True},
        {"num_cores_per_group": 2, "flash_decoding_enabled": False},
        {"quantization_group_size": 32, "quantization": None},
        {"kv_scale_dir": "scales", "kv_cache_dtype": None},
    ],
    ids=lambda given: "-".join(given),
)
def test_a_contradiction_names_both_sides_and_a_way_out(given):
    with pytest.raises(IncompatibleConfigError, match="Use ") as raised:
        NxDNeuronConfig(**given)
    assert all(name.replace("local_ranks", "world") in str(raised.value) for name in given)


def test_the_schema_describes_every_field():
    properties = NxDNeuronConfig.model_json_schema()["properties"]
    assert properties.keys() == NxDNeuronConfig.model_fields.keys()
    assert all(field["description"] for field in properties.values())
    assert properties["torch_dtype"]["enum"] == ["float32", "bfloat16", "float16"]


def test_configs_load_neither_torch_nor_transformers(python):
    code = """
import sys, optimum_ext
config = optimum_ext.NxDNeuronConfig(torch_dtype="fp16").replace(batch_size="2")
assert optimum_ext.NeuronConfig.from_dict(config.to_dict()) in {config}, repr(config)
optimum_ext.SamplingParams(top_k=3)
print({"torch", "transformers"} & sys.modules.keys())
"""
    assert python("-c", code).stdout == "set()\n"
