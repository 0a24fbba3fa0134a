"""Building a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .marks import ID

TEXT = "TEXT"  # any text without a special token

# Given the freedom, a small model writes white space for ever. This also replaces options in the user's schema.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 32 << 20


def json_rule(schema: Mapping[str, Any], is_lenient: bool = False) -> str:
    """A rule for JSON of this schema. If it is lenient, llguidance ignores keywords it lacks, such as uniqueItems."""
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT | {'lenient': is_lenient}})}"


def regex(pattern: str) -> str:
    """A regular expression as a terminal."""
    escaped = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern, flags=re.S)
    return f"/{escaped}/"


class Lark:
    """Rules, as they are added. `special` has the ids of the tokens that no text in a grammar matches."""

    def __init__(self, special: Mapping[str, int], marks: list[str]) -> None:
        self._special = {token: id_ for token, id_ in special.items() if any(token in mark for mark in marks)}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted([*self._special, ID], key=len)[::-1]))})")
        self._rules, self._names, self._size = [f"{TEXT}: /(?s:.*)/"], 0, 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def rule(self, body: str, name: str = "", is_lazy: bool = False) -> str:
        """Add a rule, and return its name."""
        name, self._size = name or self.name(), self._size + len(body)
        if self._size > _MOST_CHARACTERS:
            raise ValueError(f"its grammar has over {_MOST_CHARACTERS:,} characters")
        self._rules.append(f"{name}{'[lazy]' * is_lazy}: {body}")
        return name

    def is_special(self, token: str) -> bool:
        return token in self._special

    def literal(self, *marks: str, text: str = "", then: str = "") -> str:
        """Marks, and then a user's `text` and the mark `then`. Adjacent text is joined, as the lexer never backs up."""
        before, after = self._splitter.split("".join(marks)), self._splitter.split(then)
        pieces = [*before[:-1], before[-1] + text + after[0], *after[1:]]  # plain text and tokens, by turns
        tokens = {ID: "/[A-Za-z0-9]{1,9}/"} | {token: f"<[{id_}]>" for token, id_ in self._special.items()}
        spelt = [tokens[piece] if at % 2 else json.dumps(piece) for at, piece in enumerate(pieces) if piece]
        return " ".join(spelt) or '""'

    def trigger(self, mark: str) -> str:
        """The shortest beginning of a mark that ordinary text doesn't hold: a special token, or else a first word."""
        plain, *others = self._splitter.split(mark.lstrip())
        return plain.split()[0] if plain else others[0] if others else mark

    def without(self, trigger: str, text: str = TEXT) -> str:
        """A terminal for those of `text` that don't spell the trigger, which the parser would take for the mark."""
        return self.rule(f"{text} & ~({TEXT} {json.dumps(trigger)} {TEXT})", self.name().upper())

    def until(self, mark: str, text: str = TEXT) -> str:
        """Any of the terminal `text`, and then the mark."""
        trigger = self.trigger(mark)
        space, _, rest = mark.partition(trigger)
        plain = self.without(trigger, text)
        if self.is_special(trigger):
            return f"{self.rule(f'{plain} {json.dumps(space)}', self.name().upper())} {self.literal(trigger, rest)}"
        return f"{self.rule(f'{plain} {json.dumps(space + trigger)}', is_lazy=True)} {self.literal(rest)}"
