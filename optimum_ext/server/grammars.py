"""What a request allows its reply to be, in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence
from typing import Any

from ..chat.replies import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK
from .bodies import Chat, Function, ResponseFormat
from .jobs import Grammar
from .refusals import Refusal
from .templates import Rendered
from .vocabulary import Vocabulary

# Given the freedom, a small model writes white space for ever. This also replaces options in the user's schema.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"additionalProperties": False}
_ANY_ARGUMENTS = {"type": "object"}
_TERMINALS = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,4}/"]


def completion_grammar(wanted: ResponseFormat | None) -> Grammar | None:
    return Grammar(f"start: {answer}", "response_format") if (answer := _answer(wanted)) else None


def chat_grammar(body: Chat, tools: Sequence[Function], prompt: Rendered, vocabulary: Vocabulary) -> Grammar | None:
    """`tools` are those that may be called. None if the model is free to write anything."""
    answer, is_forced = _answer(body.response_format), body.must_call
    is_bound = any(tool.strict for tool in tools) or (bool(tools) and not body.parallel_tool_calls)
    if not (answer or is_forced or is_bound):
        return None
    lark = _chat_lark(body, tools, prompt, vocabulary)
    unbound = [tool if tool.strict else tool.model_copy(update={"parameters": _ANY_ARGUMENTS}) for tool in tools]
    fallback = _chat_lark(body, unbound, prompt, vocabulary) if is_forced and unbound != tools else None
    return Grammar(lark, "response_format" if answer and not is_forced else "tools", fallback)


def _chat_lark(body: Chat, tools: Sequence[Function], prompt: Rendered, vocabulary: Vocabulary) -> str:
    answer, is_forced = _answer(body.response_format), body.must_call
    rules, ways = [*_TERMINALS, *[f"answer: {answer}"] * bool(answer)], ["answer"] * bool(answer and not is_forced)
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
        ways += calls(rules, several, not (is_forced or answer), vocabulary)
    rules.append("reply: " + " | ".join(ways))
    rules.append(f"start: {_thought(rules, prompt, vocabulary)}reply")
    return "\n".join(rules)


def _answer(wanted: ResponseFormat | None) -> str | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise Refusal("It goes with the type json_schema, and only with that.", "response_format.json_schema")
    if wanted.type == "text":
        return None
    if wanted.json_schema is None:
        return _json({"type": "object"})
    return _json(wanted.json_schema.schema_, is_lenient=wanted.json_schema.strict is False)


def _json(schema: dict[str, Any], is_lenient: bool = False) -> str:
    """If it is lenient, llguidance passes over the keywords that it lacks, such as uniqueItems."""
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': is_lenient}})}"


def _until(rules: list[str], name: str, mark: str, vocabulary: Vocabulary) -> str:
    """Any text, and then the mark."""
    laziness = "[lazy]" if vocabulary.token_of(mark) is None else ""
    rules.append(f"{name}{laziness}: TEXT {vocabulary.in_lark(mark)}")
    return name


def _thought(rules: list[str], prompt: Rendered, vocabulary: Vocabulary) -> str:
    is_open = prompt.chat.reply.opens_reasoning
    if not (is_open or prompt.chat.may_reason):
        return ""
    thought = f"{_until(rules, 'thought', END_THINK, vocabulary)} GAP?"
    return f"{thought} " if is_open else f"({vocabulary.in_lark(THINK)} {thought})? "


def _marked_calls(rules: list[str], several: bool, may_talk: bool, vocabulary: Vocabulary) -> list[str]:
    rules.append(f'rest: "\\n" call "\\n" {vocabulary.in_lark(END_CALL)}')
    first, talk = vocabulary.in_lark(CALL), "TEXT"
    if may_talk and vocabulary.token_of(CALL) is None:
        first = _until(rules, "opening", CALL, vocabulary)
    elif may_talk:  # which may not spell the mark out, and so begin a call that is free
        rules.append(f"TALK: TEXT & ~(TEXT {json.dumps(CALL)} TEXT)")
        first, talk = f"TALK {first}", "TALK"
    more = f' ("\\n" {vocabulary.in_lark(CALL)} rest)*' * several
    return [f"{first} rest{more}", *[talk] * may_talk]


def _bare_calls(rules: list[str], several: bool, may_talk: bool, vocabulary: Vocabulary) -> list[str]:
    tag = "" if vocabulary.token_of(PYTHON_TAG) is None else f"{vocabulary.in_lark(PYTHON_TAG)}? "
    more = ' ("; " call)*' * several
    return [f"{tag}call{more}", *[r"/\s*[^{\s](?s:.*)/"] * may_talk]
