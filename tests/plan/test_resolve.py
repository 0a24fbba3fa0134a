"""`resolve`, on made-up facts: there is no checkpoint, and none of these devices is here."""

from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from optimum_ext import IncompatibleConfigError, NeuronConfig, NxDNeuronConfig, errors
from optimum_ext.configs.neuron_config import ConfigInputs
from optimum_ext.plan.facts import CheckpointFacts, MachineFacts
from optimum_ext.plan.precision import QuantizationFacts
from optimum_ext.plan.ranks import Torchrun
from optimum_ext.plan.resolve import resolve, with_inputs

MODEL = CheckpointFacts(
    label="ada/tiny",
    model_type="llama",
    dtype="float16",
    longest_sequence=100_000,
    kv_heads=(2, 2, 2),
    most_stages=3,
    checkpoint_id="ada/tiny",
    commit="abc",
)
GPUS = MachineFacts(targets=("cuda", "cpu"), eager_targets=("cuda", "cpu"), rank_capacity={"cuda": (2, "GPU")})
TRN2 = MachineFacts(targets=("trn2", "cpu"), eager_targets=("cpu",))


def resolved(checkpoint=MODEL, machine=GPUS, **given):
    return resolve(ConfigInputs(given=given), checkpoint, machine)


def artifact_of(config):
    return replace(MODEL, checkpoint_id=None, commit=None, saved_config=config.neuron_config)


def test_the_facts_decide_and_the_environment_doesnt(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    config = resolved(tp_degree="2")
    assert (config.target, config.torch_dtype, config.checkpoint_revision) == ("cuda", torch.float16, "abc")
    assert (config.sequence_length, config.chunk_size, config.local_ranks_size) == (100_000, 4096, 2)
    on_chip = resolved(machine=TRN2)
    assert (on_chip.target, on_chip.sequence_length, on_chip.logical_nc_config) == ("trn2", 4096, 2)
    assert resolved(machine=TRN2, enforce_eager="true").target == "cpu"


def test_derived_values_reach_the_users_config_but_dont_count_as_set():
    torchrun = Torchrun(rank=3, world_size=4, local_rank=1, local_size=2, address="a", port=1)
    config = resolved(machine=replace(GPUS, torchrun=torchrun), tp_degree=4, flash_decoding_enabled=True)
    public = config.neuron_config
    assert (public.start_rank_id, public.local_ranks_size, public.num_cores_per_group) == (2, 2, 2)
    assert (type(public), public.model_fields_set) == (NeuronConfig, {"tp_degree", "flash_decoding_enabled"})
    assert config.model_dump().keys() == NxDNeuronConfig.model_fields.keys()
    assert config.model_dump().items() >= public.model_dump().items()


def test_an_artifact_for_another_device_falls_back_with_fewer_ranks():
    artifact = artifact_of(resolved(target="trn2", tp_degree=8, optlevel=3))
    with pytest.warns(UserWarning, match="made for trn2.*Running on cuda.*too few GPUs.*tp_degree=2"):
        config = resolved(artifact)
    assert (config.target, config.tp_degree, config.optlevel, config.sequence_length) == ("cuda", 2, None, 100_000)
    assert resolved(artifact, replace(GPUS, must_run=False)).target == "trn2"
    with pytest.raises(errors.DeviceError, match="require_compiled forbids running on cuda"):
        resolved(artifact, replace(GPUS, may_fall_back=False))


def test_stored_formats_fill_in_the_settings_and_outlast_a_shorter_length():
    checkpoint = replace(MODEL, quantization=QuantizationFacts({"quantization": "int4"}, [(128, 4096)]))
    config = resolved(checkpoint)
    inputs = config.neuron_config.config_inputs
    shorter = with_inputs(config, replace(inputs, automatic=inputs.automatic | {"sequence_length": 512}))
    assert (shorter.quantization, shorter.expert_quantization, shorter.max_context_length) == ("int4", "int4", 512)
    assert (shorter.is_length_automatic, shorter.neuron_config.model_fields_set) == (True, set())
    with pytest.raises(IncompatibleConfigError, match="already quantized, with quantization_group_size=128"):
        resolved(checkpoint, quantization="int4", quantization_group_size=32)


def test_a_changed_copy_is_validated_and_keeps_the_other_values():
    config = resolved(batch_size=4, async_mode=True)
    changed = config.with_changes(batch_size=1, async_mode=False)
    assert changed.model_dump() == config.model_dump() | {"batch_size": 1, "async_mode": False}
    assert (changed.neuron_config.batch_size, changed.is_length_automatic) == (1, True)
    with pytest.raises(IncompatibleConfigError, match="max_batch_size=4"):
        config.with_changes(batch_size=8)
    with pytest.raises(ValidationError, match="frozen"):
        config.batch_size = 2
