"""What the degrees must agree with, and what follows from them."""

import pytest

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import assert_each_row_as_if_alone, prompt

FLASH = {"flash_decoding_enabled": True}
settle = NeuronModelForCausalLM.get_neuron_config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp_degree": 4, "num_cores_per_group": 4, **FLASH}, "Use num_cores_per_group=2"),
        ({"tp_degree": 5, **FLASH}, "multiple of the 2 KV heads"),
        ({"tp_degree": 6, "pa_block_size": 32, **FLASH}, "Use pa_block_size=33"),
        ({"tp_degree": 2, "local_ranks_size": 1}, "local_ranks_size=1, but this host has 2 ranks.*torchrun"),
        ({"tp_degree": 2, "device_ids": "0,1"}, r"device_ids=\[0, 1\] names GPUs or Neuron cores"),
        ({"device_ids": [-1]}, "device_ids=-1"),
        ({"worker_timeout": 0}, "worker_timeout=0"),
    ],
)
def test_what_cant_be_honoured_is_refused_by_name(settings, message, eager, llama):
    with pytest.raises(errors.ConfigError, match=message):
        eager(llama, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"vocab_parallel": True, "pp_degree": 2},
        {"sequence_parallel_enabled": True},
        {"rpl_reduce_dtype": "float16"},
        FLASH | {"tp_degree": 2},
    ],
)
def test_a_setting_with_nothing_to_split_says_so(settings, llama):
    with pytest.warns(UserWarning, match=f"{next(iter(settings))} has no effect"):
        settle(llama, **settings)


def test_a_hosts_ranks_follow_torchrun_and_are_worked_out_again(llama, monkeypatch):
    values = {"RANK": 3, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 4, "MASTER_ADDR": "a", "MASTER_PORT": 1}
    for name, value in values.items():
        monkeypatch.setenv(name, str(value))
    config = settle(llama, tp_degree=4, **FLASH)
    assert (config.start_rank_id, config.local_ranks_size, config.num_cores_per_group) == (2, 2, 2)
    for other in (config.replace(), type(config).from_dict(config.to_dict())):
        assert (other.start_rank_id, other.local_ranks_size) == (0, 4)


@pytest.mark.full
def test_an_artifact_for_more_ranks_than_cores_runs_with_lower_degrees(llama, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("optimum_ext.backends.backend.allowed_cpus", lambda: [0, 1])
    settings = {"target": "trn2", "tp_degree": 64, "pp_degree": 2, "sequence_length": 32, "vocab_parallel": True}
    exported = NeuronModelForCausalLM.export(llama, defer_compile=True, **settings, **FLASH)
    exported.save_pretrained(tmp_path / "artifact")
    exported.close()
    with pytest.warns(UserWarning, match="made for trn2.*too few (cores|GPUs).*tp_degree=.*pp_degree=1") as caught:
        model = NeuronModelForCausalLM.from_pretrained(tmp_path / "artifact", enforce_eager=True)
    with model:
        assert (len(caught), model.neuron_config.world_size <= 2) == (1, True)
        assert_each_row_as_if_alone(model, reference, [prompt(9)], count=2)
    with pytest.warns(UserWarning, match="tp_degree=1"):
        assert settle(tmp_path / "artifact", target="cpu", pp_degree=2).world_size == 2
