"""Reading a batch job's input: JSON Lines, a JSON array, a table, or a prompt a line."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._files import read_text
from .._progress import logger
from ..configs.validated import suggest
from ..engine.sampling_params import SamplingParams
from ..engine.text import is_messages, is_token_ids
from ..errors import InputError
from . import tables
from .row_keys import ALIASES, KNOWN, OPTIONS, check_extra_key, echoed

_ROLES = ("system", "developer", "user", "assistant", "tool")
_DEEPEST = 100
_SPACE = re.compile(r"\s*")
_OTHER_FORMATS = {
    **dict.fromkeys((".xls", ".xlsx", ".xlsm", ".xlsb", ".ods", ".numbers"), "a spreadsheet's workbook"),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "a binary table"),
    **dict.fromkeys((".doc", ".docx", ".odt", ".pdf", ".rtf"), "a formatted document"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip"), "compressed"),
}
_SAVE_AS = "Save it in UTF-8, as JSON Lines, as CSV with a prompt column, or as text with a prompt a line."
_OPENS_OBJECT = re.compile(r'\s*\{\s*(".*[,\[{]\s*)?')
_INSIDE_OBJECT = re.compile(r'\s*"[^"]*"\s*:|\s+[{"]')
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as decoding leaves one that isn't UTF-8


class Row(NamedTuple):
    line: int
    value: dict[str, Any]
    problem: str | None = None  # why it couldn't be read

    @property
    def echo(self) -> dict[str, Any]:
        """What its result repeats."""
        return echoed(self.value)

    def request(self, defaults: SamplingParams, as_chat: bool) -> tuple[Any, SamplingParams]:
        if self.problem:
            raise InputError(self.problem)
        values = {name: own for name, own in self.value.items() if own is not None and name != "id"}
        prompt, messages, inner = values.pop("prompt", None), values.pop("messages", None), values.pop("parameters", {})
        if (prompt is None) == (messages is None):
            near = "".join(filter(None, (suggest(name, ("prompt", "messages")) for name in values)))
            raise InputError(f"A row needs either a prompt or messages.{near}")
        if messages is not None and not (messages and is_messages(messages)):
            raise InputError("messages must be a list of objects, each with a role and its content.")
        for message in messages or ():
            if (role := message.get("role")) not in _ROLES:
                raise InputError(f"A message's role is one of {', '.join(_ROLES)}, not {role!r:.40}.")
        if prompt is not None and not (isinstance(prompt, str) or (is_token_ids(prompt) and not as_chat)):
            raise InputError(f"prompt must be text{'' if as_chat else ' or a list of token ids'}.")
        if not isinstance(inner, dict):
            raise InputError("parameters must be an object.")
        for name in sorted(values.keys() - OPTIONS):
            check_extra_key(name, values.pop(name))
        own: dict[str, Any] = {}
        for name, value in (*values.items(), *inner.items()):
            if value is not None and own.setdefault(ALIASES.get(name, name), value) != value:
                raise InputError(f"{name} is given twice, with different values.")
        params = SamplingParams(**(defaults.model_dump(exclude_unset=True) | own))
        return messages or ([{"role": "user", "content": prompt}] if as_chat and prompt else prompt), params


def read_rows(path: Path) -> list[Row]:
    if kind := _OTHER_FORMATS.get(path.suffix.lower()):
        raise InputError(f"The input {path} is {kind} ({path.suffix}), which isn't read. {_SAVE_AS}")
    text = read_text(path, "The input", strict=False)
    if "\0" in text or text.startswith(("%PDF-", "{\\rtf")):
        raise InputError(f"The input {path} is a binary file or a formatted document, not plain text. {_SAVE_AS}")
    form, rows = _read(text, path)
    if not rows:
        raise InputError(f"The input {path} has no rows.")
    logger.info("%s has %d rows, read as %s.", path, len(rows), form)
    if extra := list(dict.fromkeys(name for row in rows for name in row.value if name not in KNOWN)):
        logger.info("These keys aren't options, and are passed through to the results: %.200s", repr(extra)[1:-1])
    return rows


def _read(text: str, path: Path) -> tuple[str, list[Row]]:
    """The content says which form it is. The name decides only what would otherwise be a prompt a line."""
    each = (line.removeprefix("\ufeff") for line in text.split("\n"))  # files that were joined have a mark each
    lines, suffix = [(number, line) for number, line in enumerate(each, 1) if line.strip()], path.suffix.lower()
    if not lines:
        return "nothing", []
    is_named_lines = suffix in (".jsonl", ".ndjson")
    is_named_json = is_named_lines or suffix == ".json"
    if suffix in tables.SUFFIXES or (tables.begins_as_table([line for _, line in lines[:2]]) and not is_named_json):
        return "a table", [_table_row(line, cells) for line, cells in tables.read_table(text, path)]
    try:
        whole, fault = json.loads(text), None
    except (ValueError, RecursionError) as cause:
        whole, fault = None, cause
    if isinstance(whole, list):
        return "a JSON array", list(_elements(text))
    if isinstance(whole, dict):
        return "one JSON object", [_row(lines[0][0], whole)]
    objects = sum(bool(re.match(r'\s*\{\s*"', line)) for _, line in lines)
    objects += sum(line.lstrip().startswith('"') for _, line in lines if objects)  # a row may be a string
    if not is_named_lines and any(
        re.fullmatch(r'\s*\[\s*([{"].*[,\]]\s*)?', line) for _, line in lines[: 1 + 2 * (suffix == ".json")]
    ):
        raise InputError(f"The input {path} looks like a JSON array, but isn't one: {fault}.")
    for (number, line), (_, following) in itertools.pairwise(lines):
        if _OPENS_OBJECT.fullmatch(line) and _INSIDE_OBJECT.match(following):
            raise InputError(
                f"The input {path} has a pretty-printed JSON object at line {number}, but isn't one JSON value "
                f"({fault}). Put several objects in an array, or each on one line, as `jq -c .` does."
            )
    if is_named_json or 2 * objects > len(lines):
        return "JSON Lines", [_parsed(number, line) for number, line in lines]
    return "a prompt a line", [_row(number, line) for number, line in lines]


def _table_row(line: int, cells: dict[str, Any] | InputError) -> Row:
    return Row(line, {}, str(cells)) if isinstance(cells, InputError) else _row(line, cells)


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
        return _row(number, json.loads(line))
    except (ValueError, RecursionError) as cause:
        where = f"{cause.msg} at column {cause.colno}" if isinstance(cause, json.JSONDecodeError) else cause
        return Row(number, {}, f"It is not valid JSON: {where}.")


def _is_shallow(value: Any, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and all(_is_shallow(own, depth - 1) for own in inner)


def _row(line: int, value: Any) -> Row:
    if not _is_shallow(value, _DEEPEST):
        return Row(line, {}, f"It is nested more than {_DEEPEST} deep.")
    if not isinstance(value, str | dict):
        return Row(line, {}, f"A row is an object or a string, not {json.dumps(value):.40}.")
    if isinstance(value, dict):  # Python writes a missing number as NaN, and the results must be JSON
        data = json.dumps({name: item for name, item in value.items() if name not in KNOWN})
        value = value | json.loads(data, parse_constant=lambda _: None)
    try:
        written = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except ValueError:
        return Row(line, {}, "It holds NaN or an infinity, which JSON doesn't have.")
    if _STRAY_BYTE.search(written):
        return Row(line, {}, "It is not valid UTF-8. Save the file as UTF-8, which a spreadsheet calls CSV UTF-8.")
    return Row(line, {"prompt": value} if isinstance(value, str) else value)
