"""Export and first load: with and without the SDK or a device, and what reaches the compiler."""

import importlib
import json
import logging

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, NxDNeuronConfig, errors
from tests.checkpoints import assert_each_row_as_if_alone, edit_tensors, prompt
from tests.families import build_family

load, export = NeuronModelForCausalLM.from_pretrained, NeuronModelForCausalLM.export
SMALL = ("--sequence_length", 16)  # four programs
TILING = "--cc-pipeline-tiling-factor"


@pytest.fixture(scope="module")
def deferred(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deferred") / "artifact"
    settings = {"sequence_length": 16, "neuron_route": "xla", "optlevel": 3, "logical_nc_config": 1}
    export(llama, target="trn2", defer_compile=True, **settings).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("instance", "extra"), [("inf2.xlarge", "[neuron]"), ("trn3.48xlarge", "[neuron-native]")])
def test_without_the_sdk_export_exits_5_and_says_how_to_go_on(machine, cli, llama, tmp_path, instance, extra):
    code, _, error = cli("export", "-m", llama, "--instance_type", instance, tmp_path / "out")
    assert (code, (tmp_path / "out").exists()) == (5, False)
    assert all(words in error for words in (extra, "pip.repos.neuron.amazonaws.com", "--defer_compile"))


@pytest.mark.parametrize(
    ("route", "versions", "flags", "message"),
    [
        ("xla", {"torch_neuronx": "1.0", "neuronx_distributed": "0.1"}, (), "pip uninstall torch-neuronx neuronx-dist"),
        (
            "xla",
            {"neuronx_cc": "1.0.post1"},
            (),
            "placeholders are installed in place of the SDK's packages: neuronx-cc",
        ),
        ("xla", {"neuronx_distributed": None}, (), "neuronx-distributed isn't installed"),
        ("xla", {"neuronx_cc": None}, (), "needs the Neuron compiler. neuronx-cc isn't installed"),
        ("xla", {}, ("--neuron_route", "native"), "optimum-ext[neuron-native]"),
        ("native", {}, ("--neuron_route", "xla"), "Use neuron_route='native'"),
        ("native", {}, ("--target", "inf2"), "needs the SDK's xla route"),
    ],
)
def test_the_wrong_sdk_is_named(machine, cli, llama, tmp_path, route, versions, flags, message):
    machine.install(route, **versions)
    code, _, error = cli("export", "-m", llama, "--target", "trn2", *flags, tmp_path / "out")
    assert (code, message in error) == (5, True), error


def test_what_no_device_could_hold_is_refused_before_it_is_compiled(cli, llama, tmp_path):
    flags = ("--target", "inf2", "--defer_compile", "--pa_num_blocks", 1_500_000)
    code, _, error = cli("export", "-m", llama, *flags, tmp_path / "out")
    assert (code, "the KV pool 18.4 GB, but a rank on inf2 has 17.2 GB" in error) == (5, True), error


def test_a_pool_that_leaves_no_room_for_programs_is_warned_of(cli, llama):
    from optimum_ext.plan.memory import check_fixed_shapes_fit
    from optimum_ext.plan.resolve import make_plan

    with pytest.warns(UserWarning, match="14.7 GB of a rank's 17.2 GB. Programs and scratch can add 25%"):
        check_fixed_shapes_fit(make_plan(llama, {"target": "inf2", "pa_num_blocks": 1_200_000}))
    _, output, _ = cli("plan", "-m", llama, "--target", "inf2", "--pa_num_blocks", 1_200_000)
    assert "No. A rank needs 18.43 GB" in output


def test_a_named_target_that_is_absent_is_never_replaced(machine, llama):
    machine.install("xla").plug_in("inf2")
    with pytest.raises(errors.DeviceError, match=r"target='trn2'.*this machine has inf2"):
        load(llama, target="trn2")


def test_devices_without_an_sdk_are_warned_of(machine, llama):
    machine.plug_in("trn1")
    with pytest.warns(UserWarning, match="has trn1 devices, but can't use them.*pip install.*Running on cpu"):
        assert NeuronModelForCausalLM.get_neuron_config(llama).target == "cpu"


def test_a_deferred_artifact_runs_here_on_the_cpu(deferred, reference):
    with pytest.warns(UserWarning, match="made for trn2.*Running on cpu") as caught:
        model = load(deferred)
    assert (len(caught), model.backend) == (1, "cpu")
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(9)])


def test_a_deferred_artifact_compiles_and_checks_itself_at_its_first_load_alone(machine, deferred, reference, caplog):
    machine.install("xla").plug_in("trn2")
    with caplog.at_level(logging.INFO, "optimum_ext"):
        model = load(deferred)
    assert {(call["lnc"], call["optlevel"]) for call in machine.take("compile") if "tag" in call} == {(1, 3)}
    assert "The logits match the reference logits that the artifact keeps" in caplog.text
    assert machine.take("run")
    load(deferred, is_prefix_caching=True)  # as chat chooses
    assert (machine.take("compile"), machine.take("run")) == ([], [])
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(9)])


def test_wrong_programs_fail_every_load_until_they_pass(machine, cli, deferred, monkeypatch):
    machine.install("xla").plug_in("trn2")
    monkeypatch.setenv("STAND_IN_SPOILS", "weight3")
    for _ in range(2):
        code, output, error = cli("generate", "-m", deferred, "--prompt", "Hi")
        assert (code, output, "The logits differ" in error) == (8, "", True)
    with pytest.raises(errors.ValidationError, match="differ from transformers"):
        load(deferred, disable_validation=True).verify()


def test_an_artifact_with_no_target_takes_the_device_and_says_if_it_cant_check_itself(machine, llama, tmp_path):
    load(llama, enforce_eager=True, sequence_length=16).save_pretrained(tmp_path / "out", disable_validation=True)
    machine.install("xla").plug_in("inf2")
    assert load(tmp_path / "out").backend == "eager"
    with pytest.warns(UserWarning, match="keeps no reference logits"):
        assert load(tmp_path / "out", enforce_eager=False).neuron_config.target == "inf2"


def test_programs_compiled_with_no_device_travel_in_the_artifact(machine, cli, llama, checkpoint, tmp_path, caplog):
    machine.install("xla")
    code, output, _ = cli("export", "-m", llama, "--target", "trn1", *SMALL, "--json", tmp_path / "out")
    assert (code, json.loads(output)["validated_on"], machine.take("run")) == (0, "cpu", [])
    transformer, *programs = machine.take("compile")
    assert transformer["target"] == "trn1"
    assert {program["tag"]: (program["optlevel"], program["tensorizer_options"][1]) for program in programs} == {
        "context_encoding_1x16_over_16": (1, f"{TILING}=2"),
        "chunk_1x16_over_16": (1, f"{TILING}=2"),
        "token_generation_1x1_over_16": (2, f"{TILING}=1"),
        "scoring_1x16_over_16": (1, f"{TILING}=2"),
    }
    assert {
        (program["target"], program["lnc"], program["auto_cast"], program["model_type"]) for program in programs
    } == {("trn1", 1, "none", "transformer")}

    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].mul_(2))
    with pytest.warns(UserWarning, match="Nothing had to be compiled"):
        fine_tune = export(checkpoint, target="trn1", sequence_length=16, compiler_workdir=tmp_path / "logs")
    assert machine.take("compile") == []
    for use in (lambda: fine_tune.generate(prompt(3)), lambda: fine_tune(prompt(3)), fine_tune.verify):
        with pytest.raises(errors.DeviceError, match="can only be saved"):
            use()

    machine.install("xla", neuronx_cc=None).plug_in("trn1").empty_caches()
    with pytest.raises(errors.DeviceError, match="those of the artifact run only with trust_remote_code"):
        load(tmp_path / "out")
    assert load(tmp_path / "out", trust_remote_code=True).backend == "neuron"
    assert machine.take("compile") == []
    assert machine.take("run")  # they hadn't been checked on a device

    machine.install("xla", torch_neuronx="2.9.0.2.14.1")
    load(tmp_path / "out", trust_remote_code=True)
    assert "built with torch-neuronx '2.9.0.2.13.1', and this is '2.9.0.2.14.1'" in caplog.text
    assert machine.take("compile")


@pytest.mark.parametrize("route", ["xla", pytest.param("native", marks=pytest.mark.full)])
def test_settings_and_the_users_own_flags_reach_the_compiler(machine, cli, tmp_path, monkeypatch, route):
    reference = build_family(tmp_path / "mistral", "mistral")
    machine.install(route).with_kernels()
    monkeypatch.setenv("NEURON_CC_FLAGS", "--enable-saturate-infinity --tensorizer-options='--own=1' --cache_dir /x")
    flags = ("--target", "trn3", "-O3", "--cc_pipeline_tiling_factor", 4, "--attn_kernel_enabled", *SMALL)
    assert (
        cli("export", "-m", tmp_path / "mistral", *flags, "--compiler_workdir", tmp_path / "a b", tmp_path / "o")[0]
        == 0
    )
    compiled = machine.take("compile")
    if route == "xla":
        assert compiled.pop(0)["lnc"] == 2  # what rearranges the weights
    assert {(each["target"], each["lnc"], each["optlevel"], each["enable_saturate_infinity"]) for each in compiled} == {
        ("trn3", 2, 3, True)
    }
    assert sorted(each["tensorizer_options"][1] for each in compiled) == [f"{TILING}={n}" for n in (1, 4, 4, 4)]
    assert all("--own=1" in each["tensorizer_options"] for each in compiled)
    assert len(list((tmp_path / "a b").rglob("log-neuron-cc.txt"))) == 4 + (route == "xla")
    assert {call["grid"] for call in machine.take("kernel")} == {2}
    if route == "native":
        assert {each["aliased"] for each in compiled} == {4}  # each layer's pools are written in place
        assert sorted(each["static"] for each in compiled) == [0, 0, 0, 12]  # token generation's matrices are laid out

    machine.plug_in("trn3").empty_caches()
    model = load(tmp_path / "o", trust_remote_code=True)
    assert machine.take("compile") == []
    assert_each_row_as_if_alone(model, reference, [prompt(12), prompt(3)], count=3)


@pytest.mark.parametrize("route", ["xla", pytest.param("native", marks=pytest.mark.full)])
def test_the_compilers_own_complaint_is_passed_on(machine, cli, llama, tmp_path, monkeypatch, route):
    machine.install(route)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--no-such-flag")
    code, _, error = cli("export", "-m", llama, "--target", "trn2", *SMALL, tmp_path / "out")
    assert (code, "unrecognized arguments: --no-such-flag" in error, "compiler_workdir" in error) == (6, True, True)


@pytest.mark.full
def test_the_native_route_says_why_it_cant_compile(machine, llama, monkeypatch):
    machine.install("native")
    monkeypatch.setenv("STAND_IN_CANT_LOWER", "1")
    with pytest.raises(errors.CompilationError, match=r"failed: no lowering for aten\.tril\. compiler_workdir"):
        export(llama, target="trn2", sequence_length=2)


@pytest.mark.full
def test_native_programs_that_the_sdk_wont_use_are_compiled_again_and_not_in_silence(
    machine, llama, tmp_path, monkeypatch, caplog
):
    machine.install("native")
    export(llama, target="trn2", sequence_length=2).save_pretrained(tmp_path / "out")
    machine.install("native", neuronx_cc="2.29.0.0").plug_in("trn2").empty_caches()
    load(tmp_path / "out", trust_remote_code=True)
    assert "built with neuronx-cc '2.28.1.0', and this is '2.29.0.0'" in caplog.text
    monkeypatch.setenv("STAND_IN_COMPILES", "1")
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3")  # part of the SDK's key, and not of ours
    with pytest.warns(UserWarning, match="gained 4 programs"):
        load(tmp_path / "out")


@pytest.mark.full
def test_an_op_that_the_native_route_runs_on_the_cpu_is_an_error(machine, llama, monkeypatch):
    machine.install("native").plug_in("trn2")
    monkeypatch.setenv("STAND_IN_FALLS_BACK", "aten::tril")
    with pytest.raises(errors.CompilationError, match="ran aten::tril on the CPU"):
        load(llama, sequence_length=2)


@pytest.mark.parametrize(
    ("variable", "value", "settings", "message"),
    [
        ("NEURON_CC_FLAGS", "--target=trn1", {}, "target of trn1, but target='trn2'"),
        ("NEURON_CC_FLAGS", "--lnc 1", {}, "logical_nc_config of 1"),
        ("NEURON_CC_FLAGS", "-O1", {"optlevel": 2}, "optlevel of 1, but optlevel=2"),
        ("NEURON_CC_FLAGS", f"--tensorizer-options={TILING}=3", {"cc_pipeline_tiling_factor": 2}, "factor of 3"),
        ("NEURON_CC_FLAGS", "--x='", {}, "NEURON_CC_FLAGS can't be read"),
        ("NEURON_LOGICAL_NC_CONFIG", "1", {}, "logical_nc_config=2, but this process has NEURON_LOGICAL_NC_CONFIG=1"),
    ],
)
def test_a_variable_may_not_contradict_a_setting(machine, llama, monkeypatch, variable, value, settings, message):
    machine.install("xla").plug_in("trn2")
    monkeypatch.setenv(variable, value)
    with pytest.raises(errors.OptimumExtError, match=message):
        load(llama, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enforce_eager": True}, "enforce_eager=True uses no compiler"),
        ({"compiler_workdir": "logs"}, "defer_compile doesn't run it"),
        ({"target": "trn1", "tp_degree": 3}, "tp_degree=3, but trn1 can connect only 1, 2, 8, 16, 32 cores"),
        ({"tp_degree": 2, "draft_model": "any", "speculation_length": 2}, "draft_model names a model for Neuron"),
        ({"on_device_sampling": True, "max_topk": 1025, "config_overrides": {"vocab_size": 2000}}, "max_topk=1024"),
        ({"target": "cpu"}, "defer_compile=True is for the Neuron compiler"),
        ({"target": "cpu", "optlevel": 1}, "optlevel=1 is for the Neuron compiler"),
    ],
)
def test_what_neuron_cant_honour_is_refused_by_name(llama, settings, message):
    settings = settings | ({"draft_model": llama} if "draft_model" in settings else {})
    with pytest.raises(errors.IncompatibleConfigError, match=message):
        export(llama, defer_compile=True, **{"target": "trn2"} | settings)


@pytest.mark.parametrize("route", ["xla", "native"])
@pytest.mark.full
def test_a_long_context_gets_aws_flags_and_a_longer_timeout(machine, llama, route):
    machine.install(route).plug_in("trn2")
    sizes = {"sequence_length": 32768, "prefill_chunk_size": 4, "enable_bucketing": False}
    load(llama, **sizes, config_overrides={"max_position_embeddings": 32768})
    variables, page = machine.take("start")[0]["variables"], 1024 if route == "xla" else None
    assert {each["hbm_scratchpad_page_size"] for each in machine.take("compile") if "skipped" not in each} == {page}
    assert (variables["NEURON_RT_EXEC_TIMEOUT"], variables.get("NEURON_SCRATCHPAD_PAGE_SIZE")) == (
        "600",
        page and "1024",
    )


@pytest.mark.full
def test_the_compilers_that_run_at_once_fit_the_hosts_memory(machine, llama, monkeypatch):
    machine.install("xla").plug_in("inf2")
    route = importlib.import_module("optimum_ext.backends.neuron.xla")
    monkeypatch.setattr(route, "host_memory", lambda: 100 << 30)
    monkeypatch.setattr(route, "allowed_cpus", lambda: range(16))
    load(llama, sequence_length=1)
    assert machine.take("build")[0]["max_workers"] == 8


@pytest.mark.full
def test_the_value_that_importing_torch_gives_the_runtimes_variable_is_not_the_users(machine, llama, monkeypatch):
    machine.install("native").plug_in("trn2")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    load(llama, sequence_length=2, logical_nc_config=1)
    assert machine.take("start")[0]["variables"]["NEURON_LOGICAL_NC_CONFIG"] == "1"
    with pytest.raises(errors.DeviceError, match="logical_nc_config=2, but this process has"):
        load(llama, sequence_length=2)


def test_export_runs_the_portability_check_with_no_sdk(cli, llama, tmp_path, monkeypatch):
    from optimum_ext.modeling.layers import mlp

    monkeypatch.setitem(mlp.ACTIVATIONS, "silu", lambda x: x.cumsum(1))
    code, _, error = cli("export", "-m", llama, "--target", "inf2", "--defer_compile", tmp_path / "out")
    assert (code, "layer 0" in error, "aten.cumsum" in error, (tmp_path / "out").exists()) == (6, True, True, False)


def test_a_model_on_the_device_saves_the_weights_that_it_loaded_or_none(machine, checkpoint, tmp_path):
    class Plain(NxDNeuronConfig):
        @property
        def weights_to_skip_layout_optimization(self):
            return ["*.o_proj.weight"]

    machine.install("xla").plug_in("inf2")
    model = load(checkpoint, neuron_config=Plain(sequence_length=16))
    assert machine.take("compile")[0]["skipped"] == 5 + 2  # the norms, which are no matrices, and those two
    model.save_pretrained(tmp_path / "out")
    edit_tensors(checkpoint, lambda tensors: tensors.update({"model.norm.weight": torch.zeros(72)}))
    with pytest.raises(errors.CheckpointError, match="has changed since it was loaded"):
        model.save_pretrained(tmp_path / "other")
