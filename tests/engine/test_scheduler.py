"""What each step holds, with the executor of fake.py. A step is listed as each row's first position and length."""

import pytest

from optimum_ext import SamplingParams, errors
from optimum_ext.engine.request import Request
from tests.engine.fake import BREAKS_ITS_ROW, BREAKS_THE_STEP, add, continuation, engine_of, start


def run(core, lengths):
    requests = [add(core, [seed % 7] * prompt, new) for seed, (prompt, new) in enumerate(lengths)]
    core.run(requests)
    for request, (prompt, new) in zip(requests, lengths, strict=True):
        assert request.new_tokens == continuation(request.tokens[:prompt], new)


def test_with_continuous_batching_a_request_takes_a_freed_row_at_once():
    core, executor = start()
    run(core, [(3, 1), (4, 3), (5, 1)])
    assert executor.steps == [[(0, 3), (0, 4)], [(4, 1), (0, 5)], [(5, 1)]]


def test_without_it_a_batch_ends_before_the_next_begins():
    core, executor = start(continuous_batching=False)
    run(core, [(3, 1), (4, 3), (5, 1)])
    assert executor.steps == [[(0, 3), (0, 4)], [(4, 1)], [(5, 1)], [(0, 5)]]


def test_the_lowest_priority_is_admitted_first_and_equals_in_their_order():
    core, executor = start(batch_size=1)
    requests = [
        core.create([1] * length, SamplingParams(max_tokens=1), priority=priority)
        for length, priority in enumerate([1, 0, -5, 0, -9], 1)
    ]
    core.add(requests)
    core.remove(requests.pop())
    core.run(requests)
    assert executor.steps == [[(0, 3)], [(0, 2)], [(0, 4)], [(0, 1)]]


def test_chunks_go_in_order_under_the_budget_while_others_generate():
    core, executor = start(batch_size=3, chunk=5, budget=5)
    run(core, [(2, 4), (11, 1), (3, 1)])
    assert executor.steps == [[(0, 2)], [(2, 1), (0, 5)], [(3, 1), (5, 5)], [(4, 1), (10, 1), (0, 3)]]


def test_beyond_batch_size_sequences_take_turns():
    core, executor = start(batch_size=1, max_batch_size=2)
    run(core, [(2, 3), (5, 3), (7, 1)])
    assert executor.steps == [[(0, 2), (0, 5)], [(2, 1)], [(5, 1)], [(3, 1)], [(6, 1), (0, 7)]]


def test_when_pages_run_out_the_later_request_is_computed_again():
    core, executor = start(pages=4, budget=16)
    run(core, [(8, 3), (8, 3)])
    assert executor.steps == [[(0, 8), (0, 8)], [(8, 1)], [(9, 1)], [(0, 9)], [(9, 1)]]
    assert core.stats.preemptions == 1


def test_a_short_request_does_not_pass_one_that_waits_for_pages():
    core, executor = start(batch_size=3, pages=4, budget=24)
    run(core, [(6, 2), (11, 1), (2, 1)])
    assert executor.steps == [[(0, 6)], [(6, 1)], [(0, 11), (0, 2)]]


def test_a_request_that_could_never_fit_is_refused():
    with pytest.raises(errors.InputError, match=r"KV for 9 tokens.*pa_num_blocks=2.*pa_num_blocks=3"):
        run(start(pages=2)[0], [(8, 2)])


def test_with_overlap_a_step_is_launched_before_the_last_is_read_and_none_past_the_end():
    core, executor = start(overlap=True)
    run(core, [(3, 3)])
    assert executor.log == [("launch", 1), ("launch", 2), ("read", 1), ("launch", 3), ("read", 2), ("read", 3)]


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_arrive_together_compute_their_common_pages_once(overlap):
    core, executor = start(batch_size=3, prefix_caching=True, budget=36, overlap=overlap)
    requests = [add(core, [1] * 8 + [last], 4) for last in range(3)]
    while not all(request.new_tokens for request in requests):
        core.step()
    assert [request.cached_tokens for request in requests] == [0, 8, 8]
    assert [row for rows in executor.steps for row in rows if row[1] > 1] == [(0, 9)]
    assert core.stats.total_pages - core.stats.free_pages <= 2 + 3


def test_the_page_that_was_used_longest_ago_is_evicted_and_a_prefix_loses_its_end_first():
    core, _ = start(pages=5, prefix_caching=True)

    def cached(token, length=9):
        core.run([request := add(core, [token] * length, 1)])
        return request.cached_tokens

    assert [cached(1), cached(2), cached(1), cached(3, 5)] == [0, 0, 8, 0]
    assert (core.stats.evictions, core.stats.free_pages) == (1, 5)
    assert [cached(1), cached(2)] == [8, 4]


def test_a_pinned_prefix_is_never_evicted_and_takes_room_only_from_those_who_do_not_share_it():
    core, _ = start(pages=4, prefix_caching=True)
    assert core.pin([1] * 9, core.compute_kv([1] * 9)) == 8
    run(core, [(5, 4), (6, 3), (7, 2)])
    core.run([request := add(core, [1] * 10, 7)])
    assert (request.cached_tokens, request.new_tokens) == (8, continuation([1] * 10, 7))
    assert (core.stats.pinned_pages, core.stats.free_pages) == (2, 2)
    with pytest.raises(errors.InputError, match=r"KV for 9 tokens.*holds 8 beside the 2 pages.*pa_num_blocks=5"):
        add(core, [2] * 9, 1)


def test_a_prefix_is_refused_whose_long_regime_cannot_share_what_is_pinned():
    core, _ = start(pages=6, reencode_beyond=24, max_context_length=24)
    core.pin([1] * 17, core.compute_kv([1] * 17))
    with pytest.raises(errors.InputError, match="17 tokens, but pa_num_blocks=6 holds 8 beside the 4 pages"):
        core.compute_kv([1] * 17)


def test_a_step_that_fails_only_as_a_batch_is_reported():
    core, executor = start()
    executor.before_launch = lambda rows: 1 / (2 - len(rows))
    with pytest.warns(UserWarning, match="one at a time: ZeroDivisionError"):
        run(core, [(3, 2), (4, 2)])


def test_a_pin_is_refused_that_would_leave_a_waiting_request_no_room():
    core, _ = start(pages=4)
    kv = core.compute_kv([1] * 9)
    add(core, [2] * 9, 1)
    with pytest.raises(errors.InputError, match="requests that haven't ended"):
        core.pin([1] * 9, kv)
    assert core.stats.pinned_pages == 0


@pytest.mark.parametrize("settings", [{}, {"overlap": True}, {"overlap": True, "fails_late": True}])
@pytest.mark.parametrize("poison", [BREAKS_THE_STEP, BREAKS_ITS_ROW])
def test_a_request_that_fails_harms_no_other(poison, settings):
    core, _ = start(batch_size=3, **settings)
    with pytest.warns(UserWarning, match="Prompt 1 failed.*broke"):
        outputs = engine_of(core).generate([[1, 2], [3, poison], [4, 5]], SamplingParams(max_tokens=5))
    assert [output.token_ids for output in outputs] == [continuation([1, 2], 5), [], continuation([4, 5], 5)]
    assert (outputs[1].finish_reason, type(outputs[1].error)) == ("error", errors.StepError)
    assert core.stats.free_pages == core.stats.total_pages


def test_a_step_does_not_look_at_those_that_wait(monkeypatch):
    core, _ = start()
    engine = engine_of(core)
    for _ in range(1000):
        engine.add_request([1, 2], SamplingParams(max_tokens=5))
    seen = set()
    monkeypatch.setattr(
        Request, "__getattribute__", lambda self, name: seen.add(id(self)) or object.__getattribute__(self, name)
    )
    engine.step()
    assert len(seen) == 2


def test_a_pipeline_gets_a_step_for_each_stage_before_any_is_read():
    core, executor = start(batch_size=4, stages=2, budget=48)
    run(core, [(3, 2), (4, 2), (5, 2), (6, 2)])
    assert executor.steps == [[(0, 3), (0, 4)], [(0, 5), (0, 6)], [(3, 1), (4, 1)], [(5, 1), (6, 1)]]
    assert [f"{what[0]}{number}" for what, number in executor.log] == ["l1", "l2", "r1", "l3", "r2", "l4", "r3", "r4"]


def test_one_prompts_chunks_follow_each_other_down_a_pipeline():
    core, executor = start(stages=3, chunk=4, budget=4)
    run(core, [(12, 1)])
    assert executor.log[:3] == [("launch", 1), ("launch", 2), ("launch", 3)]
