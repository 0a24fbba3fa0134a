"""A batch job's input: reading JSON Lines, a JSON array, a table or a prompt a line, and turning rows into requests."""

import csv
import difflib
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from .._files import is_plain_text, read_text
from .._progress import logger
from ..configs.validated import suggest
from ..engine.sampling_params import FOREIGN_OPTIONS, SamplingParams, is_idle
from ..engine.text import is_messages, is_token_ids
from ..errors import InputError

_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}
OPTIONS = {"parameters", *SamplingParams.model_fields, *_ALIASES}
_KNOWN_KEYS = {"id", "prompt", "messages", *OPTIONS}
_NOT_TYPOS = ("speed", "top", "n_tokens", "in_tokens")  # ordinary column names that resemble an option's
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_DEPTH = 100

_OTHER_FORMATS = {
    **dict.fromkeys((".xls", ".xlsx", ".xlsm", ".xlsb", ".ods", ".numbers"), "a spreadsheet's workbook"),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "a binary table"),
    **dict.fromkeys((".doc", ".docx", ".odt", ".pdf", ".rtf"), "a formatted document"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip"), "compressed"),
}
_SAVE_AS = "Save it in UTF-8, as JSON Lines, as CSV with a prompt column, or as text with a prompt a line."
_OPENS_ARRAY = re.compile(r'\s*\[\s*([{"].*[,\]]\s*)?')
_OPENS_OBJECT = re.compile(r'\s*\{\s*(".*[,\[{]\s*)?')
_INSIDE_OBJECT = re.compile(r'\s*"[^"]*"\s*:|\s+[{"]')
_NEXT_ELEMENT = re.compile(r"[^\s,\]]")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a byte that isn't UTF-8
_COLUMN_NAME = re.compile(r"[\w ()#./-]{0,40}")
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a single column, in which a comma can only be part of the text


class Row(NamedTuple):
    line: int
    value: dict[str, Any]
    problem: str | None = None  # why it couldn't be read

    def request(self, defaults: SamplingParams, as_chat: bool) -> tuple[Any, SamplingParams]:
        """The row's prompt and sampling parameters. Raises InputError for a bad row."""
        if self.problem:
            raise InputError(self.problem)
        values = {name: value for name, value in self.value.items() if value is not None and name != "id"}
        prompt, messages = values.pop("prompt", None), values.pop("messages", None)
        if (prompt is None) == (messages is None):
            hints = "".join(suggest(name, ("prompt", "messages")) for name in values)
            raise InputError(f"A row needs either a prompt or messages.{hints}")
        if messages is not None and not (messages and is_messages(messages)):
            raise InputError("messages must be a list of objects, each with a role and its content.")
        for message in messages or ():
            if (role := message.get("role")) not in _ROLES:
                raise InputError(f"A message's role is one of {', '.join(_ROLES)}, not {role!r:.40}.")
        if prompt is not None and not (isinstance(prompt, str) or (is_token_ids(prompt) and not as_chat)):
            raise InputError(f"prompt must be text{'' if as_chat else ' or a list of token ids'}.")
        if not isinstance(parameters := values.pop("parameters", {}), dict):
            raise InputError("parameters must be an object.")
        for name in sorted(values.keys() - OPTIONS):
            _check_extra_key(name, values.pop(name))
        options: dict[str, Any] = {}
        for name, value in (*values.items(), *parameters.items()):
            if value is not None and options.setdefault(_ALIASES.get(name, name), value) != value:
                raise InputError(f"{name} is given twice, with different values.")
        params = SamplingParams(**(defaults.model_dump(exclude_unset=True) | options))
        return messages or ([{"role": "user", "content": prompt}] if as_chat and prompt else prompt), params


def _check_extra_key(name: str, value: Any) -> None:
    """Refuse an unknown key whose author must have expected it to change the answer."""
    if name in FOREIGN_OPTIONS:
        if not is_idle(value, FOREIGN_OPTIONS[name]):
            raise InputError(
                f"{name} is an option of generation that a row doesn't support. Remove it, or if it is your own data, "
                "rename it."
            )
    elif name not in _NOT_TYPOS and (meant := _nearest_option(name)):
        raise InputError(f"A row has no option {name!r}. Did you mean {meant!r}? If it is your own data, rename it.")


@lru_cache(maxsize=1024)  # every row of a file has much the same keys
def _nearest_option(name: str) -> str | None:
    if (key := _known_key(name)) in OPTIONS:
        return key
    return next(iter(difflib.get_close_matches(name.lower(), sorted(OPTIONS), n=1, cutoff=0.85)), None)


def _known_key(name: str) -> str | None:
    """The known key that differs from `name` at most in case and punctuation, as `Max tokens` and `topP` do."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return next((key for key in _KNOWN_KEYS if key.replace("_", "") == letters), None)


def read_rows(path: Path) -> list[Row]:
    if kind := _OTHER_FORMATS.get(path.suffix.lower()):
        raise InputError(f"The input {path} is {kind} ({path.suffix}), which isn't read. {_SAVE_AS}")
    text = read_text(path, "The input", strict=False)
    if not is_plain_text(text):
        raise InputError(f"The input {path} is a binary file or a formatted document, not plain text. {_SAVE_AS}")
    format_name, rows = _parse(text, path)
    if not rows:
        raise InputError(f"The input {path} has no rows.")
    logger.info("%s has %d rows, read as %s.", path, len(rows), format_name)
    if extra := list(dict.fromkeys(name for row in rows for name in row.value if name not in _KNOWN_KEYS)):
        logger.info("These keys are passed through to the results: %.200s", repr(extra)[1:-1])
    return rows


def _parse(text: str, path: Path) -> tuple[str, list[Row]]:
    """The format's name, and the rows. The suffix decides only for content that could be a prompt a line."""
    unmarked = (line.removeprefix("\ufeff") for line in text.split("\n"))  # concatenated files have a BOM each
    numbered = [(number, line) for number, line in enumerate(unmarked, 1) if line.strip()]
    lines, suffix = [line for _, line in numbered], path.suffix.lower()
    if not lines:
        return "nothing", []
    is_named_json = suffix in (".json", ".jsonl", ".ndjson")
    if suffix in (".csv", ".tsv") or (_looks_like_table(lines[:2]) and not is_named_json):
        return "a table", list(_table_rows(text, path))
    try:
        document, error = json.loads(text), None
    except (ValueError, RecursionError) as cause:
        document, error = None, cause
    if isinstance(document, list):
        return "a JSON array", list(_array_rows(text))
    if isinstance(document, dict):
        return "one JSON object", [_row(numbered[0][0], document)]
    opening = lines[: 3 if suffix == ".json" else 1]
    if suffix not in (".jsonl", ".ndjson") and any(map(_OPENS_ARRAY.fullmatch, opening)):
        raise InputError(f"The input {path} looks like a JSON array, but isn't one: {error}.")
    for (number, line), (_, following) in itertools.pairwise(numbered):
        if _OPENS_OBJECT.fullmatch(line) and _INSIDE_OBJECT.match(following):
            raise InputError(
                f"The input {path} has a pretty-printed JSON object at line {number}, but isn't one JSON value "
                f"({error}). Put several objects in an array, or each on one line, as `jq -c .` does."
            )
    objects = sum(bool(re.match(r'\s*\{\s*"', line)) for line in lines)
    strings = sum(line.lstrip().startswith('"') for line in lines)
    if is_named_json or (objects and 2 * (objects + strings) > len(lines)):
        return "JSON Lines", [_json_row(number, line) for number, line in numbered]
    return "a prompt a line", [_row(number, line) for number, line in numbered]


def _row(line: int, value: Any) -> Row:
    """A row from any format's value. One that a result couldn't repeat as JSON is a bad row."""
    if _is_deeper_than(value, _MAX_DEPTH):
        return Row(line, {}, f"It is nested more than {_MAX_DEPTH} deep.")
    if not isinstance(value, str | dict):
        return Row(line, {}, f"A row is an object or a string, not {json.dumps(value):.40}.")
    if isinstance(value, dict):  # Python writes a missing number as NaN, which becomes null in the user's data
        data = json.dumps({name: item for name, item in value.items() if name not in _KNOWN_KEYS})
        value = value | json.loads(data, parse_constant=lambda _: None)
    try:
        serialized = json.dumps(value, allow_nan=False, ensure_ascii=False)
    except ValueError:
        return Row(line, {}, "It holds NaN or an infinity, which JSON doesn't have.")
    if _UNDECODED_BYTE.search(serialized):
        return Row(line, {}, "It is not valid UTF-8. Save the file as UTF-8, which a spreadsheet calls CSV UTF-8.")
    return Row(line, {"prompt": value} if isinstance(value, str) else value)


def _is_deeper_than(value: Any, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth == 0 or any(_is_deeper_than(item, depth - 1) for item in items)


def _json_row(number: int, line: str) -> Row:
    try:
        return _row(number, json.loads(line))
    except (ValueError, RecursionError) as cause:
        where = f"{cause.msg} at column {cause.colno}" if isinstance(cause, json.JSONDecodeError) else cause
        return Row(number, {}, f"It is not valid JSON: {where}.")


def _array_rows(text: str) -> Iterator[Row]:
    """Decode a valid JSON array an element at a time, since json.loads gives no line numbers."""
    line, start, end = 1, 0, text.index("[") + 1
    while element := _NEXT_ELEMENT.search(text, end):
        line += text.count("\n", start, element.start())
        start = element.start()
        value, end = json.JSONDecoder().raw_decode(text, start)
        yield _row(line, value)


def _looks_like_table(lines: list[str]) -> bool:
    """Whether two lines are plainly a header with a prompt column and a row, as in the .txt that Excel saves."""
    for delimiter in _DELIMITERS:
        names = lines[0].lower().replace('"', "").split(delimiter)
        has_row = lines[-1].count(delimiter) >= len(names) - 1 or '"' in lines[-1]
        if "prompt" in names and all(map(_COLUMN_NAME.fullmatch, names)) and has_row:
            return True
    return False


def _table_rows(text: str, path: Path) -> Iterator[Row]:
    records = _csv_records(re.sub(r"\Asep=.\n", "\n", text), path)  # Excel's hint is no row, but counts as a line
    _, header = next(records)
    names = [_known_key(cell) or cell.strip() for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"The input {path} has two columns named {repeated[0]!r}. Rename one.")
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            problem = f"It has {len(cells)} cells, but the header has {len(names)}."
            yield Row(line, {}, f"{problem} Put double quotes around a cell that holds the delimiter.")
        else:
            yield _row(line, _cell_values(names, cells))


def _csv_records(text: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each record that isn't empty."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader, line = csv.reader(io.StringIO(text), **_csv_dialect(text, path)), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as cause:
        raise InputError(
            f"The input {path} has a quote that doesn't close its cell, in the row at line {line}. A cell that begins "
            'with " must end with one, and have each one inside it doubled.'
        ) from cause


def _csv_dialect(text: str, path: Path) -> dict[str, Any]:
    """The csv module's options under which the header has a prompt or messages column."""
    header = next((line for line in text.split("\n") if line.strip(f'{_DELIMITERS} "')), "")
    for delimiter in (_NO_DELIMITER, *_DELIMITERS):
        cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        if any(cell.strip().lower() in ("prompt", "messages") for cell in cells):
            break
    else:
        raise InputError(
            f"The input {path} has no prompt column: its first row is {header!r:.200}. That row must name the columns, "
            "and one of them must be prompt."
        )
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header, "strict": True}
    if delimiter in ("\t", _NO_DELIMITER):  # many programs write these unquoted, which text after a closing quote shows
        try:
            list(csv.reader(io.StringIO(text), **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _cell_values(names: list[str], cells: list[str]) -> dict[str, Any]:
    """A record's values by column. An empty cell leaves an option unset, and an unnamed column gets its number."""
    values: dict[str, Any] = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if cell or (name and name not in _KNOWN_KEYS):
            values[name or f"column {number}"] = cell
        if (name == "messages" or name in OPTIONS) and cell.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):  # what isn't JSON stays text, for its field to read
                values[name] = json.loads(cell)
    return values
