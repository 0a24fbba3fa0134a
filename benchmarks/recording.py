"""The latest results, as CSV files from which `make docs` makes the tables of docs/performance.md."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path

from benchmarks.cpu import cpu_field, cpu_model

FOLDER = Path(__file__).with_name("recorded")
VARIABLE = "RECORD_BENCHMARKS"

_CPUS = {("6", "167"): "Xeon", ("25", "1"): "Zen 3", ("25", "17"): "Zen 4", ("26", "2"): "Zen 5"}


def cpu_name() -> str:
    return _CPUS.get((str(cpu_field("cpu family")), str(cpu_field("model"))), cpu_model())


def marked(figure: str, is_met: bool | None) -> str:
    """A figure that misses its target is bold."""
    return f"**{figure}**" if is_met is not None and not is_met else figure


def read_rows(table: str) -> list[dict[str, str]]:
    with (FOLDER / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def record(table: str, key: Mapping[str, str], figures: Mapping[str, str]) -> None:
    """Add a row to a table, in place of any with the same key. This does nothing unless VARIABLE is set."""
    if not os.environ.get(VARIABLE):
        return
    path, new = FOLDER / f"{table}.csv", {**key, **figures}
    rows = [new if key.items() <= row.items() else row for row in (read_rows(table) if path.exists() else ())]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(new), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows if new in rows else [*rows, new])


def as_table(table: str) -> str:
    rows = read_rows(table)
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
