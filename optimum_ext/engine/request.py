"""A request's state, and what it reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .executor import Draw, Want
from .sampling_params import SamplingParams
from .text import Detokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class RequestOutput:
    request_id: int
    prompt_token_ids: list[int]
    token_ids: list[int]
    """The new tokens so far, with the EOS that ended them."""
    text: str | None
    """Their text, or None if the model has no tokenizer."""
    finish_reason: FinishReason | None
    logprobs: list[dict[int, float]] | None
    """For each new token: it and the best ones, by id."""
    cached_tokens: int = 0
    """Prompt tokens that a cached prefix spared."""


@dataclass(eq=False)
class Request:
    """A sequence in flight.

    One that wants logits rather than tokens is steered: each time that it has them it waits, holding its pages but no
    place in the batch, until its owner appends a token.
    """

    id: int
    tokens: list[int]
    params: SamplingParams
    max_length: int
    eos: Sequence[int]
    seed: int
    want: Want = Want.TOKEN
    detokenizer: Detokenizer | None = None
    stops_at: Callable[[list[int]], bool] | None = None  # asked after each token, with all of them

    prompt_length: int = field(init=False)
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # leading tokens whose KV is in the pages
    is_long: bool = False  # whether that KV was made past Limits.reencode_beyond
    logits: Any = None  # not yet answered by its owner
    logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def is_waiting_for_owner(self) -> bool:
        return self.logits is not None

    @property
    def _may_stop(self) -> bool:
        return len(self.tokens) - self.prompt_length >= self.params.min_tokens

    def draw(self) -> Draw:
        return Draw(self.params, self.tokens, self.prompt_length, self.seed, () if self._may_stop else self.eos)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.logits = None
        ended = token in self.eos
        if ended or (self.stops_at and self.stops_at(self.tokens)):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        if self.detokenizer:
            self.detokenizer.read(self.tokens[:-1] if ended else self.tokens, bool(self.finish_reason), self._may_stop)
            if self.detokenizer.stopped:
                self.finish_reason = "stop"

    def output(self) -> RequestOutput:
        return RequestOutput(
            self.id,
            self.tokens[: self.prompt_length],
            self.new_tokens,
            self.detokenizer.text(bool(self.finish_reason)) if self.detokenizer else None,
            self.finish_reason,
            None if self.params.logprobs is None else list(self.logprobs),
        )
