"""An int8 KV cache, with its own scales and with calibrated ones."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_ext import NeuronConfig, NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.cli.main import main
from tests.checkpoints import byte_tokenizer, prompt
from tests.families import HYBRIDS, build_family, every_family
from tests.quantization.stored import export, mean_kl

EAGER = ["--target=cpu", "--enforce_eager", "--sequence_length=128"]
TEXT = "".join(chr(32 + (7 * index + index**2 // 5) % 95) for index in range(1, 900)).strip()
NAME, MOST_KL = "kv_scales.safetensors", 0.003


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, target="cpu", enforce_eager=True, **settings)


def calibrate(model, folder, text=TEXT, encoding="utf-8"):
    folder.with_suffix(".txt").write_bytes(text.encode(encoding))
    arguments = ["calibrate", "-m", model, *EAGER, "--input_file", folder.with_suffix(".txt"), folder]
    assert main(list(map(str, arguments))) == 0
    return folder


@pytest.fixture(scope="module")
def scales(llama, tmp_path_factory):
    return calibrate(llama, tmp_path_factory.mktemp("kv") / "scales")


@pytest.mark.parametrize("is_static", [False, True])
def test_the_pool_holds_bytes_and_the_logits_stay_close(load, llama, reference, scales, is_static):
    model = load(llama, kv_cache_dtype="int8", kv_scale_dir=scales if is_static else None, sequence_length=128)
    assert {pool.dtype for pool in model.engine.core.executor.graph_runner.cache.values()} == {torch.int8}
    result = model.generate(
        prompt(50), max_new_tokens=30, eos_token_id=None, return_dict_in_generate=True, output_logits=True
    )
    expected = reference(result.sequences).logits[0, 49:-1]
    assert 1e-7 < mean_kl(expected, torch.cat(result.logits).cpu()) < MOST_KL * (3 if is_static else 1)
    assert model.verify().passed


def test_scales_are_the_texts_largest_values_with_headroom_and_a_keys_pair_shares_one(llama, reference, tmp_path):
    held = load_file(calibrate(llama, tmp_path / "scales", TEXT[:100].strip()) / NAME)
    cache = reference(torch.tensor([byte_tokenizer().encode(TEXT[:100].strip())]), use_cache=True).past_key_values
    for index, layer in enumerate(cache.layers):
        pairs = layer.keys[0].unflatten(2, (2, -1)).norm(dim=2).amax(1).repeat(1, 2)
        for half, peaks in (("keys", pairs), ("values", layer.values[0].abs().amax(1))):
            torch.testing.assert_close(held[f"layers.{index}.{half}"], peaks.flatten() * 1.25 / 127, atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    "family", every_family("ernie4_5", "deepseek_v3", among=["ernie4_5", "deepseek_v3", "gemma4_text", *HYBRIDS])
)
def test_static_scales_follow_reordered_keys_latents_and_layers_without_kv(family, tmp_path):
    build_family(tmp_path / "in", family)
    byte_tokenizer().save_pretrained(tmp_path / "in")
    scales = calibrate(tmp_path / "in", tmp_path / "scales")
    report = eager(tmp_path / "in", kv_cache_dtype="int8", kv_scale_dir=scales, sequence_length=64).verify()
    assert report.relative_error < report.tolerance < 0.3


def test_scales_from_too_little_text_are_warned_of_and_fail_the_check(cli, llama, tmp_path):
    (tmp_path / "one.txt").write_text("a")
    assert "may clip" in cli("calibrate", "-m", llama, *EAGER, "--input_file", tmp_path / "one.txt", tmp_path)[2]
    with pytest.raises(errors.ValidationError, match=r"scales of kv_scale_dir=.* more text"):
        eager(llama, kv_cache_dtype="int8", kv_scale_dir=tmp_path, sequence_length=64).verify()


def test_however_the_text_was_saved_the_scales_are_the_same(llama, tmp_path):
    plain = load_file(calibrate(llama, tmp_path / "plain", "One line,\nand é.\n") / NAME)
    for encoding in ("utf-8-sig", "utf-16"):
        other = calibrate(llama, tmp_path / encoding, "One line,\r\nand é.", encoding)
        torch.testing.assert_close(load_file(other / NAME), plain, atol=0, rtol=0)


def test_an_artifact_keeps_its_scales_and_can_take_others_or_none(llama, reference, scales, tmp_path):
    copied, ids = shutil.copytree(scales, tmp_path / "own"), prompt(30)
    artifact = export(llama, tmp_path / "artifact", kv_cache_dtype="int8", kv_scale_dir=copied)
    expected = eager(llama, kv_cache_dtype="int8", kv_scale_dir=scales)(ids).logits
    save_file({name: 8 * each for name, each in load_file(scales / NAME).items()}, copied / NAME)
    eager(artifact).save_pretrained(tmp_path / "again")
    assert torch.equal(eager(tmp_path / "again")(ids).logits, expected)
    assert torch.equal(eager(artifact, neuron_config=NeuronConfig.from_pretrained(artifact))(ids).logits, expected)
    assert mean_kl(expected, eager(artifact, kv_scale_dir=copied)(ids).logits) > MOST_KL
    torch.testing.assert_close(
        eager(artifact, kv_cache_dtype=None)(ids).logits, reference(ids).logits, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    "degrees",
    [{}, pytest.param({"tp_degree": 4, "flash_decoding_enabled": True}, marks=pytest.mark.full), {"tp_degree": 3}],
    ids=str,
)
def test_a_saved_prefix_loads_under_any_degrees_but_only_with_the_same_scales(llama, scales, tmp_path, degrees):
    ids, params = prompt(40)[0].tolist(), SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    settings = {"kv_cache_dtype": "int8", "kv_scale_dir": scales, "pa_block_size": 8, "sequence_length": 64}
    (expected,) = eager(llama, **settings).engine.generate([ids], params)
    with eager(llama, **settings, **degrees) as model:
        model.engine.save_prefix(ids[:32], tmp_path / "prefix")
        model.engine.load_prefix(tmp_path / "prefix")
        (output,) = model.engine.generate([ids], params)
    assert (output.token_ids, output.cached_tokens) == (expected.token_ids, 32)
    for others, message in (({"kv_cache_dtype": "int8"}, "other KV scales"), ({}, "holds KV in int8")):
        with pytest.raises(errors.InputError, match=message):
            eager(llama, **others).engine.load_prefix(tmp_path / "prefix")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda held: held.pop("layers.1.values"), "layers.1.values of .* is missing"),
        (lambda held: held.update({"layers.2.keys": torch.ones(24)}), "layers.2.keys of .* has no place"),
        (lambda held: held.update({"layers.0.keys": torch.ones(5)}), r"layers.0.keys of .*\[5\], but .*\[24\]"),
        (lambda held: held["layers.0.keys"][3].fill_(torch.nan), "layers.0.keys of .* isn't a positive number"),
        (lambda held: held["layers.0.keys"][3].zero_(), "layers.0.keys of .* isn't a positive number"),
    ],
)
def test_a_bad_scale_is_named(llama, scales, tmp_path, edit, message):
    edit(held := load_file(scales / NAME))
    save_file(held, tmp_path / NAME)
    with pytest.raises(errors.InputError, match=message):
        eager(llama, kv_cache_dtype="int8", kv_scale_dir=tmp_path)


def test_absent_or_damaged_scales_are_refused(llama, scales, tmp_path):
    data = (scales / NAME).read_bytes()
    for held, message in (
        (None, "is not a folder with"),
        (data[:-9], "damaged"),
        (data[:-3] + b"\1" + data[-2:], "digest"),
    ):
        if held:
            (tmp_path / NAME).write_bytes(held)
        with pytest.raises(errors.InputError, match=message):
            eager(llama, kv_cache_dtype="int8", kv_scale_dir=tmp_path)


def test_calibrate_replaces_nothing_unasked_and_names_bad_input(cli, llama, scales, artifact, tmp_path):
    text, copied = scales.with_suffix(".txt"), shutil.copytree(scales, tmp_path / "own")
    (tmp_path / "empty").write_text(" \n")
    for file, folder, message in (
        (text, copied, "Add --overwrite"),
        (text, artifact, "is an artifact"),
        (tmp_path / "empty", tmp_path / "new", "is empty"),
        (tmp_path / "absent", tmp_path / "new", "absent"),
    ):
        code, _, error = cli("calibrate", "-m", llama, *EAGER, "--input_file", file, folder)
        assert (code, message in error) == (2, True), error
    output = cli(
        "calibrate", "-m", llama, *EAGER, "--input_file", text, "--max_tokens=9", "--overwrite", "--json", copied
    )[1]
    assert (json.loads(output)["tokens"], (copied / NAME).read_bytes() == (scales / NAME).read_bytes()) == (9, False)
