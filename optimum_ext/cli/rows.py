"""Reading a batch job's input: JSON Lines, a JSON array, or a prompt a line."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._files import read_text
from ..configs.validated import suggest
from ..engine.sampling_params import SamplingParams
from ..engine.text import is_messages, is_token_ids
from ..errors import InputError

_ALIASES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_OWN = ("id", "prompt", "messages")
_SPACE = re.compile(r"\s*")


class Row(NamedTuple):
    line: int
    value: dict[str, Any]
    problem: str | None = None  # why it couldn't be read

    @property
    def echo(self) -> dict[str, Any]:
        """What its result repeats."""
        return {name: self.value[name] for name in _OWN if name in self.value}

    def request(self, defaults: SamplingParams, as_chat: bool) -> tuple[Any, SamplingParams]:
        if self.problem:
            raise InputError(self.problem)
        values = {name: own for name, own in self.value.items() if own is not None and name != "id"}
        prompt, messages, inner = values.pop("prompt", None), values.pop("messages", None), values.pop("parameters", {})
        if (prompt is None) == (messages is None):
            near = "".join(filter(None, (suggest(name, ("prompt", "messages")) for name in values)))
            raise InputError(f"A row needs either a prompt or messages.{near}")
        if messages is not None and not (messages and is_messages(messages) and all(map(_is_message, messages))):
            raise InputError("messages must be a list of objects, each with a role and its content as text.")
        if prompt is not None and not (isinstance(prompt, str) or (is_token_ids(prompt) and not as_chat)):
            raise InputError(f"prompt must be text{'' if as_chat else ' or a list of token ids'}.")
        if not isinstance(inner, dict):
            raise InputError("parameters must be an object.")
        own: dict[str, Any] = {}
        for name, value in (*values.items(), *inner.items()):
            if own.setdefault(_ALIASES.get(name, name), value) != value:
                raise InputError(f"{name} is given twice, with different values.")
        params = SamplingParams(**(defaults.model_dump(exclude_unset=True) | own))
        return messages or ([{"role": "user", "content": prompt}] if as_chat and prompt else prompt), params


def _is_message(message: dict[str, Any]) -> bool:
    return isinstance(message.get("role"), str) and isinstance(message.get("content"), str)


def read_rows(path: Path) -> list[Row]:
    """The content says which form it is. The name decides only what would otherwise be a prompt a line."""
    text = read_text(path, "The input", strict=False)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"The input {path} has no rows.")
    is_named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if text.lstrip().startswith("["):
        try:
            json.loads(text)
            return list(_elements(text))
        except (ValueError, RecursionError) as cause:
            if path.suffix.lower() == ".json" or re.match(r"\s*\[\s*\{", text):
                raise InputError(f"The input {path} begins as a JSON array, but isn't one: {cause}.") from cause
    with suppress(ValueError, RecursionError):
        if len(lines) > 1 and isinstance(whole := json.loads(text), dict):  # one object, over several lines
            return [_row(lines[0][0], whole)]
    if is_named_json or any(re.match(r'\s*\{.*"(prompt|messages)"\s*:', line) for _, line in lines):
        return [_parsed(number, line) for number, line in lines]
    return [Row(number, {"prompt": line}) for number, line in lines]


def _elements(text: str) -> Iterator[Row]:
    """Of a valid array."""
    at, line, counted = text.index("[") + 1, 1, 0
    while text[at := _past_space(text, at)] != "]":
        line, counted = line + text.count("\n", counted, at), at
        value, at = json.JSONDecoder().raw_decode(text, at)
        yield _row(line, value)
        at = _past_space(text, at)
        at += text[at] == ","


def _past_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _parsed(number: int, line: str) -> Row:
    try:
        return _row(number, json.loads(line.removeprefix("\ufeff")))  # files that were joined have one each
    except (ValueError, RecursionError) as cause:
        where = f"{cause.msg} at column {cause.colno}" if isinstance(cause, json.JSONDecodeError) else cause
        return Row(number, {}, f"It is not valid JSON: {where}.")


def _row(line: int, value: Any) -> Row:
    if not isinstance(value, str | dict):
        return Row(line, {}, f"A row is an object or a string, not {json.dumps(value):.40}.")
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return Row(line, {}, "It holds NaN or an infinity, which JSON doesn't have.")
    return Row(line, {"prompt": value} if isinstance(value, str) else value)
