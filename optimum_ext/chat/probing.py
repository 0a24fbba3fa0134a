"""Working out a chat template's forms, by rendering conversations that differ in one thing and comparing them."""

import json
import re
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from itertools import product, takewhile
from typing import Any, Literal, NamedTuple

from ..errors import InputError
from .arguments import arguments_object
from .forms import ARGUMENTS, END_THINK, HERMES, NAME, PYTHON_TAG, THINK, CallForm, Pairs, ReplyForm
from .marks import ID, atoms, first_atom
from .replies import ReplyFormat, ReplyParser, calls_of
from .turns import SYSTEM_ROLES, Message, TurnLimits

REASONING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's, and Granite's and DeepSeek's
EXAMPLE_CALL: dict[str, Any] = {"name": "its_name", "arguments": {"an_argument": "its value"}}

# No template has these words, and none is part of another.
_QUESTION, _ANSWER, _REASONING, _RESULT, _PURPOSE = "Qxquestion", "Qxanswer", "Qxreasoning", "Qxresult", "Qxpurpose"
_NAMES, _KEYS, _VALUES, _NUMBER = ("qxfirst", "qxsecond"), ("qxa", "qxb"), ("Qxone", "Qxtwo"), 73921
_IDS = ("Qxcallaaa", "Qxcallbbb")  # Mistral's templates want nine letters or digits
_USER = {"role": "user", "content": _QUESTION}
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "A text."} for key in _KEYS}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _PURPOSE, "parameters": _PARAMETERS}}
    for name in _NAMES
]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_UNRENDERED_REASONING = (("[THINK]", "[/THINK]"), (THINK, END_THINK))  # for templates that only mention theirs

# gpt-oss names the tool after the channel, where its template names it before. It may also speak before it calls.
_HARMONY_CONTENT, _HARMONY_ASIDE = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
_HARMONY_CALLS = tuple(
    CallForm(f"<|channel|>{channel} to=functions.", "", "", "json", after_name=" <|constrain|>json<|message|>")
    for channel in ("commentary", "analysis")
)
# LFM2's first templates neither write its calls nor name their marks.
_PYTHON_LIST = CallForm("<|tool_call_start|>[", ", ", "]<|tool_call_end|>", "python")


class CallStyle(NamedTuple):
    """How a template wants the calls of earlier turns."""

    arguments_as_text: bool = False
    no_content: str | None = ""  # of a message that only calls
    ids: Literal["any", "short", "named"] = "any"  # nine characters, as Mistral's, or functions.NAME:0, as Kimi's
    one_a_turn: bool = False


class Traits(NamedTuple):
    """What a template does with reasoning and with tools."""

    form: ReplyForm
    has_reasoning: bool
    reasoning_key: str  # under which a message holds its reasoning
    takes_both: bool  # content and reasoning, in a message that calls
    takes_system: bool
    turn_limits: TurnLimits
    needs_description: bool  # of each tool
    lists_tools: bool
    explains_calls: bool  # it writes calls, or its prompt says how to
    writes_results: bool
    call_style: CallStyle | None  # None if it doesn't write calls
    example: str  # a call in the model's form, for instructions
    end_of_calls: str = ""  # a token that ends a turn with calls, in place of the usual one


def probe(render: Callable[..., str], source: str, added_tokens: Container[str]) -> Traits:
    """`render` takes messages and a template's variables, and raises an InputError if the template fails."""
    return _Prober(render, source, added_tokens).traits()


class _Prober:
    def __init__(self, render: Callable[..., str], source: str, added_tokens: Container[str]) -> None:
        self._render_or_raise, self._source, self._added_tokens = render, source, added_tokens
        self._before, _, self._after = self._turn({"content": _ANSWER}).partition(_ANSWER)
        prompt = self._render([_USER], add_generation_prompt=True).rpartition(_QUESTION)[2]
        self._header = _shared_start(self._before or prompt, prompt)  # of the assistant's turn
        self._style = self._find_style()
        self._reasoning = next((pair for pair in _UNRENDERED_REASONING if pair[0] in source), (THINK, END_THINK))
        self._content_opening = self._end_of_calls = ""

    def traits(self) -> Traits:
        key = self._find_reasoning()
        rendered = self._rendered_form() if self._style else None
        prompt = self._render([_USER], add_generation_prompt=True)
        named = self._named_form(prompt) if _PURPOSE in prompt and not self._style else None
        form = ReplyForm(self._reasoning, self._content_opening, (PYTHON_TAG,), (rendered or named or HERMES,))
        if form.content_opening == _HARMONY_CONTENT:
            form = form._replace(asides=(_HARMONY_ASIDE,), calls=(*_HARMONY_CALLS, *form.calls))
        calling = self._calling(self._style or CallStyle())
        result = {"role": "tool", "content": _RESULT, "name": _NAMES[0], "tool_call_id": calling["tool_calls"][0]["id"]}
        knows_tools = bool(rendered) or _NAMES[1] in prompt
        answering = {"role": "assistant", "content": _ANSWER}
        tool_turns = [_USER, calling if rendered else answering, result]
        writes_results = knows_tools and _RESULT in self._render(tool_turns)
        undescribed = [{"type": "function", "function": {"name": _NAMES[0], "parameters": _PARAMETERS}}]
        return Traits(
            form,
            has_reasoning=key is not None or self._reasoning[0] in self._source,
            reasoning_key=key or _REASONING_KEYS[0],
            takes_both=not rendered or bool(self._turn(calling | {"content": _ANSWER, key or "": _REASONING})),
            takes_system=_ANSWER in self._render([{"role": "system", "content": _ANSWER}, _USER]),
            turn_limits=self._turn_limits(tool_turns if writes_results else []),
            needs_description=_NAMES[1] in prompt and not self._render([_USER], tools=undescribed),
            lists_tools=_NAMES[1] in prompt,
            explains_calls=bool(rendered or named),
            writes_results=writes_results,
            call_style=self._style if rendered else None,
            example=self._example(**EXAMPLE_CALL) if rendered else form.calls[0].write([EXAMPLE_CALL]),
            end_of_calls=self._end_of_calls if rendered else "",
        )

    def _turn_limits(self, tool_turns: list[Message]) -> TurnLimits:
        """`tool_turns` end with a tool's result, and are empty if the template writes none."""

        def loses(before: list[Message], role: str, *after: Message) -> bool:
            return _ANSWER not in self._render([*before, {"role": role, "content": _ANSWER}, *after])

        if loses([], "user"):  # it reads no plain text, so these probes show nothing
            return TurnLimits()
        starts = [_USER, {"role": "assistant", "content": _RESULT}], [{"role": "system", "content": _RESULT}]
        return TurnLimits(
            no_system=loses([], "system", _USER),
            only_first=tuple(role for role in SYSTEM_ROLES if any(loses(start, role, _USER) for start in starts)),
            no_user_after=tuple(turns[-1]["role"] for turns in ([_USER], tool_turns) if turns and loses(turns, "user")),
        )

    def _render(self, messages: list[Message], **variables: Any) -> str:
        """The text, with tools and with reasoning on. It is empty if the template fails."""
        with suppress(InputError):
            variables = {"tools": _TOOLS, **dict.fromkeys(REASONING_SWITCHES, True), **variables}
            return self._render_or_raise(messages, **variables)
        return ""

    def _turn(self, message: Message) -> str:
        """All that the template writes after the user's question, when the assistant has answered so."""
        return self._render([_USER, {"role": "assistant", **message}]).rpartition(_QUESTION)[2]

    def _calling(self, style: CallStyle, arguments: Any = None, count: int = 1) -> Message:
        arguments = {_KEYS[0]: _VALUES[0]} if arguments is None else arguments
        calls = [
            {
                "id": f"functions.{name}:{index}" if style.ids == "named" else _IDS[index],
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": json.dumps(arguments) if style.arguments_as_text else arguments,
                },
            }
            for index, name in enumerate(_NAMES[:count])
        ]
        return {"role": "assistant", "content": style.no_content, "tool_calls": calls}

    def _find_style(self) -> CallStyle | None:
        for ids, no_content, as_text in product(("any", "named"), ("", None), (False, True)):
            style = CallStyle(as_text, no_content, ids)  # type: ignore[arg-type]
            text = self._turn(message := self._calling(style))
            if _NAMES[0] in text and _VALUES[0] in text and f"{{'{_KEYS[0]}'" not in text:
                message["tool_calls"][0]["id"] += "longer"
                style = style if self._turn(message) else style._replace(ids="short")
                return style._replace(one_a_turn=_NAMES[1] not in self._turn(self._calling(style, count=2)))
        return None

    def _find_reasoning(self) -> str | None:
        """Learn the marks of reasoning and of content. Returns the key under which the template reads reasoning."""
        messages = [{"content": _ANSWER}, *([self._calling(self._style)] if self._style else [])]
        for message, key in product(messages, _REASONING_KEYS):
            before, found, after = self._turn(message | {key: _REASONING}).partition(_REASONING)
            if found and (closing := first_atom(after)) and closing != _ANSWER:
                opening = before[len(_shared_start(before, self._header)) :].strip()
                self._reasoning = opening or "".join(atoms(before.rstrip())[-1:]), closing
                self._content_opening = self._without_start(self._before).strip()
                if _ANSWER in after:
                    between = after.partition(_ANSWER)[0].strip()
                    self._reasoning = self._reasoning[0], between.removesuffix(self._content_opening).strip() or closing
                return key
        self._content_opening = self._without_start(self._before).strip()
        return None

    def _without_start(self, turn: str) -> str:
        """A turn's text without its header, and without the empty reasoning that many templates write."""
        text = turn[len(_shared_start(turn, self._header)) :]
        closing, start = self._reasoning[1], text.partition(_NAMES[0])[0]
        tag = first_atom(closing) if len(first_atom(closing)) > 1 else closing
        return start.rpartition(tag)[2] + text[len(start) :]

    def _calls_text(self, arguments: Any = None, count: int = 1) -> str:
        """The calls as the model would write them, with a stand-in for each id."""
        assert self._style is not None
        text = self._without_start(self._turn(self._calling(self._style, arguments, count)))
        text = text.removesuffix(_shared_end(text, self._after)).strip().removesuffix(self._end_of_calls)
        if (turn_end := first_atom(self._after)) in self._added_tokens:
            head, name, tail = text.rpartition(_NAMES[count - 1])
            text = head + name + tail.partition(turn_end)[0]
        return re.sub("|".join(_IDS), ID, text)

    def _example(self, name: str, arguments: dict[str, str]) -> str:
        return self._calls_text(arguments).replace(_NAMES[0], name).replace(ID, "0")

    def _find_end_of_calls(self, count: int) -> str:
        """The token that ends a turn with calls, if that isn't the one that ends other turns, nor closes each call."""
        assert self._style is not None
        turn = self._turn(self._calling(self._style, count=count))
        last = "".join(atoms(turn.rstrip())[-1:])
        differs = self._after.strip() and not _shared_end(turn.rstrip(), self._after.rstrip())
        return last if differs and last in self._added_tokens and turn.count(last) == 1 else ""

    def _rendered_form(self) -> CallForm | None:
        """The form of the calls that the template writes, if the parser then reads them back."""
        assert self._style is not None
        count = 1 if self._style.one_a_turn else 2
        arguments = {_KEYS[0]: _VALUES[0], _KEYS[1]: _NUMBER}
        self._end_of_calls = self._find_end_of_calls(count)
        with suppress(ValueError):
            form = _call_form(self._calls_text, count)
            parser = ReplyParser(ReplyFormat(form=ReplyForm(calls=(form,)), tools={name: {} for name in _NAMES}))
            calls = calls_of(parser.feed(self._calls_text(arguments, count).replace(ID, _IDS[0]), final=True))
            if [(name, arguments_object(read)) for name, read in calls] == [(n, arguments) for n in _NAMES[:count]]:
                return form
        return None

    def _named_form(self, prompt: str) -> CallForm | None:
        """The form that a prompt with tools asks for, as Granite 3.1's does."""
        plain = self._render([_USER], add_generation_prompt=True, tools=None)
        tags = [tag for tag in atoms(prompt) if re.fullmatch(r"[<\[].*call.*[>\]]", tag, re.I) and tag not in plain]
        if not tags:
            return _PYTHON_LIST if first_atom(_PYTHON_LIST.opening) in self._added_tokens else None
        opening = tags[0]
        if closing := next((tag for tag in tags if tag != opening), None):
            return CallForm(f"{opening}\n", f"\n{closing}\n{opening}\n", f"\n{closing}")
        return CallForm(f"{opening}[", ", ", "]")


def _call_form(write: Callable[..., str], count: int) -> CallForm:
    """Describe what `write(arguments, count)` writes. Raises a ValueError if it has no shape that we know."""
    text = write({_KEYS[0]: _VALUES[0]}, count)
    if (keys := _object_keys(text)) is not None:
        form, locate = CallForm("", "", "", "object", keys), _locate_object
    else:
        form = _named_syntax(write)
        locate = partial(_locate_named, form)
    (start, end), last = locate(text, _NAMES[0]), locate(text, _NAMES[count - 1])
    opening, between, closing = text[:start], text[end : last[0]], text[last[1] :]
    if count == 2 and form.syntax != "object" and not text.startswith(form.after_name, last[0] + len(_NAMES[1])):
        form = form._replace(after_name=re.sub(r"\d+", ID, form.after_name))  # it numbers its calls
    layout, found = re.subn(rf'{{\s*"{_KEYS[0]}":\s*"{_VALUES[0]}"\s*}}', ARGUMENTS, text[start:end])
    if found and form.syntax == "object":
        form = form._replace(layout=re.sub(r'(?<=")\d+(?=")', ID, layout).replace(_NAMES[0], NAME))
    opening, between = opening.replace(_NAMES[0], ID), between.replace(_NAMES[1], ID)  # a header may name the tool too
    return form._replace(opening=opening, between=between or ("" if opening else "; "), closing=closing)


def _objects_around(text: str, name: str) -> list[tuple[dict[str, Any], int, int]]:
    """The JSON objects that have the name as a value, each with its span."""
    objects = []
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            objects += [(value, brace.start(), end)] if name in value.values() else []
    return objects


def _object_keys(text: str) -> tuple[str, str] | None:
    for value, _, _ in _objects_around(text, _NAMES[0]):
        by_name = next(key for key in value if value[key] == _NAMES[0])
        if by_arguments := next((key for key in value if _VALUES[0] in str(value[key])), None):
            return by_name, by_arguments
    return None


def _locate_object(text: str, name: str) -> tuple[int, int]:
    ((_, start, end),) = _objects_around(text, name)
    return start, end


def _named_syntax(write: Callable[..., str]) -> CallForm:
    """Describe the arguments of a call that begins with its name."""
    _, header, before_string, rest = _split(write({_KEYS[0]: _VALUES[0]}), _NAMES[0], _KEYS[0], _VALUES[0])
    if header == "(":
        return CallForm("", "", "", "python")
    if brace := re.search(r'\{\s*("?)$', header):
        quote = "" if brace[1] else before_string.partition(":")[2].strip()
        return CallForm("", "", "", "json", after_name=header[: brace.start()], quote="" if quote == '"' else quote)
    between = _split(write(dict(zip(_KEYS, _VALUES, strict=True))), _VALUES[0], _KEYS[1])[1]
    before_other = _split(write({_KEYS[0]: _NUMBER}), _KEYS[0], str(_NUMBER))[1]
    before_key = _shared_end(header, between)
    if before_key == between:  # as with a pair on each line, where one mark both ends a value and begins a key
        before_key = between.removeprefix(_shared_start(between, rest))
    after_value = _shared_start(between.removesuffix(before_key), rest)
    separator = between.removesuffix(before_key).removeprefix(after_value)
    if not (before_string and before_other and after_value):
        raise ValueError("nothing shows where a key or a value ends")
    pairs = Pairs(before_key, before_string, before_other, after_value, separator)
    return CallForm("", "", "", "pairs", after_name=header.removesuffix(before_key), pairs=pairs)


def _locate_named(form: CallForm, text: str, name: str) -> tuple[int, int]:
    """The span from a call's name to the end of its arguments."""
    end = {"json": "}", "python": ")"}.get(form.syntax, form.pairs.after_value)
    start = text.index(name)
    return start, text.index(end, text.index(_VALUES[0], start)) + len(end)


def _split(text: str, *words: str) -> list[str]:
    """The text before, between and after these words, which must come in this order."""
    pieces = []
    for word in words:
        at = text.index(word)
        pieces.append(text[:at])
        text = text[at + len(word) :]
    return [*pieces, text]


def _shared_start(*texts: str) -> str:
    return "".join(_shared([atoms(text) for text in texts]))


def _shared_end(*texts: str) -> str:
    return "".join(_shared([atoms(text)[::-1] for text in texts])[::-1])


def _shared(lists: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))]
