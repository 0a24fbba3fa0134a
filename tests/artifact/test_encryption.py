import base64
import json
import shutil

import pytest
import safetensors.torch
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.artifact import encryption as sealed
from optimum_ext.artifact.manifest import digest
from tests.checkpoints import assert_each_row_as_if_alone, edit_json, prompt

load = NeuronModelForCausalLM.from_pretrained
KEY = bytes(range(100, 132))


def backwards(data):
    return data[::-1]


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").write_bytes(KEY)
    return tmp_path / "key"


@pytest.fixture
def locked(model, key, tmp_path):
    model.save_pretrained(tmp_path / "locked", key_file=key)
    return tmp_path / "locked"


def test_the_files_open_as_the_manual_says_and_hold_nothing_plain(locked, reference):
    tensors = {}
    for path in (locked / "weights").iterdir():
        head, rest, pieces = (data := path.read_bytes())[:26], data[26:], []
        while rest:
            size, name = int.from_bytes(rest[:8], "little"), f"weights/{path.name}".encode()
            context = head + len(pieces).to_bytes(8, "little") + name
            pieces.append(AESGCM(KEY).decrypt(rest[8:20], rest[20 : 8 + size], context))
            rest = rest[8 + size :]
        tensors |= safetensors.torch.load(b"".join(pieces))
        assert not any(piece[:16] in data for piece in pieces)
    torch.testing.assert_close(tensors, reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "saved", [KEY, KEY + b"\r\n", f"{KEY.hex()}\r\n".encode("utf-16"), base64.b64encode(KEY) + b"\n"], ids=len
)
def test_it_loads_with_its_key_however_that_was_saved(saved, model, key, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(sealed, "_PIECE_BYTES", 1000)
    model.save_pretrained(tmp_path / "locked", key_file=key)
    key.write_bytes(saved)
    assert_each_row_as_if_alone(load(tmp_path / "locked", key_file=key), reference, [prompt(5)])


def test_loading_writes_nothing(locked, key, python):
    code = f"""
import resource
from optimum_ext import NeuronModelForCausalLM
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(NeuronModelForCausalLM.from_pretrained({str(locked)!r}, key_file={str(key)!r}).backend)
"""
    assert python("-c", code).stdout == "cpu\n"


def test_no_key_the_wrong_key_or_a_needless_one_is_named(locked, artifact, key, tmp_path):
    (tmp_path / "wrong").write_bytes(KEY[::-1])
    (tmp_path / "short").write_bytes(KEY[:16])
    for folder, options, error, message in [
        (locked, {}, errors.ArtifactError, "Give its file as key_file"),
        (locked, {"key_file": tmp_path / "wrong"}, errors.ArtifactError, "is the wrong key"),
        (locked, {"key_file": tmp_path / "short"}, errors.InputError, "should hold 32 bytes"),
        (locked, {"key_file": key, "embedding_on_disk": True}, errors.IncompatibleConfigError, "embedding_on_disk"),
        (artifact, {"key_file": key}, errors.ArtifactError, "isn't encrypted"),
        (artifact, {"decrypt": backwards, "encrypt": backwards}, errors.IncompatibleConfigError, "isn't encrypted"),
    ]:
        with pytest.raises(error, match=message):
            load(folder, **options)


@pytest.mark.parametrize("change", ["flipped", "cut", "another layer's", "another export's"])
def test_a_changed_file_is_refused_even_with_the_manifest_put_right(change, locked, model, key, tmp_path):
    model.save_pretrained(tmp_path / "other", key_file=key)
    data = (locked / (name := "weights/block-0.0.safetensors.enc")).read_bytes()
    data = {
        "flipped": data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
        "cut": data[:-99],
        "another layer's": (locked / name.replace("-0", "-1")).read_bytes(),
        "another export's": (tmp_path / "other" / name).read_bytes(),
    }[change]
    (locked / name).write_bytes(data)
    manifest = json.loads((locked / "manifest.json").read_text())
    manifest["files"][name] = {"size": len(data), "xxh3_128": digest(data)}
    (locked / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(errors.ArtifactError, match=name):
        load(locked, key_file=key)


def test_plain_weights_cant_be_slipped_into_an_encrypted_artifact(locked, key, llama):
    edit_json(locked / "manifest.json", checkpoint={"id": "ada/other", "commit": "0" * 40})
    with pytest.raises(errors.ArtifactError, match="also takes them from a checkpoint"):
        load(locked, key_file=key)
    shutil.copy(llama / "model.safetensors", locked)
    with pytest.raises(errors.ArtifactError, match="isn't encrypted"):
        load(locked, key_file=key)


def test_what_an_encrypted_model_saves_is_encrypted(locked, model, key, tmp_path):
    encrypted, tokens = load(locked, key_file=key), prompt(40)[0].tolist()
    encrypted.engine.save_prefix(tokens, tmp_path / "prefix")
    assert prompt(40).int().numpy().tobytes() not in (tmp_path / "prefix").read_bytes()
    assert load(locked, key_file=key).engine.load_prefix(tmp_path / "prefix") == 32
    with pytest.raises(errors.ArtifactError, match="prefix is encrypted"):
        model.engine.load_prefix(tmp_path / "prefix")
    encrypted.save_pretrained(tmp_path / "again")
    assert {path.suffix for path in (tmp_path / "again/weights").iterdir()} == {".enc"}


def test_a_users_own_functions_work_from_the_command_line_and_on_every_rank(cli, llama, tmp_path, monkeypatch):
    (tmp_path / "vault.py").write_text("def turn(data):\n    return data[::-1]\n")
    monkeypatch.chdir(tmp_path)
    settings, answer = ("--enforce_eager", "--quantization=int8"), ("--prompt=Hi", "--max_new_tokens=5")
    assert cli("export", "-m", llama, *settings, "--encrypt=vault:turn", "own")[0] == 0
    expected = cli("generate", "-m", llama, *settings, *answer)[:2]
    assert cli("generate", "-m", "own", "--decrypt=vault:turn", "--pp_degree=2", *answer)[:2] == expected
    for decrypt, message in [(lambda data: data, "doesn't undo"), (lambda _: 1 / 0, "raised ZeroDivisionError")]:
        with pytest.raises(errors.ArtifactError, match=message):
            load("own", decrypt=decrypt)
    with pytest.raises(errors.IncompatibleConfigError, match="must import decrypt"):
        load("own", decrypt=lambda data: data[::-1], tp_degree=2)
    model = load("own", decrypt=backwards)
    for save in (model.save_pretrained, lambda path: model.engine.save_prefix("Hi", path)):
        with pytest.raises(errors.InputError, match="Give encrypt or key_file"):
            save("plain")
    both = load("own", decrypt=backwards, encrypt=backwards)
    both.engine.save_prefix("x" * 40, "prefix")
    assert model.engine.load_prefix("prefix") == 32
