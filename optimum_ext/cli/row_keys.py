"""What each key of a batch row is: part of the request, a mistake, or the user's data, which its result repeats."""

import difflib
import re
from functools import lru_cache
from typing import Any

from ..engine.foreign_options import FOREIGN_OPTIONS, is_idle
from ..engine.sampling_params import SamplingParams
from ..errors import InputError

ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}
OPTIONS = frozenset(("parameters", *SamplingParams.model_fields, *ALIASES))
KNOWN = frozenset(("id", "prompt", "messages", *OPTIONS))
RESULT_KEYS = frozenset(
    ("index", "text", "finish_reason", "token_ids", "logprobs", "prompt_tokens", "fingerprint", "error", "line")
)

_LIKENESS = 0.85
_ORDINARY = ("speed", "top", "n_tokens", "in_tokens")  # names for data that are that like an option's


def check_extra_key(name: str, value: Any) -> None:
    """Refuse a key that we don't know, if its writer must have expected it to change the answer."""
    if name in FOREIGN_OPTIONS:
        if not is_idle(value, FOREIGN_OPTIONS[name]):
            raise InputError(
                f"{name} is an option of generation that a row doesn't support. Remove it, or if it is your own data, "
                "rename it."
            )
    elif name not in _ORDINARY and (meant := _nearest_option(name)):
        raise InputError(f"A row has no option {name!r}. Did you mean {meant!r}? If it is your own data, rename it.")


def known_spelling(name: str) -> str | None:
    """The known key that differs from `name` at most in case and punctuation, as `Max tokens` and `topP` do."""
    return next((key for key in KNOWN if _letters(key) == _letters(name)), None)


def echoed(row: dict[str, Any]) -> dict[str, Any]:
    """A row less its options. A key that results have too gets `input_` before its name, until the name is free."""
    echo = {}
    for name, value in row.items():
        if name not in OPTIONS:
            free = name
            while free in RESULT_KEYS or (free != name and free in row):
                free = f"input_{free}"
            echo[free] = value
    return echo


@lru_cache(maxsize=1024)  # every row of a file has much the same keys
def _nearest_option(name: str) -> str | None:
    if (spelling := known_spelling(name)) in OPTIONS:
        return spelling
    return next(iter(difflib.get_close_matches(name.lower(), sorted(OPTIONS), 1, _LIKENESS)), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
