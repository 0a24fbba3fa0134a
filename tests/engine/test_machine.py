"""Arrivals, aborts, failures and pins in any order, in a tiny pool, with the executor of fake.py."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from optimum_ext import errors
from optimum_ext.engine.drafters import DraftModel, PromptLookup
from optimum_ext.engine.executor import Want, window_pages
from tests.engine.fake import BREAKS_ITS_ROW, BREAKS_THE_STEP, PAGE, WINDOWS, add, continuation, next_token, start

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
                "windows": st.sampled_from([*WINDOWS, (1,)]),
                "pages": st.integers(4, 8),
                "sliding_pages": st.sampled_from([0, 100]),
                "continuous_batching": st.sampled_from([True, True, False]),
                "prefix_caching": st.booleans(),
                "stages": st.sampled_from([1, 1, 2, 3]),
                "fails_late": st.booleans(),
                "states": st.sampled_from([0, 0, 2, 3, 6, 30]),
                "reencode_beyond": st.sampled_from([None, 10]),
            }
        ),
    )
    def load(self, batch_size, extra, chunk, way, others):
        others |= {"max_batch_size": batch_size + extra, "budget": chunk, "overlap": way == "overlap"}
        others["stages"] = 1 if way == "overlap" else others["stages"]
        self.core, self.executor = start(batch_size, chunk, **others)
        shared = {name: others[name] for name in ("pages", "prefix_caching", "windows", "states")}
        self.draft_core, _ = start(batch_size, chunk, **shared)
        self.drafter = {"lookup": PromptLookup(3), "draft": DraftModel(3, self.draft_core)}.get(way)
        self.executor.before_launch, self.faults = self.check_rows, []
        self.allocator, self.limits, self.live = self.core._allocator, self.core.limits, {}

    @rule(
        arrivals=st.lists(st.tuples(PROMPTS, st.integers(1, 12), POISONS), min_size=1, max_size=3),
        eos=st.sampled_from([None, None, 0]),
        want=st.sampled_from([Want.TOKEN, Want.TOKEN, Want.LAST_LOGITS]),
        kind=st.sampled_from(["usual"] * 4 + ["keeps_all_pages", "received"]),
    )
    def arrive(self, arrivals, eos, want, kind):
        for prompt, new, poison in arrivals:
            if self.limits.windows == (1,):  # any prefix is a hit, so the poison might never run
                poison = []
            fields = {"eos": [eos], "want": want, "drafter": self.drafter, "keeps_all_pages": kind == "keeps_all_pages"}
            try:
                request = add(self.core, (poison + prompt)[:12], new, **fields)
            except errors.InputError:
                needed = -(-(len(poison + prompt) + new - 1) // PAGE)
                if all(self.limits.windows) and kind != "keeps_all_pages":
                    needed = min(needed, -(-(max(self.limits.windows) + self.limits.chunk) // PAGE) + 1)
                assert needed > self.limits.pages - len(self.allocator.pinned)
                continue
            self.live[request] = None if poison else continuation(prompt, new, eos)
            if kind == "received" and not poison:
                request.received = self.kv_of(prompt)
                self.core.append(request, next_token(prompt))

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
            self.core.pin(tokens, self.kv_of(tokens[: self.core.pinnable(len(tokens))]))

    def kv_of(self, tokens):
        alike = {name: getattr(self.limits, name) for name in ("reencode_beyond", "windows", "states")}
        return start(**alike)[0].compute_kv(tokens)

    def holders(self, group):
        return Counter(page for request in self.live if request.pages for page in request.pages[group] if page)

    def check_rows(self, rows):
        """Raising here would look like a step that failed."""
        for group, pool in enumerate(self.allocator.pools):
            holders, cached = self.holders(group), set(pool._pages.values())
            written = {row.pages[group][position // PAGE] for row in rows for position in range(row.start, row.end)}
            if any(holders[page] != 1 or page in cached for page in written):
                self.faults.append("a shared page is written")
        if states := self.allocator.states:
            written = [slot for row in rows for _, slot in row.saves]
            if any(states.pool._holders[slot] != 1 or slot in states.pool._keys for slot in written):
                self.faults.append("a shared state is written")
        if sum(len(row.tokens) for row in rows if row.is_prompt) > self.limits.budget:
            self.faults.append("over the budget")
        for request in self.live:
            for window, table in zip(self.limits.windows, request.pages, strict=False):
                most = window_pages(window, self.limits.chunk * self.limits.stages, PAGE)
                if window and not request.keeps_all_pages and sum(map(bool, table)) > most:
                    self.faults.append("more than a window is held")

    @invariant()
    def pages_balance(self):
        assert not self.faults
        for group, pool in enumerate(self.allocator.pools):
            holders = self.holders(group)
            holders.update(pool._pages[key] for key in self.allocator.pinned)
            assert holders == pool._holders
            known = [*holders, *pool._idle, *pool._blank]
            assert sorted(known) == list(range(1, len(known) + 1))
            assert len(known) <= self.limits.pages
        if states := self.allocator.states:
            held = [slot for request in self.live for slot in request.states.values()]
            assert Counter([*held, *(states.pool._pages[key] for key in states.pinned)]) == states.pool._holders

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
        if hasattr(self, "live"):
            assert self.allocator.free == self.limits.pages - len(self.allocator.pinned)
            assert self.draft_core.stats.free_pages == self.limits.pages


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=500, stateful_step_count=30)
