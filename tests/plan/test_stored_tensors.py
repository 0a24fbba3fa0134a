"""Checkpoints whose tensors aren't just those that config.json describes, but which transformers takes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from optimum_ext import errors
from optimum_ext.distributed.identity import describe, plan_from
from optimum_ext.plan.resolve import make_plan
from tests.checkpoints import assert_same_logits, build, eager, edit_json, edit_tensors, prompt
from tests.families import build_family

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def falsely_tied(checkpoint):
    """The shared model, whose head differs from its embedding, with a config.json that ties them."""
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    return checkpoint


def test_a_stored_head_that_differs_is_used_in_spite_of_the_tie(falsely_tied, reference, tmp_path):
    model = eager(falsely_tied)
    assert_same_logits(model, reference)
    model.save_pretrained(tmp_path / "artifact")
    assert "transformers" in eager(tmp_path / "artifact").verify().reference
    shutil.rmtree(falsely_tied)
    assert_same_logits(eager(tmp_path / "artifact"), reference)


def test_a_head_that_differs_is_quantized_apart_from_the_embedding(falsely_tied, llama):
    model = eager(falsely_tied, quantization="int8")
    assert torch.equal(model(prompt(9)).logits, eager(llama, quantization="int8")(prompt(9)).logits)
    assert model.verify().passed


def test_a_head_that_differs_is_counted_by_a_plan_and_by_a_worker(falsely_tied, reference):
    worker = plan_from(describe(make_plan(falsely_tied, {"target": "cpu", "tp_degree": 2})), rank=1)
    assert (
        worker.parameters == make_plan(falsely_tied, {}, reads_weights=False).parameters == reference.num_parameters()
    )


@pytest.mark.full
def test_a_head_that_differs_is_used_by_every_rank(falsely_tied, reference):
    with eager(falsely_tied, tp_degree=2) as model:
        assert_same_logits(model, reference)


def test_a_head_that_differs_is_found_among_shards_on_the_hub_and_stays_with_a_pin(hub, tmp_path):
    reference = build(tmp_path / "checkpoint", save={"max_shard_size": "100KB"})
    edit_json(tmp_path / "checkpoint/config.json", tie_word_embeddings=True)
    hub.put("ada/merged", tmp_path / "checkpoint")
    eager("ada/merged").save_pretrained(tmp_path / "artifact", no_weights=True)
    assert_same_logits(eager(tmp_path / "artifact"), reference)


@pytest.mark.parametrize(
    ("shard_size", "options"), [("100KB", {}), ("1GB", {"only_config": True}), ("1GB", {"reads_weights": False})]
)
def test_a_plan_of_a_tied_model_fetches_no_weights_that_it_can_do_without(shard_size, options, hub, tmp_path):
    reference = build(tmp_path / "checkpoint", tie_word_embeddings=True, save={"max_shard_size": shard_size})
    hub.put("ada/tied", tmp_path / "checkpoint")
    assert make_plan("ada/tied", {}, **options).parameters == reference.num_parameters()
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]


def test_a_tie_that_an_override_asks_for_is_refused_if_the_tensors_differ(llama):
    with pytest.raises(errors.CheckpointError, match=r"ties lm_head\.weight.*differ"):
        eager(llama, config_overrides={"tie_word_embeddings": True})


@pytest.mark.filterwarnings("ignore:Passing over")
def test_tensors_outside_the_model_are_passed_over(checkpoint, reference):
    leftovers = {
        "v_head.summary.weight": torch.ones(1, 72),
        "v_head.0.bias": torch.ones(1),
        "model.layers.0.self_attn.k_scale": torch.ones(1),
        "model.layers.0.self_attn.q_proj.bias": torch.zeros(72),
        "model.layers.1.mlp.up_proj._extra_state": torch.ones(4, dtype=torch.uint8),
    }
    edit_tensors(checkpoint, lambda tensors: tensors.update(leftovers))
    with pytest.warns(UserWarning, match="Passing over .* and 1 more"):
        model = eager(checkpoint)
    assert_same_logits(model, reference)
    assert "transformers" in eager(checkpoint, quantization="int8").verify().reference


@pytest.mark.filterwarnings("ignore:Passing over")
def test_layers_past_the_configs_count_are_passed_over(llama):
    with pytest.warns(UserWarning, match=r"Passing over model\.layers\.1\."):
        model = eager(llama, config_overrides={"num_hidden_layers": 1})
    assert model.verify().passed
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(llama, num_hidden_layers=1))


def test_biases_that_the_config_does_not_declare_are_refused_until_it_does(tmp_path):
    reference = build(tmp_path, attention_bias=True)
    edit_json(tmp_path / "config.json", attention_bias=False)
    with pytest.raises(errors.CheckpointError, match=r"k_proj\.bias.*config_overrides"):
        eager(tmp_path)
    assert_same_logits(eager(tmp_path, config_overrides={"attention_bias": True}), reference)


@pytest.mark.parametrize("model_type", ["qwen2", "granitemoe"])
def test_a_tied_checkpoint_saved_from_the_base_model_is_read(model_type, tmp_path):
    reference = build_family(tmp_path / "whole", model_type, tie_word_embeddings=True)
    reference.model.save_pretrained(tmp_path / "base")
    model = eager(tmp_path / "base")
    assert_same_logits(model, reference)
    assert "transformers" in model.verify().reference


def test_an_untied_checkpoint_saved_from_the_base_model_lacks_only_its_head(reference, tmp_path):
    reference.model.save_pretrained(tmp_path)
    with pytest.raises(errors.CheckpointError, match=r"lacks lm_head\.weight, which"):
        eager(tmp_path)


def test_a_checkpoint_saved_from_a_wrapper_is_read(checkpoint, reference):
    edit_tensors(checkpoint, lambda all_: all_.update({f"model.{name}": all_.pop(name) for name in list(all_)}))
    assert_same_logits(eager(checkpoint), reference)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_eight_bit_floats_with_no_scale_are_widened(dtype, checkpoint):
    edit_tensors(checkpoint, lambda tensors: tensors.update({UP: tensors[UP].to(dtype)}))
    assert_same_logits(eager(checkpoint), AutoModelForCausalLM.from_pretrained(checkpoint).float())


def test_a_tensor_in_two_shards_is_taken_from_the_one_that_transformers_takes(tmp_path):
    build(tmp_path, save={"max_shard_size": "100KB"})
    listed = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    last = tmp_path / max(listed.values())
    name = next(name for name, shard in listed.items() if shard != last.name and "layernorm" in name)
    tensors = {name: tensor.clone() for name, tensor in load_file(last).items()}
    save_file(tensors | {name: torch.full((72,), 0.5)}, last, {"format": "pt"})
    assert_same_logits(eager(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path))


def test_what_is_not_a_tensor_in_a_pickle_is_passed_over(checkpoint, reference):
    (checkpoint / "model.safetensors").unlink()
    torch.save(reference.state_dict() | {"epoch": 3}, checkpoint / "pytorch_model.bin")
    assert_same_logits(eager(checkpoint), reference)
