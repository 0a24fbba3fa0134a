"""Telling apart, in a model's text, its thoughts, its answer and its tool calls."""

import json
import re
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from ..engine.text import without_beginnings

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PYTHON_TAG = "<|python_tag|>"
MARKS = (THINK, END_THINK, CALL, END_CALL, PYTHON_TAG)

_OPENING = re.compile(rf"{CALL}\s*|{FUNCTION}([^>\s]*)>?\s*")
_NAME_FIRST = re.compile(r'\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_BARE_BEGINNINGS = ('{"name"', '{"type"', '{"parameters"', '{"arguments"')


Form = Literal["marked", "bare"]  # Hermes's, and Llama's


class Call(NamedTuple):
    name: str
    arguments: str


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class Reply:
    """However the text is cut into pieces, the parts that come of them join to the same."""

    def __init__(self, tools: Collection[str], is_thinking: bool, only: Form | None = None) -> None:
        """`is_thinking` if the prompt has opened a thought. Under a grammar, `only` the form that it binds is read."""
        self._tools, self._text, self._only = tools, THINK * is_thinking, only
        self.whole = Parts("", "", [])

    def feed(self, text: str, final: bool) -> Parts:
        """Returns what each part has gained."""
        self._text += text
        reasoning, rest = _part_thought(self._text, final)
        if rest.lstrip().startswith(PYTHON_TAG):
            rest = rest.lstrip().removeprefix(PYTHON_TAG)
        elif PYTHON_TAG.startswith(rest.lstrip()) and not final:
            rest = ""
        content, calls = _part_calls(rest, self._tools, final, self._only) if self._tools else (rest, [])
        before, self.whole = self.whole, Parts(reasoning, content, calls)
        return Parts(reasoning[len(before.reasoning) :], content[len(before.content) :], calls[len(before.calls) :])


def _part_thought(text: str, final: bool) -> tuple[str, str]:
    if not (begun := text.lstrip()).startswith(THINK):
        return "", "" if THINK.startswith(begun) and not final else text
    thought, ended, rest = begun[len(THINK) :].partition(END_THINK)
    return (thought if ended or final else without_beginnings(thought, [END_THINK])).strip(), rest.lstrip()


def _part_calls(text: str, tools: Collection[str], final: bool, only: Form | None) -> tuple[str, list[Call]]:
    """What may be a call is held back until it is whole. If it never is, it was text."""
    beginning = "".join(text.lstrip()[:64].split())
    if only != "marked" and any(own.startswith(beginning[: len(own)]) for own in _BARE_BEGINNINGS):
        if not final:
            return "", []
        if calls := _bare_calls(text.strip(), tools):
            return "", calls
    content, calls, at = "", [], 0
    while only != "bare" and (opening := _OPENING.search(text, at)):
        if only and opening[1] is not None:
            content, at = content + text[at : opening.start() + 1], opening.start() + 1
        elif marked := _marked_call(text, opening, tools, final):
            content = (content + text[at : opening.start()]).rstrip()
            calls.append(marked[0])
            at = marked[1]
        elif final:
            content, at = content + text[at : opening.end()], opening.end()
        else:
            return (content + text[at : opening.start()]).rstrip(), calls
    content += text[at:] if final else without_beginnings(text[at:], [CALL, FUNCTION])
    return content if final and not calls else content.rstrip(), calls


def _marked_call(text: str, opening: re.Match[str], tools: Collection[str], final: bool) -> tuple[Call, int] | None:
    """Hermes's <tool_call>{"name": ...}</tool_call>, or Llama's <function=name>{...}</function>, and its end."""
    name, closing = opening[1], END_CALL if opening[1] is None else END_FUNCTION
    if not (final or text.find(closing, opening.end()) >= 0) or not (found := _object_at(text, opening.end())):
        return None
    value, end = found
    source, rest = text[opening.end() : end], text[end:].lstrip()
    call = _call_of(value, source) if name is None else Call(name, source)
    if call is None or call.name not in tools or not (rest.startswith(closing) or (final and closing.startswith(rest))):
        return None
    return call, len(text) - len(rest[len(closing) :])


def _bare_calls(text: str, tools: Collection[str]) -> list[Call]:
    """Llama's: the whole reply is {"name": ..., "parameters": ...}, or several with ; between."""
    calls: list[Call] = []
    while text:
        if not (found := _object_at(text, 0)) or not found[0].keys() & {"arguments", "parameters"}:
            return []
        if (call := _call_of(found[0], text[: found[1]])) is None or call.name not in tools:
            return []
        calls.append(call)
        text = text[found[1] :].lstrip(" \n;,")
    return calls


def _object_at(text: str, start: int) -> tuple[dict[str, Any], int] | None:
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return (value, end) if isinstance(value, dict) else None


def _call_of(value: dict[str, Any], source: str) -> Call | None:
    """The arguments stay as they were written where that can be told: a float doesn't hold every number."""
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if not isinstance(name, str) or not isinstance(arguments, dict | str):
        return None
    if (head := _NAME_FIRST.match(source)) and (found := _object_at(source, head.end())):
        return Call(name, source[head.end() : found[1]])
    return Call(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
