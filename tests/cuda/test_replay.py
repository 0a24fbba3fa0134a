"""Fixed buffers, buckets and replay, with a stand-in for CUDA graphs."""

import gc
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.backends.backend import EagerBackend
from optimum_ext.backends.cuda import warm_up
from optimum_ext.backends.cuda.backend import CudaBackend
from optimum_ext.backends.cuda.runner import InputBuffers
from optimum_ext.plan.resolve import make_plan
from optimum_ext.runner import cache as kv
from optimum_ext.runner.loading import LoadedModel
from optimum_ext.runner.model_runner import limits_of
from tests.checkpoints import assert_each_row_as_if_alone, edit_json, prompt, reference_steps
from tests.cuda.stand_in import TapeRecorder, TapeRunner
from tests.families import build_family, every_family

SHAPES = {"batch_size": 3, "sequence_length": 64, "token_generation_buckets": [16, 64], "pa_block_size": 4}
greedy = partial(SamplingParams, temperature=0, ignore_eos=True)


@pytest.fixture
def backend(monkeypatch):
    recorder = TapeRecorder()
    monkeypatch.setattr(EagerBackend, "make_runner", lambda _, setup: TapeRunner(setup, recorder))
    return recorder


@pytest.fixture
def warming(backend, monkeypatch):
    """As `backend`, with the cuda back end's warm-up, on a clock that stands still."""
    monkeypatch.setattr(EagerBackend, "warm_up", CudaBackend.warm_up)
    monkeypatch.setattr(warm_up, "monotonic", lambda: 0)
    return backend


def load(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, target="cpu", enforce_eager=True, **SHAPES | settings)


def test_buffers_stay_where_they_are_and_are_aligned():
    def values(seed):
        tensors = torch.arange(3, dtype=torch.int32) + seed, torch.full((2, 5), seed / 4).T, torch.ones(1) * seed
        return dict(zip("abc", tensors, strict=True))

    buffers = InputBuffers(values(0), torch.device("cpu"))
    addresses = [each.data_ptr() for each in buffers.tensors.values()]
    for seed in (1, 7):
        buffers.fill(values(seed))
        torch.testing.assert_close(buffers.tensors, values(seed), atol=0, rtol=0)
    assert [each.data_ptr() for each in buffers.tensors.values()] == addresses
    assert {address % 16 for address in addresses} == {0}


@pytest.mark.parametrize(
    "settings",
    [{}, {"async_mode": True}, {"speculation_length": 2}, {"prefill_chunk_size": 5, "is_prefix_caching": True}],
    ids=str,
)
def test_rows_come_and_go_across_buckets_and_give_transformers_tokens(backend, llama, reference, settings):
    prompts, counts = [prompt(3), prompt(11), prompt(4).repeat(1, 5), prompt(6), prompt(2)], [22, 9, 14, 4, 7]
    model, expected = (
        load(llama, **settings),
        [reference_steps(reference, *each)[0] for each in zip(prompts, counts, strict=True)],
    )
    for _ in range(2):
        recorded = backend.recorded
        outputs = model.engine.generate([ids[0].tolist() for ids in prompts], [greedy(max_tokens=n) for n in counts])
        assert [output.token_ids for output in outputs] == expected
    assert backend.replayed > 2 * backend.recorded > 2
    assert backend.recorded == recorded or "is_prefix_caching" in settings


def test_each_bucket_is_recorded_once(backend, llama):
    engine, counts = load(llama, batch_size=6).engine, []
    for rows, length in ((1, 3), (2, 3), (3, 3), (4, 3), (5, 3), (6, 3), (1, 5), (1, 20), (1, 40)):
        engine.generate([prompt(length, seed)[0].tolist() for seed in range(rows)], greedy(max_tokens=9))
        counts.append(backend.recorded)
    assert counts == [1, 2, 3, 3, 4, 4, 4, 5, 5]


@pytest.mark.parametrize("family", ["mpt", "mixtral", "gemma3_text", "phi3"])
def test_positions_and_routing_are_not_recorded_as_constants(backend, tmp_path, family):
    reference = build_family(tmp_path, family)
    assert_each_row_as_if_alone(load(tmp_path), reference, [prompt(3), prompt(13), prompt(30)], count=8)
    assert backend.replayed


@pytest.mark.parametrize("is_async", [False, True])
def test_a_replay_draws_what_the_host_does(backend, llama, monkeypatch, is_async):
    params = [
        SamplingParams(max_tokens=12, ignore_eos=True, seed=seed, temperature=1.2, **options)
        for seed, options in enumerate(({"top_p": 0.9}, {"frequency_penalty": 1.5}, {"top_k": 5, "logprobs": 2}))
    ]
    prompts, model = [prompt(5, seed)[0].tolist() for seed in range(3)], load(llama, async_mode=is_async, max_topk=256)
    monkeypatch.undo()
    expected = load(llama).engine.generate(prompts, params)
    monkeypatch.setattr("optimum_ext.runner.results.sample_together", None)
    assert [each.token_ids for each in model.engine.generate(prompts, params)] == [each.token_ids for each in expected]


def test_a_step_that_cannot_be_recorded_still_runs(backend, llama, reference, monkeypatch):
    def refuse(_):
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    monkeypatch.setattr(backend, "record", refuse)
    with pytest.warns(UserWarning, match="can't be recorded as a CUDA graph.*is capturing$") as caught:
        assert_each_row_as_if_alone(load(llama), reference, [prompt(3), prompt(13)])
    assert len(caught) == 1


def test_a_failed_capture_is_tried_again_and_stops_no_other_shape(backend, llama, reference, monkeypatch):
    record, tries = backend.record, count()

    def fail_once(function):
        if next(tries) == 0:
            raise RuntimeError("operation failed due to a previous error during capture")
        return record(function)

    monkeypatch.setattr(backend, "record", fail_once)
    engine, ids = load(llama).engine, prompt(3)
    with pytest.warns(UserWarning, match="until a later try works: operation failed"):
        (output,) = engine.generate([ids[0].tolist()], greedy(max_tokens=20))
    assert output.token_ids == reference_steps(reference, ids, 20)[0]
    assert backend.recorded == 2  # the buckets of 16 and of 64


def test_captures_that_always_fail_are_tried_rarely_but_never_given_up(warming, llama, monkeypatch):
    tries = []

    def refuse(function):
        tries.append(function)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(warming, "record", refuse)
    with pytest.warns(UserWarning, match="can't be recorded"):
        engine = load(llama).engine
    assert len(tries) == 3
    for _ in range(2):
        engine.generate([prompt(17)[0].tolist()], greedy(max_tokens=40))
    assert len(tries) == 4


@pytest.mark.parametrize(("was_enabled", "fails"), [(True, False), (True, True), (False, False)])
@pytest.mark.filterwarnings("ignore:A step can't be recorded")
def test_garbage_is_not_collected_during_a_capture(backend, llama, monkeypatch, was_enabled, fails):
    record, seen = backend.record, []

    def watched(function):
        seen.append(gc.isenabled())
        if fails:
            raise RuntimeError("out of memory")
        return record(function)

    monkeypatch.setattr(backend, "record", watched)
    engine = load(llama).engine
    (gc.enable if was_enabled else gc.disable)()
    try:
        engine.generate([[5, 6]], greedy(max_tokens=2))
        assert (seen, gc.isenabled()) == ([False], was_enabled)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "settings",
    [{}, {"speculation_length": 2}, {"async_mode": True, "max_topk": 256, "is_prefix_caching": True}],
    ids=str,
)
def test_after_the_warm_up_no_request_waits_for_a_recording(warming, llama, reference, settings):
    engine, prompts, counts = (
        load(llama, **settings).engine,
        [prompt(3), prompt(4).repeat(1, 2), prompt(6)],
        [22, 12, 4],
    )
    recorded, rows = warming.recorded, [ids[0].tolist() for ids in prompts]
    assert engine.core.stats.free_pages == engine.core.stats.total_pages
    outputs = engine.generate(rows, [greedy(max_tokens=n) for n in counts])
    expected = [reference_steps(reference, *each)[0] for each in zip(prompts, counts, strict=True)]
    assert [output.token_ids for output in outputs] == expected
    engine.generate(rows, SamplingParams(max_tokens=14, temperature=0.8, top_p=0.9, presence_penalty=0.5, seed=0))
    assert warming.recorded == recorded
    assert warming.replayed


@pytest.mark.parametrize("family", every_family("lfm2", among=["lfm2", "qwen3_next", "gemma3_text", "phi3", "gpt2"]))
def test_the_warm_up_leaves_nothing_in_states_or_windows(warming, tmp_path, family):
    reference = build_family(tmp_path, family)
    model = load(tmp_path, batch_size=2)
    recorded = warming.recorded
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(13)], count=6)
    assert warming.recorded == recorded > 0


def test_only_a_server_warms_up_beyond_the_usual_length(warming, llama, monkeypatch):
    monkeypatch.setattr(warm_up, "USUAL_LENGTH", 16)
    plan = load(llama, batch_size=1).plan
    assert warming.recorded == 3  # one bucket: plain, with penalties, and with logits for the host
    NeuronModelForCausalLM(plan, is_serving=True)
    assert warming.recorded == 3 + 2 * 3


def test_the_warm_up_stops_when_its_time_is_up(warming, llama, reference, monkeypatch, caplog):
    monkeypatch.setattr(warm_up, "monotonic", partial(next, count(step=12)))
    with caplog.at_level("INFO", "optimum_ext"):
        model = load(llama)
    assert "The warm-up stopped at 30 seconds, after 2 of" in caplog.text
    assert warming.recorded == 0
    assert_each_row_as_if_alone(model, reference, [prompt(3)], count=3)


def test_a_draft_leaves_room_for_the_weights_and_pages_of_its_target(llama, monkeypatch):
    plan = make_plan(llama, {"sequence_length": 512, "prefill_chunk_size": 16})
    plan = replace(plan, config=plan.config.with_changes(target="cuda"))
    page = 2 * 2 * 2 * 32 * 12 * 4
    monkeypatch.setattr("optimum_ext.backends.cuda.backend.free_on_gpu", lambda _: plan.weight_bytes + 2000 * page)
    assert 840 < kv.pages_with_room(plan, coming=plan) < 850


def test_a_draft_with_room_for_one_sequence_serves_a_batch(llama, reference, monkeypatch):
    monkeypatch.setattr("optimum_ext.runner.drafting.pages_with_room", lambda *_: 0)
    settings = {"batch_size": 3, "sequence_length": 64, "pa_block_size": 16, "enforce_eager": True, "target": "cpu"}
    model = NeuronModelForCausalLM.from_pretrained(llama, draft_model=llama, **settings)
    assert (model._drafting.default.core.limits.pages, model.engine.core.limits.pages) == (4, 12)
    assert_each_row_as_if_alone(model, reference, [prompt(30, seed) for seed in range(3)])


def test_the_pool_takes_what_is_of_use_and_has_room(llama, monkeypatch):
    def pages(free, **settings):
        monkeypatch.setattr("optimum_ext.backends.cuda.backend.free_on_gpu", lambda _: free)
        plan = make_plan(llama, {"batch_size": 8, "sequence_length": 512, "prefill_chunk_size": 16} | settings)
        plan = replace(plan, config=plan.config.with_changes(target="cuda"))
        return kv.fit_pool(plan, limits_of(plan), kv.pages_with_room(plan)).pages

    page = 2 * 2 * 2 * 32 * 12 * 4  # layers, keys and values, KV heads, tokens, head size, float32
    assert (pages(1 << 30), pages(1 << 30, is_prefix_caching=True)) == (8 * 16, 4 * 8 * 16)
    assert 70 < pages(100 * page) < 85
    assert pages(100 * page, pa_num_blocks=200) == 200
    with pytest.raises(errors.DeviceError, match=r"room for the KV of (\d+) tokens, .* Use sequence_length=\1, "):
        pages(15 * page)


def test_a_chosen_length_fits_the_gpu_and_reserves_only_what_usual_requests_need(checkpoint, monkeypatch):
    edit_json(checkpoint / "config.json", max_position_embeddings=131_072)

    def limits(free, **settings):
        monkeypatch.setattr("optimum_ext.backends.cuda.backend.free_on_gpu", lambda _: free)
        plan = make_plan(checkpoint, {"target": "cuda", "batch_size": 2} | settings, reads_weights=False)
        loaded = LoadedModel(plan, None, None).fit_to_memory()
        fitted = kv.fit_pool(loaded.plan, limits_of(loaded.plan), loaded.room)
        return fitted.sequence_length, fitted.pages * 32, fitted.reserved_pages * 32

    assert limits(1 << 30) == (131_072, 2 * 131_072, 2 * 4096)
    assert limits(1 << 30, is_prefix_caching=True) == (131_072, 2 * 131_072, 4 * 2 * 4096)
    with pytest.warns(UserWarning, match="takes up to 131,072 tokens, but the GPU lacks the memory"):
        length, pool, _ = limits(30_000_000)
    assert 30_000_000 / 2 < length * 384 <= pool * 384 < 30_000_000  # a token's KV is 384 bytes
    with pytest.raises(errors.DeviceError, match="room for the KV of"), pytest.warns(UserWarning, match="lacks"):
        limits(100_000)


def test_steps_are_recorded_again_when_the_pool_grows(backend, llama, reference, monkeypatch):
    monkeypatch.setattr("optimum_ext.runner.model_runner.USUAL_LENGTH", 8)
    model = NeuronModelForCausalLM.from_pretrained(llama, target="cpu", enforce_eager=True, pa_block_size=4)
    assert_each_row_as_if_alone(model, reference, [prompt(3)], count=20)
    assert (len(model.engine.core.executor.graph_runner.cache["cache.0.keys"]), backend.replayed > 20) == (1 + 8, True)
