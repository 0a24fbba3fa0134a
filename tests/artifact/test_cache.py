import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.artifact.cache import CompileCache
from optimum_ext.artifact.stores import Stores
from optimum_ext.backends.builds import Builds
from optimum_ext.configs.loading import LoadOptions
from tests.checkpoints import assert_each_row_as_if_alone, prompt


def maker(content):
    def make(folder):
        (folder / "made.so").write_bytes(content)
        return folder / "made.so"

    return make


def obtain(content=b"built here", **options):
    builds = Builds("cpu/avx2", {}, "g++", Stores(LoadOptions(**options)))
    return builds.obtain("key", "a graph", maker(content)).read_bytes()


@pytest.fixture
def cache(cli, tmp_path, monkeypatch):
    """Runs the command, on an empty cache."""
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CUSTOM_CACHE_REPO")
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "hf-home"))

    def run(*arguments):
        code, out, error = cli("cache", *arguments, "--json")
        assert code == 0, error
        return json.loads(out)

    return run


def test_the_least_recently_used_go_when_the_cap_is_passed(cache, monkeypatch):
    monkeypatch.setenv("OPTIMUM_EXT_CACHE_SIZE", "3.5kB")
    local = CompileCache("cpu")
    for age, key in enumerate("cba"):
        os.utime(local.build(key, maker(key.encode() * 1000)), (0, 1000 - age))
    local.find("a")
    local.path_of("my-notes.txt").write_text("not an entry")
    local.build("d", maker(b"d" * 1000)).write_bytes(b"damaged")
    assert [key for key in "abcd" if local.find(key)] == ["a", "c"]
    assert [cache("status")[name] for name in ("files", "bytes", "max_bytes")] == [3, 2007, 3500]
    assert [name[:5] for name in cache("cleanup")["removed"]] == ["cpu/d"]
    assert (len(cache("cleanup", "--max_size=1kB")["removed"]), cache("cleanup", "--all")["bytes"]) == (1, 1000)


def test_cleanup_covers_any_back_end_and_leaves_other_programs_files(cache, tmp_path):
    built = CompileCache("toy").build("key", maker(b"built here"))
    foreign = tmp_path / "cache/downloads" / f"data-{'0' * 32}.zip"
    foreign.parent.mkdir()
    foreign.write_text("named like an entry")
    assert cache("cleanup", "--all")["removed"] == [f"toy/{built.name}"]
    assert foreign.exists()


def test_shared_files_run_only_when_trusted_and_never_pass_for_this_machines(hub, cache, tmp_path, caplog):
    assert cache("create") == {"shared_cache": "ada/optimum-ext-cache"}
    obtain(b"built elsewhere")
    assert [len(cache("synchronize")["uploaded"]) for _ in range(2)] == [1, 0]
    assert hub.repos["ada/optimum-ext-cache"].private
    cache("cleanup", "--all")
    assert obtain(trust_remote_code=True) == obtain(trust_remote_code=True, local_files_only=True) == b"built elsewhere"
    assert obtain(b"apart", trust_remote_code=True, disable_neuron_cache=True) == b"apart"
    assert (cache("status")["files"], obtain()) == (0, b"built here")
    assert "those of the shared cache run only with trust_remote_code" in caplog.text
    assert obtain(b"apart", disable_neuron_cache=True) == b"apart"
    assert (cache("set", "--clear"), cache("status")["shared_cache"]) == ({"shared_cache": None}, None)


def test_programs_are_counted_and_cleaned_but_never_uploaded(hub, cache):
    CompileCache("cpu").replace("block", b"[]", ".program")
    obtain()
    cache("create")
    assert sorted(name[:7] for name in cache("synchronize")["uploaded"]) == ["cpu/key"]
    assert (cache("status")["files"], len(cache("cleanup", "--all")["removed"])) == (2, 2)


def test_cleanup_leaves_what_only_resembles_an_entry(cache, tmp_path):
    theirs = [tmp_path / "cache/cpu" / name for name in (f"report-{'0' * 32}.pdf", ".building-notes/plan.txt")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert (cache("cleanup", "--all")["removed"], [path.read_text() for path in theirs]) == ([], ["mine", "mine"])


def test_a_compiled_file_with_a_local_path_is_never_uploaded(hub, cache, cli, tmp_path):
    contents = {"a": b"\0./torch/utils.h\0", "b": b"\0/home/ada/env/utils.h\0", "c": bytes(tmp_path / "cache/neuron/x")}
    for key, content in contents.items():
        CompileCache("cpu").build(key, maker(content))
    cache("create")
    assert "2 files, such as" in cli("cache", "synchronize")[2]
    assert [data for name, data in hub.files("ada/optimum-ext-cache").items() if "/" in name] == [contents["a"]]


@pytest.mark.parametrize("fault", ["absent", "down", "damaged", "no id"])
def test_a_shared_cache_that_fails_costs_a_warning_and_a_compile(fault, hub, cache, monkeypatch):
    cache("create", "-n", "ada/shared")
    obtain(b"built elsewhere")
    (name,), _ = cache("synchronize")["uploaded"], cache("cleanup", "--all")
    hub.files("ada/shared")[name] = b"damaged"
    monkeypatch.setenv("CUSTOM_CACHE_REPO", {"absent": "ada/absent", "no id": "a/b/c"}.get(fault, "ada/shared"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if fault == "down":
            monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.warns(UserWarning, match="shared cache.*isn't used") as caught:
            assert obtain(trust_remote_code=True) == b"built here"
    assert len(caught) == 1


@pytest.mark.usefixtures("model")
def test_a_model_runs_on_the_shared_caches_graphs(hub, cache, artifact, llama, reference, tmp_path, monkeypatch):
    assert cache("lookup", llama, "--target=cpu")["to_compile_if_trusted"] == 1
    shutil.copytree(next(artifact.glob("graphs/cpu/*")), tmp_path / "theirs/cpu")
    cache("create")
    cache("synchronize", "--cache_dir", tmp_path / "theirs")
    found = cache("lookup", "-m", llama, "--target=cpu")
    assert ([file["in"] for file in found["files"]], found["to_compile"]) == ([["the shared cache"]], 1)
    monkeypatch.setenv("CXX", "absent")
    model = NeuronModelForCausalLM.from_pretrained(llama, target="cpu", trust_remote_code=True, require_compiled=True)
    assert_each_row_as_if_alone(model, reference, [prompt(5)])


def test_processes_that_want_the_same_files_at_once_build_each_once(cache, tmp_path):
    code = """
import sys, time
from optimum_ext.artifact.cache import CompileCache
def make(folder):
    print(key, flush=True)
    with (folder / "made.so").open("w") as file:
        for _ in range(3):
            file.write(key), file.flush(), time.sleep(0.003)
    return folder / "made.so"
for key in map(str, range(30)[:: int(sys.argv[1])]):
    assert CompileCache("cpu").build(key, make).read_text() == key * 3
"""
    commands = [[sys.executable, "-c", code, step] for step in ("1", "-1", "1")]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    assert sorted(int(key) for process in processes for key in process.communicate()[0].split()) == list(range(30))
    assert [process.returncode for process in processes] == [0, 0, 0]


@pytest.mark.full
def test_two_exports_at_once_share_one_empty_cache(cache, llama, reference, tmp_path):
    export = [sys.executable, "-m", "optimum_ext", "export", "-m", llama, "--target=cpu", "--json"]
    processes = [subprocess.Popen([*export, tmp_path / name], stdout=subprocess.PIPE) for name in "ab"]
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert sum("kernels" in what for report in reports for what in report["compiled"]) == 1
    assert {report["validation"]["passed"] for report in reports} == {True}
    assert cache("status")["files"] == 4
