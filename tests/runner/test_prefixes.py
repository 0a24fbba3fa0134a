"""save_prefix and load_prefix."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from tests.checkpoints import TOLERANCE, edit_json, edit_tensors, prompt, reference_steps
from tests.families import build_family

compiled = NeuronModelForCausalLM.from_pretrained
PREFIX = prompt(70)[0].tolist()


@pytest.fixture
def saved(model, tmp_path):
    model.engine.save_prefix(PREFIX, tmp_path / "prefix")
    return tmp_path / "prefix"


def assert_spared(model, reference, ids, cached):
    (output,) = model.engine.generate([ids], SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True))
    tokens, logits = reference_steps(reference, torch.tensor([ids]), 4)
    assert (output.token_ids, output.cached_tokens) == (tokens, cached)
    expected = logits.log_softmax(1).amax(1).tolist()
    assert [max(logprob.values()) for logprob in output.logprobs] == pytest.approx(expected, abs=TOLERANCE)


def test_the_file_holds_transformers_own_keys_and_values(saved, reference):
    tensors, cache = load_file(saved), reference(prompt(70), use_cache=True).past_key_values
    assert tensors.pop("tokens").tolist() == PREFIX
    expected = {f"kv.short.{index}": torch.cat((each.keys, each.values)) for index, each in enumerate(cache.layers)}
    torch.testing.assert_close(tensors, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("settings", "length", "cached"),
    [
        ({"pa_block_size": 7, "batch_size": 3, "is_prefix_caching": True}, 70, 70),
        ({"pa_block_size": 16, "context_encoding_buckets": [8, 32], "async_mode": True}, 70, 64),
        ({"pa_block_size": 4, "sequence_length": 40}, 33, 32),
    ],
)
def test_it_loads_under_any_shapes_into_an_artifact(settings, length, cached, saved, load, artifact, reference):
    model = load(artifact, **settings)
    assert model.engine.load_prefix(saved) == model.engine.load_prefix(str(saved)) >= cached
    assert_spared(model, reference, [*PREFIX[:length], 5, 6], cached)


def test_another_process_reads_it(saved, llama, reference, python):
    script = f"""
from optimum_ext import NeuronModelForCausalLM, SamplingParams
engine = NeuronModelForCausalLM.from_pretrained({str(llama)!r}).engine
engine.load_prefix({str(saved)!r})
(output,) = engine.generate([{PREFIX}], SamplingParams(max_tokens=4))
print([output.cached_tokens, output.token_ids])"""
    assert json.loads(python("-c", script).stdout) == [64, reference_steps(reference, prompt(70), 4)[0]]


def test_it_stays_while_the_rest_of_the_pool_turns_over(saved, llama, reference):
    model = compiled(llama, pa_block_size=8, pa_num_blocks=12, is_prefix_caching=True)
    model.engine.load_prefix(saved)
    model.engine.generate([prompt(25, seed)[0] for seed in range(6)], SamplingParams(max_tokens=3))
    assert (model.engine.stats.evictions > 12, model.engine.stats.free_pages) == (True, 4)
    assert_spared(model, reference, PREFIX, 64)
    with pytest.raises(errors.InputError, match=r"needs 8 pages.*pa_num_blocks=9"):
        compiled(llama, pa_block_size=8, pa_num_blocks=8).engine.load_prefix(saved)


def test_under_longrope_it_serves_prompts_on_both_sides_of_the_threshold(tmp_path):
    reference = build_family(tmp_path / "model", "phi3")
    compiled(tmp_path / "model", sequence_length=24).engine.save_prefix(PREFIX[:20], tmp_path / "prefix")
    model = compiled(tmp_path / "model", pa_block_size=4)
    model.engine.load_prefix(tmp_path / "prefix")
    for length in (22, 31, 50):
        assert_spared(model, reference, PREFIX[:length], 20)


def test_messages_are_saved_as_far_as_the_next_turn_shares_them(llama, tmp_path):
    engine, system = compiled(llama, pa_block_size=1).engine, [{"role": "system", "content": "Be brief."}]
    engine.save_prefix(system, tmp_path / "prefix")
    assert engine.load_prefix(tmp_path / "prefix") == 1 + len("[system] Be brief.\n[user] ")


def test_one_from_another_model_is_refused(saved, checkpoint):
    def refused(message, **settings):
        engine = compiled(checkpoint, enforce_eager=True, **settings).engine
        with pytest.raises(errors.InputError, match=message):
            engine.load_prefix(saved)
        assert engine.stats.pinned_pages == 0

    refused("KV in float32.*bfloat16", torch_dtype="bf16")
    refused("another rope", config_overrides={"rope_scaling": {"rope_type": "linear", "factor": 1.001}})
    refused("another rms_norm_eps", config_overrides={"rms_norm_eps": 0.1})
    edit_json(checkpoint / "config.json", transformers_version="0", max_position_embeddings=999, eos_token_id=7)
    assert compiled(checkpoint).engine.load_prefix(saved) == 64
    edit_tensors(checkpoint, lambda all_: all_["model.layers.0.mlp.up_proj.weight"][50, 30].add_(1e-3))
    refused("other weights")


def test_a_damaged_or_foreign_file_is_refused_and_only_a_prefix_is_replaced(saved, model, llama):
    whole, other = saved.read_bytes(), saved.with_name("other")
    with safe_open(saved, "pt") as file:
        save_file(load_file(saved), other, file.metadata() | {"format_version": "2"})
    for data, error, message in [
        (other.read_bytes(), errors.ArtifactError, "format 2"),
        (whole[:-9], errors.ArtifactError, "damaged"),
        (whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:], errors.ArtifactError, "digest"),
        ((llama / "model.safetensors").read_bytes(), errors.InputError, "not a saved prefix"),
        (b"You are a pirate.", errors.InputError, "not a saved prefix"),
    ]:
        other.write_bytes(data)
        with pytest.raises(error, match=message):
            model.engine.load_prefix(other)
    with pytest.raises(errors.DestinationError, match="never replaced"):
        model.engine.save_prefix([5], other)
    assert other.read_bytes() == b"You are a pirate."
    model.engine.save_prefix([5], saved)
    assert load_file(saved)["tokens"].tolist() == [5]
    assert model.engine.stats.free_pages == model.engine.stats.total_pages


def test_a_capacity_factor_refuses_it(tmp_path):
    build_family(tmp_path, "mixtral")
    with pytest.raises(errors.IncompatibleConfigError, match="capacity_factor"):
        compiled(tmp_path, enforce_eager=True, capacity_factor=1.0).engine.save_prefix([5], tmp_path / "prefix")
