"""Fields that no body declares. One is passed over, and logged once, unless it would have changed the answer."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._progress import logger
from ..configs.validated import suggest
from ..engine.foreign_options import FOREIGN_OPTIONS, is_idle

LONGEST_NAME = 80
_MOST_IN_A_REQUEST, _MOST_LOGGED = 256, 1024
_LIKENESS = 0.85

# Other servers' names for what ours call otherwise.
_SYNONYMS = {
    "max_tokens": "max_new_tokens max_output_tokens max_length n_predict num_predict",
    "min_tokens": "min_new_tokens",
    "stop": "stop_sequences stop_strings",
    "temperature": "do_sample temp",
    "repetition_penalty": "repeat_penalty",
    "seed": "random_seed",
    "n": "num_return_sequences",
    "tools": "functions",
    "tool_choice": "function_call",
    "tool_calls": "function_call",
    "messages": "system instructions input",
    "response_format": "structured_outputs guided_json json_schema format",
    "reasoning_effort": "reasoning thinking think",
}
# What a request for an answer can't have unless its body declares it, with the value at which each does nothing.
UNSUPPORTED_IN_A_REQUEST: dict[str, Any] = FOREIGN_OPTIONS | {
    **dict.fromkeys(("prompt", "messages", "documents", "audio", "web_search_options", "moderation")),
    **dict.fromkeys(("regex", "ebnf", "lora")),
    **dict.fromkeys(("tool_choice", "function_call"), "none"),
    **dict.fromkeys(("add_special_tokens", "return_token_ids", "return_tokens_as_token_ids"), False),
    "include_reasoning": True,
}

_passed_over: ContextVar[set[str]] = ContextVar("passed_over")
_logged: set[str] = set()


def select_fields(values: Mapping[str, Any], known: Collection[str], unsupported: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out nulls and what can be passed over. An undeclared field that remains is to be refused.

    `unsupported` fields would change the answer, unless they are empty or have the value that it gives them.
    """
    selected = {}
    for name, value in values.items():
        if value is None:
            continue
        if name in known:
            selected[name] = value
        elif name in unsupported or meant_by(name, known, synonyms_only=True):
            if not is_idle(value, unsupported.get(name)):
                selected[name] = value
        elif not pass_over(name, known):
            selected[name] = value
    return selected


def pass_over(name: str, known: Collection[str]) -> bool:
    """Note a name for the log, and return True, unless it is a near miss of a known one."""
    if meant_by(name, known):
        return False
    (names := _passed_over.get(set())).add(name[:LONGEST_NAME])
    if len(names) > _MOST_IN_A_REQUEST:
        raise ValueError(f"the request has more than {_MOST_IN_A_REQUEST} unknown fields")
    return True


def meant_by(name: str, known: Collection[str], synonyms_only: bool = False) -> str:
    """A sentence that offers the known field that was probably meant, or nothing."""
    for ours, theirs in _SYNONYMS.items():
        if ours in known and name in theirs.split():
            return f" Did you mean {ours!r}?"
    return "" if synonyms_only else suggest(name[:LONGEST_NAME], known, _LIKENESS)


@contextmanager
def logging_passed_over() -> Iterator[None]:
    """Around one request. Only names are logged, each once in the server's life."""
    reset = _passed_over.set(names := set[str]())
    try:
        yield
        for name in sorted(names - _logged)[: _MOST_LOGGED - len(_logged)]:
            _logged.add(name)
            logger.warning("warning: passing over the field %r, which this server or its model doesn't use.", name)
    finally:
        _passed_over.reset(reset)
