"""A model's weights in memory, as its back end lays them out."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._progress import track
from ..artifact.manifest import digest
from ..artifact.tensors import digest_tensor
from ..backends.backend import Backend
from ..backends.memory import memory_of
from ..errors import CheckpointError, DeviceError, OptimumExtError
from ..export.plan import Plan
from ..export.sizing import check_neuron_fit
from ..export.tensors import CheckedTensors
from ..modeling.decoder import AnyStage
from ..modeling.weights import Stored, Weight
from ..ops.graph import Weights


def check_fit(plan: Plan) -> None:
    """Refuse weights that would only get the process killed."""
    check_neuron_fit(plan)
    config, device = plan.config, "cuda" if plan.config.target == "cuda" else "cpu"
    if plan.weight_bytes > (memory := memory_of(device) or 0):
        advice = "torch_dtype='bfloat16'" if config.torch_dtype == torch.float32 else "a smaller model"
        raise DeviceError(
            f"The weights take {plan.weight_bytes / 1e9:,.1f} GB, but the {device} has "
            f"{memory / 1e9:,.1f} GB of memory. Use {advice}."
        )


class PlacedWeights:
    """A weight that two stages declare, such as a tied embedding and head, is held once."""

    def __init__(self, plan: Plan, backend: Backend, tensors: CheckedTensors) -> None:
        self._plan, self._backend = plan, backend
        self._placed: dict[Weight, Tensor] = {}
        self._homes: dict[Stored, tuple[Weight, int, range]] = {}
        self._files: CheckedTensors | None = None
        self._digests = digests = dict[str, str]()

        def read(part: Stored) -> Tensor:
            digests[part.name] = digest_tensor(tensor := tensors.read(part))
            return tensor

        # A weight is held twice while it is placed, so the largest go first, when little else is in memory.
        for weight in track(
            sorted(plan.weights, key=lambda weight: -torch.Size(weight.shape).numel()), "Loading weights"
        ):
            try:
                self._placed[weight] = backend.place(_pieces(weight, read), plan.operand(weight))
            except OptimumExtError:
                raise
            except (OSError, MemoryError, torch.OutOfMemoryError) as cause:
                raise DeviceError(
                    f"The {backend.device.type} ran out of memory for {plan.weight_bytes / 1e9:,.1f} GB of weights. "
                    "Free some, or use a smaller model."
                ) from cause
            first = 0
            for index, part in enumerate(weight.parts):
                self._homes[part] = weight, index, range(first, first + part.shape[0])
                first += 0 if weight.stacked else part.shape[0]
        # The same for a checkpoint and its artifacts. Saved prefixes hold it, so it must never change its meaning.
        self.digest = digest("".join(f"{name} {digests[name]}\n" for name in sorted(digests)).encode())

    def of(self, stage: AnyStage) -> Weights:
        return tree_map(self._placed.__getitem__, stage.weights)

    def hand_over(self, files: CheckedTensors) -> list[Tensor]:
        """In the plan's order, for a device that can't give them back. From here on the host holds none."""
        self._files = files
        return [self._placed.pop(weight) for weight in self._plan.weights]

    def read(self, part: Stored) -> Tensor:
        """A stored tensor again. While it is held, saving doesn't depend on the files that the model came from."""
        if self._files is not None:
            if digest_tensor(tensor := self._files.read(part)) != self._digests[part.name]:
                raise CheckpointError(f"{self._plan.source.label} has changed since it was loaded. Load it again.")
            return tensor
        weight, index, rows = self._homes[part]
        placed = self._placed[weight][index] if weight.stacked else self._placed[weight]
        return self._backend.restore(placed, self._plan.operand(weight), rows)


def _pieces(weight: Weight, read: Callable[[Stored], Tensor]) -> Iterator[Tensor]:
    if weight.stacked or len(weight.parts) == 1:
        return map(read, weight.parts)
    return iter([torch.cat([read(part) for part in weight.parts])])
