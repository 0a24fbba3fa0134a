"""What the engine asks of a model, in plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from .sampling_params import SamplingParams


@dataclass(frozen=True)
class Limits:
    batch_size: int
    continuous_batching: bool
    sequence_length: int
    max_context_length: int
    pages: int  # numbered from 1: page 0 is the executor's scratch
    page_size: int
    vocabulary: int
    reencode_beyond: int | None = None  # KV made while a sequence was at most this long doesn't hold once it is longer
    prompts_apart: bool = False  # no row may hold both prompt tokens and generated ones


class Want(Enum):
    NOTHING = auto()
    TOKEN = auto()
    LAST_LOGITS = auto()
    ALL_LOGITS = auto()


class Draw(NamedTuple):
    """Everything that a sequence's next token depends on besides its logits."""

    params: SamplingParams
    tokens: Sequence[int]
    prompt_length: int
    seed: int
    banned: Sequence[int]


class Row(NamedTuple):
    """Consecutive tokens of one sequence, to be run in a step."""

    tokens: Sequence[int]
    start: int  # the first one's position
    total: int  # the length of the whole sequence, of which this may be a chunk
    pages: Sequence[int]
    want: Want
    draw: Draw

    @property
    def is_prompt(self) -> bool:
        return self.start < self.draw.prompt_length


class Outcome(NamedTuple):
    token: int | None = None
    logprobs: dict[int, float] | None = None
    logits: Any = None  # [positions, vocabulary], passed on unread
    assignments: int = 0  # of prompt tokens to experts, under a capacity factor
    dropped: int = 0  # of those


class Executor(Protocol):
    def step(self, rows: Sequence[Row]) -> list[Outcome]:
        """Write the rows' KV, and give what each wants. Running the same rows again does no harm."""
