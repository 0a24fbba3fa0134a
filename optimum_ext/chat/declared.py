"""The forms that a tokenizer declares in its `response_template`, which transformers reads with regular expressions."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .forms import NAME, CallForm, Pairs, ReplyForm
from .marks import ID

_GROUP = re.compile(r"\(\?P<(\w+)>(?:\\.|\[(?:\\.|[^\]])*\]|[^()])*\)")
_SPACE = re.compile(r"(\\s|\\n)[*+?]|\\n")
_OPERATOR = re.compile(r"[.^$*+?()\[\]{}|]|\\\w")
_PLACES = {"name": NAME, "key": "\ue003", "value": "\ue004"}
_UNREADABLE = AttributeError, LookupError, StopIteration, TypeError, ValueError


def with_declared(form: ReplyForm, response_template: Any) -> ReplyForm:
    """Put a response template's marks in place of those that were rendered. A field that is beyond us changes nothing.

    A call's form that agrees with the rendered one gives way to it, since only that has the exact white space.
    """
    with suppress(*_UNREADABLE):
        fields = response_template["fields"]
        field = next(fields[key] for key in ("reasoning_content", "reasoning", "thinking") if key in fields)
        opening, closing = _anchor(field, "open").strip(), _anchor(field, "close").strip()
        if opening and closing and not (opening == form.reasoning[0] and form.reasoning[1].startswith(closing)):
            form = form._replace(reasoning=(opening, closing))
    with suppress(*_UNREADABLE):
        call = _call_form(response_template["fields"]["tool_calls"])
        if _essence(call) not in map(_essence, form.calls):
            form = form._replace(calls=(call, *form.calls))
    return form


def _call_form(field: Mapping[str, Any]) -> CallForm:
    opening, has_name, after_name = _anchor(field, "open").lstrip().partition(_PLACES["name"])
    closing, content, options = _anchor(field, "close"), field.get("content"), field.get("content_args", {})
    form = CallForm(opening, closing + opening if field.get("repeats") else "", closing, after_name=after_name)
    if content == "python-call-list":
        return CallForm(f"{opening}[", ", ", f"]{closing}", "python")
    if content == "json" and has_name:
        return form._replace(syntax="json", quote=next(iter(options.get("string_delims") or [[""]]))[0])
    if content == "json":
        function = field.get("transform", {}).get("function")
        paths = [function[key] for key in form.keys] if isinstance(function, dict) else form.keys
        name, arguments = (path.strip("{}").rpartition(".")[2] for path in paths)
        form = form._replace(keys=(name, arguments))
        return CallForm(f"{opening}[", ", ", f"]{closing}", keys=form.keys) if field.get("transform_each") else form
    if content == "xml-inline" and has_name:
        before_key, rest = _spelt(options["tag_pattern"]).split(_PLACES["key"])
        before_value, after_value = rest.split(_PLACES["value"])
        return form._replace(syntax="pairs", pairs=Pairs(before_key, before_value, before_value, after_value))
    raise ValueError(f"no form of ours is {content}")


def _anchor(field: Mapping[str, Any], side: str) -> str:
    literal = field.get(side)
    return literal[0] if isinstance(literal, list) else literal or _spelt(field.get(f"{side}_pattern", ""))


def _spelt(pattern: str) -> str:
    """The text that a pattern matches, with a character in the place of each named group."""
    text = _SPACE.sub("\n", _GROUP.sub(lambda group: _PLACES.get(group[1], ID), pattern))
    if _OPERATOR.search(re.sub(r"\\\W", "", text)):
        raise ValueError("the pattern matches more than one text")
    return re.sub(r"\\(.)", r"\1", text)


def _essence(form: CallForm) -> list[str]:
    marks = (form.syntax, form.opening, form.quote, form.pairs.before_key, form.pairs.after_value, *form.keys)
    return ["".join(mark.split()) for mark in marks]
