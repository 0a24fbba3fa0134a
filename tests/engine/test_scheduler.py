"""The step loop without a model: the executor here keeps token ids in its pages, and sums what it finds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimum_ext import SamplingParams, errors
from optimum_ext.engine.core import Core
from optimum_ext.engine.executor import Limits, Outcome, Want

PAGE = 4


def next_token(tokens):
    return sum(position * token for position, token in enumerate(tokens, 1)) % 97


def continuation(tokens, count):
    for _ in range(count):
        tokens = [*tokens, next_token(tokens)]
    return tokens


class Adder:
    def __init__(self):
        self.slots, self.steps = {}, []

    def step(self, rows):
        self.steps.append([(row.start, len(row.tokens)) for row in rows])
        for row in rows:
            for position, token in enumerate(row.tokens, row.start):
                self.slots[row.pages[position // PAGE], position % PAGE] = token
        return [self.answer(row) for row in rows]

    def answer(self, row):
        token = next_token(self.slots[row.pages[i // PAGE], i % PAGE] for i in range(row.start + len(row.tokens)))
        return {Want.TOKEN: Outcome(token), Want.LAST_LOGITS: Outcome(logits=token)}.get(row.want, Outcome())


def start(lengths, batch_size=2, continuous=True, pages=100, want=Want.TOKEN):
    executor = Adder()
    core = Core(executor, Limits(batch_size, continuous, 24, 12, pages, PAGE, 97))
    prompts = [(list(range(seed, seed + prompt)), new) for seed, (prompt, new) in enumerate(lengths)]
    return core, executor, [core.add(ids, SamplingParams(max_tokens=new), (), 0, want) for ids, new in prompts]


@given(
    lengths=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=8),
    batch_size=st.integers(1, 4),
    continuous=st.booleans(),
    pages=st.integers(6, 12),
    steered=st.booleans(),
)
def test_every_request_ends_as_if_alone_and_every_page_comes_back(lengths, batch_size, continuous, pages, steered):
    core, executor, requests = start(
        lengths, batch_size, continuous, pages, Want.LAST_LOGITS if steered else Want.TOKEN
    )
    expected = [continuation(request.tokens, new) for request, (_, new) in zip(requests, lengths, strict=True)]
    for _ in range(2000):
        live = [request for request in requests if not request.finish_reason]
        if all(request.is_waiting_for_owner for request in live):
            for request in live:
                core.append(request, request.logits)
        core.step()
        held = [page for request in requests for page in request.pages]
        assert len(set(held)) == len(held) == pages - core.scheduler.pool.free
        if not live:
            break
    assert [request.tokens for request in requests] == expected
    assert core.scheduler.pool.free == pages
    assert all(len(rows) <= batch_size and all(size <= 12 for _, size in rows) for rows in executor.steps)


def test_with_continuous_batching_a_request_takes_a_freed_row_at_once():
    core, executor, requests = start([(3, 1), (4, 3), (5, 1)])
    core.run(requests)
    assert executor.steps == [[(0, 3), (0, 4)], [(4, 1), (0, 5)], [(5, 1)]]


def test_without_it_a_batch_ends_before_the_next_begins():
    core, executor, requests = start([(3, 1), (4, 3), (5, 1)], continuous=False)
    core.run(requests)
    assert executor.steps == [[(0, 3), (0, 4)], [(4, 1)], [(5, 1)], [(0, 5)]]


def test_when_pages_run_out_the_later_request_is_computed_again():
    core, executor, requests = start([(8, 3), (8, 3)], pages=4)
    core.run(requests)
    assert executor.steps == [[(0, 8), (0, 8)], [(8, 1)], [(9, 1)], [(0, 9)], [(9, 1)]]
    assert core.scheduler.preemptions == 1


def test_a_request_that_could_never_fit_is_refused():
    with pytest.raises(errors.InputError, match=r"KV for 9 tokens.*pa_num_blocks=2.*pa_num_blocks=3"):
        start([(8, 2)], pages=2)
