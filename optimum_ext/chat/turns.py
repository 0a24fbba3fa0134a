"""Rearranging a chat's turns, so that a template neither refuses them nor leaves one out."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")


class TurnLimits(NamedTuple):
    """The turns that a template refuses or leaves out."""

    no_system: bool = False
    only_first: tuple[str, ...] = ()  # system roles that it writes only at the start
    no_user_after: tuple[str, ...] = ()  # roles that a user's turn can't follow


def fit_turns(messages: Sequence[Message], limits: TurnLimits) -> list[Message]:
    """Move the text of each turn that the template can't take to a neighbour. The other turns stay as they are."""
    leading = [] if limits.no_system else list(takewhile(lambda each: each["role"] in SYSTEM_ROLES, messages))
    misplaced = SYSTEM_ROLES if limits.no_system else limits.only_first
    groups, was_moved = [leading] if leading and misplaced else [[each] for each in leading], False
    for message in messages[len(leading) :]:
        is_moved = message["role"] in misplaced
        turn = message | {"role": "user"} if is_moved else message
        before = groups[-1][0]["role"] if groups else None
        if turn["role"] == "user" and (
            before in limits.no_user_after or (before == "user" and (is_moved or was_moved))
        ):
            groups[-1].append(turn)
        else:
            groups.append([turn])
        was_moved = is_moved
    return [_as_one(group) for group in groups]


def joined(*contents: Any, gap: str = "\n") -> Any:
    """Messages' contents as one: a list of parts if any of them is, and otherwise text."""
    if not any(isinstance(content, list) for content in contents):
        return gap.join(str(content) for content in contents if content)
    lists = (each if isinstance(each, list) else [{"type": "text", "text": each}] for each in contents if each)
    return [part for parts in lists for part in parts]


def _as_one(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    return group[0] | {"content": joined(*(message.get("content") for message in group), gap="\n\n")}
