import errno
import itertools
import os
import resource

import pytest

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.artifact import atomic

from_pretrained = NeuronModelForCausalLM.from_pretrained


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def other(llama):
    return from_pretrained(llama, batch_size=7, enforce_eager=True)


@pytest.fixture(params=["exchange", "two renames"])
def either_swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)


@pytest.mark.usefixtures("either_swap")
def test_an_artifact_is_replaced_only_when_asked_and_the_users_files_stay(artifact, other):
    (artifact / "notes").mkdir()
    (artifact / "notes/mine.txt").write_text("keep")
    with pytest.raises(errors.DestinationError, match="overwrite"):
        other.save_pretrained(artifact)
    other.save_pretrained(artifact, overwrite=True)
    assert from_pretrained(artifact).neuron_config.batch_size == 7
    assert (artifact / "notes/mine.txt").read_text() == "keep"
    assert not (artifact / "graphs").exists()
    assert list(artifact.parent.iterdir()) == [artifact]


def test_a_template_added_to_the_old_artifact_is_kept_but_not_used(artifact, other):
    (artifact / "chat_template.json").write_text('{"chat_template": "old"}')
    with pytest.warns(UserWarning, match=r"chat_template.json.*added after export"):
        from_pretrained(artifact)
    with pytest.warns(UserWarning, match=r"kept as chat_template.json.old"):
        other.save_pretrained(artifact, overwrite=True)
    assert [path.name for path in artifact.glob("chat_template.json*")] == ["chat_template.json.old"]


def test_an_edit_to_the_old_artifact_is_kept_aside_unless_the_new_one_has_it(other, tmp_path):
    other.save_pretrained(artifact := tmp_path / "artifact")
    (artifact / "chat_template.jinja").write_text("mine")
    with pytest.warns(UserWarning, match="changed after export"):
        from_pretrained(artifact).save_pretrained(artifact, overwrite=True, disable_validation=True)
    assert [path.read_text() for path in artifact.glob("chat_template*")] == ["mine"]
    (artifact / "chat_template.jinja").write_text("mine again")
    with pytest.warns(UserWarning, match=r"kept as chat_template.jinja.old"):
        other.save_pretrained(artifact, overwrite=True)
    assert (artifact / "chat_template.jinja.old").read_text() == "mine again"


@pytest.mark.parametrize("has_links", [True, False])
def test_a_replaced_artifact_keeps_its_modes_and_is_closed_while_it_is_written(has_links, other, tmp_path, monkeypatch):
    def no_link(*_, **__):
        raise OSError(errno.EPERM, "no hard links here")

    other.save_pretrained(artifact := tmp_path / "artifact")
    (artifact / "notes").mkdir()
    (artifact / "notes/run.sh").write_text("mine")
    modes = {".": 0o750, "notes": 0o700, "notes/run.sh": 0o700, "weights": 0o710, "weights/head.0.safetensors": 0o600}
    for name, mode in modes.items():
        (artifact / name).chmod(mode)
    seen = set()
    monkeypatch.setattr(os, "fsync", lambda _: seen.update(path.stat().st_mode & 0o777 for path in tmp_path.iterdir()))
    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    other.save_pretrained(artifact, overwrite=True)
    assert ({name: (artifact / name).stat().st_mode & 0o777 for name in modes}, seen) == (modes, {0o700, 0o750})


def test_what_is_not_an_artifact_is_never_replaced(checkpoint, other):
    (checkpoint / "manifest.json").write_text('{"name": "a web app"}')
    before = contents(checkpoint)
    for destination in (checkpoint, checkpoint / "config.json", checkpoint / "config.json/below"):
        with pytest.raises(errors.DestinationError):
            other.save_pretrained(destination, overwrite=True)
    assert contents(checkpoint) == before


def test_an_empty_folder_and_a_link_are_written_through(other, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    other.save_pretrained(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert from_pretrained(tmp_path / "real").neuron_config.batch_size == 7


def test_running_out_of_space_leaves_nothing(other, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(errors.DiskFullError, match="Free some space"):
            other.save_pretrained(tmp_path / "new/parents/artifact")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == {}


@pytest.mark.usefixtures("either_swap")
def test_a_failure_at_any_sync_leaves_the_old_artifact_or_the_new(artifact, other, monkeypatch):
    seen = set()
    for failing in itertools.count():
        calls = itertools.count()

        def sync(_, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", sync)
        try:
            other.save_pretrained(artifact, overwrite=True)
            break
        except errors.DiskFullError:
            seen.add(from_pretrained(artifact).neuron_config.batch_size)
            assert list(artifact.parent.iterdir()) == [artifact]
    assert seen == {4, 7}


STOPPING = """
import errno, itertools, os, signal, sys
from pathlib import Path
from optimum_ext.artifact import atomic
from optimum_ext.checkpoint.location import LoadOptions, Location
from optimum_ext.artifact.manifest import Manifest
from optimum_ext.artifact.writer import check_destination, new_artifact
destination, how, swap = Path(sys.argv[1]), *sys.argv[2:]
if swap == "two renames":
    atomic._exchange = lambda *_: False

def write(content):
    with new_artifact(check_destination(destination, True), True) as artifact:
        for name in ("config.json", "weights/a", f"weights/{content}"):
            artifact.add(name, content.encode())

def stop(frame, event, function):
    is_io = event == "c_call" and "posix" in repr(getattr(function, "__self__", None)) + str(function.__module__)
    is_io = (is_io and function.__name__ != "fspath") or (event == "c_call" and "io." in repr(function))
    if is_io and next(calls) == last:
        os.write(1, b"stopped ")
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.EIO, "it failed")

for last in itertools.count():
    write("old")
    (destination / "notes").write_text("mine")
    assert list(destination.parent.iterdir()) == [destination]
    if not os.fork():
        calls = itertools.count()
        try:
            sys.setprofile(stop)
            write("new")
        finally:
            sys.setprofile(None)
            os._exit(next(calls) <= last)
    is_done = os.wait()[1] == 256
    Location(destination, LoadOptions(), ())  # as loading begins
    manifest = Manifest.read(destination / "manifest.json")
    assert all(manifest.matches(name, destination / name) for name in manifest.files)
    held = {(destination / name).read_text() for name in manifest.files}
    print(*held, (destination / "notes").read_text(), flush=True)
    if is_done:
        break
"""


@pytest.mark.parametrize(
    ("how", "swap"),
    [
        ("killed", "two renames"),
        ("failing", "exchange"),
        pytest.param("killed", "exchange", marks=pytest.mark.full),
        pytest.param("failing", "two renames", marks=pytest.mark.full),
    ],
)
def test_a_writer_stopped_at_each_io_call_leaves_the_old_artifact_or_the_new(how, swap, python, tmp_path):
    done = python("-c", STOPPING, tmp_path / "artifact", how, swap)
    assert done.returncode == 0, done.stderr
    *stopped, last = done.stdout.splitlines()
    assert (set(stopped), last, len(stopped) > 100) == ({"stopped old mine", "stopped new mine"}, "new mine", True)
