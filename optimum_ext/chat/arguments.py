"""Reading a call's arguments in any syntax, and writing them out as JSON while they arrive."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from .forms import CallForm
from .marks import Cursor, Emit, Reading, beginnings
from .schemas import json_type

ArgumentTypes = Mapping[str, Sequence[str]]  # the JSON types that a tool's schema allows, by key

_WORD = re.compile(r"""[^\n{}\[\](),:="'<]{0,256}""")
_CONSTANT = re.compile(r"true|false|null|-?\d+(\.\d+)?([eE][+-]?\d+)?")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PLAIN_RUNS = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_AS_JSON = {"(": "[", ")": "]", "=": ":"}


def arguments_object(arguments: str) -> dict[str, Any]:
    """The arguments' object, or as much of it as can be read if it is malformed or cut short."""
    with suppress(ValueError):
        if isinstance(value := from_json(arguments, allow_inf_nan=False, allow_partial=True), dict):
            return value
    return {}


def read_value(cursor: Cursor, emit: Emit, raw_quote: str = "") -> Reading[None]:
    """Read a value in JSON or in Python, or Python's keywords in parentheses. It stops at what neither can hold.

    Valid JSON stays as it was written, since a float doesn't hold every number.
    """
    depth = 0
    while first := (yield from cursor.peek()):
        if first.isspace():
            emit(cursor.take(1))
            continue
        if first in "{[(}]),:=":
            depth += (first in "{[(") - (first in "}])")
            if depth < 0:
                return
            emit({("(", 1): "{", (")", 0): "}"}.get((cursor.take(1), depth)) or _AS_JSON.get(first, first))
        elif raw_quote and (yield from cursor.take_exactly(raw_quote)):
            yield from _read_bare_string(cursor, emit, [raw_quote])
        elif first in _PLAIN_RUNS:
            yield from _read_quoted_string(cursor, emit)
        elif word := (yield from cursor.take_run(_WORD)).strip():
            if cursor.is_cut and not cursor.text:  # it may be half a word
                return
            constant = _PYTHON_CONSTANTS.get(word, word)
            is_constant = _CONSTANT.fullmatch(constant) and not cursor.text.startswith((":", "="))
            emit(constant if is_constant else _quoted(word))
        else:
            cursor.take(len(cursor.text) if cursor.is_final and raw_quote.startswith(cursor.text) else 0)
            return
        if not depth:
            return


def read_pairs(cursor: Cursor, emit: Emit, form: CallForm, types: ArgumentTypes, is_lenient: bool) -> Reading[None]:
    """Read marked keys and values. An object that a limit cuts short stays open, so that no client runs half a call.

    If it `is_lenient`, a value whose own end is missing ends at the tag of the next key, or at the end of the call.
    """
    pairs, separator = form.pairs, ""
    space = pairs.after_value.removesuffix(pairs.after_value.lstrip())
    tags = (mark.strip() for mark in (pairs.before_key, form.between, form.closing))
    followers = [space + tag for tag in tags if is_lenient and tag.startswith("<")]
    emit("{")
    while (yield from _take_start_of_pair(cursor, form)):
        key: list[str] = []
        if (mark := (yield from cursor.past((pairs.before_string, pairs.before_other), key.append))) is None:
            return
        yield from cursor.take_exactly(mark[len(mark.rstrip()) :] if mark.strip() else "")
        name = "".join(key).strip()
        emit(f"{separator}{_quoted(name)}: ")
        is_marked_as_string = mark == pairs.before_string != pairs.before_other
        kinds = types.get(name) or (["string"] if is_marked_as_string else [])
        if not (yield from _read_typed(cursor, emit, pairs.after_value, followers, kinds)):
            return
        separator = ", "
    if cursor.text or not cursor.is_cut:
        emit("}")


def _take_start_of_pair(cursor: Cursor, form: CallForm) -> Reading[bool]:
    pairs = form.pairs
    if pairs.before_key.strip():
        return (yield from cursor.take_mark((pairs.separator + pairs.before_key, pairs.before_key))) is not None
    yield from cursor.take_mark([pairs.separator])
    is_over = yield from cursor.sees([form.between, *beginnings(form.closing)])
    return not is_over and bool((yield from cursor.peek()))


def _read_typed(cursor: Cursor, emit: Emit, end: str, followers: Sequence[str], kinds: Sequence[str]) -> Reading[bool]:
    """Read a bare value as one of these types, up to the mark `end` or a follower. Returns whether one came."""
    ends = (end, end.lstrip())
    if set(kinds) - {"null"} == {"string"}:
        if "null" not in kinds or not (yield from cursor.sees([f"null{end}", f"None{end}"])):
            return (yield from _read_bare_string(cursor, emit, ends, followers))
    elif kinds and "string" not in kinds and (yield from cursor.peek()) in ("[", "{"):
        yield from read_value(cursor, emit)
        return (yield from _read_to_end(cursor, len, ends, followers))
    pieces: list[str] = []
    if not (yield from _read_to_end(cursor, pieces.append, ends, followers)):
        return False
    emit(_as_json("".join(pieces), kinds))
    return True


def _read_to_end(cursor: Cursor, emit: Emit, ends: Sequence[str], followers: Sequence[str]) -> Reading[bool]:
    """Read past one of a value's ends, or up to a mark that follows a value. Returns whether either came."""
    if not (found := (yield from cursor.up_to([*ends, *followers], emit))):
        return False
    if found.mark in ends or not found.is_whole:
        cursor.take(found.end)
    return found.is_whole


def _as_json(text: str, kinds: Sequence[str]) -> str:
    """The text itself if it is JSON of a type that is allowed, and otherwise as a string."""
    source = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    with suppress(ValueError):
        kind = json_type(from_json(source, allow_inf_nan=False))
        is_allowed = kind in kinds or (kind == "integer" and "number" in kinds)
        if kind != "string" and (is_allowed or "string" not in kinds):
            return source
    return _quoted(text)


def _read_bare_string(cursor: Cursor, emit: Emit, ends: Sequence[str], followers: Sequence[str] = ()) -> Reading[bool]:
    emit('"')
    if is_whole := (yield from _read_to_end(cursor, lambda text: emit(_quoted(text)[1:-1]), ends, followers)):
        emit('"')
    return is_whole


def _read_quoted_string(cursor: Cursor, emit: Emit) -> Reading[None]:
    quote = cursor.take(1)
    emit('"')
    while first := (yield from cursor.peek()):
        if first == quote:
            cursor.take(1)
            emit('"')
            return
        if first == "\\":
            escape = cursor.take(len((yield from cursor.peek(2))))
            emit(escape if escape[-1] in '"\\/bfnrtu' else "'" if escape[-1] == "'" else _quoted(escape)[1:-1])
        else:
            run = _PLAIN_RUNS[quote].match(cursor.text)
            emit(_quoted(cursor.take(run.end() if run else 1))[1:-1])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
