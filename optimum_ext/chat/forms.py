"""Descriptions of how a model writes its reasoning and its tool calls. One serves both the parser and the grammar."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .marks import first_atom

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
PYTHON_TAG = "<|python_tag|>"
NAME, ARGUMENTS = "\ue001", "\ue002"  # their places in a layout

# A call is an "object" in JSON that holds its name and arguments, or else a name and then its arguments: as "json",
# as a "python" call has them, or as "pairs".
Syntax = Literal["object", "json", "python", "pairs"]


class Pairs(NamedTuple):
    """Arguments with marks around each key and value, as in <parameter=city>Oslo</parameter>. Strings are bare."""

    before_key: str = ""
    before_string: str = ""
    before_other: str = ""  # before a value that isn't a string
    after_value: str = ""
    separator: str = ""


class CallForm(NamedTuple):
    """Tool calls, as `opening` call (`between` call)* `closing`. With no `between`, a turn has one call."""

    opening: str
    between: str
    closing: str
    syntax: Syntax = "object"
    keys: tuple[str, str] = ("name", "arguments")  # in an object
    layout: str = ""  # of an object, with NAME and ARGUMENTS in it, if that has more than these two keys in this order
    after_name: str = ""  # and before the arguments, in the other syntaxes
    quote: str = ""  # in JSON that has this around its strings, nothing is escaped and keys are bare
    pairs: Pairs = Pairs()

    @property
    def is_marked(self) -> bool:
        """Whether calls open with a tag. Any other opening could be ordinary text, so it counts only at the start."""
        return re.match(r"\W*<|\[[A-Z_]", self.opening.lstrip()) is not None

    @property
    def object_layout(self) -> str:
        return self.layout or f'{{{_dumps(self.keys[0])}: "{NAME}", {_dumps(self.keys[1])}: {ARGUMENTS}}}'

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Write calls, each a name and its arguments, for a template that doesn't write them."""
        return (
            self.opening
            + self.between.join(self._one(call["name"], call["arguments"]) for call in calls)
            + self.closing
        )

    def _one(self, name: str, arguments: Any) -> str:
        if self.syntax == "object":
            return _dumps(dict(zip(self.keys, (name, arguments), strict=True)))
        if self.syntax == "json":
            return name + self.after_name + _dumps(arguments)
        if self.syntax == "python":
            return f"{name}({', '.join(f'{key}={_dumps(value)}' for key, value in arguments.items())})"
        before_key, before_string, before_other, after_value, separator = self.pairs
        values = (
            (key, before_string + each if isinstance(each, str) else before_other + _dumps(each))
            for key, each in arguments.items()
        )
        return name + self.after_name + separator.join(before_key + key + value + after_value for key, value in values)


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = CallForm(f"{CALL}\n", f"\n{END_CALL}\n{CALL}\n", f"\n{END_CALL}")
# Models fall back on these whatever their template writes, so they are always read, unless a grammar is in force.
COMMON_CALLS = (
    HERMES,
    CallForm("<function=", "</function><function=", "</function>", "json", after_name=">"),
    CallForm("", "; ", "", keys=("name", "parameters")),
)


class ReplyForm(NamedTuple):
    reasoning: tuple[str, str] = (THINK, END_THINK)
    content_opening: str = ""  # if there is one, a reply is a series of parts, each of which ends as reasoning does
    asides: tuple[str, ...] = (PYTHON_TAG,)  # other marks that content or a call may come after
    calls: tuple[CallForm, ...] = COMMON_CALLS

    @property
    def marks(self) -> list[str]:
        of_calls = ((*call[:3], call.after_name, call.quote, *call.pairs) for call in self.calls)
        return [*self.reasoning, self.content_opening, *self.asides, *(mark for each in of_calls for mark in each)]

    def with_fallbacks(self) -> "ReplyForm":
        """Add the forms that a model falls into without a grammar: pairs with no outer tag, and the common ones."""
        inner = (
            call._replace(opening=call.opening.lstrip().removeprefix(first_atom(call.opening)))
            for call in self.calls
            if call.syntax == "pairs"
        )
        return self._replace(calls=(*self.calls, *(call for call in inner if call.is_marked), *COMMON_CALLS))
