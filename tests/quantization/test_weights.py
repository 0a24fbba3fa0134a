"""Models with quantized weights, against transformers on what their artifacts hold."""

import json
import shlex

import pytest
import torch

from optimum_ext import NeuronConfig, NeuronModelForCausalLM, errors
from optimum_ext.ops import quantized
from tests.checkpoints import assert_each_row_as_if_alone, build, edit_json, edit_tensors, prompt
from tests.families import FAMILIES, MIXTURES, VARIED, build_family, every_family
from tests.quantization.stored import FORMATS, MIXED, export, in_transformers, mean_kl, stored_weights

full = pytest.mark.full
UP = "model.layers.1.mlp.up_proj.weight"


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, target="cpu", enforce_eager=True, **settings)


def assert_computes(model, reference):
    """Exactly, but for the rounding of activations in the integer kernels."""
    if model.backend == "cpu" and model.neuron_config.quantization != "fp8":
        expected = reference(prompt(30)).logits
        assert (model(prompt(30)).logits - expected).norm(dim=-1).median() < 0.06 * expected.norm(dim=-1).median()
    else:
        assert_each_row_as_if_alone(model, reference, [prompt(9), prompt(20)])


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_and_its_artifact_compute_with_the_stored_weights_and_save_them_again(load, llama, tmp_path, name):
    artifact = export(llama, tmp_path / "artifact", **FORMATS[name])
    model, again = load(llama, batch_size=2, **FORMATS[name]), load(artifact, batch_size=2)
    assert_computes(model, in_transformers(artifact))
    assert torch.equal(model(prompt(9)).logits, again(prompt(9)).logits)
    again.save_pretrained(tmp_path / "saved")
    for path in (artifact / "weights").iterdir():
        assert path.read_bytes() == (tmp_path / "saved/weights" / path.name).read_bytes()


@pytest.mark.parametrize(
    "settings",
    [MIXED, {"expert_quantization": "fp8"}],
    ids=["mixed", "experts alone"],
)
def test_experts_have_a_format_of_their_own_and_routers_none(load, tmp_path, settings):
    build_family(tmp_path / "in", "qwen3_moe")
    artifact = export(tmp_path / "in", tmp_path / "artifact", **settings)
    entries = json.loads((artifact / "manifest.json").read_text())["quantized"]
    kinds = {name: entry["kind"] for entry in entries for name in entry["tensors"]}
    for name in (name for name in stored_weights(artifact) if name.endswith(("_proj.weight", "gate.weight"))):
        setting = "expert_quantization" if ".experts." in name else "quantization"
        assert kinds.get(name) == (settings.get(setting) if "_proj" in name else None), name
    assert_computes(load(tmp_path / "in", batch_size=2, **settings), in_transformers(artifact))


def test_int4_keeps_8_bits_where_they_matter_unless_a_group_size_is_given(llama, tmp_path):
    def formats(**settings):
        artifact = export(llama, tmp_path / str(len(settings)), quantization="int4", **settings)
        assert eager(artifact, quantization="int4").neuron_config.quantization == "int4"
        entries = json.loads((artifact / "manifest.json").read_text())["quantized"]
        return {name: (entry["kind"], entry["group"]) for entry in entries for name in entry["tensors"]}

    for name, found in formats().items():
        is_4_bits = "o_proj" in name or "layers.0.mlp" in name
        assert found == ("int4" if is_4_bits else "int8", 64), name
    for name, found in formats(quantization_group_size=32).items():
        assert found == (("int4", 32) if "layers" in name else ("int8", 64)), name


def test_int4_with_a_group_that_does_not_divide_the_width(load, tmp_path):
    build(tmp_path / "in", hidden_size=576, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=1)
    edit_tensors(tmp_path / "in", lambda all_: [each.div_(3) for each in all_.values() if each.dim() == 2])
    settings = {"quantization": "int4", "quantization_group_size": 128}
    assert_computes(
        load(tmp_path / "in", **settings), in_transformers(export(tmp_path / "in", tmp_path / "out", **settings))
    )


@pytest.mark.parametrize(
    ("family", "settings", "degrees"),
    [
        ("llama", FORMATS["int4"], {"tp_degree": 3, "vocab_parallel": True}),
        pytest.param("llama", FORMATS["fp8"], {"tp_degree": 2, "pp_degree": 2}, marks=full),
        pytest.param("qwen3_moe", MIXED, {"tp_degree": 2, "ep_degree": 2}, marks=full),
    ],
)
def test_one_artifact_serves_any_degrees(tmp_path, family, settings, degrees):
    build_family(tmp_path / "in", family, intermediate_size=420)
    artifact = export(tmp_path / "in", tmp_path / "artifact", **settings)
    with eager(artifact, batch_size=2, **degrees) as model:
        assert_computes(model, in_transformers(artifact))


@pytest.mark.parametrize("family", every_family(*VARIED))
def test_every_family_passes_verify_with_quantized_weights_and_kv(tmp_path, family):
    build_family(tmp_path, family)
    settings = MIXED if family in MIXTURES else FORMATS["int4"]
    if family == "mpt":  # transformers has no grouped KV heads there
        build(tmp_path, "mpt", **FAMILIES["mpt"])
    report = eager(tmp_path, kv_cache_dtype="int8", sequence_length=40, **settings).verify()
    assert report.passed
    assert 0 < report.mean_kl < report.quantization_kl


def test_export_prints_the_size_and_the_kl_from_the_checkpoint(cli, llama, reference, tmp_path):
    flags = ["-m", llama, "--target=cpu", "--enforce_eager", "--quantization=int4", "--overwrite", tmp_path / "out"]
    output, report = cli("export", *flags)[1], json.loads(cli("export", "--json", *flags)[1])
    kl, ids = report["validation"]["quantization_kl"], prompt(100)
    assert f"KL from the unquantized checkpoint: {kl:.2g}." in output
    inspected = cli("inspect", "-m", tmp_path / "out")[1]
    assert "transformers with the same quantized weights" in inspected
    assert f"KL from the unquantized checkpoint: {kl:.2g}" in inspected
    assert " of weights), text-generation, float32, int4 weights" in output
    assert 0.5 < kl / mean_kl(reference(ids).logits, in_transformers(tmp_path / "out")(ids).logits) < 2
    assert 0.9 < report["weight_bytes"] / sum(path.stat().st_size for path in (tmp_path / "out/weights").iterdir()) < 1


def test_verify_sees_a_fault_far_smaller_than_int4s_own_error_and_names_its_layer(llama, monkeypatch):
    product = quantized._product
    monkeypatch.setattr(quantized, "_product", lambda x, *rest: product(x, *rest) * (1.02 if x.shape[1] == 100 else 1))
    with pytest.raises(errors.ValidationError, match="first to differ is layer 0"):
        eager(llama, quantization="int4", sequence_length=64).verify()


def test_verify_names_a_tensor_that_is_no_rounding_of_the_checkpoints(checkpoint, tmp_path):
    model = eager(export(checkpoint, tmp_path / "artifact", quantization="int8", sequence_length=32))
    edit_tensors(checkpoint, lambda all_: all_[UP][3, 5].add_(0.02))
    with pytest.raises(errors.ValidationError, match=f"{UP} of .* is further from"):
        model.verify()


def test_an_unquantized_artifact_is_quantized_on_the_way_and_its_kept_logits_set_aside(artifact, llama, tmp_path):
    model = eager(artifact, quantization="int4")
    assert_computes(model, in_transformers(export(llama, tmp_path / "direct", quantization="int4")))
    model.save_pretrained(tmp_path / "saved", disable_validation=True)
    assert [(each / "reference").exists() for each in (artifact, tmp_path / "saved")] == [True, False]


def test_a_quantized_artifact_is_verified_by_its_kept_logits_once_its_checkpoint_is_gone(checkpoint, tmp_path):
    eager(checkpoint, quantization="int4").save_pretrained(tmp_path / "artifact")
    checkpoint.rename(tmp_path / "gone")
    with pytest.warns(UserWarning, match="Using the logits"):
        assert eager(tmp_path / "artifact").verify().worst_error < 2e-3


@pytest.mark.parametrize("change", [{"quantization": "int4"}, {"quantization": None}, {"quantization_group_size": 16}])
def test_changing_a_quantized_artifact_is_refused_with_an_export_that_works(cli, llama, tmp_path, change):
    artifact = export(llama, tmp_path / "artifact", quantization="int8", quantization_group_size=64)
    assert eager(artifact, quantization="int8", quantization_group_size=64, torch_dtype="bf16").dtype == torch.bfloat16
    with pytest.raises(errors.IncompatibleConfigError, match=f"{next(iter(change))}=.*already quantized") as caught:
        eager(artifact, **change)
    *words, _ = shlex.split(str(caught.value).partition("optimum-cli export neuron")[2])
    assert cli("export", *words, "--target=cpu", "--enforce_eager", "--disable_validation", tmp_path / "new")[0] == 0
    assert NeuronConfig.from_pretrained(tmp_path / "new").model_dump(include={*change}) == change


def test_packed_weights_that_config_json_does_not_declare_are_named(checkpoint):
    edit_tensors(checkpoint, lambda all_: all_.update({UP.replace(".weight", ".qweight"): all_.pop(UP).int()}))
    with pytest.raises(errors.CheckpointError, match=r"up_proj.qweight of .* no quantization_config"):
        eager(checkpoint)


def test_a_width_that_the_ranks_split_unevenly_keeps_its_groups(cli, tmp_path):
    sizes = {"hidden_size": 320, "intermediate_size": 512, "num_attention_heads": 5, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 64, **sizes}))
    flags = ["plan", "-m", tmp_path, "--json", "--target=trn2", "--tp_degree=5", "--torch_dtype=bf16"]
    plain, int8 = (json.loads(cli(*flags, *more)[1])["weight_bytes_per_rank"] for more in ([], ["--quantization=int8"]))
    assert int8 < 0.65 * plain


@pytest.mark.parametrize(("name", "value"), [(UP, torch.nan), (UP, -torch.inf), ("model.norm.weight", torch.inf)])
def test_a_weight_that_is_not_finite_is_named(checkpoint, name, value):
    edit_tensors(checkpoint, lambda all_: all_[name].view(-1)[17].fill_(value))
    with pytest.raises(errors.CheckpointError, match=f"{name} of .* holds NaN or infinite"):
        eager(checkpoint, quantization="int8")


def test_scales_that_the_manifest_does_not_describe_are_named(llama, tmp_path):
    artifact = export(llama, tmp_path / "artifact", quantization="int8")
    entries = json.loads((artifact / "manifest.json").read_text())["quantized"]
    for change, message in (
        ({"has_zeros": True}, r"weight\.zeros of .* is missing"),
        ({"group": 8}, r"weight\.scales of"),
    ):
        edit_json(artifact / "manifest.json", quantized=[entry | change for entry in entries])
        with pytest.raises(errors.ArtifactError, match=message):
            eager(artifact)
