"""A source's tensors, checked against what the architecture declares, and converted to the config's dtype."""

from fnmatch import fnmatchcase

import torch
from torch import Tensor

from ..errors import IncompatibleConfigError
from ..modeling.weights import Stored
from .plan import Plan

_FLOATS = ("F64", "F32", "BF16", "F16")


class CheckedTensors:
    def __init__(self, plan: Plan) -> None:
        self._files = files = plan.source.open_tensors()
        self._dtype = plan.config.torch_dtype
        declared = plan.decoder.stored()
        self._report("lacks", [part.name for part in declared if not self._names(part)], "config.json calls for")
        for part in declared:
            self._check(part)
        expected, buffers = {name for part in declared for name in self._names(part)}, plan.decoder.derived_buffers
        extra = [name for name in files.headers.keys() - expected if not any(fnmatchcase(name, b) for b in buffers)]
        self._report("holds", sorted(extra), "config.json has no place for")

    def read(self, part: Stored) -> Tensor:
        name = self._names(part)[0]
        stored = self._files.read(name)
        converted = stored.to(self._dtype)
        if self._dtype == torch.float16 != stored.dtype and converted.isinf().any() and not stored.isinf().any():
            raise IncompatibleConfigError(
                f"torch_dtype='float16' holds values up to 65504, but {name} reaches {stored.abs().max():.0f}. "
                "Use torch_dtype='bfloat16'."
            )
        return converted

    def _names(self, part: Stored) -> list[str]:
        return [name for name in (part.name, part.tied_name) if name is not None and name in self._files.headers]

    def _check(self, part: Stored) -> None:
        files, names = self._files, self._names(part)
        for name in names:
            header = files.headers[name]
            if header.shape != part.shape:
                raise files.error(
                    f"{name} of {files.label} has the shape {list(header.shape)}, but config.json calls for "
                    f"{list(part.shape)} ({', '.join(part.axes)})."
                )
            if header.dtype not in _FLOATS:
                raise files.error(f"{name} of {files.label} is {header.dtype}, but only {', '.join(_FLOATS)} are read.")
        if len(names) == 2 and not torch.equal(*map(files.read, names)):
            raise files.error(
                f"config.json of {files.label} ties {names[1]} to {names[0]}, but they differ. "
                "Set tie_word_embeddings to false there to use both."
            )

    def _report(self, verb: str, names: list[str], clause: str) -> None:
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise self._files.error(f"{self._files.label} {verb} {', '.join(names[:3])}{more}, which {clause}.")
