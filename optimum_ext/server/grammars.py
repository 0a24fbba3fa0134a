"""The grammar that a request imposes on its reply, in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence
from typing import Any

from ..chat.replies import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK
from .bodies import Chat, Function, ResponseFormat
from .protocol import ApiError, Grammar
from .templates import RenderedChat
from .vocabulary import Vocabulary

# Given the freedom, a small model writes white space for ever. This also replaces options in the user's schema.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"additionalProperties": False}
_ANY_ARGUMENTS = {"type": "object"}
_TERMINALS = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,4}/"]


def completion_grammar(wanted: ResponseFormat | None) -> Grammar | None:
    return Grammar(f"start: {answer}", "response_format") if (answer := _answer(wanted)) else None


def chat_grammar(body: Chat, tools: Sequence[Function], prompt: RenderedChat, vocabulary: Vocabulary) -> Grammar | None:
    """Build a chat's grammar, given the tools that may be called. None if the model may write anything."""
    answer, is_forced = _answer(body.response_format), body.must_call
    is_bound = any(tool.strict for tool in tools) or (bool(tools) and not body.parallel_tool_calls)
    if not (answer or is_forced or is_bound):
        return None
    lark = _chat_lark(body, answer, tools, prompt, vocabulary)
    loose = [tool if tool.strict else tool.model_copy(update={"parameters": _ANY_ARGUMENTS}) for tool in tools]
    fallback = _chat_lark(body, answer, loose, prompt, vocabulary) if is_forced and loose != tools else None
    return Grammar(lark, "response_format" if answer and not is_forced else "tools", fallback)


def _chat_lark(
    body: Chat, answer: str | None, tools: Sequence[Function], prompt: RenderedChat, vocabulary: Vocabulary
) -> str:
    rules, is_forced = [*_TERMINALS], body.must_call
    alternatives = ["answer"] if answer and not is_forced else []
    if answer:
        rules.append(f"answer: {answer}")
    if tools:
        key = "parameters" if prompt.form == "bare" else "arguments"
        for index, tool in enumerate(tools):
            schema = (tool.parameters or _NO_ARGUMENTS) if is_forced or tool.strict else {}
            head = json.dumps(f'{{"name": "{tool.name}", "{key}": ')
            rules.append(f'tool{index}: {head} arguments{index} "}}"')
            rules.append(f"arguments{index}: {_json({'type': 'object'} | schema, is_lenient=not tool.strict)}")
        rules.append("call: " + " | ".join(f"tool{index}" for index in range(len(tools))))
        several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
        calls = _bare_calls if prompt.form == "bare" else _marked_calls
        alternatives += calls(rules, several, not (is_forced or answer), vocabulary)
    rules.append("reply: " + " | ".join(alternatives))
    rules.append(f"start: {_reasoning(rules, prompt, vocabulary)}reply")
    return "\n".join(rules)


def _answer(wanted: ResponseFormat | None) -> str | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError("It goes with the type json_schema, and only with that.", "response_format.json_schema")
    if wanted.type == "text":
        return None
    if wanted.json_schema is None:
        return _json({"type": "object"})
    return _json(wanted.json_schema.schema_, is_lenient=wanted.json_schema.strict is False)


def _json(schema: dict[str, Any], is_lenient: bool = False) -> str:
    """A rule for JSON of this schema. If it is lenient, llguidance ignores keywords it lacks, such as uniqueItems."""
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': is_lenient}})}"


def _until(rules: list[str], name: str, mark: str, vocabulary: Vocabulary) -> str:
    """Add a rule for any text followed by the marker, and return its name."""
    laziness = "[lazy]" if vocabulary.token_of(mark) is None else ""
    rules.append(f"{name}{laziness}: TEXT {vocabulary.in_lark(mark)}")
    return name


def _reasoning(rules: list[str], prompt: RenderedChat, vocabulary: Vocabulary) -> str:
    is_open = prompt.chat.reply.opens_reasoning
    if not (is_open or prompt.chat.may_reason):
        return ""
    reasoning = f"{_until(rules, 'reasoning', END_THINK, vocabulary)} GAP?"
    return f"{reasoning} " if is_open else f"({vocabulary.in_lark(THINK)} {reasoning})? "


def _marked_calls(rules: list[str], several: bool, allows_text: bool, vocabulary: Vocabulary) -> list[str]:
    rules.append(f'rest: "\\n" call "\\n" {vocabulary.in_lark(END_CALL)}')
    first, text = vocabulary.in_lark(CALL), "TEXT"
    if allows_text and vocabulary.token_of(CALL) is None:
        first = _until(rules, "opening", CALL, vocabulary)
    elif allows_text:  # the text may not spell the marker out, which would begin an unconstrained call
        rules.append(f"PLAIN_TEXT: TEXT & ~(TEXT {json.dumps(CALL)} TEXT)")
        first, text = f"PLAIN_TEXT {first}", "PLAIN_TEXT"
    calls = f'{first} rest ("\\n" {vocabulary.in_lark(CALL)} rest)*' if several else f"{first} rest"
    return [calls, text] if allows_text else [calls]


def _bare_calls(rules: list[str], several: bool, allows_text: bool, vocabulary: Vocabulary) -> list[str]:
    tag = "" if vocabulary.token_of(PYTHON_TAG) is None else f"{vocabulary.in_lark(PYTHON_TAG)}? "
    calls = f'{tag}call ("; " call)*' if several else f"{tag}call"
    return [calls, r"/\s*[^{\s](?s:.*)/"] if allows_text else [calls]
