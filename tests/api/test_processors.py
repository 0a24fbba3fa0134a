"""The options that transformers' logits processors apply, beside transformers' own `generate`."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import (
    NoRepeatNGramLogitsProcessor,
    PreTrainedTokenizerFast,
    RepetitionPenaltyLogitsProcessor,
    SynthIDTextWatermarkingConfig,
    WatermarkingConfig,
)

from optimum_ext import NeuronModelForCausalLM, SamplingParams
from optimum_ext.api.processors import host_sampler
from optimum_ext.engine.executor import Want
from tests.checkpoints import EOS, TOLERANCE, VOCABULARY, pad, prompt

PROMPTS = [torch.tensor([[9, 40, 9, 40, 9]]), prompt(1), torch.tensor([[EOS, 7, 8, EOS, 30, 31, EOS]])]
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True}
LOW, HIGH = list(range(3, 130)), list(range(130, VOCABULARY))
SYNTH_ID = SynthIDTextWatermarkingConfig(keys=[3, 5, 8], ngram_len=3, sampling_table_size=64)

GREEDY_OPTIONS = [
    {"no_repeat_ngram_size": 2},
    {"encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.7},
    {"bad_words_ids": [[EOS], *([token] for token in LOW), *([token, token + 1] for token in HIGH[:-1])]},
    {"sequence_bias": {(9,): -2.0, (40, 9, 11): 30.0, (11,): 1.0}, "repetition_penalty": 1.5},
    {"sequence_bias": [[[9], 3.0], [[9, 12], float("-inf")]]},
    {"suppress_tokens": [*LOW, 9999]},
    {"begin_suppress_tokens": HIGH, "forced_bos_token_id": 5},
    {"forced_eos_token_id": [4, 6], "min_new_tokens": 6},
    {"exponential_decay_length_penalty": (1, 1.8)},
    {"remove_invalid_values": True, "min_new_tokens": 3},
    {"renormalize_logits": True},
    {"watermarking_config": WatermarkingConfig(bias=3.0)},
    {"watermarking_config": SYNTH_ID},
    {"guidance_scale": 2.5, "repetition_penalty": 1.3},
    {"guidance_scale": 1.5, "negative_prompt_ids": prompt(4, seed=3)},
]


def assert_rows_as_alone_in_transformers(model, reference, options, side="left"):
    """Both ways that `generate` runs: freely, and in step for a caller who wants the scores."""
    inputs, options = pad(PROMPTS, side), {"max_new_tokens": 6, "pad_token_id": EOS} | options
    free, in_step = model.generate(**inputs, **options), model.generate(**inputs, **options, **WITH_SCORES)
    assert torch.equal(free, in_step.sequences)
    start = inputs["input_ids"].shape[1]
    for row, ids in enumerate(PROMPTS):
        alone = reference.generate(ids, attention_mask=torch.ones_like(ids), **options, **WITH_SCORES)
        count = len(alone.scores)
        assert free[row, start : start + count].tolist() == alone.sequences[0, -count:].tolist()
        scores = torch.stack(in_step.scores)[:count, row]
        torch.testing.assert_close(scores, torch.cat(alone.scores), atol=TOLERANCE, rtol=1e-4)
    assert model.engine.stats.free_pages == model.engine.stats.total_pages


@pytest.mark.parametrize("options", GREEDY_OPTIONS, ids="-".join)
def test_each_padded_row_gets_the_tokens_and_scores_that_transformers_gives_it_alone(options, model, reference):
    assert_rows_as_alone_in_transformers(model, reference, options)


@pytest.mark.parametrize("settings", [{"on_device_sampling": True}, {"async_mode": True}, {"speculation_length": 3}])
def test_processors_apply_however_the_model_samples(settings, llama, reference):
    model = NeuronModelForCausalLM.from_pretrained(
        llama, enforce_eager=True, batch_size=3, sequence_length=32, **settings
    )
    options = {"no_repeat_ngram_size": 4, "sequence_bias": {(9, 40): 30.0, (40, 9): 30.0, (9,): 5.0}}
    assert_rows_as_alone_in_transformers(model, reference, options, side="right")


def test_rows_beyond_the_kv_pool_wait_their_turn_and_are_encoded_once(llama, reference):
    model = NeuronModelForCausalLM.from_pretrained(
        llama, enforce_eager=True, batch_size=1, sequence_length=16, pa_block_size=16, pa_num_blocks=1
    )
    ids, options = torch.cat([prompt(5, seed) for seed in range(3)]), {"suppress_tokens": LOW, "max_new_tokens": 4}
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    assert model.engine.stats.preemptions == 0


@pytest.mark.parametrize(
    "filters",
    [
        {"typical_p": 0.5, "top_p": 0.9},
        {"epsilon_cutoff": 0.02, "top_k": 0},
        {"eta_cutoff": 0.3, "min_p": 0.01, "renormalize_logits": True},
        {"watermarking_config": WatermarkingConfig(seeding_scheme="selfhash"), "typical_p": 0.9, "top_k": 0},
        pytest.param(
            {"top_h": 0.5, "top_k": 20},
            marks=pytest.mark.skipif(not hasattr(transformers, "TopHLogitsWarper"), reason="transformers lacks top_h"),
        ),
    ],
    ids="-".join,
)
def test_sampling_filters_leave_the_tokens_that_transformers_leaves(filters, model, reference):
    options = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 1} | filters
    (expected,) = reference.generate(prompt(6), **options, **WITH_SCORES).scores
    (scores,) = model.generate(prompt(6), **options, **WITH_SCORES).scores
    torch.testing.assert_close(scores, expected, atol=TOLERANCE, rtol=0)
    sampled = model.generate(prompt(6), **options, num_return_sequences=8, seed=0)[:, -1]
    assert expected[0, sampled].isfinite().all()


def test_prefix_allowed_tokens_fn_sees_what_transformers_shows_it(model, reference):
    def run(each):
        seen = set()

        def allowed(batch_id, ids):
            seen.add((batch_id, *ids.tolist()))
            return list(range(10 + batch_id + len(ids), 200, 7))

        return each.generate(**pad(PROMPTS, "left"), prefix_allowed_tokens_fn=allowed, max_new_tokens=4).tolist(), seen

    assert run(model) == run(reference)


def test_prefix_allowed_tokens_fn_gets_the_prompts_index_for_each_of_its_sequences(model):
    options = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 1}
    output = model.generate(**pad(PROMPTS, "left"), prefix_allowed_tokens_fn=lambda row, _: [20 + row], **options)
    assert output[:, -1].tolist() == [20, 20, 21, 21, 22, 22]


def test_a_callers_processor_runs_after_the_options_and_replaces_one_of_its_class(model, reference):
    processors = [NoRepeatNGramLogitsProcessor(3), RepetitionPenaltyLogitsProcessor(1.1), lambda _, scores: scores / 2]
    options = {"no_repeat_ngram_size": 1, "repetition_penalty": 2.0, "sequence_bias": {(9,): 4.0}, "max_new_tokens": 4}
    ours, theirs = (
        each.generate(PROMPTS[0], logits_processor=processors, **options, **WITH_SCORES) for each in (model, reference)
    )
    torch.testing.assert_close(ours.scores, theirs.scores, atol=TOLERANCE, rtol=0)


def test_each_row_is_guided_by_its_own_padded_negative_prompt(model, reference):
    negatives = [prompt(2, seed=5), prompt(6, seed=5), prompt(3, seed=5)]
    ids, mask = pad(negatives, "right").values()
    options = {"guidance_scale": 3.0, "max_new_tokens": 5, "eos_token_id": None}
    output = model.generate(
        **pad(PROMPTS, "left"), negative_prompt_ids=ids, negative_prompt_attention_mask=mask, **options
    )
    for row, (alone, negative) in enumerate(zip(PROMPTS, negatives, strict=True)):
        assert torch.equal(output[row, -5:], reference.generate(alone, negative_prompt_ids=negative, **options)[0, -5:])


def test_token_healing_rewrites_each_prompts_last_token_as_transformers_does(model, reference):
    letters = "abcdefghijklmno"
    pairs = [first + second for first in letters for second in letters]
    symbols = ["<s>", "</s>", "<pad>", " ", *letters, *pairs]
    symbols += [f"<{index}>" for index in range(len(symbols), VOCABULARY)]
    inner = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    inner.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in ("a bad fog", "big hill")]
    options = {"token_healing": True, "tokenizer": tokenizer, "max_new_tokens": 3}
    output = model.generate(**pad(prompts, "left"), **options)
    for row, ids in enumerate(prompts):
        expected = reference.generate(ids, **options)[0]
        assert expected[-4] != ids[0, -1]
        assert torch.equal(output[row, -len(expected) :], expected)


def run_with_checkpoint_sampler(model, values, ids, params, allowed=None):
    """Drive one request as the engine's callers do."""
    core, tokens = model.engine.core, ids[0].tolist()
    params = params.with_defaults(values, None)
    sampler, outcomes = host_sampler(core.limits, None, values, tokens, params, []), []
    request = core.create(tokens, params, want=Want.LAST_LOGITS, eos=values.get("eos_token_id", [EOS]))
    with core.owning([request]):
        while not request.finish_reason:
            core.run([request])
            outcomes.append(sampler(request, allowed))
            core.append(request, *outcomes[-1].tokens)
    return request.new_tokens, outcomes


@pytest.mark.parametrize(
    "values",
    [
        {"no_repeat_ngram_size": 1, "suppress_tokens": HIGH, "repetition_penalty": 1.2, "forced_eos_token_id": EOS},
        {"min_length": 9, "eos_token_id": list(range(20, VOCABULARY))},
    ],
    ids="-".join,
)
def test_a_checkpoints_processors_give_the_engine_transformers_tokens_and_the_models_logprobs(values, model, reference):
    expected = reference.generate(PROMPTS[0], max_new_tokens=6, **values)
    tokens, outcomes = run_with_checkpoint_sampler(model, values, PROMPTS[0], SamplingParams(max_tokens=6, logprobs=0))
    assert tokens == expected[0, 5:].tolist()
    logprobs = reference(expected).logits[0, 4:-1].log_softmax(-1)
    for token, outcome, row in zip(tokens, outcomes, logprobs, strict=True):
        assert outcome.logprobs == [{token: pytest.approx(row[token].item(), abs=TOLERANCE)}]


def test_a_checkpoints_processors_give_way_only_where_they_rule_out_every_allowed_token(model):
    allowed = np.isin(np.arange(VOCABULARY), [40, 41])
    tokens, _ = run_with_checkpoint_sampler(
        model, {"no_repeat_ngram_size": 1}, PROMPTS[0], SamplingParams(max_tokens=2), allowed
    )
    assert tokens in ([41, 40], [41, 41])


def test_a_checkpoint_whose_options_change_no_token_needs_no_sampler(model):
    values = {"typical_p": 0.5, "renormalize_logits": True, "no_repeat_ngram_size": 0, "bad_words_ids": [], "top_k": 5}
    limits = model.engine.core.limits
    assert host_sampler(limits, None, values | {"min_length": 1}, [5], SamplingParams(temperature=0), []) is None
    assert host_sampler(limits, None, values, [5], SamplingParams(temperature=1), []) is not None
