"""Where speculation's guesses come from: the sequence's own past, or a smaller model."""

import math
import sys
import warnings
from collections.abc import Mapping

from ..errors import InputError
from .core import EngineCore
from .request import Request

LONGEST_MATCH = 3


class PromptLookup:
    """Guesses that what followed the last few tokens before will follow them again."""

    def __init__(self, length: int, longest_match: int = LONGEST_MATCH) -> None:
        self.length, self._longest_match = length, longest_match
        self._texts: dict[Request, str] = {}  # a character a token, for the speed of str.rfind

    def propose(self, rooms: Mapping[Request, int]) -> dict[Request, list[int]]:
        return {request: self._look_up(request, room) for request, room in rooms.items()}

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)

    def _look_up(self, request: Request, room: int) -> list[int]:
        tokens, text = request.tokens, self._texts.get(request, "")
        text = self._texts[request] = text + "".join(chr(token % sys.maxunicode) for token in tokens[len(text) :])
        longest = min(self._longest_match, len(text) - 1)
        for size in range(longest, 0, -1):
            if (at := text.rfind(text[-size:], 0, -1)) >= 0:
                followed = tokens[at + size : at + size + room]  # shorter if it is so near that the text is a cycle
                # A short match is often chance, and each draft costs a token's arithmetic.
                return (followed * room)[: room if size == longest else min(room, size)]
        return []


class DraftModel:
    """Each request has a shadow in the draft's core, which draws with the same parameters and the same noise."""

    def __init__(self, length: int, core: EngineCore) -> None:
        self.length, self._core = length, core
        self._shadows: dict[Request, tuple[Request, int]] = {}  # with the length at which the two last agreed

    def propose(self, rooms: Mapping[Request, int]) -> dict[Request, list[int]]:
        running = {}
        for request, room in rooms.items():
            room = min(room, self._core.limits.sequence_length + 1 - len(request.tokens))
            if room > 0 and (shadow := self._follow(request, room)):
                running[request] = shadow
        self._core.run(running.values(), raises=False)
        for shadow in running.values():
            if shadow.error:
                warnings.warn(f"A request goes on without its draft model. {shadow.error}", stacklevel=2)
        return {request: shadow.tokens[len(request.tokens) :] for request, shadow in running.items()}

    def forget(self, request: Request) -> None:
        if request in self._shadows:
            self._core.remove(self._shadows[request][0])
            del self._shadows[request]

    def with_length(self, length: int) -> "DraftModel":
        return DraftModel(length, self._core)

    def close(self) -> None:
        self._core.close()

    def _follow(self, request: Request, room: int) -> Request | None:
        tokens = request.tokens
        if request not in self._shadows:
            known = self._core.limits.vocabulary
            biases = {token: bias for token, bias in (request.params.logit_bias or {}).items() if token < known}
            params = request.params.model_copy(update={"logprobs": None, "logit_bias": biases})
            prompt = tokens[: request.prompt_length]
            shadow = Request(-1, prompt, params, math.inf, request.eos, ends_at_eos=False, seed=request.seed)
            self._shadows[request] = shadow, 0
        shadow, kept = self._shadows[request]
        if shadow.error:
            return None
        while kept and kept < min(len(tokens), len(shadow.tokens)) and tokens[kept] == shadow.tokens[kept]:
            kept += 1
        try:
            self._core.resume(shadow, kept, tokens[kept:], room)
        except InputError:  # a token in the padding of a larger vocabulary
            return None
        if shadow.id < 0:
            self._core.add([shadow])
        self._shadows[request] = shadow, len(tokens)
        return shadow
