"""The forms that checkpoints come in, and those that must be refused."""

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import EOS, SMOL, assert_each_row_as_if_alone, build, edit_json, edit_tensors, prompt

load = NeuronModelForCausalLM.from_pretrained
EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=["embedding", "head", "both"])
def test_tied_weights_may_be_stored_under_either_name_or_both(names, tmp_path):
    reference = build(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda all_: all_.update({n: t.clone() for t in [all_.pop(EMBEDDING)] for n in names}))
    assert_each_row_as_if_alone(load(tmp_path), reference, [prompt(5)])


def test_sharded_weights_are_read_and_a_missing_shard_is_named(tmp_path):
    reference = build(tmp_path, save={"max_shard_size": "100KB"})
    assert_each_row_as_if_alone(load(tmp_path), reference, [prompt(5)])
    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(errors.CheckpointError, match=f"has no {shard.name}"):
        load(tmp_path)


@pytest.mark.parametrize("edit", [{"head_dim": None}, {"drop": ["head_dim", "rms_norm_eps", "hidden_act", "mlp_bias"]}])
def test_null_and_absent_keys_take_transformers_defaults(edit, checkpoint, reference):
    edit_json(checkpoint / "config.json", **edit)
    assert_each_row_as_if_alone(load(checkpoint), reference, [prompt(5)])


def test_old_rotary_buffers_are_passed_over(checkpoint, reference):
    edit_tensors(checkpoint, lambda all_: all_.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}))
    assert_each_row_as_if_alone(load(checkpoint), reference, [prompt(5)])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor_reads_the_same(encoding, checkpoint, model):
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert load(checkpoint).tokenizer("héllo").input_ids == model.tokenizer("héllo").input_ids


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [({"torch_dtype": "float16"}, torch.float16), ({"dtype": "bfloat16"}, torch.bfloat16), ({}, torch.float32)],
)
def test_the_dtype_comes_from_either_key_or_else_the_tensors(keys, dtype, checkpoint):
    edit_json(checkpoint / "config.json", drop=["dtype", "torch_dtype"])
    edit_json(checkpoint / "config.json", **keys)
    assert NeuronModelForCausalLM.get_neuron_config(checkpoint).torch_dtype == dtype


def test_each_eos_of_the_generation_config_stops(checkpoint, model):
    endings = [model.generate(prompt(5, seed), max_new_tokens=3)[0, -1].item() for seed in (1, 2)]
    edit_json(checkpoint / "generation_config.json", eos_token_id=[EOS, *endings])
    for seed, ending in zip((1, 2), endings, strict=True):
        assert load(checkpoint).generate(prompt(5, seed), max_new_tokens=20)[0, 7:].tolist() == [ending]


def test_a_checkpoint_needs_no_tokenizer_while_it_is_given_ids(tmp_path):
    reference = build(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    model = load(tmp_path)
    assert torch.equal(model.generate(prompt(4)), reference.generate(prompt(4), max_new_tokens=20))
    with pytest.raises(errors.InputError, match="no tokenizer"):
        model.engine.generate(["text"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda all_: all_.pop(UP), f"lacks {UP}"),
        (lambda all_: all_.pop(HEAD), f"lacks {HEAD}"),
        (lambda all_: all_.update({UP: all_[UP].T.contiguous()}), rf"{UP}.*\[72, 100\].*\[100, 72\]"),
        (lambda all_: all_.update({UP: all_[UP].to(torch.int8)}), f"{UP}.*I8"),
        (lambda all_: all_.update({"model.norm.bias": torch.ones(72)}), "holds model.norm.bias"),
        (lambda all_: all_.update({f"{UP}_scale": torch.ones(1)}), f"holds {UP}_scale"),
        (lambda all_: all_.update({"model.layers.0.self_attn.q_norm.weight": torch.ones(12)}), "holds .*q_norm"),
    ],
    ids=["missing", "missing-head", "misshapen", "integers", "bias", "scale", "norm-in-a-block"],
)
def test_a_wrong_tensor_is_named(edit, message, checkpoint):
    edit_tensors(checkpoint, edit)
    with pytest.raises(errors.CheckpointError, match=message):
        load(checkpoint)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bloom"}, "model_type='bloom'.*qwen2, .*qwen3"),
        ({"hidden_act": "prelu"}, "hidden_act='prelu'"),
        ({"rope_scaling": {"rope_type": "axial", "factor": 2}}, "rope_type='axial'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 50.0}}}, "full_attention="),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config="),
        ({"rope_scaling": {"type": "linear"}}, "no factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size='wide'"),
        ({"vocab_size": None}, "no vocab_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads=4"),
    ],
)
def test_a_wrong_or_unsupported_option_is_named(changes, message, checkpoint):
    edit_json(checkpoint / "config.json", **changes)
    with pytest.raises(errors.CheckpointError, match=message):
        load(checkpoint)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(name, checkpoint):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-50])
    with pytest.raises(errors.CheckpointError, match=name):
        load(checkpoint)
    (checkpoint / name).unlink()
    with pytest.raises(errors.CheckpointError, match=f"has no .*{name}"):
        load(checkpoint)


def test_a_missing_checkpoint_is_named(tmp_path):
    with pytest.raises(errors.CheckpointError, match="absent doesn't exist"):
        load(tmp_path / "absent")
    with pytest.raises(errors.CheckpointError, match=r"'nobody/nothing'.*local_files_only"):
        load("nobody/nothing", local_files_only=True)


def test_a_missing_subfolder_on_the_hub_is_named():
    with pytest.raises(errors.CheckpointError, match=f"{SMOL}/absent has no config.json"):
        load(SMOL, subfolder="absent")


def test_a_subfolder_is_read(checkpoint, reference):
    assert_each_row_as_if_alone(load(checkpoint.parent, subfolder=checkpoint.name), reference, [prompt(5)])


def test_a_weight_that_float16_cannot_hold_is_refused(checkpoint):
    edit_tensors(checkpoint, lambda all_: all_[UP][0].fill_(1e5))
    with pytest.raises(errors.IncompatibleConfigError, match=f"{UP}.*bfloat16"):
        load(checkpoint, torch_dtype="float16", enforce_eager=True)


def test_nan_weights_give_an_error_not_text(checkpoint, load):
    edit_tensors(checkpoint, lambda all_: all_[UP][0].fill_(torch.nan))
    with pytest.raises(errors.StepError, match="nan"):
        load(checkpoint).generate(prompt(5))
