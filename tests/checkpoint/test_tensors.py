"""Reading a safetensors file a tensor at a time."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from optimum_ext.checkpoint import tensors
from optimum_ext.errors import CheckpointError

SMALL = {f"small.{index}": torch.full((8,), float(index)) for index in range(50)}


@pytest.fixture
def path(tmp_path):
    save_file(SMALL | {"large": torch.ones(5 << 20)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def files(path):
    return tensors.TensorFiles([path], "the model", CheckpointError)


def test_a_file_is_opened_once_for_many_small_tensors(files, path, monkeypatch):
    opened = []
    monkeypatch.setattr(tensors, "safe_open", lambda name, **how: opened.append(name) or safe_open(name, **how))
    torch.testing.assert_close({name: files.read(name) for name in SMALL}, SMALL)
    assert opened == [path]


def test_dropping_a_large_tensor_unmaps_its_file(files, path):
    large = files.read("large")
    assert str(path) in Path("/proc/self/maps").read_text()
    del large
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_change_to_the_file_between_reads_is_seen(files, path):
    files.read("small.1")
    save_file({"small.2": torch.zeros(8)}, path)
    assert not files.read("small.2").any()
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(CheckpointError, match="damaged or unreadable"):
        files.read("small.2")
    path.unlink()
    with pytest.raises(CheckpointError, match="damaged or unreadable"):
        files.read("small.2")
