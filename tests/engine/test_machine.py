"""Arrivals, aborts, failures and pins in any order, in a tiny pool, with the executor of fake.py."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from optimum_ext import errors
from optimum_ext.engine.drafters import DraftModel, PromptLookup
from optimum_ext.engine.executor import Want
from tests.engine.fake import BREAKS_ITS_ROW, BREAKS_THE_STEP, PAGE, add, continuation, start

STEMS = st.sampled_from([[], [1] * 4, [1] * 8, [1, 1, 1, 1, 2, 2, 2, 2, 3]])
PROMPTS = st.builds(list.__add__, STEMS, st.lists(st.integers(0, 6), max_size=3)).filter(bool)
POISONS = st.sampled_from([[]] * 10 + [[BREAKS_ITS_ROW], [BREAKS_THE_STEP]])

pytestmark = pytest.mark.filterwarnings("ignore:A step failed, so")  # as when what broke it is aborted meanwhile


class Machine(RuleBasedStateMachine):
    @initialize(
        batch_size=st.integers(1, 3),
        extra=st.integers(0, 2),
        chunk=st.sampled_from([1, 3, 4, 12]),
        way=st.sampled_from(["plain", "overlap", "lookup", "draft"]),
        others=st.fixed_dictionaries(
            {
                "pages": st.integers(4, 8),
                "continuous_batching": st.sampled_from([True, True, False]),
                "prefix_caching": st.booleans(),
                "stages": st.sampled_from([1, 1, 2, 3]),
                "fails_late": st.booleans(),
                "reencode_beyond": st.sampled_from([None, 10]),
            }
        ),
    )
    def load(self, batch_size, extra, chunk, way, others):
        others |= {"max_batch_size": batch_size + extra, "budget": chunk, "overlap": way == "overlap"}
        others["stages"] = 1 if way == "overlap" else others["stages"]
        self.core, self.executor = start(batch_size, chunk, **others)
        self.draft_core, _ = start(batch_size, pages=others["pages"], prefix_caching=others["prefix_caching"])
        self.drafter = {"lookup": PromptLookup(3), "draft": DraftModel(3, self.draft_core)}.get(way)
        self.executor.before_launch, self.faults = self.check_rows, []
        self.pool, self.live = self.core._allocator.pool, {}

    @rule(
        arrivals=st.lists(st.tuples(PROMPTS, st.integers(1, 12), POISONS), min_size=1, max_size=3),
        eos=st.sampled_from([None, None, 0]),
        want=st.sampled_from([Want.TOKEN, Want.TOKEN, Want.LAST_LOGITS]),
    )
    def arrive(self, arrivals, eos, want):
        for prompt, new, poison in arrivals:
            try:
                request = add(self.core, (poison + prompt)[:12], new, eos=[eos], want=want, drafter=self.drafter)
            except errors.InputError:
                assert -(-(len(poison + prompt) + new - 1) // PAGE) > self.pool.total - len(self.pool.pinned)
            else:
                self.live[request] = None if poison else continuation(prompt, new, eos)

    @rule(count=st.integers(1, 5))
    def step(self, count):
        for _ in range(count):
            self.core.step()
            self.pages_balance()

    @rule()
    def answer(self):
        for request in self.live:
            if request.logits is not None and not request.finish_reason:
                self.core.append(request, request.logits[0])

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 100))
    def abort(self, index):
        self.core.remove(request := list(self.live)[index % len(self.live)])
        del self.live[request]

    @rule(tokens=STEMS.filter(bool))
    def pin(self, tokens):
        with suppress(errors.InputError):
            other, _ = start(reencode_beyond=self.core.limits.reencode_beyond)
            self.core.pin(tokens, other.compute_kv(tokens))

    def check_rows(self, rows):
        """Raising here would look like a step that failed."""
        limits, holders = self.core.limits, Counter(page for request in self.live for page in request.pages)
        cached = set(self.pool._pages.values())
        for row in rows:
            for page in {row.pages[0][position // PAGE] for position in range(row.start, row.end)}:
                self.faults += ["a shared page is written"] * (holders[page] != 1 or page in cached)
        self.faults += ["over the budget"] * (sum(len(row.tokens) for row in rows if row.is_prompt) > limits.budget)

    @invariant()
    def pages_balance(self):
        assert not self.faults
        holders = Counter(page for request in self.live for page in request.pages)
        holders.update(self.pool._pages[key] for key in self.pool.pinned)
        assert holders == self.pool._holders
        known = [*holders, *self.pool._idle, *self.pool._blank]
        assert sorted(known) == list(range(1, len(known) + 1))
        assert len(known) <= self.pool.total

    @invariant()
    def tokens_are_as_if_alone(self):
        for request, expected in self.live.items():
            assert request.new_tokens == (expected or [])[: len(request.new_tokens)]
            assert not (request.error and expected), request.error

    def teardown(self):
        for _ in range(2000):
            if all(request.finish_reason for request in getattr(self, "live", ())):
                break
            self.step(1)
            self.answer()
        for request, expected in getattr(self, "live", {}).items():
            assert (request.new_tokens, bool(request.error)) == (expected or [], expected is None)
            assert request.finish_reason
        if hasattr(self, "pool"):
            assert self.pool.free == self.pool.total - len(self.pool.pinned)
            assert self.draft_core.stats.free_pages == self.pool.total


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=300, stateful_step_count=30)
