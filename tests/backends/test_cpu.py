"""The compile cache, and what happens when compiling can't be done."""

import json
import logging
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map

from optimum_ext import NeuronConfig, NeuronModelForCausalLM, errors, register_neuron_config
from optimum_ext.artifact.cache import CompileCache
from optimum_ext.backends.cpu import files, library
from optimum_ext.engine.executor import Row, Want
from tests.checkpoints import assert_each_row_as_if_alone, build, prompt

load = NeuronModelForCausalLM.from_pretrained


@register_neuron_config
class PartlyUnpacked(NeuronConfig):
    unpacked: tuple[str, ...] = ()

    @property
    def weights_to_skip_layout_optimization(self):
        return list(self.unpacked)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "empty-cache"))


@pytest.mark.usefixtures("model")
def test_other_weights_depth_batch_and_lengths_compile_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(CompileCache, "build", lambda *_: pytest.fail("compiled"))
    reference = build(tmp_path, seed=1, num_hidden_layers=3, rope_theta=77.0)
    model = load(tmp_path, batch_size=3, sequence_length=77, pa_block_size=7, require_compiled=True)
    assert_each_row_as_if_alone(model, reference, [prompt(9)])


@pytest.mark.usefixtures("model")
def test_a_traced_constant_is_part_of_a_graphs_key(tmp_path, monkeypatch):
    def refuse(graph, *_):
        raise RuntimeError(f"error: asked for {graph.function}")

    monkeypatch.setattr(files, "trace_graph", refuse)
    build(tmp_path, rms_norm_eps=0.25)
    with pytest.raises(errors.CompilationError, match=r"Tracing the block graph failed.*epsilon=0.25"):
        load(tmp_path)


def test_no_compiled_file_asks_for_an_executable_stack(artifact):
    """Since 2.41, glibc refuses to load one that does."""
    headers = subprocess.check_output(["readelf", "-lW", *artifact.glob("graphs/cpu/*/*.so")], text=True)
    assert [line.split()[-2] for line in headers.splitlines() if "GNU_STACK" in line] == ["RW"]


def test_a_damaged_cache_entry_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path))

    def make(folder):
        (folder / "made.so").write_bytes(b"whole")
        return folder / "made.so"

    cache = CompileCache("cpu")
    cache.build("key", make).write_bytes(b"who")
    assert cache.find("key") is None
    assert cache.build("key", make).read_bytes() == b"whole"


def test_a_step_neither_copies_the_pool_nor_touches_pages_that_are_not_in_use(llama):
    model = load(llama, pa_num_blocks=100_000)
    pool_bytes = model.engine.core.executor.graph_runner.cache["cache.0.keys"].nbytes
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, resident_bytes()
    model.generate(prompt(6), max_new_tokens=3)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before[0]
    assert resident_bytes() - before[1] < pool_bytes / 10
    assert faults * resource.getpagesize() < pool_bytes / 10


def test_a_bad_index_inside_a_compiled_graph_is_an_error_and_leaves_the_threads_as_they_were(model):
    threads = torch.get_num_threads()
    with pytest.raises(errors.StepError, match=r"block graph failed.*a slot is out of range"):
        model.engine.core.executor.launch([Row([5], 0, 1, [[10**6]], Want.NOTHING, None)], None)
    assert torch.get_num_threads() == threads


def placed(model, module):
    return tree_map(model.loaded_model().weights._placed.__getitem__, module.weights)


def test_named_weights_stay_unpacked(llama, reference, tmp_path):
    config = PartlyUnpacked(unpacked=("*.k_proj.weight", "*.up_proj.weight"))
    load(llama, neuron_config=config).save_pretrained(tmp_path / "saved")
    model = load(tmp_path / "saved")
    block = placed(model, model.plan.decoder.blocks[0])
    assert torch.equal(block["mlp"]["layer"]["up"]["weight"], reference.model.layers[0].mlp.up_proj.weight)
    assert block["mixer"]["layer"]["qkv"]["weight"].shape == (120, 72)
    assert block["mlp"]["layer"]["gate"]["weight"].dim() == 4
    assert_each_row_as_if_alone(model, reference, [prompt(20)])


def test_an_unknown_weight_to_leave_unpacked_is_refused(llama):
    with pytest.raises(errors.IncompatibleConfigError, match=r"'lm_hed.weight'.*'lm_head.weight'"):
        load(llama, neuron_config=PartlyUnpacked(unpacked=("lm_hed.weight",)))


def test_a_tied_embedding_and_head_are_one_copy(tmp_path):
    build(tmp_path, tie_word_embeddings=True)
    model = load(tmp_path)
    decoder = model.plan.decoder
    assert placed(model, decoder.embedding)["table"] is placed(model, decoder.head)["output"]["weight"]
    unpacked = load(tmp_path, neuron_config=PartlyUnpacked(unpacked=("lm_head.weight",)), enforce_eager=True)
    assert unpacked.plan.unpacked == {"model.embed_tokens.weight"}


@pytest.mark.usefixtures("no_compiler")
def test_without_a_compiler_it_runs_eagerly_with_one_warning(llama, reference):
    with pytest.warns(UserWarning, match=r"Install g\+\+") as caught:
        model = load(llama)
    assert (len(caught), model.backend) == (1, "eager")
    assert_each_row_as_if_alone(model, reference, [prompt(9)])
    with pytest.raises(errors.CompilationError, match="no C"):
        load(llama, require_compiled=True)


def test_an_artifacts_code_runs_only_when_it_is_trusted(artifact, reference, request, python):
    request.getfixturevalue("no_compiler")
    with pytest.warns(UserWarning, match="trust_remote_code"):
        assert load(artifact).backend == "eager"
    code = f"""
import torch
from torch.utils._pytree import tree_map
from optimum_ext import NeuronModelForCausalLM
model = NeuronModelForCausalLM.from_pretrained({str(artifact)!r}, trust_remote_code=True)
print(model.backend, model.generate(torch.tensor({prompt(5).tolist()}), max_new_tokens=4).tolist())
"""
    assert python("-c", code).stdout == f"cpu {reference.generate(prompt(5), max_new_tokens=4).tolist()}\n"


def test_without_a_compiler_a_plan_has_graphs_only_if_the_artifacts_are_trusted(artifact, request, cli):
    request.getfixturevalue("no_compiler")
    plans = [json.loads(cli("plan", "-m", artifact, "--json", *trust)[1]) for trust in ([], ["--trust_remote_code"])]
    assert [[graph["name"] for graph in plan["graphs"]] for plan in plans] == [[], ["embedding", "block", "head"]]


def test_kernels_from_another_version_are_rebuilt_with_a_line_that_says_why(artifact, tmp_path, monkeypatch, caplog):
    (built,) = artifact.glob("graphs/cpu/*/*.so")
    monkeypatch.setattr(files, "build_library", lambda *given: given[-1] / shutil.copy(built, given[-1]))
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "Ada's cache"))
    manifest, source = artifact / "manifest.json", files.library_digest()
    manifest.write_text(manifest.read_text().replace(source, "older"))
    with caplog.at_level(logging.INFO, "optimum_ext"):
        assert load(artifact).backend == "cpu"
    assert [message for message in caplog.messages if "ing the a" in message or "once" in message] == [
        f"Rebuilding the artifact's graphs: they were built with optimum-ext source 'older', and this is '{source}'.",
        f"Compiling the {built.parent.name} kernels. This happens once, and serves every model.",
    ]


@pytest.mark.full
def test_the_kernels_build_where_the_compiler_and_the_cache_have_spaces_in_their_paths(llama, tmp_path, monkeypatch):
    (compiler := tmp_path / "my bin/g++").parent.mkdir()
    compiler.symlink_to(shutil.which("g++"))
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "Ada's cache"))
    assert load(llama, require_compiled=True).backend == "cpu"


@pytest.mark.usefixtures("model")
def test_once_the_kernels_are_built_a_new_shape_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    reference = build(tmp_path, hidden_size=84, intermediate_size=52, rms_norm_eps=0.125)
    assert_each_row_as_if_alone(load(tmp_path, require_compiled=True), reference, [prompt(9)])


def test_an_artifacts_programs_are_used_with_no_trust_and_stay_out_of_the_cache(
    artifact, reference, compile_cache, tmp_path, monkeypatch
):
    shutil.copytree(compile_cache, tmp_path / "cache", ignore=shutil.ignore_patterns("*.program", ".building-*"))
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "trace_graph", lambda _: pytest.fail("traced"))
    assert_each_row_as_if_alone(load(artifact, require_compiled=True), reference, [prompt(9)])
    assert not list((tmp_path / "cache").rglob("*.program"))


def test_a_platform_wheels_kernels_need_neither_a_compiler_nor_a_cache(artifact, llama, reference, request, tmp_path):
    (built,) = artifact.glob("graphs/cpu/*/*.so")
    request.getfixturevalue("no_compiler")
    request.getfixturevalue("monkeypatch").setattr(library, "PREBUILT", tmp_path)
    shutil.copy(built, tmp_path / library.prebuilt_name(built.parent.name))
    (tmp_path / "empty-cache").write_text("a file, where nothing can be stored")
    model = load(llama, require_compiled=True)
    assert_each_row_as_if_alone(model, reference, [prompt(9)])
    model.save_pretrained(tmp_path / "saved")
    load(tmp_path / "saved", enforce_eager=True).save_pretrained(tmp_path / "again")
    for name in ("saved", "again"):
        assert [path.read_bytes() for path in (tmp_path / name).rglob("*.so")] == [built.read_bytes()]


def test_native_code_under_a_programs_name_never_runs(artifact, request):
    (built,), manifest = artifact.glob("graphs/cpu/*/*.so"), artifact / "manifest.json"
    manifest.write_text(manifest.read_text().replace(built.name, built.rename(built.with_suffix(".program")).name))
    request.getfixturevalue("no_compiler")
    with pytest.raises(errors.CompilationError, match="no C"):
        load(artifact, trust_remote_code=True, require_compiled=True)


@pytest.mark.usefixtures("no_compiler")
def test_a_failing_compiler_is_quoted_and_leaves_nothing(llama, tmp_path, monkeypatch):
    compiler = tmp_path / "c++"
    compiler.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo old && exit\necho "fatal error: cstdint" >&2; exit 1\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(errors.CompilationError, match=r"kernels failed: fatal error: cstdint"):
        load(llama)
    assert [path.name for path in (tmp_path / "empty-cache/cpu").iterdir()] == ["locks"]
