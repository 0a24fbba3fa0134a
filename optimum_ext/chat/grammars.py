"""The grammar that a request imposes on its reply: an answer's format, calls of tools, or both."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from .call_grammar import Tool, calls_after_opening
from .forms import ReplyForm
from .lark import TEXT, Lark, json_rule, regex
from .marks import first_atom
from .messages import ChatPrompt
from .schemas import check_size

_GAP = r"/[ \n]{1,4}/?"
_KINDS_OF_OUTPUT = ("json", "json_object", "regex", "choice", "grammar")
# What a schema with wrong types in it makes our own reading raise. llguidance reports those in JSON itself.
_BAD_SCHEMA = AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError


class GrammarError(InputError):
    """A constraint that can't be enforced. `field` is the request's field that asks for it."""

    def __init__(self, reason: str, field: str = "") -> None:
        super().__init__(f"{field} can't be enforced: {reason}." if field else reason)
        self.field = field


class Grammar(NamedTuple):
    lark: str
    field: str  # of the request, to blame
    fallback: str | None = None  # a looser grammar, for schemas that aren't strict and can't be enforced


class Answer(NamedTuple):
    """The format that a reply's content must have."""

    rule: str
    field: str
    instruction: str = ""  # that shows it to the model, in a chat

    @property
    def grammar(self) -> Grammar:
        """For a prompt that isn't a chat."""
        return Grammar(f"start: {self.rule}", self.field)


class Toolset(NamedTuple):
    """The tools that a reply may call."""

    tools: Sequence[Tool] = ()
    must_call: bool = False
    several: bool = True


def read_answer(response_format: Mapping[str, Any] | None, outputs: Mapping[str, Any] | None) -> Answer | None:
    """Read OpenAI's `response_format`, or vLLM's `structured_outputs`."""
    answers = []
    for field, read, value in (
        ("response_format", _of_format, response_format),
        ("structured_outputs", _of_outputs, outputs),
    ):
        try:
            answers += [Answer(found[0], field, found[1])] if value and (found := read(value)) else []
        except _BAD_SCHEMA as cause:
            raise GrammarError(str(cause), field) from cause
    if len(answers) > 1:
        raise GrammarError("response_format already gives a format", "structured_outputs")
    return next(iter(answers), None)


def _of_format(wanted: Mapping[str, Any]) -> tuple[str, str] | None:
    kind, described = wanted.get("type"), wanted.get("json_schema")
    if kind not in ("text", "json_object", "json_schema") or wanted.keys() - {"type", "json_schema"}:
        raise ValueError("it has a type, which is text, json_object or json_schema, and with the last a json_schema")
    if (kind == "json_schema") != isinstance(described and described.get("schema"), dict):
        raise ValueError("json_schema, with a schema in it, goes with the type json_schema, and only with that")
    if described:
        return _of_schema(described["schema"], described.get("strict") is False, described.get("description"))
    return None if kind == "text" else (json_rule({"type": "object"}), "Answer with a JSON object.")


def _of_schema(schema: dict[str, Any], is_lenient: bool = False, description: str | None = None) -> tuple[str, str]:
    instruction = f"Answer with JSON that fits this schema:\n{json.dumps(check_size(schema), ensure_ascii=False)}"
    return json_rule(schema, is_lenient), "\n".join(filter(None, [instruction, description]))


def _of_outputs(outputs: Mapping[str, Any]) -> tuple[str, str] | None:
    given = [(kind, value) for kind, value in outputs.items() if value not in (None, False)]
    if not given:
        return None
    if len(given) > 1 or given[0][0] not in _KINDS_OF_OUTPUT:
        raise ValueError(f"it has {', '.join(dict(given)):.80}, and takes just one of {', '.join(_KINDS_OF_OUTPUT)}")
    ((kind, value),) = given
    if kind == "json":
        return _of_schema(dict(json.loads(value) if isinstance(value, str) else value))
    if kind == "json_object":
        return _of_format({"type": kind})
    if kind == "choice":
        if not (value and isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)):
            raise ValueError("choice is a list of strings")
        return f"/{'|'.join(map(_escaped, value))}/", ""
    if kind == "regex":
        return regex(value), ""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return f"%lark {{\n{any_to_lark(value)}\n}}", ""
    except Exception as cause:  # its parser raises the base class
        raise ValueError(f"the grammar is neither Lark nor GBNF ({cause})") from cause


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def needs_grammar(answer: Answer | None, toolset: Toolset) -> bool:
    is_bound = any(tool.is_strict for tool in toolset.tools) or (bool(toolset.tools) and not toolset.several)
    return bool(answer) or toolset.must_call or is_bound


def chat_grammar(prompt: ChatPrompt, answer: Answer | None, toolset: Toolset, special: Mapping[str, int]) -> Grammar:
    """Build a chat's grammar. Only a strict tool's schema is enforced, unless the reply must call."""
    field = answer.field if answer and not toolset.must_call else "tools"
    loose = [tool if tool.is_strict else tool._replace(parameters={"type": "object"}) for tool in toolset.tools]
    try:
        fallback = _chat_lark(prompt, answer, toolset._replace(tools=loose), special)
    except _BAD_SCHEMA as cause:
        raise GrammarError(str(cause), "tools") from cause
    if toolset.must_call and loose != toolset.tools:
        try:
            return Grammar(_chat_lark(prompt, answer, toolset, special), field, fallback)
        except _BAD_SCHEMA:
            pass
    return Grammar(fallback, field)


def _chat_lark(prompt: ChatPrompt, answer: Answer | None, toolset: Toolset, special: Mapping[str, int]) -> str:
    form = prompt.reply.form
    lark, replies = Lark(special, form.marks), []
    content_opening = lark.literal("" if prompt.opens_content else form.content_opening)
    if answer and not toolset.must_call:
        replies.append(f"{content_opening} {lark.rule(answer.rule)}")
    allows_text, unmarked = not (answer or toolset.must_call), _with_no_mark_first(lark, form)
    for call in form.calls if toolset.tools else ():
        rest = calls_after_opening(lark, call, toolset.tools, toolset.several)
        if allows_text and call.is_marked and not form.content_opening:
            replies.append(f"{lark.until(call.opening, unmarked)} {rest}")
        else:
            tags = [f"{lark.literal(tag)}?" for tag in form.asides if lark.is_special(tag) and not call.opening]
            replies.append(" ".join([_GAP, *tags, lark.literal(call.opening), rest]))
    if allows_text:
        replies.append(f"{content_opening} {TEXT if form.content_opening else _with_no_call(lark, form, unmarked)}")
    reasoning = f"{lark.until(form.reasoning[1])} {_GAP * (not form.content_opening)}"
    if not prompt.reply.opens_reasoning:
        reasoning = f"({lark.literal(form.reasoning[0])} {reasoning})?" if prompt.may_reason else ""
    return lark.source(f"{reasoning} {lark.rule(' | '.join(replies))}")


def _with_no_mark_first(lark: Lark, form: ReplyForm) -> str:
    """A terminal for text that doesn't begin as reasoning does, or as a call without a tag."""
    starts = [form.reasoning[0], *(first_atom(call.opening) or "{" for call in form.calls if not call.is_marked)]
    return lark.rule(rf"{TEXT} & ~/\s*({'|'.join(map(_escaped, starts))})(?s:.*)/", lark.name().upper())


def _with_no_call(lark: Lark, form: ReplyForm, text: str) -> str:
    """A terminal for those of `text` in which the parser finds no call, which no schema would have held."""
    for call in form.calls:
        text = lark.without(lark.trigger(call.opening), text) if call.is_marked else text
    return text
