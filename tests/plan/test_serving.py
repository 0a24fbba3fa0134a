import pytest

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.plan.serving import plan_for_serving
from tests.checkpoints import edit_json
from tests.families import build_family


def chosen(folder, replicas=1, **settings):
    config = plan_for_serving(folder, settings, replicas).config
    return config.batch_size, config.continuous_batching, config.prefill_chunk_size, config.is_prefix_caching


def test_choices_give_way_to_what_the_user_or_the_artifact_says(llama, artifact, tmp_path):
    assert chosen(artifact) == (4, True, 512, True)
    assert chosen(llama, target="cpu", max_batch_size=3, is_prefix_caching=False) == (3, True, 512, False)
    assert chosen(llama, batch_size=1, is_chunked_prefill=False) == (1, False, 0, True)
    NeuronModelForCausalLM.from_pretrained(llama, target="cpu").save_pretrained(tmp_path / "plain")
    assert chosen(tmp_path / "plain") == (16, True, 512, True)
    build_family(tmp_path / "experts", "mixtral")
    assert chosen(tmp_path / "experts", target="cpu", capacity_factor=1.0) == (16, True, 0, False)


@pytest.mark.parametrize("replicas", [1, 9])
def test_a_cpus_batch_doesnt_depend_on_its_memory(replicas, llama, monkeypatch):
    monkeypatch.setattr("optimum_ext.backends.backend.host_memory", lambda: 3_400_000)
    assert chosen(llama, replicas, target="cpu")[0] == 16


@pytest.mark.parametrize(("length", "rows"), [(4096, 8), (8192, 4), (65536, 1)])
def test_on_neuron_the_batch_is_halved_until_its_pool_fits(length, rows, checkpoint, monkeypatch):
    # A token's KV is 2 layers x 2 x 2 heads x 12 x 4 bytes = 384 bytes, and the weights are about 0.5 MB.
    edit_json(checkpoint / "config.json", max_position_embeddings=65536)
    monkeypatch.setattr("optimum_ext.plan.serving.memory_per_rank", lambda _: 20_000_000)
    assert chosen(checkpoint, target="trn2", sequence_length=length)[0] == rows


def test_a_neuron_artifact_keeps_its_programs(machine, llama, tmp_path):
    model = NeuronModelForCausalLM.export(llama, target="trn2", defer_compile=True, disable_validation=True)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    machine.install("xla").plug_in("trn2")
    assert (chosen(tmp_path / "artifact"), chosen(llama)) == ((1, False, 0, True), (8, True, 512, True))
    plans = plan_for_serving(tmp_path / "artifact", {}), model.plan
    served, exported = (plan.backend_class.describe_graphs(plan) for plan in plans)
    assert served == exported
