"""A model's weights in memory, as its back end lays them out."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._progress import track
from ..backends.backend import Backend
from ..errors import DeviceError
from ..export.plan import Plan
from ..export.tensors import CheckedTensors
from ..modeling.decoder import AnyStage
from ..modeling.weights import Stored, Weight
from ..ops.graph import Weights


def check_fit(plan: Plan) -> None:
    """Refuse weights that would only get the process killed."""
    memory = torch.cuda.mem_get_info()[1] if plan.config.target == "cuda" else _host_memory()
    if plan.weight_bytes > memory:
        advice = "torch_dtype='bfloat16'" if plan.config.torch_dtype == torch.float32 else "a smaller model"
        raise DeviceError(
            f"The weights take {plan.weight_bytes / 1e9:,.1f} GB, but the {plan.config.target} has "
            f"{memory / 1e9:,.1f} GB of memory. Use {advice}."
        )


def _host_memory() -> int:
    """The machine's, or the container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


class PlacedWeights:
    """A weight that two stages declare, such as a tied embedding and head, is held once."""

    def __init__(self, plan: Plan, backend: Backend, tensors: CheckedTensors) -> None:
        self._plan, self._backend = plan, backend
        self._placed: dict[Weight, Tensor] = {}
        self._homes: dict[Stored, tuple[Weight, range]] = {}
        weights = dict.fromkeys(weight for stage in plan.decoder.stages for weight in stage.declared)
        # A weight is held twice while it is placed, so the largest go first, when little else is in memory.
        for weight in track(sorted(weights, key=lambda weight: -torch.Size(weight.shape).numel()), "Loading weights"):
            parts = [tensors.read(part) for part in weight.parts]
            try:
                self._placed[weight] = backend.place(torch.cat(parts) if parts[1:] else parts[0], plan.operand(weight))
            except (OSError, MemoryError, torch.OutOfMemoryError) as cause:
                raise DeviceError(
                    f"The {backend.device.type} ran out of memory for {plan.weight_bytes / 1e9:,.1f} GB of weights. "
                    "Free some, or use a smaller model."
                ) from cause
            first = 0
            for part in weight.parts:
                self._homes[part] = weight, range(first, first + part.shape[0])
                first += part.shape[0]

    def of(self, stage: AnyStage) -> Weights:
        return tree_map(self._placed.__getitem__, stage.weights)

    def read(self, part: Stored) -> Tensor:
        """A stored tensor again, so that saving doesn't depend on the files that the model came from."""
        weight, rows = self._homes[part]
        return self._backend.restore(self._placed[weight], self._plan.operand(weight), rows)
