"""Several ranks, each a process on a core of its own, through both routes' stand-ins."""

import json
import os
import warnings

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from tests.checkpoints import TOLERANCE, VOCABULARY, assert_each_row_as_if_alone, prompt, reference_steps
from tests.families import build_family

load, export = NeuronModelForCausalLM.from_pretrained, NeuronModelForCausalLM.export
full = pytest.mark.full
ROUTES = ["xla", pytest.param("native", marks=full)]
SHAPES = {"batch_size": 2, "sequence_length": 24, "prefill_chunk_size": 15, "pa_block_size": 4}
GREEDY = {"temperature": 0, "ignore_eos": True}


def cores(machine):
    return sorted(call["cores"] for call in machine.take("start"))


def collectives(machine):
    return {(str(call["groups"]), call["dtype"]) for call in machine.take("collective")}


def assert_scores_and_generates(model, reference):
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(17)], count=4)
    torch.testing.assert_close(model(prompt(20)).logits, reference(prompt(20)).logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("route", ROUTES)
def test_two_ranks_exported_with_no_device_load_without_compiling(machine, llama, reference, tmp_path, route):
    machine.install(route)
    splits = {"vocab_parallel": True, "sequence_parallel_enabled": True, "on_device_sampling": True}
    splits["output_logits"] = True
    export(llama, target="trn2", tp_degree=2, **splits, **SHAPES).save_pretrained(tmp_path / "out")
    assert (cores(machine), collectives(machine)) == ([], {("[[0, 1]]", "torch.float32")})
    assert machine.take("compile")

    machine.plug_in("trn2").empty_caches()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="optimum_ext")
        model = load(tmp_path / "out", trust_remote_code=True, device_ids=[3, 1])
    with model:
        assert (machine.take("compile"), cores(machine)) == ([], ["1", "3"])
        assert "NEURON_RT_VISIBLE_CORES" not in os.environ
        assert_scores_and_generates(model, reference)
        on_host = load(llama, target="cpu", enforce_eager=True)
        prompts, params = [prompt(6)[0].tolist()], SamplingParams(max_tokens=8, temperature=0.8, top_k=40, seed=1)
        machine.take("download")
        assert (
            model.engine.generate(prompts, params)[0].token_ids == on_host.engine.generate(prompts, params)[0].token_ids
        )
        assert -(-VOCABULARY // 2) not in {call["shape"][1] for call in machine.take("download")}
    with pytest.raises(errors.DeviceError, match=r"ranks that work together must start.*in a new process"):
        load(tmp_path / "out")


@pytest.mark.full
def test_ranks_that_each_hold_the_whole_head_generate(machine, tmp_path):
    reference = build_family(tmp_path, "llama", num_hidden_layers=1)
    machine.install("xla").plug_in("trn2")
    with load(tmp_path, tp_degree=2, sequence_length=4) as model:
        assert_each_row_as_if_alone(model, reference, [prompt(2)], count=2)


@pytest.mark.full
def test_two_native_ranks_sum_in_the_dtype_that_is_asked_for(machine, tmp_path):
    reference = build_family(tmp_path, "llama", num_hidden_layers=1)
    machine.install("native").plug_in("trn2")
    with load(tmp_path, tp_degree=2, sequence_length=4, rpl_reduce_dtype="float16") as model:
        assert collectives(machine) == {("[[0, 1]]", "torch.float16")}
        assert (
            model.generate(prompt(2), max_new_tokens=2)[0, 2:].tolist() == reference_steps(reference, prompt(2), 2)[0]
        )


@pytest.mark.full
@pytest.mark.parametrize("route", ROUTES)
def test_pipeline_stages_pass_on_hidden_states_and_counts_of_what_they_drop(machine, tmp_path, monkeypatch, route):
    reference = build_family(tmp_path / "in", "mixtral", num_hidden_layers=3)
    machine.install(route).plug_in("trn2")
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "2-3")
    settings = {"sequence_length": 16, "capacity_factor": 1.0}
    with export(tmp_path / "in", pp_degree=2, **settings) as model:
        assert (cores(machine), machine.take("join")) == (["2", "3"], [])
        assert_each_row_as_if_alone(model, reference, [prompt(1)], count=4)  # one token is never dropped
        on_host, outcomes = load(tmp_path / "in", target="cpu", enforce_eager=True, **settings), []
        for each in (model, on_host):
            (output,) = each.engine.generate([prompt(12)[0].tolist()], SamplingParams(max_tokens=3, **GREEDY))
            outcomes.append((output.token_ids, each.engine.stats.dropped_assignments))
        assert (outcomes[0] == outcomes[1], outcomes[0][1] > 0) == (True, True), outcomes
        model.save_pretrained(tmp_path / "out", disable_validation=True)
    files = json.loads((tmp_path / "out/manifest.json").read_text())["files"]
    assert len([name for name in files if name.startswith("graphs/neuron/")]) == 2


@full
def test_a_stage_with_no_experts_passes_on_the_count_of_dropped_assignments(machine, tmp_path):
    build_family(tmp_path, "qwen3_moe")  # its first layer is dense
    machine.install("xla").plug_in("trn2")
    settings = {"sequence_length": 16, "capacity_factor": 0.5}
    on_host = load(tmp_path, target="cpu", enforce_eager=True, **settings)
    with load(tmp_path, pp_degree=2, **settings) as model:
        assert model.generate(prompt(12), max_new_tokens=2).equal(on_host.generate(prompt(12), max_new_tokens=2))
        assert model.engine.stats.dropped_assignments == on_host.engine.stats.dropped_assignments > 0


@full
@pytest.mark.parametrize("degree", [1, 2])
def test_native_stages_pass_hidden_states_on_the_device_if_the_host_has_efa(machine, llama, reference, degree):
    machine.install("native").plug_in("trn2", has_efa=True)
    with load(llama, pp_degree=2, tp_degree=degree, **SHAPES) as model:
        assert_scores_and_generates(model, reference)
        assert {call["to"] for call in machine.take("send")} == set(range(degree, 2 * degree))


@full
@pytest.mark.parametrize(("route", "worlds"), [("xla", 2), ("native", 1)])
def test_a_pipelines_stages_are_worlds_of_their_own_or_groups_of_one(machine, tmp_path, route, worlds):
    reference = build_family(tmp_path / "in", "mixtral", num_hidden_layers=3)
    machine.install(route)
    settings = {"pp_degree": 2, "ep_degree": 2, "sequence_parallel_enabled": True, "vocab_parallel": True}
    export(tmp_path / "in", target="trn2", **settings, **SHAPES).save_pretrained(tmp_path / "out")
    machine.plug_in("trn2").empty_caches()
    machine.take("compile")
    with load(tmp_path / "out", trust_remote_code=True) as model:
        joined = machine.take("join")
        assert sorted((each["rank"], each["size"]) for each in joined) == sorted(
            [(rank, 4 // worlds) for rank in range(4 // worlds)] * worlds
        )
        assert (len({each["port"] for each in joined}), machine.take("compile")) == (worlds, [])
        assert_scores_and_generates(model, reference)
        assert model.verify().passed


@full
@pytest.mark.parametrize("route", ["xla", "native"])
def test_flash_decoding_has_teams_within_the_world_and_its_prefixes_load_on_a_cpu(
    machine, llama, reference, tmp_path, route
):
    machine.install(route).plug_in("trn2")
    on_cpu = load(llama, target="cpu", enforce_eager=True, is_prefix_caching=True, pa_block_size=4)
    with load(llama, tp_degree=4, flash_decoding_enabled=True, is_prefix_caching=True, **SHAPES) as model:
        assert {groups for groups, _ in collectives(machine)} == {"[[0, 1, 2, 3]]", "[[0, 1], [2, 3]]"}
        assert_scores_and_generates(model, reference)
        for seed, (maker, user) in enumerate([(model, on_cpu), (on_cpu, model)], 3):
            ids = prompt(14, seed)
            maker.engine.save_prefix(ids[0, :12].tolist(), tmp_path / f"{seed}")
            user.engine.load_prefix(tmp_path / f"{seed}")
            (output,) = user.engine.generate([ids[0].tolist()], SamplingParams(max_tokens=4, **GREEDY))
            assert (output.cached_tokens, output.token_ids) == (12, reference_steps(reference, ids, 4)[0])


@full
def test_a_ranks_own_heads_go_through_the_attention_kernel_and_its_drafts_are_checked(machine, llama, reference):
    machine.install("xla").with_kernels().plug_in("trn2")
    settings = {"attn_kernel_enabled": True, "speculation_length": 2, "vocab_parallel": True, "sequence_length": 32}
    with load(llama, tp_degree=2, sequence_parallel_enabled=True, **settings) as model:
        ids = prompt(4).repeat(1, 3)
        (output,) = model.engine.generate([ids[0].tolist()], SamplingParams(max_tokens=16, **GREEDY))
        assert output.token_ids == reference_steps(reference, ids, 16)[0]
        assert (len(machine.take("kernel")), model.engine.stats.draft_tokens > 0) == (3, True)


@full
def test_an_export_for_more_cores_than_the_host_has_is_checked_on_the_cpu(machine, cli, llama, tmp_path):
    machine.install("xla").plug_in("inf2")
    flags = ("--target", "inf2", "--pp_degree", 2, "--tp_degree", 2, "--sequence_length", 8, "--json")
    code, output, error = cli("export", "-m", llama, *flags, tmp_path / "out")
    assert (code, json.loads(output)["validated_on"], cores(machine)) == (0, "cpu", []), error
    with pytest.raises(errors.DeviceError, match="put 4 ranks here, but this host has 2 Neuron cores"):
        load(tmp_path / "out")


@full
def test_an_artifact_for_one_of_several_hosts_has_the_same_programs(machine, llama, tmp_path):
    machine.install("xla")
    export(llama, target="trn2", tp_degree=2, sequence_length=4).close()
    machine.take("compile")
    with export(llama, target="trn2", tp_degree=2, sequence_length=4, start_rank_id=1, local_ranks_size=1) as model:
        model.save_pretrained(tmp_path / "out")
    assert machine.take("compile") == []


def test_one_rank_and_its_draft_take_the_core_that_is_named_and_keep_it(machine, llama, draft):
    machine.install("xla").plug_in("trn2")
    load(llama, sequence_length=4, device_ids=[2], speculation_length=1, draft_model=draft)
    assert cores(machine) == ["2"]
    with pytest.raises(errors.DeviceError, match=r"core 1, for pp_degree or device_ids.*in a new process"):
        load(llama, device_ids=[1])


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        ({}, {"tp_degree": 8}, "put 8 ranks here, but this host has 4 Neuron cores at logical_nc_config=2"),
        ({}, {"tp_degree": 2, "device_ids": [0, 4]}, r"device_ids=\[0, 4\], but this host has 4 Neuron cores"),
        ({"NEURON_RT_VISIBLE_CORES": "0,3-9"}, {"tp_degree": 3}, "2 Neuron cores within NEURON_RT_VISIBLE_CORES"),
        ({"NEURON_RT_VISIBLE_CORES": "all"}, {}, "NEURON_RT_VISIBLE_CORES='all' can't be read"),
        ({"NEURON_RT_ROOT_COMM_ID": "127.0.0.1:1"}, {"tp_degree": 2, "pp_degree": 2}, "stages needs its own"),
    ],
)
def test_ranks_that_the_host_cant_seat_are_refused_before_compiling(
    machine, llama, monkeypatch, variables, settings, message
):
    machine.install("xla").plug_in("trn2")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(errors.OptimumExtError, match=message):
        load(llama, **settings)
    assert machine.take("compile") == []


def test_a_default_group_of_the_users_is_refused_since_the_sdk_would_trace_for_it(machine, llama, monkeypatch):
    machine.install("xla")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.raises(errors.DeviceError, match="don't call init_process_group"):
        export(llama, target="trn2", tp_degree=2)
