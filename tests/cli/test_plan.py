import json
import shlex
import shutil
from pathlib import Path

import pytest

from optimum_ext import NeuronModelForCausalLM
from tests.checkpoints import edit_json
from tests.families import build_family

DATA = Path(__file__).parents[1] / "data"
PHI, LLAMA = DATA / "phi-3.5-moe", DATA / "llama-3.1-8b"


@pytest.fixture
def plan(cli):
    def run(model, *flags, **settings):
        code, output, error = cli("plan", "-m", model, "--json", *flags, *(f"--{k}={v}" for k, v in settings.items()))
        assert code == 0, error
        return json.loads(output)

    return run


def test_phi_fits_trn2_at_tp_4_and_pp_2(plan):
    report = plan(PHI, target="trn2", tp_degree=4, pp_degree=2)
    assert (report["parameters"], report["fits"], report["instance"]) == (41_873_153_344, True, "trn2.48xlarge")
    # The last stage: 16 layers with 8 heads, 2 KV heads and a quarter of each expert; the norm and the head.
    attention = (8 + 2 + 2) * 128 * (4096 + 1) + 4096 * (8 * 128 + 1)
    layer = 2 * (attention + 16 * 3 * 4096 * 6400 // 4 + 2 * 2 * 4096) + 4 * 16 * 4096
    assert report["weight_bytes_per_rank"] == 16 * layer + 2 * (2 * 4096 + 32064 * (4096 + 1))
    assert report["kv_bytes_per_rank"] == 16 * (4096 + 32) * 2 * 2 * 128 * 2


@pytest.mark.parametrize(
    "where", [{"target": "trn2"}, {"instance_type": "inf2.24xlarge"}, {"instance_type": "inf2.xlarge"}]
)
def test_phi_doesnt_fit_at_tp_2_and_the_degrees_that_are_suggested_do(plan, where):
    report = plan(PHI, tp_degree=2, **where)
    assert (report["fits"], report["instance"], report["bound"]) == (False, None, None)
    advice = report["suggestion"]
    assert advice["tp_degree"] * advice["pp_degree"] == 8  # on trn2, a quarter of its 84 GB would leave no headroom
    assert plan(PHI, instance_type=advice.pop("instance"), **advice)["fits"]


def test_an_instance_with_too_few_ranks_is_named(plan):
    report = plan(LLAMA, instance_type="inf2.xlarge", tp_degree=4)
    assert (report["fits"], report["problem"]) == (False, "These degrees need 4 ranks, but inf2.xlarge has 2.")
    assert plan(LLAMA, target="inf2", tp_degree=4)["instance"] == "inf2.24xlarge"
    assert plan(LLAMA, target="trn2", logical_nc_config=1)["memory_bytes_per_rank"] == 12 << 30


def test_an_instance_whose_host_couldnt_hold_the_weights_is_passed_over(plan):
    assert plan(LLAMA, target="inf2", tp_degree=2)["instance"] == "inf2.8xlarge"
    assert "16.1 GB of weights on the host" in plan(LLAMA, instance_type="inf2.xlarge", tp_degree=2)["problem"]


def test_ranks_that_outnumber_an_instances_fit_on_several(plan):
    settings = {"instance_type": "trn2.3xlarge", "tp_degree": 4, "pp_degree": 2}
    assert (plan(PHI, **settings)["fits"], plan(PHI, nnodes=2, **settings)["fits"]) == (False, True)


def test_a_hosts_command_quotes_what_the_user_wrote_and_leaves_out_their_token(plan, tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "a model; $(rm it)")
    (tmp_path / "a.yaml").write_text("is_prefix_caching: true")
    flags = "--no-vocab_parallel", "--config", tmp_path / "a.yaml"
    commands = plan(folder, *flags, target="cpu", tp_degree=4, nnodes=2, token="hf_secret")["commands"]
    for host, words in enumerate(map(shlex.split, commands)):
        assert words[:7] == ["torchrun", "--nnodes", "2", "--node_rank", str(host), "--nproc_per_node", "2"]
        assert {f"--model={folder}", "--tp_degree=4", "--no-vocab_parallel", "--is_prefix_caching"} < set(words)
    assert (len(commands), "secret" in str(commands)) == (2, False)


def test_heads_that_dont_divide_are_padded_and_copied(plan, llama):
    """6 query heads share 2 KV heads. At tp 4 each KV head has two ranks, which take 2 of its 3 queries each."""
    whole, split = (plan(llama, target="trn2", tp_degree=degree) for degree in (1, 4))
    assert split["kv_bytes_per_rank"] * 2 == whole["kv_bytes_per_rank"]
    layer = 72 * (12 * (2 + 1 + 1 + 2) + 3 * 25 + 2)
    assert split["weight_bytes_per_rank"] == 4 * (2 * layer + 72 + 2 * 259 * 72)
    by_vocabulary = plan(llama, "--vocab_parallel", target="trn2", tp_degree=4)
    assert by_vocabulary["weight_bytes_per_rank"] == 4 * (2 * layer + 72 + 2 * 65 * 72)


def test_the_bound_is_no_slower_than_a_published_measurement(plan, cli):
    """optimum-neuron's, for Llama 3.1 8B on trn2. Nor is it faster than one pass over the weights."""
    settings = {"target": "trn2", "tp_degree": 4, "batch_size": 32, "prompt_tokens": 1500}
    report = plan(LLAMA, **settings)
    bound, in_layers = report["bound"], 8_030_261_248 - 2 * 128256 * 4096
    assert report["parameters"] == 8_030_261_248
    assert 0.95 * 2 * in_layers * 1500 / 667e12 < bound["first_token_seconds"] < 0.197
    assert 2 * in_layers / 2.9e12 < bound["seconds_between_tokens"] < 0.0221
    assert 579 < bound["tokens_per_second"] < 32 / bound["seconds_between_tokens"]
    assert "not a measurement" in cli("plan", "-m", LLAMA, *(f"--{k}={v}" for k, v in settings.items()))[1]


def held_bytes(model):
    """Of every tensor that the model's weights and KV pools hold, each once."""
    weights = {id(each): each for each in model.loaded_model().weights._placed.values()}
    return [
        sum(each.nbytes for each in group)
        for group in (weights.values(), model.engine.core.executor.graph_runner.cache.values())
    ]


@pytest.mark.parametrize("family", ["llama", "granitemoe", "phimoe", "mpt", "gpt2"])
@pytest.mark.parametrize(
    "precision",
    [
        {"torch_dtype": "float32"},
        {"torch_dtype": "bfloat16"},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        {"quantization": "fp8", "quantization_group_size": 7},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_its_bytes_are_what_a_loaded_model_holds(plan, tmp_path, family, precision, backend):
    build_family(tmp_path, family)
    settings = {"target": "cpu", **precision, "batch_size": 3, "sequence_length": 100}
    model = NeuronModelForCausalLM.from_pretrained(tmp_path, enforce_eager=backend == "eager", **settings)
    report = plan(tmp_path, *["--enforce_eager"] * (backend == "eager"), **settings)
    assert model.backend == backend
    assert [report["weight_bytes_per_rank"], report["kv_bytes_per_rank"]] == held_bytes(model)


def test_its_bytes_and_graphs_are_what_the_neuron_sdk_is_given(plan, machine, tmp_path):
    build_family(tmp_path, "llama", tie_word_embeddings=True)
    machine.install("xla").plug_in("trn2")
    report, model = (
        plan(tmp_path, sequence_length=16),
        NeuronModelForCausalLM.from_pretrained(tmp_path, sequence_length=16),
    )
    on_device = model.loaded_model().weights.loaded._model
    held = [sum(each.nbytes for each in group[0].values()) for group in (on_device.weights, on_device.states)]
    assert [report["weight_bytes_per_rank"], report["kv_bytes_per_rank"]] == held
    assert ["{name}_{rows}x{tokens}_over_{positions}".format(**graph) for graph in report["graphs"]] == [
        call["tag"] for call in machine.take("compile") if "tag" in call
    ]


def test_it_reads_no_weights_even_to_learn_a_dtype(cli, tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "model")
    edit_json(folder / "config.json", drop=["torch_dtype"])
    code, output, error = cli("plan", "-m", folder)
    assert (code, "8,030,261,248 parameters" in output, "bfloat16 is assumed" in error) == (0, True, True)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (("--instance_type", "trn2.48xlarg"), 2, "Did you mean 'trn2.48xlarge'"),
        (("--instance_type", "trn2.3xlarge", "--target", "inf2"), 2, "disagree"),
        (("--tp_degree", 4, "--nnodes", 3), 2, "nnodes=3 doesn't divide the 4 ranks"),
        (("--target", "trn2", "--prompt_tokens", 5000), 2, "beyond the 4095"),
        (("--target", "trn1", "--tp_degree", 4), 2, "trn1 can connect only 1, 2, 8, 16, 32 cores"),
        (("--target", "inf2", "--tp_degree", 6), 0, "not among those that AWS runs on inf2"),
    ],
)
def test_what_it_cant_plan_is_named(cli, flags, code, message):
    result, _, error = cli("plan", "-m", LLAMA, *flags)
    assert (result, message in error) == (code, True), error


@pytest.mark.parametrize(("gigabytes", "fits"), [(None, False), (80, False), (90, True)])
def test_a_gpu_fits_the_weights_and_one_sequence(plan, monkeypatch, gigabytes, fits):
    """They take 83.7 and 1.1 GB, and 64 sequences would take 69."""
    monkeypatch.setattr("optimum_ext.backends.cuda.backend.gpu_memory", lambda _: gigabytes and gigabytes * 10**9)
    report = plan(PHI, target="cuda", batch_size=64, sequence_length=8192)
    assert (report["fits"], report["problem"] is None) == (fits, fits)
    assert [graph["name"] for graph in report["graphs"]] == ["embedding", "block", "head"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(("gigabytes", "is_whole"), [(24, False), (80, True)])
def test_the_length_is_the_models_limit_as_far_as_memory_allows(cli, monkeypatch, target, gigabytes, is_whole):
    """The weights take 16.1 GB, and the KV of all 131,072 positions 17.2."""
    for name in ("cuda.backend.gpu_memory", "backend.host_memory"):
        monkeypatch.setattr(f"optimum_ext.backends.{name}", lambda *_: gigabytes * 10**9)
    flags = "--target", target, "--batch_size", 16, "--prompt_tokens", 20_000
    code, output, error = cli("plan", "-m", LLAMA, "--json", *flags)
    report = json.loads(output)
    length = report["neuron_config"]["sequence_length"]
    assert (code, report["fits"], length == 131_072) == (0, True, is_whole)
    assert length * 131_072 < report["kv_bytes_per_rank"] < gigabytes * 10**9 - report["weight_bytes_per_rank"]
    assert (f"lacks the memory for that many, so sequence_length={length}." in error) != is_whole


def test_the_bound_beside_a_cpu_plan_says_that_it_is_neurons(cli, llama):
    before, _ = cli("plan", "-m", llama, "--target", "cpu")[1].split("A roofline")
    assert "plan estimates no speed for cpu" in before
    assert "estimates no speed" not in cli("plan", "-m", llama, "--target", "trn2")[1]
