"""Telling apart, in a model's text, its reasoning, its content and its tool calls."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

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


THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PYTHON_TAG = "<|python_tag|>"
MARKS = (THINK, END_THINK, CALL, END_CALL, END_FUNCTION, PYTHON_TAG)

_CALL_OPENINGS = {None: (CALL, FUNCTION), "marked": (CALL,), "bare": ()}
_BETWEEN_CALLS = " \n\r\t;,"
_MOST_HELD_SPACE = 16  # characters. A stop string must get to see a run of line breaks that never ends
_FUNCTION_NAME = re.compile(r"([^<>{\s]{0,128})>?")

Form = Literal["marked", "bare"]  # a tool call between marks, as in Hermes, or as plain JSON, as in Llama
Kind = Literal["reasoning", "content", "markup"]


class ReplyFormat(NamedTuple):
    """What the parser must know of a prompt to read its reply."""

    end_tokens: tuple[int, ...] = ()  # tokens that end the reply, besides the checkpoint's EOS
    opens_reasoning: bool = False  # the prompt ends with <think>
    continues_text: bool = False  # the reply completes the prompt's last message
    tools: tuple[str, ...] = ()  # the names that may be called
    only_form: Form | None = None  # the one form of call that a grammar allows
    must_call: bool = False


class Segment(NamedTuple):
    """A stretch of a reply's text. Markup is whatever is neither reasoning nor content, such as a call."""

    kind: Kind
    text: str
    call: Call | None = None


def text_of(segments: Iterable[Segment], kind: Kind) -> str:
    return "".join(segment.text for segment in segments if segment.kind == kind)


def without_beginnings(text: str, marks: Sequence[str]) -> str:
    """The text less its longest tail that is the beginning of a mark."""
    end = len(text)
    for mark in marks:
        at = text.find(mark[0], max(0, len(text) - len(mark) + 1), end)
        while at >= 0 and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1, end)
        end = end if at < 0 else at
    return text[:end]


class ReplyParser:
    """Cuts a growing reply into segments, which join to its text however it arrives. No text is read twice.

    Each state is a method, which takes text from the buffer and returns whether another state should go on at once.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self._format = reply
        self._openings = _CALL_OPENINGS[reply.only_form] if reply.tools else ()
        self._opening = re.compile("|".join(self._openings) or "(?!)")
        self._state: Callable[[], bool] = self._before_reasoning if reply.opens_reasoning else self._start
        self._buffer = ""  # not yet read
        self._space = ""  # read, but its kind depends on what follows
        self._held: list[str] = []  # read, and perhaps a call
        self._bare_calls: list[Call] = []  # among what is held
        self._segments: list[Segment] = []
        self._is_final = self._is_cut = self._has_called = False

    def feed(self, text: str, final: bool = False, is_cut: bool = False) -> list[Segment]:
        """The segments that this text settles. `is_cut` if the reply ends at a limit, and not where the model does."""
        self._buffer, self._is_final, self._is_cut = self._buffer + text, final, is_cut
        while self._state():
            pass
        segments, self._segments = self._segments, []
        return segments

    def _start(self) -> bool:
        if (reasons := self._begins_with(THINK)) is None:
            return False
        self._state = self._before_reasoning if reasons else self._before_content
        return True

    def _before_reasoning(self) -> bool:
        return self._skip_space(self._reasoning)

    def _reasoning(self) -> bool:
        end = self._buffer.find(END_THINK)
        self._emit_up_to("reasoning", end if end >= 0 else self._settled_length([END_THINK]))
        if end >= 0 or self._is_final:
            self._emit("markup", self._take_space() + self._take(len(END_THINK)))
            self._state = self._after_reasoning
            return True
        return False

    def _after_reasoning(self) -> bool:
        return self._skip_space(self._before_content)

    def _before_content(self) -> bool:
        if self._begins_with(PYTHON_TAG) is None:
            return False
        may_be_bare = self._format.tools and self._format.only_form != "marked"
        self._state = self._before_bare_calls if may_be_bare else self._content
        return True

    def _before_bare_calls(self) -> bool:
        self._hold_space()
        if (is_likely := begins_bare_call(self._buffer)) is None and not self._is_final:
            return False
        self._state = self._between_bare_calls if is_likely else self._content
        return True

    def _between_bare_calls(self) -> bool:
        """Llama's calls are the whole reply, with semicolons between, so they are held until it ends."""
        self._held.append(self._take(len(self._buffer) - len(self._buffer.lstrip(_BETWEEN_CALLS))))
        if self._buffer.startswith("{"):
            self._scanner, self._object_begins, self._state = ObjectScanner(), len(self._held), self._bare_object
            return True
        if self._buffer:
            return self._give_up_call()
        return self._is_final and self._end_bare_calls()

    def _bare_object(self) -> bool:
        self._held.append(self._take(self._scanner.scan(self._buffer)))
        if not (self._scanner.is_whole or self._buffer or self._is_final):
            return False
        source, tools = "".join(self._held[self._object_begins :]), self._format.tools
        if (call := read_bare_call(source)) and call.name in tools:
            self._bare_calls.append(call)
            self._state = self._between_bare_calls
            return True
        is_cut_short = self._is_cut and not (self._scanner.is_whole or self._buffer)
        if is_cut_short and (self._bare_calls or could_name(source, tools)):
            return self._end_bare_calls()
        return self._give_up_call(could_go_on=False)

    def _end_bare_calls(self) -> bool:
        self._segments += [Segment("markup", "", call) for call in self._bare_calls]
        self._emit("markup", self._take_space() + self._take_held())
        return False

    def _content(self) -> bool:
        if not self._format.tools:
            self._emit("content", self._take_space() + self._take(len(self._buffer)))
            return False
        opening = self._opening.search(self._buffer)
        self._emit_up_to("content", opening.start() if opening else self._settled_length(self._openings))
        if opening:
            self._held = [self._take(len(opening[0]))]
            self._function: str | None = None
            self._state = self._before_object if opening[0] == CALL else self._function_name
        elif self._is_final:
            self._emit("markup" if self._has_called else "content", self._take_space())
        return bool(opening)

    def _function_name(self) -> bool:
        name = _FUNCTION_NAME.match(self._buffer)
        assert name is not None
        if name.end(1) == len(self._buffer) and not self._is_final:
            return False
        self._held.append(self._take(name.end()))
        self._function, self._state = name[1], self._before_object
        return True

    def _before_object(self) -> bool:
        self._held.append(self._take_leading_space())
        if not self._buffer.startswith("{"):
            return bool(self._buffer or self._is_final) and self._give_up_call()
        self._scanner, self._object_begins, self._state = ObjectScanner(), len(self._held), self._object
        return True

    def _object(self) -> bool:
        self._held.append(self._take(self._scanner.scan(self._buffer)))
        if not self._scanner.is_whole:
            return bool(self._buffer or self._is_final) and self._give_up_call()
        call = read_call("".join(self._held[self._object_begins :]), self._function)
        if call is None or call.name not in self._format.tools:
            return self._give_up_call(could_go_on=False)
        self._call, self._state = call, self._after_object
        return True

    def _after_object(self) -> bool:
        """Read the closing mark. A call still counts if the reply ends before that mark does."""
        self._held.append(self._take_leading_space())
        closing = END_CALL if self._function is None else END_FUNCTION
        if not closing.startswith(self._buffer[: len(closing)]):
            return self._give_up_call()
        if len(self._buffer) < len(closing) and not self._is_final:
            return False
        text = self._take_space() + self._take_held() + self._take(len(closing))
        self._segments.append(Segment("markup", text, self._call))
        self._has_called, self._state = True, self._content
        return True

    def _give_up_call(self, could_go_on: bool = True) -> bool:
        """What began like a call and isn't one is content, unless a limit cut it short."""
        is_cut_short = could_go_on and self._is_cut and not self._buffer
        self._emit("markup" if is_cut_short else "content", self._take_space() + self._take_held())
        self._state = self._content
        return True

    def _begins_with(self, mark: str) -> bool | None:
        """Take the mark if it comes next, after any white space. None while that can't be told."""
        self._hold_space()
        if self._buffer.startswith(mark):
            self._emit("markup", self._take_space() + self._take(len(mark)))
            return True
        return None if mark.startswith(self._buffer) and not self._is_final else False

    def _skip_space(self, then: Callable[[], bool]) -> bool:
        self._emit("markup", self._take_leading_space())
        if self._buffer or self._is_final:
            self._state = then
        return self._state == then

    def _settled_length(self, marks: Sequence[str]) -> int:
        return len(self._buffer if self._is_final else without_beginnings(self._buffer, marks))

    def _emit_up_to(self, kind: Kind, end: int) -> None:
        """Emit the buffer up to `end`, but hold trailing white space, which is markup if a mark follows."""
        text = self._take(end)
        if words := text.rstrip():
            self._emit(kind, self._take_space() + words)
        self._hold(kind, text[len(words) :])

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._segments.append(Segment("markup" if kind == "content" and self._format.must_call else kind, text))

    def _hold(self, kind: Kind, space: str) -> None:
        space = self._space + space
        self._emit(kind, space[:-_MOST_HELD_SPACE])
        self._space = space[-_MOST_HELD_SPACE:]

    def _hold_space(self) -> None:
        self._hold("content", self._take_leading_space())

    def _take_leading_space(self) -> str:
        return self._take(len(self._buffer) - len(self._buffer.lstrip()))

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken

    def _take_space(self) -> str:
        space, self._space = self._space, ""
        return space

    def _take_held(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
