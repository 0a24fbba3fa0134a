"""A model's weights in memory, as its back end lays them out."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .._progress import track
from ..artifact.manifest import digest
from ..backends.backend import Backend, RankLinks
from ..backends.memory import forget_pages, is_mapped
from ..checkpoint.tensors import digest_tensor
from ..errors import CheckpointError, DeviceError, OptimumExtError
from ..modeling.layers.step import StepInputs
from ..modeling.weights import ShardedWeight, Slice, StoredTensor, Weight
from ..ops.graph import Operand
from ..plan.plan import Plan
from ..plan.sharding import slice_quantized, slice_tensor
from ..plan.tensors import CheckedTensors
from ..quantization.matrix import Matrix, join_rows, quantize


class HostEmbedding:
    """The embedding under embedding_on_disk: it runs on the host, from a table that stays in its file.

    Every rank looks tokens up in the whole table, which the system holds at most once for all of them.
    """

    def __init__(self, plan: Plan, tensors: CheckedTensors, read: Callable[[StoredTensor], Matrix]) -> None:
        """`read` also records a tensor's digest."""
        module = plan.decoder.embedding
        parts = tree_map(lambda weight: weight.parts[0], module.weights)
        self._layer, self._others = module.layer, tree_map(read, parts)
        del self._others["table"]  # with the mapping whose every page has just been touched
        self._table, self._scheme = tensors.as_stored(parts["table"]), parts["table"].scheme
        self._dtype, leaves = plan.dtype_of(parts["table"]), tree_leaves(self._table)
        self._mapped = list(filter(is_mapped, leaves))
        if len(self._mapped) < len(leaves) and sys.platform == "linux":
            warnings.warn(
                f"embedding_on_disk saves no memory with {plan.source.label}, whose table has to be converted. It "
                "does once that is exported.",
                stacklevel=2,
            )

    def __call__(self, tokens: Tensor, positions: Tensor, token_types: Sequence[int] | None = None) -> Tensor:
        """tokens[tokens], positions[tokens] -> [tokens, hidden], on their device"""
        rows = self._table[tokens.cpu()]
        for mapped in self._mapped:
            forget_pages(mapped)
        if isinstance(rows, Tensor):
            rows = quantize(rows.to(self._dtype), self._scheme) if self._scheme else rows.to(self._dtype)
        step = StepInputs(tokens=torch.arange(len(tokens), device="cpu"), positions=positions.cpu())
        if token_types is not None:
            step = replace(step, token_types=torch.tensor(token_types, dtype=torch.int32, device="cpu"))
        return replace(self._layer, vocabulary=len(tokens))(self._others | {"table": rows}, step).to(tokens.device)


class StoredWeights:
    """A model's weights as they lie in its files, with the digest that each tensor had when it was loaded."""

    def __init__(self, plan: Plan, digests: dict[str, str], files: CheckedTensors | None = None) -> None:
        self._plan, self.digests, self._files = plan, digests, files

    @property
    def digest(self) -> str:
        """A digest that a checkpoint and its artifacts share. Saved prefixes hold it, so it must never change."""
        return digest("".join(f"{name} {self.digests[name]}\n" for name in sorted(self.digests)).encode())

    def read(self, part: StoredTensor) -> Matrix:
        """Read a tensor from the files again, and check that it hasn't changed."""
        self._files = self._files or CheckedTensors(self._plan)
        if digest_tensor(tensor := self._files.read(part)) != self.digests[part.name]:
            raise CheckpointError(f"{self._plan.source.label} has changed since it was loaded. Load it again.")
        return tensor


class PlacedWeights(StoredWeights):
    """This rank's weights, placed on its device."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        tensors: CheckedTensors,
        links: RankLinks | None = None,
        beside: StoredWeights | None = None,
    ) -> None:
        """A draft head is placed `beside` its model's weights, and shares a table that the model has too."""
        super().__init__(plan, {}, tensors if plan.embeds_on_host else None)
        self._backend, self._placed = backend, dict[Weight, Matrix]()
        self._locations: dict[StoredTensor, tuple[Weight, int, range]] = {}  # its weight, its index there, and its rows

        def read(part: StoredTensor) -> Matrix:
            self.digests[part.name] = digest_tensor(tensor := tensors.read(part))
            if links:
                links.tick()
            return tensor

        # A weight is held twice while it is placed, so the largest go first, when little else is in memory.
        weights = sorted(plan.weights, key=lambda weight: -torch.Size(weight.shape).numel())
        for weight in weights if plan.rank else track(weights, "Loading weights"):
            try:
                shared = None
                if isinstance(beside, PlacedWeights) and weight.is_table:
                    shared = beside.table_like(read(weight.parts[0]), plan.operand(weight), backend)
                self._placed[weight] = (
                    backend.place(_pieces(weight, read), plan.operand(weight)) if shared is None else shared
                )
            except OptimumExtError:
                raise
            except (OSError, MemoryError, torch.OutOfMemoryError) as cause:
                raise DeviceError(
                    f"The {backend.device.type} ran out of memory for {plan.shard_bytes / 1e9:,.1f} GB of weights. "
                    "Free some, or use quantization or a smaller model."
                ) from cause
            first = 0
            for index, part in enumerate(weight.parts):
                self._locations[part] = weight, index, range(first, first + part.shape[0])
                first += 0 if weight.stacked else part.shape[0]
        self.nbytes = sum(self._placed[weight].nbytes for weight in weights)
        self.host_embedding = HostEmbedding(plan, tensors, read) if plan.embeds_on_host else None

    def table_like(self, table: Matrix, operand: Operand, backend: Backend) -> Matrix | None:
        """The placed weight that has this content, if there is one and another back end would lay it out alike."""
        content = digest_tensor(table)
        same = (weight for weight in self._placed if self.digests[weight.parts[0].name] == content)
        found = next((self._placed[weight] for weight in same if self._plan.operand(weight) == operand), None)
        return found if type(backend) is type(self._backend) else None

    def load(self, files: CheckedTensors, links: RankLinks | None) -> None:
        """Hand the weights to the back end. If its device takes them, the host keeps none, and rereads `files`."""
        placed = [self._placed[weight] for weight in self._plan.weights]
        self.loaded = self._backend.load(self._plan, placed, links)
        if self.loaded is not placed:
            self._files, self._placed = files, {}

    def read(self, part: StoredTensor) -> Matrix:
        """Read a tensor back from memory if it is there, so that saving doesn't depend on the model's files."""
        if not self._placed or part not in self._locations:
            return super().read(part)
        weight, index, rows = self._locations[part]
        placed = self._placed[weight][index] if weight.stacked else self._placed[weight]
        return self._backend.restore(placed, self._plan.operand(weight), rows)


def _pieces(weight: Weight, read: Callable[[StoredTensor], Matrix]) -> Iterator[Matrix]:
    def take(whole: Any, slices: Sequence[Slice]) -> Matrix:
        return slice_quantized(whole, slices, weight.scheme) if weight.scheme else slice_tensor(whole, slices)

    pieces: Iterator[Matrix] = map(read, weight.parts)
    if isinstance(weight, ShardedWeight):
        pieces = map(take, pieces, weight.slices)
    if weight.stacked and not weight.is_matrix:  # such as experts' biases, which a back end takes as one tensor
        return iter([torch.stack(list(pieces))])  # type: ignore[arg-type]
    return pieces if weight.stacked or len(weight.parts) == 1 else iter([join_rows(list(pieces))])
