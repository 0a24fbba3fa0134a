"""Reading a batch job's input from CSV or TSV, as spreadsheets save it."""

import csv
import io
import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from .row_keys import KNOWN, known_spelling

SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a single column, in which a comma can only be part of the text
_EXCELS_HINT = re.compile(r"sep=.\n")
_COLUMN_NAME = re.compile(r"[\w ()#./-]{0,40}")
_REQUEST_COLUMNS = {"prompt", "messages"}


def begins_as_table(lines: list[str]) -> bool:
    """Whether two lines are plainly a header with a prompt column and a row, as in the .txt that Excel saves."""
    for delimiter in _DELIMITERS:
        names = lines[0].lower().replace('"', "").split(delimiter)
        has_row = lines[-1].count(delimiter) >= len(names) - 1 or '"' in lines[-1]
        if "prompt" in names and all(map(_COLUMN_NAME.fullmatch, names)) and has_row:
            return True
    return False


def read_table(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any] | InputError]]:
    """Each row's first line, and its cells by column or what is wrong with them. Empty rows are passed over."""
    if _EXCELS_HINT.match(text):
        text = text[text.index("\n") :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    records = _records(text, _with_quoting(text, _dialect(text, path)), path)
    names = _column_names(next(records)[1], path)
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            problem = f"It has {len(cells)} cells, but the header has {len(names)}."
            yield line, InputError(f"{problem} Put double quotes around a cell that holds the delimiter.")
        else:
            yield line, _values(names, cells)


def _dialect(text: str, path: Path) -> dict[str, Any]:
    """The csv module's options under which the header has a prompt column."""
    header = next((line for line in text.split("\n") if line.strip(f'{_DELIMITERS} "')), "")
    for delimiter in (_NO_DELIMITER, *_DELIMITERS):
        cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        if _REQUEST_COLUMNS & {cell.strip().lower() for cell in cells}:
            return {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in header}
    raise InputError(
        f"The input {path} has no prompt column: its first row is {header!r:.200}. That row must name the columns, "
        "and one of them must be prompt."
    )


def _with_quoting(text: str, dialect: dict[str, Any]) -> dict[str, Any]:
    """Many programs write tabs, or one column, with no quoting. Text after a closing quote shows that."""
    if dialect["delimiter"] in ("\t", _NO_DELIMITER):
        try:
            deque(csv.reader(io.StringIO(text), strict=True, **dialect), 0)
        except csv.Error as error:
            if "expected after" in str(error):
                return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _records(text: str, dialect: dict[str, Any], path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), strict=True, **dialect), 1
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


def _column_names(header: list[str], path: Path) -> list[str]:
    names = [known_spelling(cell) or cell.strip() for cell in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"The input {path} has two columns named {repeated[0]!r}. Rename one.")
    return names


def _values(names: list[str], cells: list[str]) -> dict[str, Any]:
    """An option's empty cell leaves it unset. A column with no name is known by its number."""
    values: dict[str, Any] = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name in KNOWN and cell:
            values[name] = cell if name in ("id", "prompt") else _structured(cell)
        elif name not in KNOWN and (name or cell):
            values[name or f"column {number}"] = cell
    return values


def _structured(cell: str) -> Any:
    """Messages and lists are written in a cell as JSON. Any other value stays text, for its field to read."""
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
