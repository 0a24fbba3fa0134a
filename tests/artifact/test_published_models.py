"""Whole checkpoints in the published formats, against transformers on the weights that their codes stand for."""

import pytest
import torch
from safetensors.torch import load_file

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.errors import CheckpointError, UnsupportedArchitectureError
from tests.checkpoints import TOLERANCE, edit_json, edit_tensors, prompt
from tests.families import build_family
from tests.published import FORMATS, PROJECTIONS, compressed, publish

SIZES = {"intermediate_size": 104}  # GPTQ and AWQ pack eight to a word
EAGER = {"target": "cpu", "enforce_eager": True}
UP = "model.layers.1.mlp.up_proj"


def published(tmp_path, config, family="llama", modules=PROJECTIONS, **changes):
    build_family(tmp_path / "checkpoint", family, **SIZES | changes)
    return tmp_path / "checkpoint", publish(tmp_path / "checkpoint", config, modules)


def load(folder):
    return NeuronModelForCausalLM.from_pretrained(folder, sequence_length=32, torch_dtype="float32", **EAGER)


def assert_runs_and_reloads(folder, reference):
    model, ids, artifact = load(folder), prompt(19), folder.with_name("artifact")
    logits = model(ids).logits
    torch.testing.assert_close(logits, reference(ids).logits, atol=TOLERANCE, rtol=0)
    assert model.verify(max_length=20).passed
    model.save_pretrained(artifact, disable_validation=True)
    assert torch.equal(NeuronModelForCausalLM.from_pretrained(artifact, **EAGER)(ids).logits, logits)
    stored = [tensor for path in artifact.rglob("*.safetensors") for tensor in load_file(path).values()]
    assert any(tensor.dtype == torch.uint8 for tensor in stored)


@pytest.mark.parametrize("name", FORMATS)
def test_llama_runs_in_each_format(tmp_path, name):
    assert_runs_and_reloads(*published(tmp_path, FORMATS[name]))


@pytest.mark.parametrize("name", ["gptq", "awq", "packed", "fp8-blocks"])
@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_fused_matrices_and_experts_run(tmp_path, family, name):
    assert_runs_and_reloads(*published(tmp_path, FORMATS[name], family))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_gptq_keeps_real_biases(tmp_path, family):
    assert_runs_and_reloads(*published(tmp_path, FORMATS["gptq"], family))


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("llama", r".*(_proj|lm_head|embed_tokens)$"),
        ("llama", r".*\.1\..*_proj$"),
        ("mixtral", r".*(_proj|\.w[123]|\.gate)$"),
        ("mixtral", r".*\.w[123]$"),
    ],
    ids=["head and embedding", "one layer", "router", "experts alone"],
)
def test_any_of_the_matrices_may_be_quantized(tmp_path, family, modules):
    config = compressed("int-quantized", ignore=[], targets=[f"re:{modules}"], num_bits=8, strategy="channel")
    assert_runs_and_reloads(*published(tmp_path, config, family, modules))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.pop(f"{UP}.scales"), f"lacks {UP}.scales"),
        (lambda tensors: tensors[f"{UP}.scales"][1, 2].fill_(torch.inf), f"{UP}.scales .* NaN or infinite"),
        (lambda tensors: tensors[f"{UP}.bias"][3].fill_(1), f"{UP}.bias, which config.json has no place for"),
    ],
)
def test_a_damaged_checkpoint_fails_with_the_tensors_name(tmp_path, edit, words):
    folder, _ = published(tmp_path, FORMATS["gptq"])
    edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=words):
        load(folder)


def test_matrices_that_are_multiplied_together_need_one_format(tmp_path):
    folder, _ = published(tmp_path, FORMATS["int8"], modules=r".*\.q_proj$")
    with pytest.raises(UnsupportedArchitectureError, match=r"q_proj.weight is int8 .*k_proj.weight is not quantized"):
        load(folder)


def test_another_method_is_refused_by_name(checkpoint):
    edit_json(checkpoint / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(UnsupportedArchitectureError, match="bitsandbytes"):
        load(checkpoint)
