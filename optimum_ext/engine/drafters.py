"""The sources of draft tokens for speculation: the sequence's earlier tokens, or a smaller model."""

import math
import sys
import warnings
from collections.abc import Mapping

from ..errors import InputError
from .core import EngineCore
from .request import Request

LONGEST_MATCH = 3


class PromptLookup:
    """Proposes the tokens that followed the latest earlier occurrence of the sequence's last few."""

    def __init__(self, length: int, longest_match: int = LONGEST_MATCH) -> None:
        self.length, self._longest_match = length, longest_match
        self._texts: dict[Request, str] = {}  # a character a token, for the speed of str.rfind

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {request: self._look_up(request, count) for request, count in counts.items()}

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)

    def _look_up(self, request: Request, count: int) -> list[int]:
        tokens, text = request.tokens, self._texts.get(request, "")
        text = self._texts[request] = text + "".join(chr(token % sys.maxunicode) for token in tokens[len(text) :])
        longest = min(self._longest_match, len(text) - 1)
        for size in range(longest, 0, -1):
            if (at := text.rfind(text[-size:], 0, -1)) >= 0:
                followed = tokens[at + size : at + size + count]  # shorter if it is so near that the text is a cycle
                # A short match is often chance, and each draft costs a token's arithmetic.
                return (followed * count)[: count if size == longest else min(count, size)]
        return []


class DraftModel:
    """Runs a copy of each request on a smaller model, which samples with the same parameters and the same noise."""

    def __init__(self, length: int, core: EngineCore) -> None:
        self.length, self.core = length, core
        self._copies: dict[Request, tuple[Request, int]] = {}  # with the length at which the two last agreed

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        running = {}
        for request, count in counts.items():
            count = min(count, self.core.limits.sequence_length + 1 - len(request.tokens))
            if count > 0 and (copy := self._catch_up(request, count)):
                running[request] = copy
        self.core.run(running.values(), raises=False)
        for copy in running.values():
            if copy.error:
                warnings.warn(f"A request goes on without its draft model. {copy.error}", stacklevel=2)
        return {request: copy.tokens[len(request.tokens) :] for request, copy in running.items()}

    def forget(self, request: Request) -> None:
        if request in self._copies:
            self.core.remove(self._copies[request][0])
            del self._copies[request]

    def _catch_up(self, request: Request, count: int) -> Request | None:
        """Rewind a request's copy to the tokens that were accepted, and let it run `count` more. None if it can't."""
        tokens = request.tokens
        if request not in self._copies:
            known = self.core.limits.vocabulary
            biases = {token: bias for token, bias in (request.params.logit_bias or {}).items() if token < known}
            params = request.params.model_copy(update={"logprobs": None, "logit_bias": biases})
            prompt = tokens[: request.prompt_length]
            copy = Request(-1, prompt, params, math.inf, request.eos, ends_at_eos=False, seed=request.seed)
            self._copies[request] = copy, 0
        copy, agreed = self._copies[request]
        if copy.error:
            return None
        while agreed and agreed < min(len(tokens), len(copy.tokens)) and tokens[agreed] == copy.tokens[agreed]:
            agreed += 1
        try:
            self.core.resume(copy, agreed, tokens[agreed:], count)
        except InputError:  # a token in the padding of a larger vocabulary
            return None
        if copy.id < 0:
            self.core.add([copy])
        self._copies[request] = copy, len(tokens)
        return copy
