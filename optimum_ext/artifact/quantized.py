"""An artifact's quantized matrices. Each is stored as NAME.codes, NAME.scales and perhaps NAME.zeros."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checkpoint.tensors import Header, Tensors
from ..quantization.matrix import Quantized, dequantize, describe
from .manifest import QuantizedEntry

_DTYPES = {torch.uint8: "U8", torch.bfloat16: "BF16", torch.float32: "F32"}


class QuantizedFiles:
    def __init__(self, files: Tensors, entries: Sequence[QuantizedEntry]) -> None:
        """`files` may be those of some stages alone."""
        self.label, self.error, self._files, self.headers = files.label, files.error, files, dict(files.headers)
        self._entries = {name: entry for entry in entries for name in entry.tensors if f"{name}.codes" in self.headers}
        self.schemes = {name: entry.scheme for name, entry in self._entries.items()}
        for name, entry in self._entries.items():
            shape = (*self.headers[f"{name}.codes"].shape[:1], entry.depth)
            for part, (sizes, dtype) in describe(entry.scheme, shape).parts.items():
                if (found := self.headers.pop(f"{name}.{part}", None)) != Header(sizes, _DTYPES[dtype]):
                    held = f"is {found.dtype} {list(found.shape)}" if found else "is missing"
                    raise self.error(
                        f"{name}.{part} of {self.label} {held}, but its manifest calls for {_DTYPES[dtype]} "
                        f"{list(sizes)}. Copy or export the artifact again."
                    )
            self.headers[name] = Header(shape, "F32")

    def read(self, name: str) -> Tensor:
        return dequantize(self.read_quantized(name)) if name in self._entries else self._files.read(name)

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        entry = self._entries[name]
        parts = describe(entry.scheme, self.headers[name].shape).parts
        return Quantized(entry.scheme, entry.depth, *(self._files.read(f"{name}.{part}") for part in parts))
