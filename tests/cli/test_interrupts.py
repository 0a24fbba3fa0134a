"""Ctrl-C, as a terminal sends it."""

import pytest

from optimum_ext.cli.main import COMMANDS

# The signal comes as the named module is about to be imported.
INTERRUPTED = """
import runpy, signal, sys
module = sys.argv.pop(1)
sys.addaudithook(lambda event, about: event == "import" and about[0] == module and signal.raise_signal(signal.SIGINT))
runpy.run_module("optimum_ext")
"""
MODEL = "-m", "model"
ARGUMENTS = {
    "export": (*MODEL, "out"),
    "generate": (*MODEL, "--prompt=Hi"),
    "serve": (*MODEL, "--port=0"),
    "calibrate": (*MODEL, "--input_file=model/config.json", "out"),
    "push": (*MODEL, "ada/tiny"),
    "doctor": (),
    "cache": ("lookup", *MODEL),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_ends_cleanly(command, llama, python, tmp_path):
    (tmp_path / "model").symlink_to(llama)
    done = python("-c", INTERRUPTED, "torch._utils", command, *ARGUMENTS.get(command, MODEL), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.split()[-1]) == (130, "", "Interrupted.")
    assert ("Traceback" in done.stderr, (tmp_path / "out").exists()) == (False, False)


def test_it_is_quiet_before_the_command_begins(python):
    done = python("-c", INTERRUPTED, "pydantic", "doctor")
    assert (done.returncode, done.stderr) == (130, "")
