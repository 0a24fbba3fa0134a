"""Dropping a chat's oldest messages until it fits."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import takewhile

from ..chat.turns import SYSTEM_ROLES
from .bodies import Message


def newest_that_fit(messages: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """The leading system messages, and as many of the last ones as fit, or else as few as make sense.

    A result stays with its call, and an assistant's turn with the user's message that it answers.
    """
    if fits(messages):
        return messages
    instructions = list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))
    starts = [at for at, message in enumerate(messages) if message.role in ("user", "assistant")]

    def kept_from(start: int) -> list[Message]:
        questions = [message for message in messages[: start + 1] if message.role == "user"]
        return [*instructions, *questions[-1:], *messages[start + (messages[start].role == "user") :]]

    if not starts:
        return messages
    return kept_from(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(kept_from(start)))])
