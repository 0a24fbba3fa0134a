"""A batch job's output: a line for each row, in the input's order. It is also the record from which a job resumes."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .._files import check_writable, decode, replace_file, writing
from ..errors import DestinationError
from .rows import Row

# The keys that tell our lines from anyone else's, with their types.
_ANSWER: dict[str, type] = {"finish_reason": str, "token_ids": list, "prompt_tokens": int, "fingerprint": str}
_FAILURE: dict[str, type] = {"finish_reason": str, "text": type(None), "error": str, "line": int}
_SETTLING_SECONDS = 30.0  # between rewritings of the file, while rows in the midst of it run again


class Results:
    """A row that has an error there is run again, so a mended input completes its output."""

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self._path, self._rows = path, rows
        self._kept, self._is_clean = self._read()
        self.to_do = [index for index in range(len(rows)) if index >= len(self._kept) or "error" in self._kept[index]]
        self._written, self._waiting = 0, dict[int, dict[str, Any]]()
        self._settled = time.monotonic()

    @property
    def unwritten(self) -> int:
        return len(self._waiting)

    def check_kept(self, difference: Callable[[int, dict[str, Any]], str | None]) -> None:
        """Refuse to go on if `difference` gives a reason why this run would answer a row otherwise."""
        for index, kept in enumerate(self._kept):
            if "error" not in kept and (why := difference(index, kept)):
                raise self._foreign(f"row {index + 1} {why}")

    def put(self, index: int, result: dict[str, Any]) -> None:
        """It is written once all before it have been."""
        self._waiting[index] = {"index": index, **self._rows[index].echo, **result}
        ready = []
        while self._written < len(self.to_do) and (index := self.to_do[self._written]) in self._waiting:
            self._written += 1
            if index < len(self._kept):
                self._kept[index], self._is_clean = self._waiting.pop(index), False
            else:
                ready.append(self._waiting.pop(index))
        if ready or time.monotonic() > self._settled + _SETTLING_SECONDS:
            self.settle()
        if ready:
            with writing(self._path), self._path.open("ab") as file:
                file.write(_lines(ready))
                file.flush()
                os.fsync(file.fileno())

    def settle(self) -> None:
        """Write what has changed among the lines that were there."""
        if not self._is_clean:
            replace_file(self._path, _lines(self._kept))
            self._is_clean, self._settled = True, time.monotonic()

    def _read(self) -> tuple[list[dict[str, Any]], bool]:
        """And whether the file is just as we would write those lines."""
        with writing(self._path):
            data = self._path.read_bytes() if self._path.exists() else b""
        whole, _, tail = data.rpartition(b"\n")
        dirty = json.detect_encoding(data).startswith("utf-8") and self._is_torn(tail, whole)
        try:
            text = decode(whole + b"\n" if dirty else data)
            kept = [json.loads(line) for line in text.split("\n") if line.strip()]
        except (ValueError, RecursionError) as cause:
            raise self._foreign("it isn't JSON Lines") from cause
        if len(kept) > len(self._rows):
            raise self._foreign(f"it has {len(kept)} rows, and the input {len(self._rows)}")
        for index, (own, row) in enumerate(zip(kept, self._rows, strict=False)):
            if not _is_result(own, index) or ("error" not in own and not _has_all(own, row.echo)):
                raise self._foreign(f"row {index + 1} doesn't answer line {row.line} of the input")
        return kept, _lines(kept) == data

    def _is_torn(self, tail: bytes, whole: bytes) -> bool:
        """Whether the bytes after the whole lines are the next row's result, cut short by a kill or a crash."""
        written = tail.rstrip(b"\0")  # a crash can leave zeros where the data was to go
        index = sum(bool(line.strip()) for line in whole.split(b"\n"))
        if index >= len(self._rows) or not (written or index) or _is_json(written):
            return False
        beginning = _lines([{"index": index, **self._rows[index].echo, "text": None}]).removesuffix(b"null}\n")
        return beginning.startswith(written[: len(beginning)])

    def _foreign(self, why: str) -> DestinationError:
        return DestinationError(
            f"{self._path} exists, and isn't this job's output to go on with: {why}. Delete it or name another file."
        )


@contextmanager
def open_results(path: Path, rows: Sequence[Row]) -> Iterator[Results]:
    check_writable(path)
    path = Path(os.path.realpath(path))
    lock = FileLock(path.with_name(f".{path.name}.optimum-ext-lock"), timeout=0)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as cause:
            raise DestinationError(f"Another job is writing {path}. Wait for it, or name another file.") from cause
    try:
        yield Results(path, rows)
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _is_result(value: Any, index: int) -> bool:
    if not isinstance(value, dict) or value.get("index") != index:
        return False
    types = _FAILURE if "error" in value else _ANSWER
    return all(name in value and isinstance(value[name], kind) for name, kind in types.items())


def _has_all(result: dict[str, Any], echo: dict[str, Any]) -> bool:
    return all(name in result and result[name] == value for name, value in echo.items())


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True


def _lines(results: Sequence[dict[str, Any]]) -> bytes:
    """Characters that some readers take for a line's end are escaped, as is what isn't Unicode."""
    text = "".join(json.dumps(result, ensure_ascii=False) + "\n" for result in results)
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}).encode(errors="backslashreplace")
