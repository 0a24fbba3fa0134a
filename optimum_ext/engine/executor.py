"""What the engine asks of a model, in plain data."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from .images import ImagePiece
from .sampling_params import SamplingParams

MOST_SAVES = 4  # recurrent states that a row without drafts saves: the one at its end, and snapshots


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes and abilities of a loaded model, which the engine schedules within."""

    batch_size: int  # rows that generate in one step
    max_batch_size: int  # sequences in flight
    continuous_batching: bool
    sequence_length: int
    max_context_length: int
    chunk: int  # most tokens that one row encodes
    budget: int  # most tokens that one step encodes, at least a chunk
    pages: int  # of each page group, numbered from 1: page 0 is the executor's scratch
    page_size: int
    vocabulary: int
    reserved_pages: int = sys.maxsize  # the pool grows beyond these only for requests, never to keep a cached page
    windows: tuple[int, ...] = (0,)  # of each page group: the positions that its layers look back over, or 0 for all
    reserves_all_groups: bool = False  # a sliding group reserves as much as any other, for its prefix cache
    sliding_pages: int = sys.maxsize  # that memory has room for in a sliding group, if that is less than `pages`
    states: int = 0  # slots for recurrent state, numbered from 1 as pages are. 0 for a model that has none
    reserved_states: int = 0  # as reserved_pages
    most_saves: int = MOST_SAVES  # states that a row of a fixed shape has room to save
    model_limit: int | None = None  # the positions that the model was made for
    is_bound_by_memory: bool = False  # sequence_length is less than the model's limit for lack of memory
    prefix_caching: bool = False
    max_topk: int | None = None  # if tokens are sampled on the device
    most_biases: float = math.inf  # a row with more is sampled on the host, so its next step must wait for that
    overlap: bool = False  # a step is launched before the one before it is read
    stages: int = 1  # of a pipeline: so many steps are in flight, none of which follows a token that is unread
    reencode_beyond: int | None = None  # LongRoPE's threshold: a sequence that grows past it computes its KV again
    prompts_apart: bool = False  # no row may hold both prompt tokens and generated ones
    prefill_only: bool = False  # a request ends with its first token
    generates: bool = True  # or else a request ends with what the head gives for its prompt, which stands for logits
    adapters: int = 0  # slots for LoRA adapters, numbered from 1
    whole_images: bool = False  # an image's tokens see each other, so no row may end among them

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def most_held_in(self, window: int) -> int:
        """The most pages that a running sequence holds in a sliding layer. Each pipeline stage may have a chunk."""
        return window_pages(window, self.chunk * self.stages, self.page_size)

    def most_in(self, window: int) -> int:
        """The most pages that requests may hold between them in the group with this window, if they free them."""
        if not window:
            return self.pages
        return min(self.pages, max(self.sliding_pages, self.max_batch_size * self.most_held_in(window)))

    def reserved_in(self, window: int) -> int:
        """The pages that the group with this window starts with."""
        pages = min(self.pages, self.reserved_pages)
        if window and not self.reserves_all_groups:
            return min(pages, self.max_batch_size * self.most_held_in(window))
        return pages


def window_pages(window: int, chunk: int, page_size: int) -> int:
    """The most pages that a running sequence holds in a sliding layer: its window, its chunk and some slack."""
    return -(-(window + chunk) // page_size) + 2


def reserved_states(sequences: int, in_flight: int, prefix_caching: bool) -> int:
    """The slots for so many sequences' recurrent states, each of which has `in_flight` new ones on the way.

    Two more are for pins, and a prefix cache has room for two snapshots a sequence and a long prompt's.
    """
    return sequences * (1 + in_flight) + 2 + prefix_caching * (2 * sequences + MOST_SAVES)


class Want(Enum):
    """What a row asks of its step, besides writing its KV."""

    NOTHING = auto()
    TOKEN = auto()
    TOKEN_AND_LOGITS = auto()
    FIRST_LOGITS = auto()  # of an encoder's row
    LAST_LOGITS = auto()
    ALL_LOGITS = auto()


class SamplingState(NamedTuple):
    """Everything that a sequence's next token depends on besides its logits."""

    params: SamplingParams
    tokens: Sequence[int]
    prompt_length: int
    seed: int
    eos: Sequence[int] = ()
    unread: int = 0  # 1 if a token follows `tokens` that only the device knows

    @property
    def generated(self) -> int:
        return len(self.tokens) + self.unread - self.prompt_length

    @property
    def bias_count(self) -> int:
        """The most tokens that it biases or bans, in any step."""
        return len(self.params.logit_bias or ()) + (len(self.eos) if self.params.min_tokens else 0)

    @property
    def banned(self) -> Sequence[int]:
        return self.eos if self.generated < self.params.min_tokens else ()


class Row(NamedTuple):
    """Consecutive tokens of one sequence, to be run in a step."""

    tokens: Sequence[int]
    start: int  # the first one's position
    total: int  # the length of the whole sequence, of which this may be a chunk
    pages: Sequence[Sequence[int]]  # a page table for each of Limits.windows, with 0 for pages before the window
    want: Want
    sampling: SamplingState
    drafts: int = 0  # so many of its last tokens are draft tokens, and `want` applies after each of them too
    follows: int | None = None  # its one token stands for what this row of the previous step sampled
    state: int = 0  # the slot of its recurrent state at `start`, or 0 for none
    saves: Sequence[tuple[int, int]] = ()  # positions up to `end` in order, each with the slot for its state there
    positions: Sequence[int] = ()  # what the model is told of each token's place, if not `start` and so on
    token_types: Sequence[int] = ()  # if any isn't 0
    images: Sequence[ImagePiece] = ()
    adapter: int = 0  # the slot of its LoRA adapter, or 0 for none
    features: Any = None  # in a draft head, [tokens, width]: for each token, those of the position before it
    is_draft: bool = False  # the head itself gave those

    def piece(self, first: int, count: int) -> "Row":
        """Some of its tokens as a row, to be run after those before. Pieces hand the state on in the last slot."""
        part = slice(first, first + count)
        piece = self._replace(tokens=self.tokens[part], start=self.start + first, positions=self.positions[part])
        if not self.saves:
            return piece
        last, inside = self.saves[-1][1], [save for save in self.saves[:-1] if piece.start < save[0] <= piece.end]
        return piece._replace(state=last if first else self.state, saves=[*inside, (piece.end, last)])

    @property
    def is_prompt(self) -> bool:
        return self.start < self.sampling.prompt_length

    @property
    def draft_tokens(self) -> Sequence[int]:
        return self.tokens[len(self.tokens) - self.drafts :]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class RowResult(NamedTuple):
    tokens: Sequence[int] = ()  # the accepted draft tokens, and one more
    logprobs: Sequence[dict[int, float]] = ()
    logits: Any = None  # [positions, vocabulary], passed on unread
    is_nan: bool = False  # whether the logits have NaN, under LAST_LOGITS
    error: Exception | None = None  # of this row alone
    assignments: int = 0  # of prompt tokens to experts, under a capacity factor
    dropped: int = 0  # the assignments that were over capacity
    taps: Any = None  # [tokens, width]: the hidden states that a draft head reads


class Launched(Protocol):
    def read(self) -> list[RowResult]:
        """Wait for the step, and give what each row wants. Reading again gives the same."""


class Executor(Protocol):
    """Runs the model: `runner.model_runner.ModelRunner`, or over several ranks `distributed.model.DistributedExecutor`.

    Calls take effect in order, so a page may be given out again while a step still uses it.
    """

    def launch(self, rows: Sequence[Row], after: Any) -> Launched:
        """Start writing the rows' KV. `after` is the step that they follow. Running rows again does no harm."""

    def read_kv(self, pages: Sequence[Sequence[int]], length: int, state: int) -> Any:
        """A copy of a sequence's first tokens' KV, and of the state in this slot, whatever the page size."""

    def write_kv(self, kv: Any, index: int, pages: Sequence[int]) -> None:
        """Copy page `index` of a sequence's KV into one page of each group. A group whose page is 0 is skipped."""

    def write_state(self, kv: Any, slot: int) -> None:
        """Copy the recurrent state in what `read_kv` gave into a slot."""

    def write_adapter(self, slot: int, factors: Any) -> None:
        """Copy a LoRA adapter into a slot."""


_UNTIMED = nullcontext()


class Timeline:
    """Times named spans, once `events` has been set to a list."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] | None = None

    def span(self, name: str, **details: Any) -> AbstractContextManager[None]:
        return _UNTIMED if self.events is None else _timed(self.events, name, details)


@contextmanager
def _timed(events: list[dict[str, Any]], name: str, details: dict[str, Any]) -> Iterator[None]:
    event = {"name": name, "ph": "X", "pid": os.getpid(), "tid": threading.get_native_id(), "args": details}
    start = time.perf_counter_ns()
    try:
        yield
    finally:
        events.append(event | {"ts": start / 1e3, "dur": (time.perf_counter_ns() - start) / 1e3})
