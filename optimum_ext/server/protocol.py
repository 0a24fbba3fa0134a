"""The messages between the front end and a replica, which may be another process."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..chat.grammars import Grammar
from ..chat.images import PromptImage
from ..chat.replies import ReplyFormat, Segment
from ..distributed.protocol import HostTensor, Message, portable_error
from ..engine.core import Stats
from ..engine.executor import Limits
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from ..runner.readouts import Text
from .errors import ApiError


class Job(NamedTuple):
    """The work for one prompt: it is scored first, if that is asked for, and then continued."""

    tokens: list[int]
    params: SamplingParams
    choices: int = 1
    scores: bool = False
    grammar: Grammar | None = None
    reply: ReplyFormat | None = None  # if the prompt is a chat
    is_prefill: bool = False  # its result is the prompt's KV and first token, for a decode node
    priority: int = 0
    images: Sequence[PromptImage] = ()
    texts: Sequence[Text] = ()  # for a model that generates nothing, in place of `tokens`. Its result is `Pooled`
    adapter: str | None = None

    @property
    def prompt_tokens(self) -> int:
        return len(self.tokens) + sum(len(text.tokens) for text in self.texts)

    @property
    def sequences(self) -> int:
        return max(1, self.choices)


class Submit(Message):
    job_id: int
    job: Job


class Abort(Message):
    job_id: int


class Accepted(Message):
    """From now on the job can fail only through the server's fault."""


class Scored(Message):
    logprobs: list[dict[int, float]]  # of each token of the prompt but the first


class Delta(Message):
    """What one choice has gained since its last update."""

    choice: int
    tokens: Sequence[int]
    text: str
    segments: Sequence[Segment]  # of that text, in a chat
    logprobs: Sequence[dict[int, float]]
    finish_reason: str | None
    stop_string: str | None
    reasoning_tokens: int  # among `tokens`
    cached_tokens: int  # of the prompt, counted once: in the last delta of its first choice


class Prefilled(Message):
    chunks: list[bytes]  # of the response, since a MessagePack value has less than 4 GiB


class Pooled(Message):
    results: HostTensor  # [texts, outputs]


class Finished(Message):
    error: tuple[str, str | None, int, str | None] | None = None  # the arguments of an ApiError

    @classmethod
    def failed(cls, error: Exception) -> "Finished":
        if isinstance(error, InputError):
            error = ApiError.of(error)
        elif not isinstance(error, ApiError):
            error = ApiError(str(portable_error(error)), None, 500, "step_failed")
        return cls(error.args)


Update = Accepted | Scored | Delta | Prefilled | Pooled | Finished


class Report(Message):
    """A replica's state after a step."""

    stats: Stats
    updates: list[tuple[int, Update]]  # each with its job's id
    running: int
    remote_prefills: int
    fallback_prefills: int
    death: str | None = None  # why its engine is dead


class StartReplica(Message):
    load: bytes  # a pickled function. This message goes only to a child, on a socket pair
    count: int  # of the replicas, which share the cores


class Ready(Message):
    """What a replica tells the front end once its model is loaded."""

    limits: Limits
    system: list[Any]  # the messages that a chat begins with, unless it has a system message
    report: Report
    adapters: dict[str, str | None]  # each one's name, with the reason if it was refused
