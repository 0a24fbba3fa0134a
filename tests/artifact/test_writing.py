import errno
import itertools
import os
import resource
import signal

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


def test_a_writer_killed_between_its_renames_is_recovered_from(artifact, other, python):
    code = """
import os, signal, sys
from pathlib import Path
from optimum_ext.artifact import atomic
atomic._exchange, rename, destination = lambda *_: False, os.rename, Path(sys.argv[1])
Path.rename = lambda *paths: (rename(*paths), os.kill(os.getpid(), signal.SIGKILL))
with atomic.staging(destination) as folder:
    atomic.swap_in(folder, destination)
"""
    assert python("-c", code, artifact).returncode == -signal.SIGKILL
    assert not artifact.exists()
    assert from_pretrained(artifact).neuron_config.batch_size == 4
    other.save_pretrained(artifact, overwrite=True)
    assert list(artifact.parent.iterdir()) == [artifact]
