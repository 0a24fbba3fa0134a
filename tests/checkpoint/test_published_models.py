"""Whole checkpoints in the published formats, against transformers on the weights that their codes stand for."""

import itertools
import re

import pytest
import torch
from safetensors.torch import load_file

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.errors import CheckpointError, UnsupportedArchitectureError
from tests.checkpoints import TOLERANCE, edit_json, edit_tensors, prompt
from tests.families import FAMILIES, build_family, every_family
from tests.published import DEQUANTIZED, FORMATS, PROJECTIONS, compressed, publish

SIZES = {"intermediate_size": 104}  # GPTQ and AWQ pack eight to a word
EAGER = {"target": "cpu", "enforce_eager": True}
UP = "model.layers.1.mlp.up_proj"


def published(tmp_path, config, family="llama", modules=PROJECTIONS, **changes):
    build_family(tmp_path / "checkpoint", family, **SIZES | changes)
    return tmp_path / "checkpoint", publish(tmp_path / "checkpoint", config, modules)


def load(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, sequence_length=32, torch_dtype="float32", **EAGER | settings)


def assert_runs_and_reloads(folder, reference, has_codes=True):
    model, ids, artifact = load(folder), prompt(19), folder.with_name("artifact")
    logits = model(ids).logits
    torch.testing.assert_close(logits, reference(ids).logits, atol=TOLERANCE, rtol=0)
    assert model.verify(max_length=20).passed
    model.save_pretrained(artifact, disable_validation=True)
    assert torch.equal(NeuronModelForCausalLM.from_pretrained(artifact, **EAGER)(ids).logits, logits)
    stored = [tensor for path in artifact.rglob("*.safetensors") for tensor in load_file(path).values()]
    assert any(tensor.dtype == torch.uint8 for tensor in stored) == has_codes


@pytest.mark.parametrize("name", FORMATS)
def test_llama_runs_in_each_format(tmp_path, name):
    assert_runs_and_reloads(*published(tmp_path, FORMATS[name]))


@pytest.mark.parametrize("name", ["gptq", "awq", "packed", "fp8-blocks"])
@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_fused_matrices_and_experts_run(tmp_path, family, name):
    assert_runs_and_reloads(*published(tmp_path, FORMATS[name], family))


@pytest.mark.parametrize(
    "family",
    every_family("deepseek_v3", "qwen3_next", among=[name for name in FAMILIES if name not in ("gpt2", "mpt")]),
)
def test_every_family_runs_from_blocks_of_fp8(tmp_path, family):
    modules = rf"(?!.*\.experts\.\w+$)({PROJECTIONS}|.*(_proj_with_mqa|in_proj_\w+|query_key_value|\.dense\w*)$)"
    assert_runs_and_reloads(*published(tmp_path, FORMATS["fp8-blocks"], family, modules))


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


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *[("llama", name) for name in DEQUANTIZED],
        pytest.param("mixtral", "desc_act", marks=pytest.mark.full),
        pytest.param("gpt2", "desc_act", marks=pytest.mark.full),
        pytest.param("gpt2", "bnb-4bit", marks=pytest.mark.full),
    ],
)
def test_what_our_codes_cannot_hold_is_dequantized_and_loading_says_what_that_costs(tmp_path, family, name):
    folder, reference = published(tmp_path, DEQUANTIZED[name], family)
    matrices = [each for key, each in reference.named_parameters() if re.search(r"_proj|\.c_|\.w[123]", key)]
    size = sum(4 * each.numel() for each in matrices if each.dim() > 1) / 1e6
    with pytest.warns(UserWarning, match=f"dequantized, because of (act-order|bitsandbytes).* {size:.1f} MB"):
        assert_runs_and_reloads(folder, reference, has_codes=False)


@pytest.mark.filterwarnings("error:.*are dequantized")
def test_a_dequantized_checkpoint_may_be_quantized_again(tmp_path):
    folder, _ = published(tmp_path, DEQUANTIZED["desc_act"])
    model, twin = (load(each, quantization="int8") for each in (folder, tmp_path / "checkpoint-dequantized"))
    assert torch.equal(model(prompt(9)).logits, twin(prompt(9)).logits)
    assert model.verify(max_length=20).passed


@pytest.mark.full
@pytest.mark.filterwarnings("always:.*are dequantized")
def test_act_order_is_exported_with_validation_and_runs_over_ranks(tmp_path, cli):
    folder, reference = published(tmp_path, DEQUANTIZED["desc_act"])
    status, _, errors = cli("export", "-m", folder, "--target", "cpu", tmp_path / "out", "--enforce_eager")
    assert status == 0
    assert errors.count("dequantized, because of act-order") == 1
    for source in folder, tmp_path / "out":
        with load(source, tp_degree=2) as model:
            torch.testing.assert_close(model(prompt(9)).logits, reference(prompt(9)).logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("family", "modules", "count"),
    [
        ("llama", r".*\.[qo]_proj$", 2),
        pytest.param("mixtral", r".*(o_proj|\.w[13])$", 20, marks=pytest.mark.full),
        ("mixtral", r".*(o_proj|0\.w2)$", 2),
    ],
    ids=["q without k", "experts without their down", "one expert"],
)
def test_matrices_that_are_multiplied_together_are_dequantized_if_their_formats_differ(
    tmp_path, family, modules, count
):
    with pytest.warns(UserWarning, match=f"^{count} matrices .* because of different formats"):
        assert_runs_and_reloads(*published(tmp_path, FORMATS["int8"], family, modules))


def test_a_stack_of_fp8_experts_runs(tmp_path):
    folder, reference = published(tmp_path, FORMATS["fp8-blocks"], "mixtral", intermediate_size=96)

    def stack(tensors):
        for layer, (part, end) in itertools.product(range(2), [("weight", ""), ("weight_scale_inv", "_scale_inv")]):
            old, new = f"model.layers.{layer}.block_sparse_moe", f"model.layers.{layer}.mlp"
            gate, down, up = (
                torch.stack([tensors.pop(f"{old}.experts.{n}.w{kind}.{part}") for n in range(5)]) for kind in "123"
            )
            tensors[f"{new}.experts.gate_up_proj{end}"] = torch.cat((gate, up), 1)
            tensors[f"{new}.experts.down_proj{end}"] = down
            if not end:
                tensors[f"{new}.gate.weight"] = tensors.pop(f"{old}.gate.weight")

    edit_tensors(folder, stack)
    torch.testing.assert_close(load(folder)(prompt(9)).logits, reference(prompt(9)).logits, atol=TOLERANCE, rtol=0)


def test_another_method_is_refused_by_name(checkpoint):
    edit_json(checkpoint / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(UnsupportedArchitectureError, match="hqq"):
        load(checkpoint)
