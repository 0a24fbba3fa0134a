"""Which of a checkpoint's files are its weights, and naming the true cause when they are in another format."""

import json
import struct

import pytest

from optimum_ext import errors
from tests.checkpoints import assert_same_logits, build, eager, edit_json

GGUF = b"GGUF" + struct.pack("<IQQ", 3, 0, 0)  # the header of version 3, with no tensors
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\nsize 5\n"
NOT_READ = r"GGUF isn't read\. Name the checkpoint that it was converted from"


@pytest.fixture
def gguf(tmp_path):
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf/model-Q4_K_M.gguf").write_bytes(GGUF)
    return tmp_path / "gguf/model-Q4_K_M.gguf"


def test_gguf_is_named_as_a_file_and_as_a_folder(gguf, cli, tmp_path):
    for name in (gguf, gguf.parent):
        code, _, error = cli("export", "-m", name, tmp_path / "artifact")
        assert (code, "GGUF isn't read" in error) == (errors.CheckpointError.exit_code, True)


def test_gguf_is_named_as_the_weights_of_a_checkpoint(gguf, llama):
    with pytest.raises(errors.CheckpointError, match=NOT_READ):
        eager(llama, weight_file=gguf)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_gguf_is_known_by_its_content_under_any_name(name, checkpoint):
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / name).write_bytes(GGUF)
    for model in (checkpoint, checkpoint / name):
        with pytest.raises(errors.CheckpointError, match=NOT_READ):
            eager(model)


@pytest.mark.parametrize("beside", [[], ["config.json"], ["tokenizer.json"]], ids=str)
def test_gguf_on_the_hub_is_named_and_not_downloaded(beside, gguf, llama, hub):
    for name in beside:
        gguf.with_name(name).write_bytes((llama / name).read_bytes())
    hub.put("ada/tiny-GGUF", gguf.parent)
    for name, options in [("", {}), ("", {"weight_file": gguf.name}), (f"/{gguf.name}", {})]:
        with pytest.raises(errors.CheckpointError, match=NOT_READ):
            eager(f"ada/tiny-GGUF{name}", **options)
    assert not [name for name in hub.downloaded if name.endswith(".gguf")]


def test_gguf_beside_the_usual_weights_is_no_obstacle_and_gets_no_blame(checkpoint, reference):
    (checkpoint / "model.gguf").write_bytes(GGUF)
    assert_same_logits(eager(checkpoint), reference)
    (checkpoint / "config.json").unlink()
    with pytest.raises(errors.CheckpointError, match=r"has no config\.json"):
        eager(checkpoint)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("onnx/model.onnx", "ONNX"),
        ("flax_model.msgpack", "Flax"),
        ("tf_model.h5", "TensorFlow"),
        ("weights.npz", "MLX"),
        ("openvino_model.bin", "OpenVINO"),
        ("consolidated.00.pth", "original"),
    ],
)
def test_weights_in_another_format_are_named(name, kind, checkpoint):
    (checkpoint / name).parent.mkdir(exist_ok=True)
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / name).write_bytes(bytes(64))
    with pytest.raises(errors.CheckpointError, match=f"holds {name}.*{kind} format.*isn't read"):
        eager(checkpoint)


def test_a_checkpoint_quantized_by_mlx_is_named(checkpoint):
    section = {"group_size": 64, "bits": 4}
    edit_json(checkpoint / "config.json", quantization=section, quantization_config=section)
    with pytest.raises(errors.CheckpointError, match="quantized in the MLX format"):
        eager(checkpoint)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_a_json_file_that_is_a_git_lfs_pointer_is_named(name, checkpoint):
    if "index" in name:
        (checkpoint / "model.safetensors").unlink()
    (checkpoint / name).write_text(LFS_POINTER)
    with pytest.raises(errors.CheckpointError, match=f"{name} of .* Git LFS pointer"):
        eager(checkpoint).tokenizer("text")


@pytest.mark.parametrize("shard_size", ["100KB", "1GB"])
def test_a_variant_is_read_when_it_is_asked_for_and_pointed_out_when_it_is_not(shard_size, tmp_path):
    reference = build(tmp_path / "checkpoint", save={"variant": "fp32", "max_shard_size": shard_size})
    with pytest.raises(errors.CheckpointError, match=r"holds model\..*fp32\..*weight_file"):
        eager(tmp_path / "checkpoint")
    eager(tmp_path / "checkpoint", variant="fp32").save_pretrained(tmp_path / "artifact")
    model = eager(tmp_path / "artifact")
    assert_same_logits(model, reference)
    assert "transformers" in model.verify().reference


def test_the_weights_that_the_config_names_win_over_the_usual_ones(checkpoint, tmp_path):
    reference = build(tmp_path / "other", seed=1)
    (tmp_path / "other/model.safetensors").rename(checkpoint / "tuned.safetensors")
    edit_json(checkpoint / "config.json", transformers_weights="tuned.safetensors")
    assert_same_logits(eager(checkpoint), reference)
    edit_json(checkpoint / "config.json", transformers_weights="../checkpoint/tuned.safetensors")
    with pytest.raises(errors.CheckpointError, match="transformers_weights="):
        eager(checkpoint)


def test_a_single_file_on_the_hub_wins_over_a_stale_index(checkpoint, reference, hub):
    index = {"weight_map": dict.fromkeys(reference.state_dict(), "model-00001-of-00001.safetensors")}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.put("ada/tiny", checkpoint)
    assert_same_logits(eager("ada/tiny"), reference)
