"""Reading a tool call's JSON."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

_NAME_FIRST = re.compile(r'\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAMED = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)("?)')
_BARE_BEGINNINGS = ('{"name"', '{"type"', '{"parameters"', '{"arguments"')


class Call(NamedTuple):
    name: str
    arguments: str


class ObjectScanner:
    """Finds where a JSON object ends as its text arrives, without parsing it."""

    def __init__(self) -> None:
        self.is_whole = False
        self._depth = 0
        self._is_in_string = self._is_escaped = False

    def scan(self, text: str) -> int:
        """How much of the text belongs to the object. It stops short at what JSON can't hold, such as a next mark."""
        for at, character in enumerate(text):
            if character == ("\n" if self._is_in_string else "<"):
                return at
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.is_whole = True
                    return at + 1
        return len(text)


def begins_bare_call(text: str) -> bool | None:
    """Whether the text begins as Llama's {"name": ..., "parameters": ...} does. None while it is too short to tell."""
    beginning = "".join(text[:64].split())
    if beginning.startswith(_BARE_BEGINNINGS):
        return True
    return None if len(text) < 64 and any(each.startswith(beginning) for each in _BARE_BEGINNINGS) else False


def could_name(source: str, tools: Collection[str]) -> bool:
    """Whether an unfinished JSON object names one of the tools, or has begun to."""
    named = _NAMED.match(source)
    return named is not None and any(tool == named[1] if named[2] else tool.startswith(named[1]) for tool in tools)


def read_bare_call(source: str) -> Call | None:
    """The call in an object with no marks around it. One with only a name is more likely an answer than a call."""
    found = _object_at(source, 0)
    return read_call(source) if found and found[0].keys() & {"arguments", "parameters"} else None


def read_call(source: str, function: str | None = None) -> Call | None:
    """The call in a JSON object, which holds only the arguments if the function's name is known.

    The arguments stay as they were written where that can be told: a float doesn't hold every number.
    """
    if not (found := _object_at(source, 0)):
        return None
    if function is not None:
        return Call(function, source)
    name, arguments = found[0].get("name"), found[0].get("arguments", found[0].get("parameters", {}))
    if not isinstance(name, str) or not isinstance(arguments, dict | str):
        return None
    if (head := _NAME_FIRST.match(source)) and (found := _object_at(source, head.end())):
        return Call(name, source[head.end() : found[1]])
    return Call(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))


def _object_at(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return (value, end) if isinstance(value, dict) else None
