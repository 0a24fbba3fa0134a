"""The engine's features, alone and together, against transformers in float32."""

import itertools
from functools import cache

import pytest
import torch

from optimum_ext import IncompatibleConfigError, NeuronModelForCausalLM, SamplingParams, errors
from tests.checkpoints import EOS, TOLERANCE, assert_each_row_as_if_alone, edit_tensors, pad, prompt, reference_steps
from tests.families import HYBRIDS, build_family

SMALL = {"batch_size": 3, "sequence_length": 64, "max_context_length": 40, "pa_block_size": 4}
FEATURES = {
    "continuous": {"continuous_batching": True},
    "chunks": {"prefill_chunk_size": 7},
    "active": {"n_active_tokens": 9},
    "turns": {"max_batch_size": 5},
    "preemption": {"pa_num_blocks": 14},
    "prefixes": {"is_prefix_caching": True},
    "pin": {"pin": True},
    "buckets": {"context_encoding_buckets": [4, 16], "token_generation_buckets": [24, 32]},
    "device": {"on_device_sampling": True},
    "logits": {"on_device_sampling": True, "output_logits": True},
    "async": {"async_mode": True},
    "lookup": {"speculation_length": 3},
    "draft": {"speculation_length": 2, "draft_model": True},
}
ON_DEVICE, SPECULATING = {"device", "logits", "async"}, {"lookup", "draft"}
EVERYTHING = ("continuous", "chunks", "turns", "preemption", "prefixes", "pin", "buckets")
SETS = [*itertools.combinations(FEATURES, 2), *[(*EVERYTHING, last) for last in ("async", "lookup", "draft")]]

OTHER_CACHES = [*HYBRIDS, "deepseek_v3", "glm4_moe_lite", "gemma4_text", "gpt_oss", "gemma2", "olmo3", "ministral3"]
QUICK = {("qwen3_5_text", "draft"), ("qwen3_5_text", "async"), ("nemotron_h", "lookup"), ("gemma4_text", "lookup")}

STEM = prompt(13)[0].tolist()
# Some begin alike, one comes twice, and one holds every few tokens twice, so that lookup finds something.
PROMPTS = [[*STEM, 5], prompt(3)[0].tolist(), [*STEM, 6, 7, 8], prompt(11)[0].tolist() * 2, [*STEM, 5], [9] * 12]
COUNTS = [24, 26, 21, 17, 9, 14]


@cache
def greedy(reference, ids, count):
    return reference_steps(reference, torch.tensor([ids]), count)[0]


def loaded(load, folder, draft, names, tmp_path):
    settings = SMALL | {"continuous_batching": False, "enable_bucketing": "buckets" in names}
    settings |= {key: value for name in names for key, value in FEATURES[name].items()}
    pins = settings.pop("pin", False)
    model = load(folder, **settings | {"draft_model": draft if "draft" in names else None})
    for pool in model.engine.core.executor.graph_runner.cache.values():
        pool.fill_(torch.nan)
    if pins:
        model.engine.save_prefix(STEM[:6], tmp_path / "prefix")
        model.engine.load_prefix(tmp_path / "prefix")
    return model


def assert_greedy(model, reference):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in COUNTS]
    outputs = model.engine.generate(PROMPTS, params)
    expected = [greedy(reference, tuple(ids), count) for ids, count in zip(PROMPTS, COUNTS, strict=True)]
    assert [output.token_ids for output in outputs] == expected
    stats = model.engine.stats
    assert stats.free_pages == stats.total_pages - stats.pinned_pages
    return outputs, stats


@pytest.mark.parametrize("names", SETS, ids="+".join)
def test_features_together_change_no_greedy_token(names, load, llama, draft, reference, tmp_path):
    if ON_DEVICE & set(names) and SPECULATING & set(names):
        with pytest.raises(IncompatibleConfigError, match="checks drafts on the host"):
            loaded(load, llama, draft, names, tmp_path)
        return
    outputs, stats = assert_greedy(loaded(load, llama, draft, names, tmp_path), reference)
    assert (stats.preemptions > 0) == ("preemption" in names)
    assert (outputs[2].cached_tokens > 0) == ("prefixes" in names or "pin" in names)
    assert stats.evictions > 0 or not {"prefixes", "preemption"} <= set(names)
    assert (stats.draft_tokens > stats.accepted_tokens > 0) == bool(SPECULATING & set(names))


@pytest.mark.parametrize(
    ("family", "last"),
    [
        *(
            (name, last)
            for name, last in itertools.product(
                ["phi3", "gemma3_text", "llama4_text", "mpt", "gpt2"], ["lookup", "draft"]
            )
        ),
        *(
            pytest.param(name, last, marks=[pytest.mark.full] * ((name, last) not in QUICK))
            for name, last in itertools.product(OTHER_CACHES, ["lookup", "draft", "async"])
        ),
        ("phi3", "async"),  # it has Llama's head. Each other one would be one more graph to compile
        *(
            pytest.param(name, "async", marks=pytest.mark.full)
            for name in ["gemma3_text", "llama4_text", "mpt", "gpt2"]
        ),
    ],
)
def test_they_hold_for_other_positions_and_other_kinds_of_cache(family, last, load, tmp_path):
    reference = build_family(tmp_path / "model", family)
    assert_greedy(loaded(load, tmp_path / "model", tmp_path / "model", (*EVERYTHING, last), tmp_path), reference)


def test_a_window_shorter_than_the_chunk_and_a_prompt_longer_than_the_budget(load, tmp_path):
    reference = build_family(tmp_path, "mistral")
    model = load(tmp_path, batch_size=2, prefill_chunk_size=16, pa_block_size=4)
    assert_each_row_as_if_alone(model, reference, [prompt(70), prompt(33)])
    torch.testing.assert_close(model(prompt(70)).logits, reference(prompt(70)).logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"async_mode": True}])
def test_the_same_prompt_twice_at_a_multiple_of_the_page(settings, load, llama, reference):
    engine = load(llama, is_prefix_caching=True, pa_block_size=8, **settings).engine
    first, second = (engine.generate(prompt(24)[0], SamplingParams(max_tokens=5, logprobs=2))[0] for _ in range(2))
    tokens, logits = reference_steps(reference, prompt(24), 5)
    assert (first.token_ids, second.token_ids, first.cached_tokens, second.cached_tokens) == (tokens, tokens, 0, 16)
    for *reported, exact in zip(first.logprobs, second.logprobs, logits.log_softmax(1), strict=True):
        expected = {id_: exact[id_].item() for id_ in exact.topk(2).indices.tolist()}
        assert reported == [pytest.approx(expected, abs=TOLERANCE)] * 2


@pytest.mark.parametrize("names", [(), ("device",), ("async",), ("lookup",), ("draft",), (*EVERYTHING, "async")])
def test_a_seed_gives_the_same_tokens_alone_and_among_seven_others(names, load, llama, draft, model, tmp_path):
    penalties = {"repetition_penalty": 1.2, "repeat_last_n": 8, "presence_penalty": 0.3, "frequency_penalty": -0.4}
    params = SamplingParams(max_tokens=20, min_tokens=9, temperature=0.8, top_k=40, top_p=0.9, seed=7, **penalties)
    (alone,) = model.engine.generate([PROMPTS[3]], params)
    others = [SamplingParams(max_tokens=9 + row, temperature=row / 4) for row in range(7)]
    engine = loaded(load, llama, draft, names, tmp_path).engine
    outputs = engine.generate([*PROMPTS, [4], PROMPTS[3]], [*others, params])
    assert outputs[-1].token_ids == alone.token_ids != greedy_of(model, PROMPTS[3], len(alone.token_ids))


def greedy_of(model, ids, count):
    return model.engine.generate([ids], SamplingParams(max_tokens=count))[0].token_ids


@pytest.mark.parametrize(
    "settings", [{}, {"on_device_sampling": True}, {"async_mode": True}, {"speculation_length": 3}]
)
def test_the_repetition_penalty_and_eos_are_transformers(settings, load, llama, reference):
    model, inputs = load(llama, batch_size=2, **settings), pad([prompt(9, seed) for seed in range(3)], "left")
    options = {"max_new_tokens": 30, "repetition_penalty": 1.3, "min_new_tokens": 4, "pad_token_id": EOS}
    plain = reference.generate(**inputs, **options, eos_token_id=None)
    options["eos_token_id"] = [plain[0, 9 + 3].item(), plain[1, 9 + 4].item(), plain[2, 9 + 20].item()]
    expected = reference.generate(**inputs, **options)
    assert model.generate(**inputs, **options).tolist() == expected.tolist()
    assert model.engine.stats.free_pages == model.engine.stats.total_pages


def test_on_the_device_no_limit_is_max_topk_and_more_is_an_error(llama, reference):
    model = NeuronModelForCausalLM.from_pretrained(
        llama, enforce_eager=True, on_device_sampling=True, max_topk=3, batch_size=30, sequence_length=8
    )
    best = set(reference(prompt(4)).logits[0, -1].topk(3).indices.tolist())
    for top_k in (0, -1):
        params = [SamplingParams(max_tokens=1, temperature=50, top_k=top_k, seed=seed) for seed in range(30)]
        assert {output.token_ids[0] for output in model.engine.generate([prompt(4)[0]] * 30, params)} == best
    assert model.generate(prompt(4), do_sample=True, max_new_tokens=1)[0, -1].item() in best
    for name in ("top_k", "logprobs"):
        with pytest.raises(errors.InputError, match=f"{name}=4 is above max_topk=3"):
            model.engine.add_request([5], SamplingParams(**{name: 4}))


@pytest.mark.parametrize("output_logits", [False, True])
def test_the_host_takes_over_for_a_processor(output_logits, load, llama, reference):
    def no_evens(ids, scores):
        return scores.masked_fill(torch.arange(scores.shape[1]) % 2 == 0, -torch.inf)

    options = {"max_new_tokens": 8, "logits_processor": [no_evens]}
    model = load(llama, async_mode=True, output_logits=output_logits, batch_size=2)
    assert torch.equal(model.generate(prompt(5), **options), reference.generate(prompt(5), **options))
    assert_each_row_as_if_alone(model, reference, [prompt(5), prompt(9)])
    sampled = {"max_new_tokens": 8, "do_sample": True, "seed": 1}
    untouched = model.generate(prompt(5), logits_processor=[lambda ids, scores: scores], **sampled)
    assert torch.equal(untouched, model.generate(prompt(5), **sampled))


@pytest.mark.parametrize("settings", [{"async_mode": True}, {"speculation_length": 3}])
def test_a_streamer_and_a_criterion_need_no_logits_and_see_a_token_at_a_time(settings, load, llama, reference):
    class Streamer(list):
        put = list.append

        def end(self):
            pass

    def first_row_stops_early(ids, scores):
        return torch.tensor([ids.shape[1] >= 17, False], device=ids.device)

    inputs = {"input_ids": torch.tensor([[9] * 12, STEM[:12]]), "max_new_tokens": 14, "pad_token_id": 2}
    inputs |= {"stopping_criteria": [first_row_stops_early], "attention_mask": torch.ones(2, 12).long()}
    result = load(llama, batch_size=2, **settings).generate(**inputs, streamer=(streamer := Streamer()))
    assert torch.equal(result, reference.generate(**inputs))
    assert torch.equal(torch.stack(streamer[1:], dim=1), result[:, 12:])


@pytest.mark.parametrize("settings", [{}, {"async_mode": True}])
def test_a_request_whose_logits_are_nan_fails_alone(settings, load, checkpoint, reference):
    edit_tensors(checkpoint, lambda all_: all_["model.embed_tokens.weight"][2].fill_(torch.nan))
    engine = load(
        checkpoint, batch_size=3, is_prefix_caching=True, pa_block_size=4, prefill_chunk_size=8, **settings
    ).engine
    prompts, outputs = [[*STEM[:5], 2, *STEM], STEM, STEM[:7]], {}
    ids = [engine.add_request(each, SamplingParams(max_tokens=6)) for each in prompts[:1]]
    while engine.has_unfinished():
        outputs |= {output.request_id: output for output in engine.step()}
        ids += [engine.add_request(each, SamplingParams(max_tokens=6)) for each in prompts[len(ids) :]]
    assert (outputs[ids[0]].finish_reason, "nan" in str(outputs[ids[0]].error)) == ("error", True)
    assert [outputs[each].token_ids for each in ids[1:]] == [greedy(reference, tuple(each), 6) for each in prompts[1:]]
    assert engine.stats.free_pages == engine.stats.total_pages


@pytest.mark.parametrize("pins", [False, True])
def test_pages_that_a_nan_spoiled_reach_neither_logits_nor_a_pin(pins, load, llama, reference, tmp_path):
    model, ids = load(llama, is_prefix_caching=True, pa_block_size=4), torch.tensor([STEM])
    model.engine.save_prefix(STEM, tmp_path / "prefix")
    for pool in model.engine.core.executor.graph_runner.cache.values():
        pool.fill_(torch.nan)
    if pins:
        model.engine.load_prefix(tmp_path / "prefix")
    logits = model(ids, torch.arange(len(STEM))[None], torch.tensor([0]))
    torch.testing.assert_close(logits[:, 0], reference(ids).logits[:, -1], atol=TOLERANCE, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "mpt", "mixtral"])
@pytest.mark.parametrize("is_eager", [False, True])
def test_on_a_gpu_launching_never_waits_for_the_device(is_eager, family, tmp_path, monkeypatch):
    reference = build_family(tmp_path, family)
    settings = {"target": "cuda", "enforce_eager": is_eager, "async_mode": True}
    model = NeuronModelForCausalLM.from_pretrained(tmp_path, **settings, **SMALL)
    assert_greedy(model, reference)  # the first use checks the kernels
    launch, waits = model.engine.core.executor.launch, []

    def watched(rows, after):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(rows, after)
        except RuntimeError as error:
            waits.append(error)
            raise
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(model.engine.core.executor, "launch", watched)
    assert_greedy(model, reference)
    assert not waits
