"""Running texts through a model that generates nothing, and reading a task's results from their hidden states."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..engine.core import EngineCore
from ..engine.executor import Want
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError, StepError
from ..modeling.decoder import Decoder, Module
from ..modeling.layers.readout import Readout
from ..modeling.weights import StoredTensor

_PARAMS = SamplingParams(max_tokens=1)


class Text(NamedTuple):
    """A text or a pair, as its tokenizer gives it."""

    tokens: list[int]
    token_types: Sequence[int] = ()
    skipped: int = 0  # the tokens of a prompt that pooling leaves out


class LoadedReadout:
    def __init__(self, module: Module[Readout], read: Callable[[StoredTensor], Any]) -> None:
        self.layer, self.tensors = (
            module.layer,
            {weight.parts[0]: read(weight.parts[0]).clone() for weight in module.declared},
        )
        self._weights = tree_map(lambda weight: self.tensors[weight.parts[0]], module.weights)
        self.is_absent = self.layer.is_optional and not any(tensor.any() for tensor in self.tensors.values())

    def __call__(self, pooled: Tensor) -> Tensor:
        """[n, width] -> [n, outputs]"""
        return self.layer(self._weights, pooled)


class TextRunner:
    """Makes the engine's requests for texts. With `pooled`, they ask only for the tokens that the readout needs."""

    def __init__(self, core: EngineCore, decoder: Decoder) -> None:
        self._core, self._embedding = core, decoder.embedding.layer
        self._readout = decoder.readout.layer if decoder.readout else Readout(())
        only = {("lasttoken",): Want.LAST_LOGITS} | ({("cls",): Want.FIRST_LOGITS} if decoder.is_bidirectional else {})
        self._pooled_want = only.get(self._readout.pooling, Want.ALL_LOGITS)  # type: ignore[arg-type]

    def request(self, text: Text, pooled: bool, salt: str | None = None) -> Request:
        tokens, types, count = text.tokens, text.token_types, self._embedding.token_types
        while len(tokens) > 1 and tokens[-1] == self._readout.trailing_token:
            tokens = tokens[:-1]
        if count and types and not 0 <= min(types) <= max(types) < count:
            raise InputError(f"token_type_ids has {max(types, key=abs)}, but this model's run from 0 to {count - 1}.")
        want = self._pooled_want if pooled and not text.skipped else Want.ALL_LOGITS
        inputs = {"positions": self._positions(tokens), "token_types": types if count else ()}
        return self._core.create(
            tokens, SamplingParams(max_tokens=1, cache_salt=salt) if salt else _PARAMS, want=want, **inputs
        )

    def take(self, request: Request, text: Text, pooled: bool) -> Tensor:
        """Remove a request that has its states, and return those, [tokens, width], or pooled [1, width]."""
        self._core.remove(request)
        states, request.logits, request.chunk_logits = request.logits, None, {}
        if isinstance(states, list):
            states = torch.cat(states) if len(states) > 1 else states[0]
        result = self._readout.pool(states, text.skipped) if pooled else states
        if not result.sum().isfinite():
            raise StepError("The model's outputs aren't finite. Check its weights, or use torch_dtype='float32'.")
        return result

    def run(self, texts: Sequence[Text], pooled: bool) -> Iterator[tuple[int, Tensor]]:
        """Each text's index and states. Texts of like length run together, which static shapes need to pad less."""
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index].tokens))
        requests = [self.request(texts[index], pooled) for index in order]
        with self._core.owning(requests):
            for index, request in zip(order, requests, strict=True):
                self._core.run([request])
                yield index, self.take(request, texts[index], pooled)

    def _positions(self, tokens: list[int]) -> list[int]:
        """RoBERTa doesn't count its padding token, even one that a text spells out."""
        if (padding := self._embedding.padding_token) is None or padding not in tokens:
            return []
        counted = iter(range(len(tokens)))
        return [-1 if token == padding else next(counted) for token in tokens]
