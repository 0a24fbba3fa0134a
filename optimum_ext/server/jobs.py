"""What passes between the front and a replica, which may be another process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..chat.replies import ReplyFormat, Segment
from ..engine.core import Stats
from ..engine.executor import Limits
from ..engine.sampling_params import SamplingParams


class Grammar(NamedTuple):
    lark: str
    field: str  # of the request, to blame
    fallback: str | None = None  # a looser one, for schemas that aren't strict and can't be enforced


@dataclass(frozen=True)
class Job:
    """One prompt. It is scored first, if that is asked, and then continued."""

    tokens: list[int]
    params: SamplingParams
    choices: int = 1
    scores: bool = False
    grammar: Grammar | None = None
    reply: ReplyFormat | None = None  # if the prompt is a chat
    hands_off: bool = False  # it ends with its KV and its first token

    @property
    def sequences(self) -> int:
        return max(1, self.choices)


class Order(NamedTuple):
    number: int
    job: Job | None  # None drops it


class Accepted(NamedTuple):
    """From here on it can fail only through the server's fault."""


class Scored(NamedTuple):
    logprobs: list[dict[int, float]]  # of each token of the prompt but the first


class Piece(NamedTuple):
    """What a choice has gained."""

    choice: int
    tokens: Sequence[int]
    text: str
    segments: Sequence[Segment]  # of that text, in a chat
    logprobs: Sequence[dict[int, float]]
    finish_reason: str | None
    is_cut: bool  # by a stop string
    cached_tokens: int


class Prefilled(NamedTuple):
    data: bytes


class Ended(NamedTuple):
    error: Exception | None = None


Update = Accepted | Scored | Piece | Prefilled | Ended


@dataclass(frozen=True)
class Report:
    """A replica's, after a step."""

    stats: Stats
    updates: list[tuple[int, Update]] = field(default_factory=list)  # with their orders' numbers
    running: int = 0
    prefills: tuple[int, int] = (0, 0)  # that the prefill node has done, and that it has failed to
    death: str | None = None


class Ready(NamedTuple):
    """A replica's first word."""

    limits: Limits
    system: list[Any]  # messages that a chat begins with, unless it has its own
    report: Report
