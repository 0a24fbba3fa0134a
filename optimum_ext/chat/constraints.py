"""Which tokens may come next: under a grammar, which llguidance follows, and under a list of bad words."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .grammars import Grammar, GrammarError

if TYPE_CHECKING:  # it is imported when a request first has a grammar, since most commands have none
    from llguidance import LLMatcher, LLTokenizer

Allowed = NDArray[np.bool_]  # [vocabulary]

_CACHE_SIZE = 8
_STACK_BYTES = 256 << 20  # far more than the deepest schema that is admitted takes to compile
_stack_size_lock = threading.Lock()


class Mask(Protocol):
    field: str  # of the request, to blame

    def allowed(self, tokens: Sequence[int]) -> Allowed:
        """The tokens that may follow these, which begin with the prompt."""


class Guidance:
    """A tokenizer as llguidance sees it. `eos` are the tokens that may end a text which a grammar accepts."""

    def __init__(self, tokenizer: Any, size: int, eos: Sequence[int]) -> None:
        from llguidance.hf import from_tokenizer  # which imports transformers

        self.eos, self._size = [token for token in dict.fromkeys(eos) if 0 <= token < size], size
        self.tokenizer: LLTokenizer | None = None
        self.special: dict[str, int] = {}  # the tokens that no text in a grammar matches
        try:
            self.tokenizer = from_tokenizer(tokenizer, max(size, len(tokenizer)), self.eos or None)
        except ValueError as error:
            self._problem = str(error)
        else:
            added = tokenizer.added_tokens_decoder.items()
            self.special = {each.content: token for token, each in added if self.tokenizer.is_special_token(token)}
        self._compile = lru_cache(_CACHE_SIZE)(self._compile_on_a_deep_stack)

    def constraint(self, grammar: Grammar, prompt_length: int, salt: str | None) -> "Constraint":
        """The salt separates cached grammars, as it does pages."""
        return Constraint(self._compile(grammar, salt).deep_copy(), grammar.field, self._size, prompt_length)

    def bad_words(self, words: Sequence[str], tokenizer: Any, prompt_length: int) -> "BadWords":
        return BadWords(words, tokenizer, self._size, prompt_length)

    def _compile_on_a_deep_stack(self, grammar: Grammar, salt: str | None) -> "LLMatcher":
        with ThreadPoolExecutor(1) as executor:
            with _stack_size_lock:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = executor.submit(self._matcher, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _matcher(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        if self.tokenizer is None:
            raise GrammarError(f"llguidance can't read this model's tokenizer ({self._problem})", grammar.field)
        matcher = LLMatcher(self.tokenizer, grammar.lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        try:
            Constraint(matcher, grammar.field, self._size, 0).allowed([])  # shows any fault
        except GrammarError:
            if grammar.fallback is None:
                raise
            return self._matcher(Grammar(grammar.fallback, grammar.field))
        return matcher


class Constraint:
    """One sequence's position in a grammar."""

    def __init__(self, matcher: "LLMatcher", field: str, size: int, prompt_length: int) -> None:
        self._matcher, self.field, self._size, self._read = matcher, field, size, prompt_length

    def allowed(self, tokens: Sequence[int]) -> Allowed:
        self._catch_up(tokens)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def is_complete(self, tokens: Sequence[int]) -> bool:
        self._catch_up(tokens)
        return self._matcher.is_stopped()

    def _catch_up(self, tokens: Sequence[int]) -> None:
        new, self._read = list(tokens[self._read :]), len(tokens)
        if new:
            self._matcher.consume_tokens(new)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            first, *others = self._matcher.get_error().strip().splitlines()
            reason = " ".join([first, *(line for line in others if line.startswith("error:"))])
            raise GrammarError(reason.rstrip("."), self.field)


class BadWords:
    """Rules out the token that would complete a word, as it is spelt with a space before it and without."""

    field = "bad_words"

    def __init__(self, words: Sequence[str], tokenizer: Any, size: int, prompt_length: int) -> None:
        self._size, self._prompt_length = size, prompt_length
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # by the tokens before
        for text in (space + word.lstrip() for word in words for space in ("", " ")):
            if (tokens := tokenizer.encode(text, add_special_tokens=False)) and tokens[-1] < size:
                self._last_tokens.setdefault(tuple(tokens[:-1]), []).append(tokens[-1])
        self._lengths = set(map(len, self._last_tokens))

    def allowed(self, tokens: Sequence[int]) -> Allowed:
        allowed = np.ones(self._size, np.bool_)
        for start in (len(tokens) - length for length in self._lengths):
            if start >= self._prompt_length:
                allowed[self._last_tokens.get(tuple(tokens[start:]), [])] = False
        return allowed
