"""An executor with no model. A token's KV is all the tokens up to it, and the next token is a sum over them."""

from types import SimpleNamespace

from optimum_ext import SamplingParams
from optimum_ext.engine.core import EngineCore
from optimum_ext.engine.engine import Engine
from optimum_ext.engine.executor import MOST_SAVES, Limits, RowResult, Want

PAGE, LENGTH, VOCABULARY = 4, 24, 9
# No sum gives these. A prompt with the first makes its whole step raise, and one with the second fails alone.
BREAKS_THE_STEP, BREAKS_ITS_ROW = 7, 8
WINDOWS = [(0,), (5,), (0, 4), (2, 7)]


class WrongKV(BaseException):
    """A row would use page 0 or a stale page. It is no Exception, which the engine would take for a failed step."""


def next_token(tokens):
    return sum(position * token for position, token in enumerate(tokens, 1)) % 7


def continuation(tokens, count, eos=None):
    new = []
    while len(new) < count and eos not in new[-1:]:
        new.append(next_token([*tokens, *new]))
    return new


class Adder:
    def __init__(self, limits, fails_late=False):
        self.limits, self.fails_late = limits, fails_late
        self.slots, self.states, self.steps, self.log = {}, {}, [], []
        self.before_launch = lambda rows: None

    def launch(self, rows, after):
        self.before_launch(rows)
        self.steps.append([(row.start, len(row.tokens)) for row in rows])
        self.log.append(("launch", number := len(self.steps)))
        outcomes = [self.run(row, after) for row in rows]
        is_broken = any(BREAKS_THE_STEP in row.tokens for row in rows)

        def read():
            self.log.append(("read", number))
            if is_broken:
                raise RuntimeError("the step broke")
            return outcomes

        if is_broken and not self.fails_late:
            read()
        return SimpleNamespace(read=read, outcomes=outcomes)

    def run(self, row, after):
        is_long = row.total > (self.limits.reencode_beyond or 10**6)
        tokens = row.tokens if row.follows is None else after.outcomes[row.follows].tokens or [0]
        seen = (*row.sampling.tokens[: row.start], *tokens)
        for group, (window, table) in enumerate(zip(self.limits.windows, row.pages, strict=True)):
            for position in range(row.start, row.end):
                self.slots[self.slot(group, table, position)] = seen[: position + 1], is_long
            for position in range(max(row.start - window + 1, 0) if window else 0, row.end):
                if self.slots.get(self.slot(group, table, position)) != (seen[: position + 1], is_long):
                    raise WrongKV(f"Group {group} has stale KV at position {position} of {row}.")
        if self.limits.states:
            self.carry_state(row, seen, is_long)
        if row.want is Want.NOTHING:
            return RowResult()
        if BREAKS_ITS_ROW in seen:
            return RowResult(error=RuntimeError("the row broke"))
        answers = [next_token(seen[:end]) for end in range(row.end - row.drafts, row.end + 1)]
        if row.want is Want.LAST_LOGITS:
            return RowResult(logits=answers)
        drafts = [*seen[row.end - row.drafts :], None]
        return RowResult(answers[: 1 + [*map(int.__eq__, answers, drafts[:-1]), False].index(False)])

    def carry_state(self, row, seen, is_long):
        """A state is all the tokens before it."""
        if row.start and self.states.get(row.state) != (seen[: row.start], is_long):
            raise WrongKV(f"Slot {row.state} doesn't hold the state at the start of {row}.")
        positions, slots = zip(*row.saves, strict=True)
        if (
            row.state in slots
            or not 0 < min(slots) <= max(slots) <= self.limits.states
            or bool(row.state) != bool(row.start)
        ):
            raise WrongKV(f"{row} can't be run again, or has a slot that doesn't exist.")
        if positions[-1] != row.end or len(positions) > max(MOST_SAVES, 1 + row.drafts):
            raise WrongKV(f"{row} doesn't fit a fixed shape.")
        self.states |= {slot: (seen[:position], is_long) for position, slot in row.saves}

    def slot(self, group, table, position):
        if position // PAGE >= len(table) or not 0 < table[position // PAGE] <= self.limits.pages:
            raise WrongKV(f"Group {group} has no page for position {position} in {table}.")
        return group, table[position // PAGE], position % PAGE

    def read_kv(self, pages, length, state):
        kv = [[self.slots[self.slot(group, table, i)] for i in range(length)] for group, table in enumerate(pages)]
        return [*kv, self.states.get(state)]

    def write_state(self, kv, slot):
        self.states[slot] = kv[-1]

    def write_kv(self, kv, index, pages):
        for group, page in enumerate(pages):
            if page:
                self.log.append(("write", group, index))
                for place, value in enumerate(kv[group][index * PAGE : (index + 1) * PAGE]):
                    self.slots[group, page, place] = value


def start(batch_size=2, chunk=12, fails_late=False, **changes):
    usual = {"max_batch_size": batch_size, "continuous_batching": True, "budget": max(chunk, 12), "pages": 100}
    fixed = {"sequence_length": LENGTH, "max_context_length": 12, "page_size": PAGE, "vocabulary": VOCABULARY}
    changes.setdefault("reserved_states", changes.get("states", 0))
    limits = Limits(batch_size=batch_size, chunk=chunk, **(fixed | usual | changes))
    executor = Adder(limits, fails_late)
    return EngineCore(executor, limits), executor


def add(core, prompt, new, **fields):
    core.add([request := core.create(prompt, SamplingParams(max_tokens=new), **fields)])
    return request


def engine_of(core, drafter=None):
    return Engine(core, lambda: None, dict, lambda: 0, None, drafter, lambda *_: None, None)
