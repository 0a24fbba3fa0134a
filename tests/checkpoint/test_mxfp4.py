"""gpt-oss as it is published, against transformers' own reading of the same MXFP4 tensors."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import assert_each_row_as_if_alone, edit_json, edit_tensors, prompt
from tests.families import build_family

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def published(tmp_path):
    folder, generator = tmp_path / "checkpoint", torch.Generator().manual_seed(0)
    reference = build_family(folder, "gpt_oss", hidden_size=96, intermediate_size=64)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, depth, columns = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, columns, depth // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            reference.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, reference


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(
        folder, target="cpu", enforce_eager=True, sequence_length=64, **settings
    )


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"tp_degree": 3, "ep_degree": 2}, marks=pytest.mark.full)], ids=str
)
def test_mxfp4_is_read_exactly(published, settings):
    with eager(published[0], **settings) as model:
        assert_each_row_as_if_alone(model, published[1], [prompt(3), prompt(25)], count=3)


def test_mxfp4_stays_four_bit_in_memory_and_in_an_artifact(published, tmp_path):
    model = NeuronModelForCausalLM.from_pretrained(
        published[0], target="cpu", require_compiled=True, sequence_length=64
    )
    stacks = [weight for weight in model.plan.weights if weight.stacked and weight.is_matrix]
    bits = [8 * model.plan.operand(weight).nbytes / torch.Size(weight.shape).numel() for weight in stacks]
    assert (bits, model.neuron_config.expert_quantization) == ([4.5] * 6, "mxfp4")
    model.save_pretrained(tmp_path / "artifact")  # which checks the kernels' logits
    assert_each_row_as_if_alone(eager(tmp_path / "artifact"), published[1], [prompt(9)], count=2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda all_: all_[f"{EXPERTS}.down_proj_scales"][0].fill_(255), "down_proj_scales .* holds NaN"),
        (lambda all_: all_.pop(f"{EXPERTS}.down_proj_scales"), "lacks .*down_proj_scales"),
    ],
    ids=["NaN", "missing"],
)
def test_damaged_scales_are_named(published, edit, message):
    edit_tensors(published[0], edit)
    with pytest.raises(errors.CheckpointError, match=message):
        eager(published[0])
