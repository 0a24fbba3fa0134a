"""Ctrl-C at each line that the engine runs, with the executor of fake.py."""

import itertools
import sys
from functools import partial
from pathlib import Path

import pytest

import optimum_ext.engine
from optimum_ext import SamplingParams
from optimum_ext.engine.drafters import DraftModel, PromptLookup
from tests.engine import fake

WATCHED = (str(Path(optimum_ext.engine.__file__).parent), fake.__file__)
PROMPTS = [[1] * 7, [1] * 5 + [2, 3], [4, 5, 4, 5]]


def interrupted_at(line, call):
    """Whether the call got as far as that line, counting those that it runs."""
    count = itertools.count(1)

    def trace(frame, event, _):
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(WATCHED) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("way", ["plain", "overlap", "lookup", "draft"])
@pytest.mark.parametrize("stride", [43, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("windows", fake.WINDOWS, ids=str)
def test_an_interrupted_call_harms_no_other_request_and_leaks_no_page(way, stride, windows):
    for line in itertools.count(1, stride):
        core, _ = fake.start(
            batch_size=3, chunk=4, pages=4, prefix_caching=True, overlap=way == "overlap", windows=windows
        )
        draft_core, _ = fake.start(pages=4, windows=windows)
        drafter = {"lookup": PromptLookup(2), "draft": DraftModel(2, draft_core)}.get(way)
        engine = fake.engine_of(core, drafter)
        ids = [engine.add_request(prompt, SamplingParams(max_tokens=5)) for prompt in PROMPTS[:2]]
        requests = [core.create(PROMPTS[2], SamplingParams(max_tokens=3), drafter=drafter)]
        with core.owning(requests):
            was_interrupted = interrupted_at(line, lambda: core.run(requests))  # noqa: B023
        outputs = {}
        for _ in range(100):
            outputs |= {output.request_id: output.token_ids for output in engine.step()}
            if not engine.has_unfinished():
                break
        assert [outputs[request_id] for request_id in ids] == [
            fake.continuation(prompt, 5) for prompt in PROMPTS[:2]
        ], line
        assert (core.stats.free_pages, draft_core.stats.free_pages, engine.has_unfinished()) == (4, 4, False), line
        if not was_interrupted:
            break
    assert line > 1000
    assert core.stats.preemptions > 0


@pytest.mark.parametrize("call", ["step", "add_request", "abort", "pin"])
@pytest.mark.parametrize(
    "windows", [(0, 4), *(pytest.param(other, marks=pytest.mark.full) for other in [(0,), (5,), (2, 7)])], ids=str
)
def test_the_engines_other_calls_may_be_interrupted_too(call, windows):
    params, kv = SamplingParams(max_tokens=5), fake.start(windows=windows)[0].compute_kv([1] * 5)
    for line in itertools.count(1):
        core, _ = fake.start(batch_size=3, chunk=4, pages=9, prefix_caching=True, windows=windows)
        engine = fake.engine_of(core)
        *ids, spare = (engine.add_request(prompt, params) for prompt in PROMPTS)
        engine.step()
        calls = {
            "step": engine.step,
            "add_request": partial(engine.add_request, [3, 3], params),
            "abort": partial(engine.abort, spare),
            "pin": partial(core.pin, [1] * 5, kv),
        }
        was_interrupted, outputs = interrupted_at(line, calls[call]), {}
        engine.abort(spare)
        for _ in range(20):
            outputs |= {output.request_id: output.token_ids for output in engine.step()}
        assert [outputs[request_id] for request_id in ids] == [
            fake.continuation(prompt, 5) for prompt in PROMPTS[:2]
        ], line
        assert (core.stats.free_pages + core.stats.pinned_pages, engine.has_unfinished()) == (9, False), line
        if not was_interrupted:
            break
    assert line > 20
