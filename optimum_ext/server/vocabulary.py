"""The tokens, as the API shows them and as llguidance constrains them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from ..api.generation_options import engine_defaults
from ..chat.messages import ChatTemplate
from ..engine.text import token_list
from ..errors import InputError
from ..runner.assets import ModelAssets
from .protocol import ApiError, Grammar

_GRAMMAR_CACHE_SIZE = 8


class Vocabulary:
    def __init__(self, assets: ModelAssets, size: int) -> None:
        if (tokenizer := assets.tokenizer) is None:
            raise InputError("A server needs a tokenizer, and this model has none. Name one with --tokenizer.")
        self.tokenizer, self.size = tokenizer, size
        self.defaults = engine_defaults(assets.generation_config)
        tokenizer.model_max_length = 1 << 62  # or it logs a warning for a prompt that we go on to refuse
        tokenizer.encode("a")  # the first call may change its settings, which two threads can't do at once
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        added = tokenizer.added_tokens_decoder
        self._added = {token: each.content for token, each in added.items()}
        self.special = {*tokenizer.all_special_ids, *(token for token, each in added.items() if each.special)}
        ends = [*token_list(self.defaults.get("eos_token_id")), *token_list(tokenizer.eos_token_id)]
        with suppress(InputError):  # it has no chat template
            ends += ChatTemplate(tokenizer).end_tokens()
        self.eos = [token for token in dict.fromkeys(ends) if 0 <= token < size]
        self._guidance: LLTokenizer | None = None
        try:
            self._guidance = from_tokenizer(tokenizer, max(size, len(tokenizer)), self.eos or None)
        except ValueError as error:
            self._guidance_error = str(error)
        self._compile = lru_cache(_GRAMMAR_CACHE_SIZE)(self._compile_uncached)

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        if self._guidance is None:
            return self.tokenizer.decode([token]).encode()
        return self._guidance.decode_bytes([token])

    def name_of(self, token: int) -> str:
        """A token's text, or OpenAI's spelling of its bytes if it is only part of a character."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def token_of(self, mark: str) -> int | None:
        """A marker's id, if llguidance takes it for a special token, which no text in a grammar matches."""
        token = next((token for token, content in self._added.items() if content == mark), None)
        return token if token is not None and self._guidance and self._guidance.is_special_token(token) else None

    def constraints(self, grammar: Grammar, count: int, salt: str | None) -> Sequence["Constraint"]:
        """Make a constraint for each of `count` choices. The salt separates cached grammars, as it does pages."""
        matcher = self._compile(grammar, salt)
        return [Constraint(matcher.deep_copy(), grammar.field, self.size) for _ in range(count)]

    def _compile_uncached(self, grammar: Grammar, salt: str | None) -> LLMatcher:
        if self._guidance is None:
            raise ApiError(f"llguidance can't read this model's tokenizer: {self._guidance_error}", grammar.field)
        matcher = LLMatcher(self._guidance, grammar.lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        try:
            Constraint(matcher, grammar.field, self.size).allowed()  # shows any fault
        except ApiError:
            if grammar.fallback is None:
                raise
            return self._compile_uncached(Grammar(grammar.fallback, grammar.field), salt)
        return matcher

    def in_lark(self, mark: str) -> str:
        return json.dumps(mark) if (token := self.token_of(mark)) is None else f"<[{token}]>"


class Constraint:
    """One sequence's position in a grammar."""

    def __init__(self, matcher: LLMatcher, field: str, size: int) -> None:
        self._matcher, self._field, self._size = matcher, field, size

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def is_complete(self, tokens: list[int]) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            first, *others = self._matcher.get_error().strip().splitlines()
            reason = " ".join([first, *(line for line in others if line.startswith("error:"))])
            raise ApiError(f"The schema can't be enforced: {reason}", self._field, code="invalid_schema")
