"""Encoders and images as Neuron programs: through the stand-in, and as StableHLO."""

import pytest
import torch

from optimum_ext import NeuronModelForImageTextToText
from optimum_ext.runner.readouts import Text, TextRunner
from tests.checkpoints import prompt
from tests.encoders import ENCODERS, assert_same_outputs, batch, build_for, class_for
from tests.neuron.outside import load_with
from tests.neuron.test_stablehlo import ThroughText
from tests.runner.test_images import assert_answers_as_transformers
from tests.vision import FAMILIES, build_with_vision, chat_of, picture


def quick(names, *chosen):
    return [pytest.param(name, marks=[pytest.mark.full] * (name not in chosen)) for name in names]


@pytest.mark.parametrize("route", quick(["xla", "native"], "xla"))
@pytest.mark.parametrize("model_type", quick([*ENCODERS, "qwen3"], "mpnet"))
def test_texts_run_in_the_smallest_bucket_of_an_exported_model(machine, tmp_path, model_type, route):
    machine.install(route).plug_in("trn2")
    reference, cls = build_for(tmp_path / "in", model_type, "text-classification"), class_for("text-classification")
    shapes = {"batch_size": 2, "sequence_length": 32, "context_encoding_buckets": [8, 32]}
    cls.export(tmp_path / "in", **shapes).save_pretrained(tmp_path / "out")
    model = cls.from_pretrained(tmp_path / "out")
    machine.take("run")
    assert_same_outputs(model, reference, batch(reference, (20, 3, 9)), atol=2e-3)
    if route == "xla":
        assert [each["tag"] for each in machine.take("run")] == ["encoding_2x32_over_32", "encoding_1x8_over_8"]


@pytest.mark.parametrize("family", quick(FAMILIES, "gemma3"))
def test_images_reach_the_programs(machine, tmp_path, family):
    machine.install("xla").plug_in("trn2")
    others = build_with_vision(tmp_path, family)
    model = NeuronModelForImageTextToText.export(tmp_path, sequence_length=128, enable_bucketing=False)
    assert_answers_as_transformers(model, *others, [chat_of("See ", picture(2, 17, 17), "?"), chat_of("None.")])


@pytest.mark.full
@pytest.mark.parametrize("model_type", ENCODERS)
def test_an_encoder_through_stablehlo_matches_transformers(tmp_path, model_type):
    reference, prompts = build_for(tmp_path, model_type), [prompt(21), prompt(5)]
    loaded = load_with(ThroughText, tmp_path, task="feature-extraction", prefill_chunk_size=None)
    texts = [Text(ids[0].tolist()) for ids in prompts]
    for index, states in TextRunner(loaded.new_core(), loaded.plan.decoder).run(texts, pooled=False):
        torch.testing.assert_close(states, reference(prompts[index]).last_hidden_state[0], atol=2e-4, rtol=0)
