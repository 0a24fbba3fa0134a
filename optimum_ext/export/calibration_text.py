"""Reading `calibration_file`, which is text or JSON Lines, as pieces of tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._files import read_text
from ..chat.messages import ChatTemplate
from ..errors import InputError

MOST_TOKENS = 16384
_CHARACTERS_PER_TOKEN = 64  # at most, so that a huge document isn't tokenized whole
_TEXT_KEYS = ("text", "prompt")


def read_pieces(path: Path, tokenizer: Any, longest: int) -> list[list[int]]:
    """The file's first MOST_TOKENS tokens, in pieces of up to `longest`. Each begins as a prompt would."""
    bos = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
    pieces: list[list[int]] = []
    room, step = MOST_TOKENS, max(1, longest - len(bos))
    for line, document in _documents(path):
        try:
            tokens = _tokens_of(document, tokenizer)
        except InputError as cause:
            raise InputError(f"Line {line} of the calibration file {path}: {cause}") from cause
        tokens = tokens[len(bos) if tokens[:1] == bos else 0 :][:room]
        pieces += [(bos + tokens[first : first + step])[:longest] for first in range(0, len(tokens), step)]
        if not (room := room - len(tokens)):
            break
    if not pieces:
        raise InputError(f"The calibration file {path} holds no text.")
    return pieces


def _documents(path: Path) -> Iterator[tuple[int, Any]]:
    """Each document with the number of its line: the whole text, or each value of JSON Lines."""
    text = read_text(path, "The calibration file").rstrip()
    if path.suffix.lower() not in (".jsonl", ".ndjson") and not text.lstrip().startswith('{"'):
        yield 1, text
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except ValueError as cause:
            raise InputError(f"Line {number} of the calibration file {path} is not valid JSON: {cause}.") from cause


def _tokens_of(document: Any, tokenizer: Any) -> list[int]:
    if isinstance(document, dict) and (messages := document.get("messages")) is not None:
        return ChatTemplate(tokenizer).encode(messages, add_generation_prompt=False).tokens
    if isinstance(document, dict):
        key = next((key for key in _TEXT_KEYS if isinstance(document.get(key), str)), None)
        document = key and document[key] + str(document.get("completion") or "")
    if not isinstance(document, str):
        raise InputError('it should be a string, or an object with "text", "prompt" or "messages".')
    text = document[: MOST_TOKENS * _CHARACTERS_PER_TOKEN].encode(errors="replace").decode()  # JSON has lone surrogates
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
