"""What compiling for Neuron leaves in the user's folders, and in the files that may be pushed."""

import zipfile

import pytest
import torch

from optimum_ext.backends.neuron.tracing import strip_source_locations


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_saved_module_runs_without_its_source_locations(tmp_path):
    def unpacked():
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    torch.jit.save(torch.jit.script(Doubling()), path := tmp_path / "programs.pt")
    assert __file__.encode() in unpacked()
    strip_source_locations(path)
    assert (__file__.encode() in unpacked(), torch.jit.load(path)(torch.tensor(3)).item()) == (False, 6)


@pytest.mark.full
def test_each_compilation_keeps_its_logs_apart_from_the_users_files(machine, cli, llama, tmp_path):
    machine.install("xla")
    (theirs := tmp_path / "logs/log-neuron-cc.txt").parent.mkdir()
    theirs.write_text("mine")
    flags = "--target", "trn1", "--sequence_length", 2, "--disable-validation", "--compiler_workdir", theirs.parent
    code, _, error = cli("export", "-m", llama, *flags, tmp_path / "out")
    assert (code, theirs.read_text(), len(list(theirs.parent.glob("*/log-neuron-cc.txt")))) == (0, "mine", 1), error
