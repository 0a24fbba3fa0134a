"""Every file of an artifact, damaged in turn."""

import logging
import shutil
import warnings

import pytest

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.backends.cpu import files
from tests.checkpoints import prompt, reference_steps

load = NeuronModelForCausalLM.from_pretrained


def damages(folder, pattern):
    """Each is undone before the next."""
    for path in sorted(folder.rglob(pattern)):
        whole = path.read_bytes()
        middle = len(whole) // 2
        changes = [None, b"", whole[:middle]]
        if path.suffix in (".safetensors", ".enc", ".so", ".program"):
            changes += [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in (0, 9, middle, len(whole) - 1)]
        for change in changes:
            path.unlink()
            if change is not None:
                path.write_bytes(change)
            yield path
            path.write_bytes(whole)


@pytest.mark.parametrize("form", ["plain", "encrypted, quantized"])
def test_any_file_but_a_graph_gives_exit_code_4_and_its_name(form, llama, cli, tmp_path):
    (tmp_path / "key").write_bytes(bytes(32))
    key = [] if form == "plain" else ["--key_file", tmp_path / "key"]
    assert (
        cli("export", "-m", llama, "--enforce_eager", *key, *["--quantization=int4"] * bool(key), tmp_path / "a")[0]
        == 0
    )
    seen = set()
    for path in damages(tmp_path / "a", "*.*"):
        code, out, error = cli("generate", "-m", tmp_path / "a", "--prompt=Hi", *key)
        assert (code, out, path.name in error) == (4, "", True), (path, error)
        seen.add(path.name)
    assert len(seen) >= 11


def test_a_damaged_graph_is_never_loaded_but_rebuilt(artifact, reference, tmp_path, monkeypatch, caplog):
    """What stands in for the compiler gives the file that it gave before."""
    good, built = shutil.copy(next(artifact.glob("graphs/cpu/*/*.so")), tmp_path), []
    monkeypatch.setattr(files, "build_library", lambda *given: given[-1] / shutil.copy(good, given[-1]))
    expected = reference_steps(reference, prompt(5), 2)[0]
    for count, path in enumerate(damages(artifact / "graphs", "*.*")):
        monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / f"cache{count}"))
        with caplog.at_level(logging.WARNING, "optimum_ext"):
            model = load(artifact, trust_remote_code=True)
        (what,) = model.loaded_model().backend.built
        assert path.name.partition("-")[0] in what
        assert path.suffix == ".program" or path.name in caplog.messages[-1]
        assert model.generate(prompt(5), max_new_tokens=2)[0, 5:].tolist() == expected
        built.append(what)
    assert len(built) == 28


def test_text_files_saved_again_by_an_editor_are_used_with_a_warning_each(artifact, reference):
    names = ["config.json", "generation_config.json", "neuron_config.json", "tokenizer.json", "chat_template.jinja"]
    for name in names:
        (artifact / name).write_bytes((artifact / name).read_text().replace("\n  ", "\r\n  ").encode("utf-16"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load(artifact)
    assert sorted(str(each.message).split()[0] for each in caught) == sorted(names)
    assert model.generate(prompt(5), max_new_tokens=2)[0, 5:].tolist() == reference_steps(reference, prompt(5), 2)[0]
    (artifact / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(errors.ArtifactError, match=r"chat_template.jinja.*line 1"):
        load(artifact)
