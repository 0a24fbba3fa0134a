"""A model's weights in memory, as its back end lays them out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .._progress import track
from ..artifact.manifest import digest
from ..artifact.tensors import digest_tensor
from ..backends.backend import Backend
from ..backends.memory import memory_of
from ..errors import CheckpointError, DeviceError, OptimumExtError
from ..export.plan import Plan
from ..export.tensors import CheckedTensors
from ..modeling.decoder import AnyStage
from ..modeling.weights import Cut, Group, Stored, Take, Weight
from ..ops.graph import Weights
from ..parallel.cutting import take_from, take_quantized
from ..parallel.links import Links
from ..quantization.matrix import Matrix, join_rows
from .host_embedding import HostEmbedding


def check_fit(plan: Plan) -> None:
    """Refuse weights that would only get a process killed. A GPU holds one rank's, and a host all of its ranks'."""
    config, device = plan.config, "cuda" if plan.config.target == "cuda" else "cpu"
    needed = plan.own_bytes * (config.local_ranks_size if device == "cpu" else 1)
    if needed > (memory := memory_of(plan.device) or 0):
        smaller = {None: "quantization='int8'", "int4": "a smaller model"}.get(
            config.quantization, "quantization='int4'"
        )
        advice = (
            "torch_dtype='bfloat16'" if config.torch_dtype == torch.float32 and not config.quantization else smaller
        )
        if device == "cuda":
            advice += (
                f", or {config.world_size * -(-needed // max(1, int(0.8 * memory)))} GPUs with tp_degree or pp_degree"
            )
        raise DeviceError(
            f"The weights take {needed / 1e9:,.1f} GB, but the {device} has {memory / 1e9:,.1f} GB of memory. "
            f"Use {advice}."
        )


class StoredWeights:
    """A model's weights where they came from, and the digest of each tensor as it was loaded."""

    def __init__(self, plan: Plan, digests: dict[str, str], files: CheckedTensors | None = None) -> None:
        self._plan, self.digests, self._files = plan, digests, files

    @property
    def digest(self) -> str:
        """The same for a checkpoint and its artifacts. Saved prefixes hold it, so it must never change its meaning."""
        return digest("".join(f"{name} {self.digests[name]}\n" for name in sorted(self.digests)).encode())

    def read(self, part: Stored) -> Matrix:
        """A stored tensor again."""
        self._files = self._files or CheckedTensors(self._plan)
        if digest_tensor(tensor := self._files.read(part)) != self.digests[part.name]:
            raise CheckpointError(f"{self._plan.source.label} has changed since it was loaded. Load it again.")
        return tensor


class PlacedWeights(StoredWeights):
    """This rank's. A weight that two stages declare, such as a tied embedding and head, is held once."""

    def __init__(self, plan: Plan, backend: Backend, tensors: CheckedTensors, links: Links | None = None) -> None:
        super().__init__(plan, {}, tensors if plan.embeds_on_host else None)
        self._backend, self._is_handed_over = backend, False
        self._placed: dict[Weight | Group, Matrix] = {
            Group(size): own for size, own in (links.groups if links else {}).items()
        }
        self._homes: dict[Stored, tuple[Weight, int, range]] = {}

        def read(part: Stored) -> Matrix:
            self.digests[part.name] = digest_tensor(tensor := tensors.read(part))
            if links:
                links.pulse.tick()
            return tensor

        # A weight is held twice while it is placed, so the largest go first, when little else is in memory.
        weights = sorted(plan.weights, key=lambda weight: -torch.Size(weight.shape).numel())
        for weight in weights if plan.rank else track(weights, "Loading weights"):
            try:
                self._placed[weight] = backend.place(_pieces(weight, read), plan.operand(weight))
            except OptimumExtError:
                raise
            except (OSError, MemoryError, torch.OutOfMemoryError) as cause:
                raise DeviceError(
                    f"The {backend.device.type} ran out of memory for {plan.own_bytes / 1e9:,.1f} GB of weights. "
                    "Free some, or use quantization or a smaller model."
                ) from cause
            first = 0
            for index, part in enumerate(weight.parts):
                self._homes[part] = weight, index, range(first, first + part.shape[0])
                first += 0 if weight.stacked else part.shape[0]
        self.nbytes = sum(self._placed[weight].nbytes for weight in weights)
        self.host_embedding = HostEmbedding(plan, tensors, read) if plan.embeds_on_host else None

    def of(self, stage: AnyStage) -> Weights:
        return tree_map(self._placed.__getitem__, stage.weights)

    def hand_over(self, files: CheckedTensors) -> list[Tensor]:
        """In the plan's order, for a device that can't give them back. From here on the host holds none."""
        self._files, self._is_handed_over = files, True
        return tree_leaves([self._placed.pop(weight) for weight in self._plan.weights])

    def read(self, part: Stored) -> Matrix:
        """While the whole is held, saving doesn't depend on the files that the model came from."""
        if self._is_handed_over or part not in self._homes:
            return super().read(part)
        weight, index, rows = self._homes[part]
        placed = self._placed[weight][index] if weight.stacked else self._placed[weight]
        return self._backend.restore(placed, self._plan.operand(weight), rows)


def _pieces(weight: Weight, read: Callable[[Stored], Matrix]) -> Iterator[Matrix]:
    def take(whole: Any, takes: Sequence[Take]) -> Matrix:
        return take_quantized(whole, takes, weight.scheme) if weight.scheme else take_from(whole, takes)

    pieces: Iterator[Matrix] = map(read, weight.parts)
    if isinstance(weight, Cut):
        pieces = map(take, pieces, weight.takes)
    return pieces if weight.stacked or len(weight.parts) == 1 else iter([join_rows(list(pieces))])
