"""Encoding a chat so that only the template's control tokens are control tokens.

The chat is rendered twice: as it is, which gives the prompt's text, and with markers in the caller's strings, which
tells who wrote each control token in that text. Those that the caller wrote, even in part, are encoded as plain text.
"""

import re
import secrets
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from ..errors import InputError
from .forms import CALL, END_CALL, END_RESULT, RESULT

_ROLE_TOKEN = re.compile(r"\W+(system|developer|user|assistant|tool)\W+")  # a template may build these from pieces
_FIRST_WORD = re.compile(r"(\s*)(\w*[^\w\s])")
_MARKER_DIGITS = 16
_MOST_MARKS = 1 << 20


class Occurrence(NamedTuple):
    """A control token in a rendered chat."""

    start: int
    token: str
    is_from_template: bool


class Placeholders(NamedTuple):
    """The token that a template writes for an image, and the text that takes its place each time."""

    token: str
    texts: list[str]


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that its chat template uses as markup."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        declared = {*tokenizer.all_special_tokens, *(getattr(tokenizer, "chat_control_tokens", None) or ())}
        written = " ".join((template, CALL, END_CALL, RESULT, END_RESULT))
        self.ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if len(token.content.strip()) > 1  # a single character is also a piece of ordinary text
            and (token.special or token.content in declared or _is_markup(token.content, written))
        }
        self._pattern = _any_of(tuple(self.ids))
        self._first_characters = {token[0] for token in self.ids if not re.match(r"[\w\s]", token)}
        self._spellings = " ".join(self.ids)
        # Text that the vocabulary can't spell is rightly encoded as the unknown token.
        is_only_unknown = tokenizer.unk_token not in (tokenizer.bos_token, tokenizer.eos_token)
        self._reserved = set(self.ids.values()) - {tokenizer.unk_token_id if is_only_unknown else None}

    def leading(self, text: str) -> int | None:
        """The id of the special token that the text begins with, if it begins with one."""
        found = self._pattern.match(text)
        return self.ids[found[0]] if found and self._added[self.ids[found[0]]].special else None

    def encode(
        self, text: str, inputs: Any, render: Callable[[Any], str], placeholders: Placeholders | None = None
    ) -> list[int]:
        """The ids of `text`, which is what `render` makes of `inputs`. No string in `inputs` yields a control token."""
        text, occurrences = self._attribute(text, inputs, render)
        if placeholders:
            text, occurrences = self._expand(text, occurrences, placeholders)
        trusted = [occurrence for occurrence in occurrences if occurrence.is_from_template]
        if len(trusted) == len(occurrences):
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            # A normalizer can still turn a lookalike, such as one in full-width characters, into a control token.
            if Counter(filter(self._reserved.__contains__, ids)) <= Counter(self.ids[each.token] for each in trusted):
                return ids
        if hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_with_aliases(text, trusted)
        return self._encode_in_pieces(text, trusted)

    def _expand(
        self, text: str, occurrences: list[Occurrence], placeholders: Placeholders
    ) -> tuple[str, list[Occurrence]]:
        """Put the images' texts where the template wrote their token. Their control tokens count as the template's."""
        count = sum(each.token == placeholders.token and each.is_from_template for each in occurrences)
        if count != len(placeholders.texts):
            raise InputError(
                f"The messages have {len(placeholders.texts)} images, but the chat template shows {count}. It may take "
                "images only in a user's turn."
            )
        pieces, expanded, length, texts = [], [], 0, iter(placeholders.texts)
        for (plain, token), each in zip(_split(text, occurrences), [*occurrences, None], strict=True):
            is_trusted = each is not None and each.is_from_template
            piece, length = next(texts) if is_trusted and token == placeholders.token else token, length + len(plain)
            expanded += [
                Occurrence(length + found.start(), found[0], is_trusted) for found in self._pattern.finditer(piece)
            ]
            pieces += [plain, piece]
            length += len(piece)
        return "".join(pieces), expanded

    def _attribute(self, text: str, inputs: Any, render: Callable[[Any], str]) -> tuple[str, list[Occurrence]]:
        """The text to encode, and who wrote each of its control tokens."""
        # Digits pass unchanged through a template's tojson, repr and changes of case.
        nonce = "".join(secrets.choice("0123456789") for _ in range(_MARKER_DIGITS))
        before, after = f"{nonce}0", f"{nonce}1"
        found = [Occurrence(match.start(), match[0], True) for match in self._pattern.finditer(text)]
        marks = 0

        def mark(string: str) -> str:
            nonlocal marks
            marks += sum(map(string.count, self._first_characters))
            if marks > _MOST_MARKS:
                characters = " or ".join(sorted(self._first_characters))
                raise InputError(f"The prompt is too long: its messages have {characters} over {_MOST_MARKS:,} times.")
            return self._mark(string, before, after)

        marked_inputs = _map_strings(inputs, mark)
        if marked_inputs == inputs:
            return text, found
        marked_text, attributed = self._read_markers(render(marked_inputs), nonce)
        if [each.token for each in attributed] != [each.token for each in found]:
            return marked_text, attributed  # the caller's markup steered the template, and the markers stopped that
        return text, [each._replace(start=there.start) for each, there in zip(attributed, found, strict=True)]

    def _mark(self, string: str, before: str, after: str) -> str:
        """Put markers around each control token, and inside whatever could become one when strings are joined.

        A whole token stays in one piece, since templates look for one: many cut earlier reasoning off at </think>.
        """
        pieces = self._pattern.split(string)  # plain text and tokens, by turns
        pieces[1::2] = [f"{before}{token}{after}" for token in pieces[1::2]]
        for character in self._first_characters:
            pieces[::2] = [plain.replace(character, character + before) for plain in pieces[::2]]
        marked = "".join(pieces)
        if (first := _FIRST_WORD.match(string)) and first[2] in self._spellings:  # it could complete a token
            marked = first[1] + before + marked[first.end(1) :]
        return marked

    def _read_markers(self, marked: str, nonce: str) -> tuple[str, list[Occurrence]]:
        """The text without its markers, and its control tokens."""
        first, *others = marked.split(nonce)
        pieces, offsets, markers = [first], [], set()
        length = len(first)
        for piece in others:
            offsets.append(length)
            markers.add((length, piece[:1]))
            pieces.append(piece[1:])
            length += len(pieces[-1])
        text, occurrences = "".join(pieces), []
        for match in self._pattern.finditer(text):
            start, end = match.span()
            is_enclosed = (start, "0") in markers and (end, "1") in markers
            has_marker_inside = bisect_right(offsets, start) < bisect_right(offsets, end - 1)
            occurrences.append(Occurrence(start, match[0], not (is_enclosed or has_marker_inside)))
        return text, occurrences

    def _encode_with_aliases(self, text: str, trusted: list[Occurrence]) -> list[int]:
        """Encode with a tokenizer that knows the control tokens only by secret names, which the template's get.

        Encoding the text in one piece keeps the tokenizer's handling of spaces around an added token.
        """
        from tokenizers import AddedToken, Tokenizer

        backend, secret = self._tokenizer.backend_tokenizer, secrets.token_hex(16)
        aliases = {each.token: f"<{secret}{self.ids[each.token]}>" for each in trusted}
        added = {token_id: token for token_id, token in self._added.items() if token.content not in self.ids}
        for token, alias in aliases.items():
            original = self._added[self.ids[token]]
            added[self.ids[token]] = AddedToken(alias, lstrip=original.lstrip, rstrip=original.rstrip, normalized=False)
        aliased = Tokenizer(backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(backend, stage) is not None:
                setattr(aliased, stage, getattr(backend, stage))
        aliased.add_tokens(list(added.values()))
        true_ids = {aliased.token_to_id(token.content): token_id for token_id, token in added.items()}
        text = "".join(plain + aliases.get(token, "") for plain, token in _split(text, trusted))
        ids: list[int] = []
        for token_id in aliased.encode(text).ids:
            ids += [true_ids[token_id]] if token_id in true_ids else self._as_text(token_id)
        return ids

    def _encode_in_pieces(self, text: str, trusted: list[Occurrence]) -> list[int]:
        """Encode the text between control tokens piece by piece, as a tokenizer written in Python does anyway."""
        ids: list[int] = []
        for plain, token in _split(text, trusted):
            for token_id in self._tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=True):
                ids += self._as_text(token_id)
            ids += [self.ids[token]] if token else []
        return ids

    def _as_text(self, token_id: int) -> list[int]:
        """The id itself, or its characters' ids if the vocabulary holds a control token as an ordinary piece too."""
        if token_id not in self._reserved:
            return [token_id]
        return self._tokenizer.convert_tokens_to_ids(list(self._added[token_id].content))


def _is_markup(token: str, template: str) -> bool:
    """Whether an added token is the template's markup, and not a plain word, white space or an HTML tag."""
    is_used = token in template or _ROLE_TOKEN.fullmatch(token)
    return bool(is_used and re.search(r"\w", token) and re.search(r"[^\w\s]", token))


@lru_cache(16)
def _any_of(tokens: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern that captures the longest token at a place. It is a trie, since there may be thousands."""

    def trie(tails: list[str]) -> str:
        branches = [
            re.escape(first) + trie([tail[1:] for tail in group])
            for first, group in groupby(filter(None, tails), key=lambda tail: tail[0])
        ]
        optional = "?" if "" in tails else ""
        return f"(?:{'|'.join(branches)}){optional}" if branches else ""

    return re.compile(f"({trie(sorted(tokens)) or '(?!)'})")


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """A copy of JSON-like data with the function applied to every string, keys included."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, function): _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_strings(item, function) for item in value)
    return value


def _split(text: str, occurrences: list[Occurrence]) -> Iterable[tuple[str, str]]:
    """Each stretch of plain text with the token that follows it, which is empty after the last."""
    at = 0
    for start, token, _ in occurrences:
        yield text[at:start], token
        at = start + len(token)
    yield text[at:], ""
