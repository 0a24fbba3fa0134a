"""Page groups of sliding layers, with the executor of fake.py, which raises if a row would read a freed page."""

import math

import pytest

from optimum_ext import SamplingParams, errors
from optimum_ext.engine.drafters import DraftModel, PromptLookup
from optimum_ext.engine.executor import Want, window_pages
from optimum_ext.engine.request import Request
from tests.engine import fake
from tests.engine.fake import BREAKS_ITS_ROW, PAGE, add, continuation, next_token

WINDOW, CHUNK = 8, 6
SLIDING = [(WINDOW,), (0, WINDOW), (3, WINDOW)]


def start(windows=(WINDOW,), **changes):
    return fake.start(chunk=CHUNK, windows=windows, sequence_length=200, max_context_length=200, **changes)


def text(length, seed=0):
    return [(position * position + seed) % 7 for position in range(length)]


def complete(core, prompt, new=1, **fields):
    core.run([request := add(core, prompt, new, **fields)])
    assert request.new_tokens == continuation(prompt, new)
    return request


def pages_used(executor, group):
    return len({page for index, page, _ in executor.slots if index == group})


def tokens_run(executor):
    return sum(length for rows in executor.steps for _, length in rows)


@pytest.mark.parametrize("windows", SLIDING, ids=str)
@pytest.mark.parametrize("settings", [{}, {"prefix_caching": True}, {"overlap": True}, {"stages": 3}], ids=str)
def test_a_sliding_group_uses_the_same_pages_at_ten_windows_as_at_twenty(windows, settings):
    used = []
    for length in (10 * WINDOW, 20 * WINDOW):
        core, executor = start(windows, batch_size=1, **settings)
        complete(core, text(length // 2), length // 2)
        used.append(pages_used(executor, len(windows) - 1))
    assert used[0] == used[1] <= window_pages(WINDOW, CHUNK * core.limits.stages, PAGE)


def test_a_prompts_chunks_still_follow_each_other_down_a_pipeline():
    core, executor = start(stages=3, budget=CHUNK)
    complete(core, text(60))
    assert "".join(what[0] for what, _ in executor.log) == "ll" + "lr" * 8 + "rr"


@pytest.mark.parametrize("settings", [{}, {"prefix_caching": True}, {"overlap": True}, {"stages": 3}], ids=str)
def test_a_pool_of_one_window_and_chunk_runs_sequences_of_any_length(settings):
    core, executor = start((3, WINDOW), batch_size=3, pages=4, **settings)
    assert core.longest([1]) == 200
    requests = [add(core, text(50, seed), 50) for seed in range(3)]
    core.run(requests)
    assert [request.new_tokens for request in requests] == [continuation(text(50, seed), 50) for seed in range(3)]
    assert tokens_run(executor) < 1.2 * 300


def test_a_pool_that_is_too_small_is_refused_with_the_size_that_would_do():
    with pytest.raises(errors.InputError, match=r"pa_num_blocks=3 holds 12.*pa_num_blocks=4"):
        add(start(pages=3)[0], text(50), 1)
    with pytest.raises(errors.InputError, match=r"pa_num_blocks=4 holds 16.*pa_num_blocks=13"):
        start(pages=4)[0].compute_kv(text(50))
    with pytest.raises(errors.InputError, match=r"pa_num_blocks=4 holds 16.*pa_num_blocks=13"):
        add(start((0, WINDOW), pages=4)[0], text(50), 1)


@pytest.mark.parametrize("windows", SLIDING, ids=str)
def test_a_hit_needs_only_the_window_before_it(windows):
    core, _ = start(windows, prefix_caching=True, batch_size=1)  # six pages are reserved in the last group
    complete(core, text(41))
    assert complete(core, text(43)).cached_tokens == 40
    assert complete(core, [*text(33), 6, 6]).cached_tokens == 32
    assert complete(core, [*text(17), 6, 6]).cached_tokens == 0
    assert complete(core, text(43), keeps_all_pages=True).cached_tokens == 16


def test_a_failed_requests_pages_leave_the_cache_even_if_they_had_left_its_window():
    core, _ = start(prefix_caching=True)
    core.run([add(core, [*text(24), BREAKS_ITS_ROW], 1)], raises=False)
    assert complete(core, text(10)).cached_tokens == 0


@pytest.mark.parametrize("windows", SLIDING, ids=str)
def test_a_pinned_prefix_serves_prompts_that_share_any_part_of_it(windows):
    core, _ = start(windows)
    assert core.pin(text(41), core.compute_kv(text(41))) == 40
    assert [complete(core, [*text(length), 6, 6], 20).cached_tokens for length in (41, 13)] == [40, 12]


def test_received_kv_is_written_only_where_it_will_be_read():
    core, executor = start((0, WINDOW))
    request = add(core, text(22), 9, received=start((0, WINDOW))[0].compute_kv(text(22)))
    core.append(request, next_token(text(22)))
    core.run([request])
    assert request.new_tokens == continuation(text(22), 9)
    written = [entry[1:] for entry in executor.log if entry[0] == "write"]
    assert sorted(written) == [(0, index) for index in range(6)] + [(1, 3), (1, 4), (1, 5)]


def test_a_request_whose_received_kv_cant_be_written_computes_its_prompt(monkeypatch):
    def no_memory(*_):
        raise errors.DeviceError("no memory")

    core, executor = start((0, WINDOW))
    monkeypatch.setattr(executor, "write_kv", no_memory)
    other = add(core, text(5, seed=1), 9)
    request = add(core, text(22), 9, received=start((0, WINDOW))[0].compute_kv(text(22)))
    core.append(request, next_token(text(22)))
    with pytest.warns(UserWarning, match="computes its prompt, since writing its KV failed: no memory"):
        core.run([other, request])
    assert [other.new_tokens, request.new_tokens] == [continuation(text(5, seed=1), 9), continuation(text(22), 9)]


@pytest.mark.parametrize("windows", SLIDING, ids=str)
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_short_rewind_computes_little_and_a_long_one_is_right(windows, prefix_caching):
    for back in range(1, 41):
        core, executor = start(windows, prefix_caching=prefix_caching)
        request = Request(-1, text(41), SamplingParams(), math.inf, want=Want.LAST_LOGITS)
        core.resume(request, 0, text(41), 1)
        with core.owning([request]):
            core.run([request])
            core.resume(request, 41 - back, [6], 1)
            core.run([request])
        assert request.logits == [next_token([*text(41 - back), 6])]
        assert back > PAGE or tokens_run(executor) <= 41 + PAGE
        assert core.stats.free_pages == core.stats.total_pages


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_draft_model_that_is_always_wrong_never_computes_its_sequence_again(prefix_caching, monkeypatch):
    core, _ = start()
    draft_core, draft_executor = start(prefix_caching=prefix_caching, pages=window_pages(WINDOW, CHUNK, PAGE))
    run = draft_executor.run

    def wrongly(row, after):
        result = run(row, after)
        return result._replace(tokens=[(token + 1) % 7 for token in result.tokens])

    monkeypatch.setattr(draft_executor, "run", wrongly)
    complete(core, text(30), 100, drafter=DraftModel(5, draft_core))
    assert (core.stats.accepted_tokens, core.stats.draft_tokens > 400) == (0, True)
    assert [first for rows in draft_executor.steps for first, _ in rows].count(0) == 1
    assert tokens_run(draft_executor) < 30 + 100 * (5 + PAGE)


def test_drafts_stop_at_the_pages_that_a_window_may_hold():
    core, executor = start(batch_size=1)
    complete(core, [0] * 30, 100, drafter=PromptLookup(40))
    assert core.stats.accepted_tokens > 80
    assert pages_used(executor, 0) <= window_pages(WINDOW, CHUNK, PAGE)
