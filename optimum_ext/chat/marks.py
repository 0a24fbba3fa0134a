"""Marks, such as <tool_call>, and a cursor that finds them in text which is still arriving."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # a function that yields whenever it must wait for more text
Emit = Callable[[str], object]

ID = "\ue000"  # in a mark, this stands for a call's id or number

_ATOM = re.compile(r"<[^<>\s=]*[>=]|\[/?[A-Z_]+\]|\w+|\s|\S")
_SPACE = r"\s{0,64}"  # bounded, so that the text held back for a mark is too
_ANY_ID = r"[\w.:-]{0,64}"


def atoms(mark: str) -> list[str]:
    """Split a mark into tags, words and single characters."""
    return _ATOM.findall(mark)


def first_atom(mark: str) -> str:
    return next(iter(atoms(mark.lstrip())), "")


def beginnings(mark: str) -> list[str]:
    """The mark cut off after each of its atoms."""
    parts = atoms(mark.strip())
    return ["".join(parts[:count]) for count, part in enumerate(parts, 1) if not part.isspace()]


def without_beginnings(text: str, marks: Sequence[str]) -> str:
    """The text less its longest tail that is the beginning of a mark, letter for letter."""
    end = len(text)
    for mark in marks:
        at = text.find(mark[0], max(0, len(text) - len(mark) + 1), end)
        while at >= 0 and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1, end)
        end = end if at < 0 else at
    return text[:end]


class Found(NamedTuple):
    mark: str
    start: int
    end: int
    is_whole: bool  # or else the text ends within the mark


class _Patterns:
    """Patterns for some marks. White space between a mark's atoms may vary, and the longest mark at a place wins."""

    def __init__(self, marks: tuple[str, ...], skips_space: bool) -> None:
        self._marks = sorted(filter(None, marks), key=len, reverse=True)
        space = _SPACE if skips_space else ""
        self._each = [re.compile(space + _pattern(mark, "{}", "{}")) for mark in self._marks]
        first, other = r"(?:{}|\Z)" if skips_space else "{}", r"(?:{}|\Z)"
        self._whole = re.compile("|".join(f"({each.pattern})" for each in self._each) or "(?!)")
        self._begun = re.compile("|".join(f"({space}{_pattern(mark, first, other)})" for mark in self._marks) or "(?!)")
        self._skips_space = skips_space

    def find(self, text: str, only_whole: bool = False) -> Found | None:
        pattern = self._whole if only_whole else self._begun
        if not (found := pattern.match(text) if self._skips_space else pattern.search(text)):
            return None
        index = (found.lastindex or 1) - 1
        whole = self._each[index].match(text, found.start())
        return Found(self._marks[index], *(whole or found).span(), whole is not None)


_patterns = lru_cache(256)(_Patterns)


def _pattern(mark: str, first: str, other: str) -> str:
    """A mark's pattern, with its first character and each other one put in these formats. Leading space is exact."""
    words = [atom for atom in atoms(mark) if not atom.isspace()] or [""]
    words[0] = mark[: len(mark) - len(mark.lstrip())] + words[0]
    spelt = [[_ANY_ID if each == ID else other.format(re.escape(each)) for each in word] for word in words]
    if words[0][0] != ID:
        spelt[0][0] = first.format(re.escape(words[0][0]))
    return _SPACE.join(map("".join, spelt))


class Cursor:
    """The unread end of a growing text. It keeps only what may yet be a mark, so each character costs the same."""

    def __init__(self) -> None:
        self.text = ""
        self.is_final = False
        self.is_cut = False  # the text ends at a limit, and not where the model did
        self._taken: list[str] = []

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        self._taken.append(taken)
        return taken

    def drain(self) -> str:
        """All that has been taken since the last call."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def peek(self, length: int = 1) -> Reading[str]:
        """The next characters. There are fewer only where the text ends."""
        while len(self.text) < length and not self.is_final:
            yield
        return self.text[:length]

    def take_exactly(self, literal: str) -> Reading[bool]:
        while literal.startswith(self.text) and literal != self.text and not self.is_final:
            yield
        return self.text.startswith(literal) and self.take(len(literal)) == literal

    def take_run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take what a pattern of bounded length matches here, once more text can't lengthen that."""
        while (found := pattern.match(self.text)) and found.end() == len(self.text) and not self.is_final:
            yield
        return self.take(found.end()) if found else ""

    def sees(self, marks: Sequence[str]) -> Reading[Found | None]:
        """The mark that comes next, after any white space. It isn't whole if the text has ended within it."""
        patterns = _patterns(tuple(map(str.lstrip, marks)), True)
        while (found := patterns.find(self.text)) and not found.is_whole and not self.is_final:
            yield
        return found

    def take_mark(self, marks: Sequence[str]) -> Reading[str | None]:
        """Take the mark that comes next, or as much of it as the text has. Returns it if it is whole."""
        if found := (yield from self.sees(marks)):
            self.take(found.end)
        return found.mark if found and found.is_whole else None

    def up_to(self, marks: Sequence[str], emit: Emit) -> Reading[Found | None]:
        """Take the text before the next mark, and emit it as it comes. The mark is then at the start of `text`."""
        patterns = _patterns(tuple(marks), False)
        while True:
            found = patterns.find(self.text)
            if found and not found.is_whole and self.is_final:
                found = patterns.find(self.text, only_whole=True) or found
            emit(self.take(found.start if found else len(self.text)))
            if self.is_final or (found and found.is_whole):
                return found and found._replace(start=0, end=found.end - found.start)
            yield

    def past(self, marks: Sequence[str], emit: Emit) -> Reading[str | None]:
        """As `up_to`, and take the mark too. Returns it if it is whole."""
        if found := (yield from self.up_to(marks, emit)):
            self.take(found.end)
        return found.mark if found and found.is_whole else None
