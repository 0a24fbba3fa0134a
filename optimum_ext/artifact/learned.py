"""Where the matrices that were quantized with calibration text wait until they are loaded or exported."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

import safetensors.torch
from torch import Tensor

from .._files import writing
from ..quantization.matrix import Quantized
from ..quantization.scheme import Scheme


def is_learned(scheme: Scheme | None) -> bool:
    """Whether calibration text decides the codes of a matrix in this scheme. At 8 bits it would gain nothing."""
    return scheme is not None and scheme.kind == "int4"


class LearnedWeights:
    """A private temporary folder with a file for each matrix, so that neither a model nor its ranks hold them all."""

    def __init__(self, folder: str | None = None) -> None:
        """A new folder, which goes when this does, or in a worker that of rank 0."""
        if folder is None:
            with writing(Path(tempfile.gettempdir()), "set TMPDIR"):
                folder = tempfile.mkdtemp(prefix="optimum-ext-")
            weakref.finalize(self, _remove, folder, os.getpid())
        self.folder = folder
        self.pieces: list[list[int]] = []  # the text's tokens, once it has been read
        self.tokens = 0  # that the matrices were learned from, once all are here

    def write(self, name: str, matrix: Quantized[Tensor]) -> None:
        with writing(Path(self.folder), "set TMPDIR"):
            Path(self.folder, name).write_bytes(safetensors.torch.save(matrix.parts))

    def read(self, name: str, scheme: Scheme, depth: int) -> Quantized[Tensor]:
        parts = safetensors.torch.load(Path(self.folder, name).read_bytes())
        return Quantized(scheme, depth, parts["codes"], parts["scales"], parts["zeros"])


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, which frees its copy of the model or exits
        shutil.rmtree(folder, ignore_errors=True)
