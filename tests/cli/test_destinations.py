"""A command replaces only a file that it wrote itself, and the file keeps its permissions."""

import os

import pytest
import torch
from safetensors.torch import save

from optimum_ext._files import replace_file

TEXT = "--input_file", "text.txt"
WRITERS = {
    "trace.json": ("generate", "--prompt", "A", "--max_new_tokens", 1, "--trace", "trace.json"),
    "kv_scales.safetensors": ("calibrate", *TEXT, "--overwrite", "."),
    **{
        name: ("benchmark", "--prompt_length", 2, "--max_new_tokens", 2, "--runs", 1, "--plot", name)
        for name in ("chart.png", "chart.svg", "chart.pdf")
    },
}
THEIRS = {
    "trace.json": b'{"traceEvents": [], "displayTimeUnit": "ms"}',
    "kv_scales.safetensors": save({"layers.0.keys": torch.ones(2)}),
}


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("Some text.")


@pytest.mark.parametrize("name", WRITERS)
def test_a_command_replaces_its_own_file_through_a_link_and_no_one_elses(name, cli, llama, tmp_path):
    def run():
        return cli(*WRITERS[name], "-m", llama, "--enforce_eager", "--sequence_length", 16)

    (real := tmp_path / "real").touch(0o600)
    (tmp_path / name).symlink_to(real)
    for _ in range(2):
        inode = real.stat().st_ino
        assert (run()[0], real.stat().st_ino != inode, real.stat().st_mode & 0o777) == (0, True, 0o600)
    real.write_bytes(theirs := THEIRS.get(name, b"<svg>mine</svg>"))
    code, _, error = run()
    assert (code, "never replaced" in error, "Loading" in error, real.read_bytes()) == (2, True, False, theirs)


@pytest.mark.parametrize("trace", ["text.txt", "out.jsonl", "link"])
def test_two_flags_may_not_name_one_file(trace, cli, llama, tmp_path):
    (tmp_path / "link").symlink_to("out.jsonl")
    code, _, error = cli("generate", "-m", llama, *TEXT, "--output_file", tmp_path / "out.jsonl", "--trace", trace)
    assert (code, "and --trace both name" in error, (tmp_path / "text.txt").read_text()) == (2, True, "Some text.")


def test_a_prefix_file_is_made_in_an_empty_file_and_keeps_its_mode(cli, llama, tmp_path, monkeypatch):
    (prefix := tmp_path / "prefix").touch(0o600)
    for text in ("One.", "Two."):
        (tmp_path / "text.txt").write_text(text)
        monkeypatch.setattr("sys.stdin", open(os.devnull))  # noqa: SIM115
        flags = "--system_prompt_file", "text.txt", "--prefix_file", prefix, "--enforce_eager"
        assert cli("chat", "-m", llama, *flags)[0] == 0
        assert (text.encode() in prefix.read_bytes(), prefix.stat().st_mode & 0o777) == (True, 0o600)


def test_the_temporary_file_is_never_more_open_than_the_old_one(tmp_path, monkeypatch):
    (path := tmp_path / "text.txt").chmod(0o640)
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append(os.fstat(file).st_mode & 0o777))
    replace_file(path, b"new")
    assert (seen, path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == ([0o600], 0o640, [path])
