"""A source's tensors, checked against what the architecture declares, and converted to the config's dtype."""

from fnmatch import fnmatchcase

import torch
from torch import Tensor

from ..artifact.tensors import FLOATS
from ..errors import IncompatibleConfigError
from ..modeling.layout import Layout, Origin
from ..modeling.weights import Stored
from .plan import Plan


class CheckedTensors:
    def __init__(self, plan: Plan, only_own: bool = False) -> None:
        """With `only_own`, an artifact's files for other pipeline stages are left alone."""
        by_stage, stages = plan.decoder.stored_by_stage(), None
        if only_own and plan.source.manifest and plan.config.pp_degree > 1:
            held = {part for weight in plan.weights for part in weight.parts}
            stages = by_stage = {name: parts for name, parts in by_stage.items() if held.intersection(parts)}
        self._plan, self._files = plan, plan.source.open_tensors(stages)
        layouts = [Layout()] if plan.source.manifest else plan.decoder.layouts
        candidates = [layout.locate(part for parts in by_stage.values() for part in parts) for layout in layouts]
        self._origins = max(candidates, key=lambda origins: sum(bool(self._names(own)) for own in origins.values()))
        needed = [origin for part, origin in self._origins.items() if not part.optional]
        others = self._files.headers.keys() - {name for origin in self._origins.values() for name in origin.names}
        extra = sorted(name for name in others if not any(fnmatchcase(name, glob) for glob in plan.decoder.unused))
        instead = f". It holds others, such as {extra[0]}" if extra else ""
        missing = [origin.names[0] for origin in needed if not self._names(origin)]
        self._report("lacks", missing, f"config.json calls for{instead}")
        for origin in {origin.names: origin for origin in self._origins.values()}.values():
            self._check(origin)
        self._report("holds", extra, "config.json has no place for")

    def read(self, part: Stored) -> Tensor:
        origin, dtype = self._origins[part], self._plan.dtype_of(part)
        if not (names := self._names(origin)):
            return torch.zeros(part.shape, dtype=dtype, device="cpu")
        stored = origin.cut(self._files.read(names[0]))
        converted = stored.to(dtype).contiguous()
        if dtype == torch.float16 != stored.dtype and converted.isinf().any() and not stored.isinf().any():
            raise IncompatibleConfigError(
                f"torch_dtype='float16' holds values up to 65504, but {names[0]} reaches {stored.abs().max():.0f}. "
                "Use torch_dtype='bfloat16'."
            )
        return converted

    def _names(self, origin: Origin) -> list[str]:
        return [name for name in origin.names if name in self._files.headers]

    def _check(self, origin: Origin) -> None:
        files, names = self._files, self._names(origin)
        for name in names:
            header = files.headers[name]
            if header.shape != origin.shape:
                raise files.error(
                    f"{name} of {files.label} has the shape {list(header.shape)}, but config.json calls for "
                    f"{list(origin.shape)} ({', '.join(origin.axes)})."
                )
            if header.dtype not in FLOATS:
                raise files.error(f"{name} of {files.label} is {header.dtype}, but only {', '.join(FLOATS)} are read.")
        if len(names) == 2 and not torch.equal(*map(files.read, names)):
            raise files.error(
                f"config.json of {files.label} ties {names[1]} to {names[0]}, but they differ. "
                "Set tie_word_embeddings to false there to use both."
            )

    def _report(self, verb: str, names: list[str], clause: str) -> None:
        if names := list(dict.fromkeys(names)):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise self._files.error(f"{self._files.label} {verb} {', '.join(names[:3])}{more}, which {clause}.")
