"""An executor with no model: it keeps token ids in its pages, and the next token is a sum over what it finds there."""

from types import SimpleNamespace

from optimum_ext import SamplingParams
from optimum_ext.engine.core import EngineCore
from optimum_ext.engine.engine import Engine
from optimum_ext.engine.executor import Limits, RowResult, Want

PAGE, LENGTH, VOCABULARY = 4, 24, 9
# No sum gives these. A prompt with the first makes its whole step raise, and one with the second fails alone.
BREAKS_THE_STEP, BREAKS_ITS_ROW = 7, 8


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
        self.slots, self.steps, self.log = {}, [], []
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
        is_long = row.total > (self.limits.reencode_beyond or LENGTH * 2)
        tokens = row.tokens if row.follows is None else after.outcomes[row.follows].tokens or [0]
        for position, token in enumerate(tokens, row.start):
            self.slots[row.pages[0][position // PAGE], position % PAGE] = token, is_long
        held = [self.slots[row.pages[0][i // PAGE], i % PAGE] for i in range(row.end)]
        seen = [token if regime == is_long else 1000 for token, regime in held]
        if row.want is Want.NOTHING:
            return RowResult()
        if BREAKS_ITS_ROW in seen:
            return RowResult(error=RuntimeError("the row broke"))
        answers = [next_token(seen[:end]) for end in range(row.end - row.drafts, row.end + 1)]
        if row.want is Want.LAST_LOGITS:
            return RowResult(logits=answers)
        drafts = [*seen[row.end - row.drafts :], None]
        return RowResult(answers[: 1 + [*map(int.__eq__, answers, drafts[:-1]), False].index(False)])

    def read_kv(self, pages, length):
        return [self.slots[pages[0][i // PAGE], i % PAGE] for i in range(length)]

    def write_kv(self, kv, index, pages):
        self.slots |= {(pages[0], place): kv[index * PAGE + place] for place in range(PAGE)}


def start(batch_size=2, chunk=12, fails_late=False, **changes):
    usual = {"max_batch_size": batch_size, "continuous_batching": True, "budget": max(chunk, 12), "pages": 100}
    fixed = {"sequence_length": LENGTH, "max_context_length": 12, "page_size": PAGE, "vocabulary": VOCABULARY}
    limits = Limits(batch_size=batch_size, chunk=chunk, **(fixed | usual | changes))
    executor = Adder(limits, fails_late)
    return EngineCore(executor, limits), executor


def add(core, prompt, new, **fields):
    core.add([request := core.create(prompt, SamplingParams(max_tokens=new), **fields)])
    return request


def engine_of(core, drafter=None):
    return Engine(core, lambda: None, dict, lambda: 0, None, drafter, lambda *_: None)
