"""A request's state, and what it reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, Protocol

from ..chat.replies import Segment, ToolCall, calls_of, text_of
from .adapters import LoadedAdapter
from .detokenizer import Detokenizer
from .executor import Limits, Row, RowResult, SamplingState, Want
from .images import ImageRun
from .sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "error"]
Key = bytes  # of a full page in the prefix cache: a hash of its tokens and of all before them


@dataclass(frozen=True)
class RequestOutput:
    request_id: int
    prompt_token_ids: list[int]
    token_ids: list[int]
    """The new tokens so far, with the EOS that ended them."""
    text: str | None
    """The new tokens' text, or None if the model has no tokenizer."""
    finish_reason: FinishReason | None
    logprobs: list[dict[int, float]] | None
    """For each new token, its log-probability and those of the best tokens, by id."""
    cached_tokens: int = 0
    """Prompt tokens that a cached prefix spared."""
    error: Exception | None = None
    """What ended the request, if `finish_reason` is "error"."""
    _segments: tuple[Sequence[Segment], int] | None = field(default=None, repr=False, compare=False)  # and how many

    @property
    def reasoning(self) -> str | None:
        """The reasoning within a chat's `text`. This and the next two are None for a prompt that isn't a chat."""
        return self._segments and text_of(islice(*self._segments), "reasoning")

    @property
    def content(self) -> str | None:
        """The answer within a chat's `text`, without its reasoning, its tool calls and their marks."""
        return self._segments and text_of(islice(*self._segments), "content")

    @property
    def tool_calls(self) -> list[ToolCall] | None:
        """The calls of `tools` within a chat's `text`, each with its `name`, and its `arguments` as JSON text."""
        return self._segments and calls_of(islice(*self._segments))


class Drafter(Protocol):
    """Proposes draft tokens for speculation. A rejected one costs time and changes no output."""

    length: int

    def propose(self, counts: Mapping["Request", int]) -> Mapping["Request", list[int]]:
        """Draft tokens for each request, at most its count."""

    def forget(self, request: "Request") -> None: ...


class DraftHead(Drafter, Protocol):
    """A drafter that reads the model's hidden states. Its KV has the model's page numbers, and so is cached with it.

    It is therefore told of every request's rows, also of those that it doesn't draft for.
    """

    def observe(self, request: "Request", row: Row, taps: Any) -> None: ...

    def catch_up(self) -> None:
        """Write the KV of what it has observed, if that has become enough to be worth a pass."""

    def read_kv(self, request: "Request") -> Mapping[str, Any]:
        """Its KV of a prompt, under other names than the executor's."""

    def write_kv(self, kv: Any, index: int, pages: Sequence[int]) -> None:
        """As the executor's. It blanks the page if `kv` has nothing of its own."""


class HostSampler(Protocol):
    """Samples on the host what the sampler's inputs can't express, such as a grammar or `bad_words_ids`."""

    def __call__(self, request: "Request") -> RowResult:
        """The token that follows `request.logits[0]`."""


@dataclass(eq=False)
class Request:
    """A sequence in flight.

    It pauses when it has logits for its caller to sample from, or has grown to `pause_at`. A paused request holds its
    pages, but no place in the batch.
    """

    id: int
    tokens: list[int]
    params: SamplingParams
    max_length: float
    eos: Sequence[int] = ()
    ends_at_eos: bool = True
    seed: int = 0
    priority: int = 0  # the lowest is admitted first
    want: Want = Want.TOKEN
    pause_at: float = math.inf
    least_total: int = 0  # it is encoded as the beginning of a sequence at least this long
    keeps_all_pages: bool = False  # even those that leave a sliding window, for EngineCore.read_kv
    drafter: Drafter | None = None
    sampler: HostSampler | None = None  # samples from its logits in its caller's place
    detokenizer: Detokenizer | None = None
    stops_at: Callable[[list[int]], bool] | None = None  # asked after each token, with all of them
    on_change: Callable[["Request"], None] | None = None  # told before it gains a token or fails
    received: Mapping[bool, Any] | None = None  # its prompt's KV from elsewhere, in whole pages, by `is_long`
    positions: Sequence[int] = ()  # of its first tokens, if not their indices. The later ones count on from the last
    token_types: Sequence[int] = ()
    images: Sequence[ImageRun] = ()
    adapter: LoadedAdapter | None = None

    prompt_length: int = field(init=False)
    turn: int = 0  # its place in the order of admission
    pages: list[list[int]] = field(default_factory=list)  # a table for each group; a new list after a preemption
    capacity: int = 0  # the position up to which every table reaches
    rewind_margin: int = 0  # tokens before its window whose pages it keeps, if there is room
    states: dict[int, int] = field(default_factory=dict)  # the slots of its recurrent states, by position
    rewindable: int = 0  # tokens that it may be asked to take back, and so keeps the states before
    branch: int = 0  # where it leaves the cached pages of another prompt, if no state was kept for there
    snapshot: Key | None = None  # the latest that it has cached of what it generated
    computed: int = 0  # leading tokens whose KV is in the pages
    launched: int = 0  # or will be, once the steps in flight have run
    unread: int = 0  # its tokens or logits that those steps will give
    is_long: bool = False  # whether that KV is made as past Limits.reencode_beyond
    keys: list[Key] = field(default_factory=list)  # of its leading pages
    published: int = 0  # leading pages that may be in the prefix cache
    cached_tokens: int | None = None
    reuses_kv: bool = False  # it reads KV that it didn't compute and that isn't pinned
    skip_prefix_cache: bool = False  # after NaN in such KV, it shares only pinned pages
    last_decode_step: int = 0
    drafts: list[int] = field(default_factory=list)  # draft tokens being checked, with their KV after `computed`
    logits: Any = None  # for its next token and then after each draft; with ALL_LOGITS a list, of each chunk's
    chunk_logits: dict[int, Any] = field(default_factory=dict)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def is_paused(self) -> bool:
        return self.logits is not None or len(self.tokens) >= self.pause_at

    @property
    def can_run(self) -> bool:
        if not self.unread:
            return not self.is_paused
        return self.want is Want.TOKEN and bool(self.pages) and self.length < min(self.max_length, self.pause_at)

    @property
    def is_generating(self) -> bool:
        return self.prompt_length <= self.launched == self.length - 1

    def step_end(self, limits: Limits) -> int:
        """The position at which its next row ends, without drafts."""
        end = min(self.length, self.launched + limits.chunk)
        if limits.whole_images and end < self.prompt_length:
            end = next((image.start for image in self.images if image.start < end < image.end), end)
        return min(end, self.prompt_length) if limits.prompts_apart and self.launched < self.prompt_length else end

    def positions_of(self, start: int, end: int) -> list[int]:
        if not (given := self.positions):
            return []
        shift = given[-1] + 1 - len(given)
        return [*given[start:end], *range(max(start, len(given)) + shift, end + shift)]

    def forget_pages(self) -> None:
        """Go back to having no KV. The pools aren't told: see Allocator.release."""
        self.pages, self.drafts, self.states = [], [], {}
        self.computed = self.launched = self.capacity = self.published = 0

    def sampling_state(self) -> SamplingState:
        return SamplingState(self.params, self.tokens, self.prompt_length, self.seed, self.eos, self.unread)

    def append(self, token: int) -> bool:
        """Add a token. Returns whether it was the next draft token, whose KV and logits are then there already."""
        was_drafted = self.drafts[:1] == [token]
        self.tokens.append(token)
        if was_drafted:
            self.computed = self.launched = self.computed + 1
        self.drafts = self.drafts[1:] if was_drafted else []
        self.logits = self.logits[1:] if was_drafted and self.logits is not None else None
        return was_drafted

    def check_finished(self) -> None:
        """Detokenize the last token, and set `finish_reason` if it ends the request. This is idempotent."""
        ended = self.ends_at_eos and self.tokens[-1] in self.eos
        reason: FinishReason | None = None
        if ended or (self.stops_at and self.stops_at(self.tokens)):
            reason = "stop"
        elif len(self.tokens) >= self.max_length:
            reason = "length"
        if self.detokenizer:
            self.detokenizer.read(self.tokens, reason, ended)
            reason = "stop" if self.detokenizer.stopped else reason
        self.finish_reason = reason

    def output(self) -> RequestOutput:
        new_tokens, reader = self.new_tokens, self.detokenizer
        return RequestOutput(
            self.id,
            self.tokens[: self.prompt_length],
            new_tokens,
            reader.text if reader else None,
            self.finish_reason,
            None if self.params.logprobs is None else self.logprobs[: len(new_tokens)],
            self.cached_tokens or 0,
            self.error,
            (reader.segments, len(reader.segments)) if reader and reader.is_chat else None,
        )
