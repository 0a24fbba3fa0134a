"""Telling apart, in a model's text, its reasoning, its content and its tool calls."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from pydantic_core import from_json

from .arguments import read_pairs, read_value
from .forms import CallForm, ReplyForm
from .marks import Cursor, Found, Reading, atoms, beginnings, first_atom

_MOST_HELD_SPACE = 16  # characters. A stop string must get to see a run of line breaks that never ends
_LONGEST_HEADER = 128  # characters between a tool's name and its arguments
_NAME = re.compile(r"\s{0,16}[\w.-]{0,128}")
_KEY = re.compile(r'[\s,]{0,64}("\w{0,64}("\s{0,16}(:\s{0,16})?)?)?')
_NAME_KEYS, _ARGUMENTS_KEYS = ("name",), ("arguments", "parameters")

Kind = Literal["reasoning", "content", "markup"]


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object, unless the model got it wrong or a limit cut it short."""


class ReplyFormat(NamedTuple):
    """What the parser must know of a prompt to read its reply."""

    end_tokens: tuple[int, ...] = ()  # tokens that end the reply, besides the checkpoint's EOS
    opens_reasoning: bool = False  # the prompt ends with the mark that does
    continues_text: bool = False  # the reply completes the prompt's last message
    form: ReplyForm = ReplyForm()
    tools: dict[str, dict[str, tuple[str, ...]]] = {}  # noqa: RUF012  those that may be called, with their ArgumentTypes
    must_call: bool = False
    is_lenient: bool = False  # no grammar holds the reply, so the model may leave a closing mark out


class Segment(NamedTuple):
    """A stretch of a reply's text. Markup is whatever is neither reasoning nor content, such as a call."""

    kind: Kind
    text: str
    call: ToolCall | None = None  # with a name it begins a call, and without one it adds to the last call's arguments


def text_of(segments: Iterable[Segment], kind: Kind) -> str:
    return "".join(segment.text for segment in segments if segment.kind == kind)


def calls_of(segments: Iterable[Segment]) -> list[ToolCall]:
    calls: list[tuple[str, list[str]]] = []
    for piece in filter(None, (segment.call for segment in segments)):
        calls += [(piece.name, [])] if piece.name else []
        calls[-1][1].append(piece.arguments)
    return [ToolCall(name, "".join(arguments)) for name, arguments in calls]


class ReplyParser:
    """Cuts a growing reply into segments, which join to its text however it arrives.

    What looks like a call is held until it names one of the tools, and is content if it doesn't. From then on it is a
    call, whatever follows.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self._format, self._cursor = reply, Cursor()
        forms = reversed(reply.form.calls if reply.tools else ())  # so that the first with an opening gets it
        self._openings = {mark: form for form in forms for mark in _before_call(form, form.opening)}
        self._space = ""  # read, but its kind depends on what follows
        self._name: str | None = None  # of the call that is being read, and "" once that has been reported
        self._arguments: list[str] = []
        self._segments: list[Segment] = []
        self._has_called = False
        self.is_reasoning = reply.opens_reasoning
        self._steps = self._read_reply()

    def feed(self, text: str, final: bool = False, is_cut: bool = False) -> list[Segment]:
        """The segments that this text settles. `is_cut` if the reply ends at a limit, and not where the model does."""
        cursor = self._cursor
        cursor.text, cursor.is_final, cursor.is_cut = cursor.text + text, final, is_cut
        next(self._steps, None)
        self._report_call()
        segments, self._segments = self._segments, []
        return segments

    def _read_reply(self) -> Reading[None]:
        cursor, form = self._cursor, self._format.form
        thinks, ends_part = form.reasoning
        at_start = [thinks, form.content_opening, *form.asides, *self._openings]
        in_content = [mark for mark, call in self._openings.items() if call.is_marked]
        in_content += [ends_part] if form.content_opening else []
        if self._format.opens_reasoning:
            yield from self._read_reasoning()
        is_at_start = True
        while (yield from cursor.peek()):
            if is_at_start:
                yield from self._take_space("content")
                found = yield from cursor.sees(at_start)
            else:
                found = yield from cursor.up_to(in_content, partial(self._emit_words, "content", bool(in_content)))
            is_at_start = found is not None and found.mark not in self._openings
            if found is None:
                continue
            cursor.take(found.end)
            if not found.is_whole:
                self._settle_unfinished(found)
            elif found.mark in self._openings:
                yield from self._read_calls(self._openings[found.mark])
            else:
                self._settle("markup")
                if found.mark == thinks:
                    yield from self._read_reasoning()
        self._settle("markup" if self._has_called else "content")

    def _read_reasoning(self) -> Reading[None]:
        """Read up to the closing mark, or else through a call in the model's own form that comes without that mark."""
        cursor, form = self._cursor, self._format.form
        self.is_reasoning, closing = True, form.reasoning[1]
        openings = [
            mark
            for mark, call in self._openings.items()
            if self._format.is_lenient and call == form.calls[0] and call.is_marked
        ]
        yield from self._take_space("markup")
        while found := (yield from cursor.up_to([closing, *openings], partial(self._emit_words, "reasoning", True))):
            taken = cursor.take(found.end)
            if found.mark == closing or not found.is_whole:
                self._settle("markup" if taken.startswith(first_atom(closing)) else "reasoning")
                break
            if (yield from self._read_calls(form.calls[0], "reasoning")):
                break
        self._settle("markup")
        self.is_reasoning = False
        yield from self._take_space("markup")

    def _read_calls(self, form: CallForm, otherwise: Kind = "content") -> Reading[bool]:
        """Read what follows an opening, and return whether it has a call. If not, its kind is `otherwise`."""
        is_object = form.syntax == "object"
        betweens = _before_call(form, form.between) if form.between else []
        closings = beginnings(form.closing)
        if is_object:  # models put objects in a list, or leave the list out, whatever their form
            betweens += [",{", ";{"]
            closings += [*beginnings(f"]{form.closing}"), *beginnings(form.closing.lstrip().removeprefix("]"))]
        is_first = True
        while True:
            is_sure = form.is_marked or not is_first
            could_be_call = yield from self._read_object(form, is_sure) if is_object else self._read_named(form)
            if self._name is None:
                is_cut_short = self._cursor.is_cut and not self._cursor.text and (is_sure or could_be_call)
                self._settle("markup" if is_cut_short else otherwise if is_first else "content")
                return not is_first
            self._report_call()
            self._name, self._has_called, is_first = None, True, False
            if (yield from self._cursor.take_mark([*betweens, *closings])) not in betweens:
                self._settle("markup")
                return True

    def _read_named(self, form: CallForm) -> Reading[bool]:
        """Read a tool's name and then its arguments. Returns whether that name is a tool's."""
        cursor, emit = self._cursor, self._arguments.append
        name = (yield from cursor.take_run(_NAME)).strip()
        if name not in self._format.tools or (cursor.is_cut and not cursor.text):
            return False
        if form.syntax == "python" and not cursor.text.startswith("("):
            return True
        self._name = name
        if form.syntax == "pairs":
            yield from cursor.take_mark(beginnings(form.after_name))
            found = yield from cursor.sees(["{"])  # JSON comes after the same opening in one of Llama's forms
        if form.syntax == "pairs" and not (found and found.is_whole):
            yield from read_pairs(cursor, emit, form, self._format.tools[name], self._format.is_lenient)
        elif form.syntax == "python" or (header := (yield from self._skip_to_arguments(form))) is None:
            yield from read_value(cursor, emit, form.quote)
        elif not cursor.is_cut or cursor.text:
            has_no_arguments = set(atoms("".join(header.split()))) <= set(atoms(form.after_name))
            emit("{}" if has_no_arguments else header.removeprefix(form.after_name))
        return True

    def _skip_to_arguments(self, form: CallForm) -> Reading[str | None]:
        """Pass over an id, a channel or a code fence, in which models differ from their templates.

        Returns None if an object comes next, and otherwise the text that stands in its place.
        """
        closing, skipped = first_atom(form.closing), ""
        while len(skipped) < _LONGEST_HEADER and (first := (yield from self._cursor.peek())):
            if first == "{":
                return None
            if closing not in form.after_name and (yield from self._cursor.sees([closing])):
                break
            skipped += self._cursor.take(1)
        return skipped

    def _read_object(self, form: CallForm, is_sure: bool) -> Reading[bool]:
        """Read the members of a call's object, in any order. Returns whether it names a tool, or has begun to.

        Unless it `is_sure` to be meant as a call, an object with only a name is more likely an answer.
        """
        cursor, tools, name, arguments = self._cursor, self._format.tools, None, None
        while (key := (yield from cursor.take_run(_KEY)).strip()).endswith(":"):
            key, value = key.split('"')[1], list[str]()
            if key in (form.keys[1], *_ARGUMENTS_KEYS) and arguments is None:
                arguments = self._arguments
                self._name = name if self._name is None else self._name
                if cursor.text.startswith(('"', "n", "N")):  # a string that holds the object, or null
                    yield from read_value(cursor, value.append)
                    arguments.append("{}" if "".join(value) in ('""', "null") else _string_of(value))
                else:
                    yield from read_value(cursor, arguments.append)
            elif key in (form.keys[0], *_NAME_KEYS) and name is None:
                yield from read_value(cursor, value.append)
                if (name := _string_of(value)) not in tools:
                    arguments = None
                    self._arguments.clear()
                    return any(tool.startswith("".join(value)[1:]) for tool in tools)
                self._name = name if is_sure or arguments is not None else None
            elif is_sure or key == "type" or self._name is not None:
                yield from read_value(cursor, value.append)
            else:
                break
        is_whole = yield from cursor.take_mark(["}"])
        if self._name is None:
            self._arguments.clear()
        elif arguments is None and is_whole:
            self._arguments.append("{}")
        return name is not None and not is_whole

    def _report_call(self) -> None:
        """Emit what has been read of a call, if one has begun."""
        if self._name is None:
            return
        text, piece = self._space + self._cursor.drain(), ToolCall(self._name, "".join(self._arguments))
        self._name, self._space, self.is_reasoning = "", "", False
        self._arguments.clear()
        if text or any(piece):
            self._segments.append(Segment("markup", text, piece if any(piece) else None))

    def _settle_unfinished(self, found: Found) -> None:
        """The reply has ended within a mark. That is content, unless a limit has cut a mark that had surely begun."""
        text, tag = self._space + self._cursor.drain(), first_atom(found.mark)
        is_mark = self._cursor.is_cut and tag[:1] in "<[" and len(tag) > 1 and text.lstrip().startswith(tag)
        self._space = ""
        self._emit("markup" if is_mark else "content", text)

    def _settle(self, kind: Kind) -> None:
        """Emit all that has been read, and not yet emitted, as this kind."""
        text, self._space = self._space + self._cursor.drain(), ""
        self._emit(kind, text)

    def _take_space(self, kind: Kind) -> Reading[None]:
        while (yield from self._cursor.peek()).isspace():
            self._cursor.take(len(self._cursor.text) - len(self._cursor.text.lstrip()))
            self._emit_words(kind, kind != "markup")

    def _emit_words(self, kind: Kind, holds_space: bool, _: str = "") -> None:
        """Emit what has been read, but hold its trailing white space, which is markup if a mark follows."""
        text = self._space + self._cursor.drain()
        end = max(len(text.rstrip()), len(text) - _MOST_HELD_SPACE) if holds_space else len(text)
        self._emit(kind, text[:end])
        self._space = text[end:]

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._segments.append(Segment("markup" if kind == "content" and self._format.must_call else kind, text))


def _before_call(form: CallForm, mark: str) -> list[str]:
    """The marks to look for before a call. An object's includes its brace, since a tag alone is only text."""
    if form.syntax != "object":
        return [mark.strip()]
    bare = mark.strip().removesuffix("[").rstrip()
    return [f"{bare}{{", f"{bare}[{{"] if mark.strip() else ["{"]


def _string_of(pieces: Sequence[str]) -> str:
    with suppress(ValueError):
        if isinstance(value := from_json("".join(pieces)), str):
            return value
    return ""
