"""Reading `calibration_file`, which is text, JSON Lines or a JSON array, as pieces of tokens."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from .._files import check_not_lfs_pointer, is_plain_text, read_lines
from ..chat.messages import ChatTemplate
from ..engine.text import is_messages
from ..errors import InputError

MOST_TOKENS = 16384
_MOST_CHARACTERS = 64 * MOST_TOKENS  # of a document, so that a huge one is neither read nor tokenized whole
_TEXT_KEYS = ("text", "prompt")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
_OPENS_ONE_VALUE = re.compile(r"\s*(\[|\{ *\n)")  # an array, or a pretty-printed object


def read_pieces(path: Path, tokenizer: Any, longest: int) -> list[list[int]]:
    """The file's first MOST_TOKENS tokens, in pieces of up to `longest`. Each begins as a prompt would."""
    pieces: list[list[int]] = []
    room, bos = MOST_TOKENS, prompt_opening(tokenizer)
    for place, document in _documents(path):
        try:
            tokens = _tokens_of(document, tokenizer)
        except InputError as cause:
            raise InputError(f"{place} of the calibration file {path}: {cause}") from cause
        tokens = tokens[len(bos) if tokens[:1] == bos else 0 :][:room]
        pieces += cut_into_pieces(tokens, bos, longest)
        if not (room := room - len(tokens)):
            break
    if not pieces:
        raise InputError(f"The calibration file {path} holds no text.")
    return pieces


def prompt_opening(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer puts it before a prompt."""
    return [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]


def cut_into_pieces(tokens: list[int], opening: list[int], longest: int) -> list[list[int]]:
    """Cut `tokens` into pieces of up to `longest`, each of which begins with `opening`."""
    step = max(1, longest - len(opening))
    return [(opening + tokens[first : first + step])[:longest] for first in range(0, len(tokens), step)]


def _documents(path: Path) -> Iterator[tuple[str, Any]]:
    """Each document with its place, for errors: the text, each line of JSON Lines, or each item of an array."""
    # Files that were concatenated have a byte order mark each.
    lines = (line.removeprefix("\ufeff") for line in read_lines(path, "The calibration file"))
    head, size, name = [], 0, f"The calibration file {path}"
    while size < _MOST_CHARACTERS and (line := next(lines, None)) is not None:
        head.append(line)
        size += len(line)
    check_not_lfs_pointer((text := "".join(head))[:64].encode(), name, InputError)
    if not is_plain_text(text):
        raise InputError(f"{name} is a binary file or a formatted document. Save it as plain text or as JSON Lines.")
    if path.suffix.lower() not in _JSON_SUFFIXES and not _OPENS_OBJECTS.match(text):
        yield "The text", text.rstrip()
    elif _OPENS_ONE_VALUE.match(text):
        value = _parse(text + "".join(lines), name)
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            yield f"Item {number}", item
    else:
        for number, line in enumerate(chain(head, lines), 1):
            if line.strip():
                yield f"Line {number}", _parse(line.rstrip(), f"Line {number} of the calibration file {path}")


def _parse(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{name} is not valid JSON: {cause}.") from cause


def _tokens_of(document: Any, tokenizer: Any) -> list[int]:
    if isinstance(document, dict) and (messages := document.get("messages")) is not None:
        if not (messages and is_messages(messages)):
            raise InputError("messages must be a list of objects, each with a role and its content.")
        return ChatTemplate(tokenizer).encode(messages, add_generation_prompt=False).tokens
    if isinstance(document, dict):
        key = next((key for key in _TEXT_KEYS if isinstance(document.get(key), str)), None)
        if isinstance(completion := document.get("completion"), list | dict):
            raise InputError('completion must be text. Put a chat under "messages".')
        document = key and document[key] + ("" if completion is None else str(completion))
    if not isinstance(document, str):
        raise InputError('it should be a string, or an object with "text", "prompt" or "messages".')
    text = document[:_MOST_CHARACTERS].encode(errors="replace").decode()  # JSON has lone surrogates
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
