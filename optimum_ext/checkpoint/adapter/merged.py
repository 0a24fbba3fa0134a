"""What a base with an adapter merged in looks like, whichever way it was merged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import cast

from torch import Tensor

from ...errors import CheckpointError, OptimumExtError
from ...quantization.matrix import Quantized
from ...quantization.scheme import Scheme
from ..published import PublishedTensors
from ..tensors import Header, Tensors
from .spellings import place_of


class MergedTensors(ABC):
    """Of a quantized base, the matrices that the adapter leaves alone may keep their codes. The others are floats."""

    error: type[OptimumExtError] = CheckpointError

    def __init__(self, base: Tensors, adapter_label: str) -> None:
        self.label = f"{adapter_label} on {base.label}"
        self.headers: dict[str, Header] = {}
        self.schemes: dict[str, Scheme] = {}
        self.dequantized: dict[str, str] = {}  # as in PublishedTensors
        self._base = base
        self._unchanged: Mapping[str, str] = {}  # each with its name in the base

    @abstractmethod
    def read(self, name: str) -> Tensor: ...

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        return cast(PublishedTensors, self._base).read_quantized(self._unchanged[name])

    def _follow_base(self, unchanged: Mapping[str, str], changed: Mapping[str, str]) -> None:
        """Note which tensors keep their codes. Both arguments give each tensor's name in the base."""
        self._unchanged, base = unchanged, self._base
        if not isinstance(base, PublishedTensors):
            return
        for name, source in unchanged.items():
            if source in base.schemes:
                self.schemes[name] = base.schemes[source]
            elif source in base.dequantized:
                self.dequantized[name] = base.dequantized[source]
        quantized = {place_of(name).tensor for name in (*base.schemes, *base.dequantized)}
        for name, source in changed.items():
            if place_of(source).tensor in quantized:
                self.dequantized[name] = "an adapter's changes"
