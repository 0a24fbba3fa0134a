"""A sliding layer frees the pages that leave its window, and the model still gives transformers' logits."""

from functools import partial

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams
from tests.checkpoints import TOLERANCE, assert_each_row_as_if_alone, prompt, reference_steps
from tests.families import build_family

WINDOW, PAGE = 12, 4
SHAPES = {"sequence_length": 12 * WINDOW, "pa_block_size": PAGE, "prefill_chunk_size": 8}
greedy = partial(SamplingParams, temperature=0, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module", params=["mistral", "gemma3_text"], ids=["all layers slide", "some slide"])
def sliding(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, build_family(folder, request.param, sliding_window=WINDOW, max_position_embeddings=256)


@pytest.fixture(scope="module")
def all_sliding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    return folder, build_family(folder, "mistral", sliding_window=WINDOW, max_position_embeddings=256)


def poison(model):
    """Fill the cache with NaN, so that reading a page that was freed or never written shows."""
    tensors = model.engine.core.executor.graph_runner.cache.values()
    with torch.inference_mode():
        for tensor in tensors:
            tensor.fill_(torch.nan)
    return tensors


def assert_generates_as_transformers(model, reference, prompts, count):
    outputs = model.engine.generate([ids[0].tolist() for ids in prompts], greedy(max_tokens=count))
    for ids, output in zip(prompts, outputs, strict=True):
        tokens, logits = reference_steps(reference, ids, count)
        assert output.token_ids == tokens
        logprobs = torch.tensor([step[token] for step, token in zip(output.logprobs, tokens, strict=True)])
        torch.testing.assert_close(logprobs, logits.log_softmax(-1).amax(-1), atol=TOLERANCE, rtol=0)
    return outputs


@pytest.mark.parametrize("is_prefix_caching", [False, True])
def test_ten_windows_take_the_pages_and_the_memory_of_two(load, all_sliding, is_prefix_caching):
    def held(windows):
        model = load(all_sliding[0], is_prefix_caching=is_prefix_caching, **SHAPES)
        engine, most = model.engine, 0
        engine.add_request(prompt(windows * WINDOW // 2)[0].tolist(), greedy(max_tokens=windows * WINDOW // 2))
        while engine.has_unfinished():
            engine.step()
            most = max(most, engine.stats.total_pages - engine.stats.free_pages)
        return most, sum(tensor.nbytes for tensor in engine.core.executor.graph_runner.cache.values())

    (short_pages, short_bytes), (long_pages, long_bytes) = held(2), held(10)
    assert long_pages <= short_pages + 2 < 10 * WINDOW // PAGE / 3  # a longer prompt has whole chunks
    assert long_bytes == short_bytes


def test_a_long_prompt_and_answer_give_transformers_logits(load, sliding):
    poison(model := load(sliding[0], batch_size=2, **SHAPES))
    assert_each_row_as_if_alone(model, sliding[1], [prompt(8 * WINDOW), prompt(5)], count=2 * WINDOW)


def test_a_pool_of_a_few_windows_runs_ten_and_preempts(load, all_sliding):
    poison(model := load(all_sliding[0], batch_size=3, pa_num_blocks=9, **SHAPES))
    assert_generates_as_transformers(model, all_sliding[1], [prompt(8 * WINDOW), prompt(7), prompt(3)], 2 * WINDOW)
    assert model.engine.stats.preemptions > 0


def test_a_cached_prefix_is_reused_and_a_preempted_row_comes_back(load, sliding):
    poison(model := load(sliding[0], batch_size=2, pa_num_blocks=20, is_prefix_caching=True, **SHAPES))
    first = prompt(4 * WINDOW)
    (answer,) = assert_generates_as_transformers(model, sliding[1], [first], 9)
    next_turn = torch.cat((first, torch.tensor([answer.token_ids]), prompt(5)), dim=1)
    (answer,) = assert_generates_as_transformers(model, sliding[1], [next_turn], 3)
    assert answer.cached_tokens == 4 * WINDOW + 8
    branch = torch.cat((first[:, :9], prompt(20)), dim=1)
    assert_generates_as_transformers(model, sliding[1], [branch, prompt(31)], 3 * WINDOW)


def test_a_pool_that_the_user_has_sized_keeps_several_conversations_cached(load, sliding):
    engine = load(sliding[0], pa_num_blocks=100, is_prefix_caching=True, **SHAPES).engine
    prompts = [prompt(4 * WINDOW + 1, seed)[0].tolist() for seed in range(4)]
    cached = [engine.generate([ids], greedy(max_tokens=1))[0].cached_tokens for ids in prompts * 2]
    assert cached == [0] * 4 + [4 * WINDOW] * 4


@pytest.mark.parametrize("settings", [{"async_mode": True}, {"draft_model": True}, {"pp_degree": 2}], ids=str)
def test_steps_in_flight_and_drafts_change_nothing(sliding, settings):
    settings = {"draft_model": sliding[0]} if "draft_model" in settings else settings
    with NeuronModelForCausalLM.from_pretrained(sliding[0], target="cpu", batch_size=2, **SHAPES, **settings) as model:
        assert_generates_as_transformers(model, sliding[1], [prompt(3 * WINDOW), prompt(2)], 3 * WINDOW)


def test_a_saved_prefix_of_many_windows_serves_prompts_that_share_all_or_part_of_it(load, sliding, tmp_path):
    prefix = prompt(5 * WINDOW)
    load(sliding[0], **SHAPES).engine.save_prefix(prefix[0].tolist(), tmp_path / "prefix")
    poison(model := load(sliding[0], **SHAPES | {"pa_block_size": 5}))
    assert model.engine.load_prefix(tmp_path / "prefix") == 5 * WINDOW
    prompts = [torch.cat((prefix[:, :shared], prompt(3, seed=1)), dim=1) for shared in (5 * WINDOW, 25)]
    outputs = assert_generates_as_transformers(model, sliding[1], prompts, 4)
    assert [output.cached_tokens for output in outputs] == [5 * WINDOW, 25]
