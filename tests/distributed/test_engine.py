"""What the engine does, over several ranks."""

import pytest
import torch
from safetensors.torch import load_file

from optimum_ext import SamplingParams, errors
from tests.checkpoints import TOLERANCE, edit_tensors, prompt
from tests.runner.test_features import EVERYTHING, FEATURES, PROMPTS, SMALL, STEM, assert_greedy
from tests.runner.test_prefixes import PREFIX, assert_spared

TP, PP, SPLIT = {"tp_degree": 2}, {"pp_degree": 2}, {"vocab_parallel": True, "sequence_parallel_enabled": True}
LAYOUTS = {
    "tp": TP,
    "pp": PP,
    "split": TP | SPLIT,
    "all": {"tp_degree": 4, "flash_decoding_enabled": True} | PP | SPLIT,
}
QUICK = [("tp", "async"), ("pp", "async"), ("pp", "draft"), ("split", "async"), ("split", "lookup")]
PENALTIES = {"repetition_penalty": 1.2, "repeat_last_n": 8, "presence_penalty": 0.3, "frequency_penalty": -0.4}
DRAWS = [
    SamplingParams(max_tokens=12, min_tokens=9, temperature=0.8, top_k=40, top_p=0.9, seed=7, **PENALTIES),
    SamplingParams(max_tokens=12, temperature=1.5, top_k=200, min_p=0.1, seed=-(10**30), logit_bias={258: 4, 3: 2}),
    SamplingParams(max_tokens=12, temperature=0, logprobs=3, repetition_penalty=3),
]


def marks(layout, last):
    return [pytest.mark.full] * ((layout, last) not in QUICK)


@pytest.mark.parametrize(
    ("layout", "last"),
    [
        pytest.param(layout, last, marks=marks(layout, last))
        for layout in LAYOUTS
        for last in ("async", "logits", "lookup", "draft")
    ],
)
def test_every_feature_gives_transformers_greedy_tokens_and_one_ranks_draws(
    layout, last, load, llama, draft, reference, model, tmp_path
):
    settings = SMALL | {key: value for name in (*EVERYTHING, last) for key, value in FEATURES[name].items()}
    settings |= LAYOUTS[layout] | {"draft_model": draft if last == "draft" else None}
    del settings["pin"]
    spread = load(llama, **settings)
    spread.engine.save_prefix(STEM[:6], tmp_path / "prefix")
    spread.engine.load_prefix(tmp_path / "prefix")
    outputs, stats = assert_greedy(spread, reference)
    assert (stats.preemptions > 0, outputs[2].cached_tokens > 0) == (True, True)
    assert (stats.draft_tokens > stats.accepted_tokens > 0) == (last in ("lookup", "draft"))
    ours, alone = (each.engine.generate(PROMPTS[:3], DRAWS) for each in (spread, model))
    assert [each.token_ids for each in ours] == [each.token_ids for each in alone]
    assert ours[2].logprobs == [pytest.approx(step, abs=TOLERANCE) for step in alone[2].logprobs]


def test_a_prefix_holds_transformers_kv_and_loads_under_other_degrees(load, llama, reference, model, tmp_path):
    spread = load(llama, tp_degree=4, flash_decoding_enabled=True, sequence_length=128)
    assert spread.neuron_config.num_cores_per_group == 2
    spread.engine.save_prefix(PREFIX[:69], tmp_path / "spread")
    tensors, cache = load_file(tmp_path / "spread"), reference(prompt(70)[:, :69], use_cache=True).past_key_values
    for index, layer in enumerate(cache.layers):
        torch.testing.assert_close(
            tensors[f"kv.short.{index}"], torch.cat((layer.keys, layer.values)), atol=TOLERANCE, rtol=0
        )
    model.engine.save_prefix(PREFIX, tmp_path / "alone")
    spread.engine.load_prefix(tmp_path / "alone")
    assert_spared(spread, reference, [*PREFIX, 5], 66)


def test_a_row_that_gives_nan_fails_alone(eager, checkpoint, reference):
    edit_tensors(checkpoint, lambda all_: all_["model.embed_tokens.weight"][200].fill_(torch.nan))
    engine = eager(checkpoint, tp_degree=2, vocab_parallel=True).engine
    spoiled, sound = engine.generate([[5, 200], [5, 6]], SamplingParams(max_tokens=1))
    assert (type(spoiled.error), "nan" in str(spoiled.error)) == (errors.StepError, True)
    assert sound.token_ids == [reference(torch.tensor([[5, 6]])).logits[0, -1].argmax()]
