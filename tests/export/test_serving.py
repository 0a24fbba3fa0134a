import pytest

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.export.serving import plan_for_serving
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


@pytest.mark.parametrize(("replicas", "rows"), [(1, 8), (2, 2), (9, 1)])
def test_the_batch_fits_in_memory(replicas, rows, llama, monkeypatch):
    # A sequence's KV is 2 layers x 2 x 2 heads x 12 x 512 x 4 bytes = 0.2 MB, and the weights are about 0.5 MB.
    monkeypatch.setattr("optimum_ext.export.serving.host_memory", lambda: 3_400_000)
    assert chosen(llama, replicas, target="cpu")[0] == rows


def test_a_neuron_artifact_keeps_its_programs(machine, llama, tmp_path):
    model = NeuronModelForCausalLM.export(llama, target="trn2", defer_compile=True, disable_validation=True)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    machine.install("xla").plug_in("trn2")
    assert (chosen(tmp_path / "artifact"), chosen(llama)) == ((1, False, 0, True), (8, True, 512, True))
    assert plan_for_serving(tmp_path / "artifact", {}).programs == model._plan.programs
