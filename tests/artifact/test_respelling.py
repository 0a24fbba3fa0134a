"""What optimum-ext 0.1.0 stored under a config that it read differently from today's rules."""

import copy
import json
import warnings
from functools import partial

import pytest
import torch
import xxhash

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.runner import prefixes
from optimum_ext.validation import sources
from tests.checkpoints import IS_TRANSFORMERS_4, TOLERANCE, build, edit_json, prompt, reference_steps
from tests.families import FAMILIES, LONGROPE, ORIGINAL, build_family
from tests.published import FORMATS, publish

eager = partial(NeuronModelForCausalLM.from_pretrained, target="cpu", enforce_eager=True, sequence_length=64)
pytestmark = pytest.mark.filterwarnings("ignore:config.json has")

LINEAR, YARN = {"rope_type": "linear", "factor": 4.0}, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
BY_TYPE = {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_parameters": None, "rope_theta": 5000.0}
BY_TYPE |= {"rope_local_base_freq": 50.0}
# For each: the family, the options that transformers builds it with, and a spelling that 0.1.0 read as those.
CASES = {
    "gemma-type": ("gemma3_text", {}, BY_TYPE),
    "gemma-length": (
        "gemma3_text",
        {"rope_scaling": YARN},
        BY_TYPE | {"rope_scaling": YARN | {ORIGINAL: 128}, ORIGINAL: 32},
    ),
    "phi3-length": ("phi3", {}, {"rope_scaling": LONGROPE, "rope_parameters": None}),
    "both-sections": (
        "llama",
        {"rope_scaling": LINEAR, "rope_theta": 50.0},
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rope_theta": None},
    ),
    "two-sizes": ("gpt2", {}, {"num_attention_heads": 3}),
}


def assert_same_logits(model, reference):
    torch.testing.assert_close(model(prompt(40)).logits, reference(prompt(40)).logits, atol=TOLERANCE, rtol=0)


def store_as_the_release_did(artifact, checkpoint, spelling):
    for folder in (artifact, checkpoint):
        edit_json(folder / "config.json", drop={ORIGINAL} - spelling.keys(), **spelling)
    data, files = (artifact / "config.json").read_bytes(), json.loads((artifact / "manifest.json").read_text())["files"]
    files["config.json"] = {"size": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    edit_json(artifact / "manifest.json", written_by="0.1.0", files=files)


@pytest.mark.filterwarnings("error:.*after export")
@pytest.mark.parametrize("case", CASES)
def test_a_validated_artifact_keeps_its_logits_and_verifies_also_once_saved_again(case, tmp_path):
    family, options, spelling = CASES[case]
    reference = build(tmp_path / "checkpoint", family, **copy.deepcopy(FAMILIES[family] | options))
    eager(tmp_path / "checkpoint").save_pretrained(tmp_path / "old")
    store_as_the_release_did(tmp_path / "old", tmp_path / "checkpoint", spelling)
    assert_same_logits(old := eager(tmp_path / "old"), reference)
    old.save_pretrained(tmp_path / "new", disable_validation=True)
    assert_same_logits(new := eager(tmp_path / "new"), reference)
    with warnings.catch_warnings():  # transformers 4 rejects this spelling for Phi-3, so the kept logits stand in
        warnings.filterwarnings("ignore" if IS_TRANSFORMERS_4 and family == "phi3" else "error", "Using the logits")
        assert new.verify(max_length=40).passed


def test_a_prefix_is_taken_only_by_a_model_that_computes_what_its_writer_did(tmp_path, monkeypatch):
    reference, tokens = build_family(tmp_path / "checkpoint", "gemma3_text"), prompt(40)[0].tolist()
    scaled = eager(tmp_path / "checkpoint", is_prefix_caching=True)
    writer = eager(tmp_path / "checkpoint", is_prefix_caching=True)
    edit_json(tmp_path / "checkpoint/config.json", **BY_TYPE)
    with monkeypatch.context() as patch:  # the release computed the scaled KV under this spelling
        patch.setattr(prefixes, "__version__", "0.1.0")
        patch.setitem(writer.plan.source.small_files, "config.json", (tmp_path / "checkpoint/config.json").read_bytes())
        writer.engine.save_prefix(tokens, tmp_path / "old.prefix")

    unscaled = eager(tmp_path / "checkpoint", is_prefix_caching=True)
    unscaled.engine.save_prefix(tokens, tmp_path / "new.prefix")
    assert unscaled.engine.load_prefix(tmp_path / "new.prefix")
    with pytest.raises(errors.InputError, match="another rope_scaling"):
        unscaled.engine.load_prefix(tmp_path / "old.prefix")

    assert scaled.engine.load_prefix(tmp_path / "old.prefix")
    (output,) = scaled.engine.generate([tokens], SamplingParams(max_tokens=4, temperature=0, ignore_eos=True))
    assert output.cached_tokens
    assert list(output.token_ids) == reference_steps(reference, prompt(40), 4)[0]


def test_an_int4_artifact_without_weights_keeps_the_quantization_that_the_release_gave_it(hub, llama, tmp_path):
    hub.put("ada/tiny", llama)
    eager("ada/tiny", quantization="int4").save_pretrained(tmp_path / "old", no_weights=True, disable_validation=True)
    edit_json(tmp_path / "old/manifest.json", written_by="0.1.0")
    (old := eager(tmp_path / "old")).save_pretrained(tmp_path / "again", no_weights=True, disable_validation=True)
    expected = eager(llama, quantization="int4", quantization_group_size=32)
    assert_same_logits(old, expected)
    assert_same_logits(eager(tmp_path / "again"), expected)
    assert eager(tmp_path / "old", quantization="int8").neuron_config.quantization_group_size is None


def test_such_an_artifact_of_a_published_checkpoint_keeps_that_ones_groups(hub, tmp_path):
    build(tmp_path / "in")
    reference = publish(tmp_path / "in", FORMATS["packed"])
    hub.put("ada/tiny", tmp_path / "in")
    eager("ada/tiny", quantization="int4").save_pretrained(tmp_path / "old", no_weights=True, disable_validation=True)
    edit_json(tmp_path / "old/manifest.json", written_by="0.1.0")
    assert_same_logits(eager(tmp_path / "old"), reference)


def test_the_logits_kept_with_fp8_in_float16_allow_for_int8_products(llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # the release multiplied fp8 as floats
        patch.setattr(sources, "activation_format", lambda *_, **__: None)
        eager(llama, quantization="fp8", torch_dtype="float16").save_pretrained(tmp_path / "old")
    plan = eager(tmp_path / "old").plan
    stored = sources.load_reference(plan)
    assert (stored.dtype, sources.fit_reference(plan, stored).dtype) == (torch.float16, torch.bfloat16)
