"""Quantizing with `calibration_file`."""

import json
import os
import pathlib
import tempfile
from functools import partial

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.artifact.learned import LearnedWeights
from optimum_ext.export import calibration_text
from optimum_ext.export.calibration_text import MOST_TOKENS, read_pieces
from optimum_ext.quantization import gptq
from optimum_ext.quantization.matrix import dequantize, quantize
from optimum_ext.quantization.scheme import Scheme
from tests.backends.kernels import random
from tests.checkpoints import BOS, assert_each_row_as_if_alone, byte_tokenizer, edit_tensors
from tests.families import build_family, every_family
from tests.quantization.stored import export, in_transformers, mean_kl

eager = partial(NeuronModelForCausalLM.from_pretrained, target="cpu", enforce_eager=True, sequence_length=128)
LICENSE = (pathlib.Path(__file__).parents[2] / "LICENSE").read_text()
UNSEEN = byte_tokenizer()(LICENSE[6000:6100], return_tensors="pt").input_ids


@pytest.fixture
def calibrated(tmp_path):
    (tmp_path / "text").write_text(LICENSE[:2500])
    return {"quantization": "int4", "calibration_file": tmp_path / "text"}


def by_the_papers_rule(weight, matrix, hessian):
    """Optimal Brain Quantization in a fixed order, with the inverse worked out afresh at each step."""
    weight, groups = weight.double().clone(), torch.arange(weight.shape[1]) // matrix.scheme.group
    scales, zeros = matrix.scales.double()[:, groups], matrix.zeros.double()[:, groups]
    order = hessian.diagonal().argsort(descending=True)
    for step, k in enumerate(order):
        inverse = hessian[order[step:]][:, order[step:]].inverse()
        rounded = ((weight[:, k] / scales[:, k] + zeros[:, k]).round().clamp(0, 15) - zeros[:, k]) * scales[:, k]
        weight[:, order[step:]] -= ((weight[:, k] - rounded) / inverse[0, 0])[:, None] * inverse[0]
    return weight.float()


def test_the_codes_are_those_of_the_papers_rule_and_beat_plain_rounding(monkeypatch):
    monkeypatch.setattr(gptq, "_FLOOR", 0)
    weight, inputs = random(20, 150), random(900, 30) @ random(30, 150) + random(900, 150)
    scheme, moments = Scheme.ours("int4", None, 150), inputs.T @ inputs
    matrix = gptq.quantize_for_inputs(weight, scheme, moments)
    expected = by_the_papers_rule(weight, matrix, (0.9 * moments + 0.1 * moments.diagonal().diag()).double())
    assert ((dequantize(matrix) - expected).abs().amax(1) < 1e-4).sum() >= 19  # a tie may tip one row
    ours, plain = ((inputs @ (dequantize(each) - weight).T).norm() for each in (matrix, quantize(weight, scheme)))
    assert ours < 0.7 * plain


def test_a_massive_activation_doesnt_take_a_row_past_the_bound_that_verify_checks():
    """As in SmolLM2-135M, where one token gives a few inputs of a down projection thousands of times the usual size."""
    weight, inputs = random(50, 128), random(900, 128)
    inputs[0] *= 30
    inputs[0, 5] = 1e5
    matrix = gptq.quantize_for_inputs(weight, Scheme.ours("int4", None, 128), inputs.T @ inputs)
    steps = matrix.scales.float().repeat_interleave(64, 1)
    assert ((dequantize(matrix) - weight).norm(dim=1) <= 1.5 * steps.norm(dim=1)).all()


def test_an_expert_that_got_no_token_is_rounded_as_well_as_with_no_text():
    weight, scheme = random(9, 70), Scheme.ours("int4", 32, 70)
    ours = gptq.quantize_for_inputs(weight, scheme, torch.zeros(70, 70))
    assert (dequantize(ours) - weight).norm() <= 1.01 * (dequantize(quantize(weight, scheme)) - weight).norm()


@pytest.mark.parametrize("family", every_family("gpt2", "qwen3_moe"))
def test_every_family_comes_closer_to_its_checkpoint(family, calibrated, tmp_path):
    reference = build_family(tmp_path / "in", family)
    byte_tokenizer().save_pretrained(tmp_path / "in")
    plain, ours = (eager(tmp_path / "in", **settings) for settings in ({"quantization": "int4"}, calibrated))
    errors_ = [(model(UNSEEN).logits - reference(UNSEEN).logits).norm(dim=-1).median() for model in (plain, ours)]
    assert errors_[1] < errors_[0]


def test_an_export_holds_what_was_learned_and_verify_stays_sharp(cli, checkpoint, reference, calibrated, tmp_path):
    flags = ["--target=cpu", "--enforce_eager", *(f"--{name}={value}" for name, value in calibrated.items())]
    code, output, _ = cli("export", "-m", checkpoint, *flags, artifact := tmp_path / "artifact")
    assert (code, "KL from the unquantized checkpoint" in output) == (0, True)
    assert json.loads((artifact / "manifest.json").read_text())["calibration_tokens"] > 2500
    assert ", calibrated on 2,5" in cli("inspect", "-m", artifact)[1]
    stored, plain = (
        in_transformers(artifact),
        in_transformers(export(checkpoint, tmp_path / "plain", quantization="int4")),
    )
    assert mean_kl(reference(UNSEEN).logits, stored(UNSEEN).logits) < mean_kl(
        reference(UNSEEN).logits, plain(UNSEEN).logits
    )
    eager(artifact).save_pretrained(tmp_path / "again")
    model = eager(tmp_path / "again")
    assert model.verify().worst_error < 2e-3

    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(checkpoint, lambda all_: all_[name][3].copy_(all_[name][4]))
    with pytest.raises(errors.ValidationError, match=f"{name} of .* is further from"):
        model.verify()


def test_workers_take_what_rank_0_learned_and_the_folder_goes(llama, calibrated, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    with eager(llama, tp_degree=2, batch_size=2, **calibrated) as model:
        model.save_pretrained(tmp_path / "artifact", disable_validation=True)
        assert_each_row_as_if_alone(model, in_transformers(tmp_path / "artifact"), [UNSEEN[:, :9], UNSEEN[:, 9:30]])
        folder = pathlib.Path(model.plan.source.learned.folder)
        assert (folder.parent.name, folder.stat().st_mode & 0o77) == ("scratch", 0)
        model.plan.source.learned = None
    assert not folder.exists()


def test_torchs_default_dtype_changes_nothing(llama, calibrated, request):
    expected = eager(llama, **calibrated).loaded_model().weights.digest
    request.addfinalizer(partial(torch.set_default_dtype, torch.get_default_dtype()))
    torch.set_default_dtype(torch.bfloat16)
    assert eager(llama, **calibrated).loaded_model().weights.digest == expected


def test_a_forked_child_leaves_the_folder_to_its_parent():
    learned = LearnedWeights()
    if not (child := os.fork()):
        del learned
        os._exit(0)
    os.waitpid(child, 0)
    assert os.path.isdir(learned.folder)


def test_the_file_is_read_before_any_weight_and_only_then(cli, checkpoint, llama, calibrated, tmp_path):
    (checkpoint / "model.safetensors").write_bytes(b"damaged")
    code, _, error = cli("export", "-m", checkpoint, "--quantization=int4", "--calibration_file=absent", tmp_path / "a")
    assert (code != 0, "absent can't be read" in error) == (True, True)
    compile_only = partial(NeuronModelForCausalLM.export, llama, load_weights=False, **eager.keywords, **calibrated)
    model = compile_only()
    calibrated["calibration_file"].unlink()
    model.save_pretrained(tmp_path / "b", disable_validation=True)
    assert json.loads((tmp_path / "b/manifest.json").read_text())["calibration_tokens"] > 2500
    with pytest.raises(errors.InputError, match="can't be read"):
        compile_only()


def test_what_cant_work_with_it_is_refused_by_name(llama, calibrated, tmp_path):
    (tmp_path / "key").write_bytes(bytes(range(32)))
    for folder, changes, message in (
        (llama, {"quantization": "int8"}, "for 4-bit weights"),
        (llama, {"key_file": tmp_path / "key"}, "unencrypted"),
        (llama, {"calibration_file": tmp_path / "absent"}, "absent can't be read"),
        (export(llama, tmp_path / "int4", quantization="int4"), {}, "already quantized"),
    ):
        with pytest.raises(errors.InputError, match=message):
            eager(folder, **calibrated | changes)
    calibrated["calibration_file"].write_text("Hello")
    with pytest.warns(UserWarning, match="has only 6 tokens"):
        model = eager(llama, **calibrated)
    with pytest.raises(errors.IncompatibleConfigError, match=r"no_weights .* calibration_file"):
        model.save_pretrained(tmp_path / "out", no_weights=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_json_lines_give_each_documents_text(tmp_path, name, encoding):
    tokenizer, messages = byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    rows = [
        {"text": "é\n1", "id": 4},
        {"prompt": "a", "completion": "b"},
        "plain",
        {"text": ""},
        {"messages": messages},
    ]
    (tmp_path / name).write_bytes("\r\n\r\n".join(map(json.dumps, rows)).encode(encoding))
    chat = tokenizer.apply_chat_template(messages, tokenize=False).removeprefix("<s>")
    texts = [tokenizer.decode(piece) for piece in read_pieces(tmp_path / name, tokenizer, 512)]
    assert texts == [f"<s>{text}" for text in ("é\n1", "ab", "plain", chat)]


@pytest.mark.parametrize("name", ["data.json", "data"])
@pytest.mark.parametrize(
    "text",
    [
        '[{"text": "a"}, "b"]',
        '[\n  {\n    "text": "a"\n  },\n  "b"\n]',
        '{ "text": "a" }\n\ufeff{ "text": "b" }',
    ],
)
def test_other_spellings_of_json_are_not_taken_for_text(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    tokenizer = byte_tokenizer()
    assert tokenizer.batch_decode(read_pieces(tmp_path / name, tokenizer, 512)) == ["<s>a", "<s>b"]


@pytest.mark.parametrize("line", ["Some words.", '{"text": "Some words."}'])
def test_a_large_file_is_read_only_as_far_as_needed(tmp_path, line, monkeypatch):
    monkeypatch.setattr(calibration_text, "_MOST_CHARACTERS", 2 * MOST_TOKENS)
    (tmp_path / "data").write_bytes(f"{line}\n".encode() * MOST_TOKENS + b"\xff")
    assert sum(len(piece) - 1 for piece in read_pieces(tmp_path / "data", byte_tokenizer(), 512)) == MOST_TOKENS


def test_a_long_text_is_cut_into_pieces_up_to_the_limit(tmp_path):
    (tmp_path / "text").write_text(LICENSE * 3)
    pieces, tokenizer = read_pieces(tmp_path / "text", byte_tokenizer(), 100), byte_tokenizer()
    assert {(piece[0], len(piece)) for piece in pieces[:-1]} == {(BOS, 100)}
    assert "".join(tokenizer.decode(piece[1:]) for piece in pieces) == (LICENSE * 3)[:MOST_TOKENS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "holds no text"),
        ('{"text": "a"}\n{"text":', "Line 2 .* not valid JSON"),
        ('{"body": "a"}', 'Line 1 .*"text"'),
        ('["a", {"body": "a"}]', 'Item 2 .*"text"'),
        ('{"messages": 5}', "Line 1 .* messages must be a list"),
        ('{"prompt": "a", "completion": [{"role": "assistant"}]}', "Line 1 .* completion must be text"),
        pytest.param('"a"\n' + "[" * 100_000, "Line 2 .* not valid JSON", id="nested"),
        ("%PDF-1.4", "formatted document"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_an_error_that_names_its_line(tmp_path, text, message):
    (tmp_path / "data.jsonl").write_text(text)
    with pytest.raises(errors.InputError, match=message):
        read_pieces(tmp_path / "data.jsonl", byte_tokenizer(), 512)
