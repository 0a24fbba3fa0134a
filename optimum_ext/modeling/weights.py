"""How a layer declares its weights. Names and shapes are Llama's; a `Layout` says where other checkpoints differ."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..quantization.scheme import Scheme


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as an artifact stores it. A matrix has its output axis first."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # what each dimension counts: hidden, heads, kv_heads, mlp, vocab and so on
    tied_name: str | None = None  # another name that the same tensor may be stored under, instead or as well
    float32: bool = False  # whatever the model's dtype
    optional: bool = False  # zeros where a checkpoint lacks it
    scheme: Scheme | None = None  # if it is quantized
    is_calibrated: bool = False  # it comes from a folder of KV scales, and not with the model
    stays_float: bool = False  # a matrix that is never quantized
    keeps_name: bool = False  # under any layout, as a classifier's tensors do, which lie outside the family's model


@dataclass(frozen=True)
class Weight:
    """An input of a graph: stored tensors, joined along their first axis or stacked along a new one."""

    parts: tuple[StoredTensor, ...]
    stacked: bool = False

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each part."""
        return [part.shape for part in self.parts]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = self.shapes
        return (len(shapes), *shapes[0]) if self.stacked else (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def scheme(self) -> Scheme | None:
        return self.parts[0].scheme

    @property
    def is_matrix(self) -> bool:
        """Whether only the linear ops read it, so that a back end may pack it."""
        return len(axes := self.parts[0].axes) == 2 and not {"groups", "taps", "buckets"}.intersection(axes)

    @property
    def is_table(self) -> bool:
        """Whether it has a row for each token of the vocabulary. A block only looks rows up in such a weight."""
        return "vocab" in self.parts[0].axes


@dataclass(frozen=True)
class Slice:
    """What a rank holds of an axis: from `start` to `stop`, and then zeros up to `size`."""

    start: int
    stop: int
    size: int
    grain: int = field(default=1, compare=False)  # that every rank's start is a multiple of

    @classmethod
    def share(cls, count: int, parts: int, index: int, multiple: int = 1) -> "Slice":
        """Rank `index`'s slice of `count` things divided into `parts`, each padded to a multiple of `multiple`."""
        size = -(-count // (parts * multiple)) * multiple
        return cls(min(index * size, count), min((index + 1) * size, count), size, size)

    def times(self, unit: int) -> "Slice":
        return Slice(self.start * unit, self.stop * unit, self.size * unit, self.grain * unit)

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class ShardedWeight(Weight):
    """A rank's slice of a weight."""

    slices: tuple[tuple[Slice, ...], ...] = ()  # for each part and axis

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(axis.size for axis in slices) for slices in self.slices]

    @property
    def scheme(self) -> Scheme | None:
        """The shard's quantization. If a shard may begin inside a group, groups shrink and repeat their scale."""
        whole, depth, axis = self.parts[0].scheme, self.parts[0].shape[-1], self.slices[0][-1]
        if whole is None or whole.group == depth:
            return whole and replace(whole, group=axis.size)
        return replace(whole, group=whole.group if axis.size >= depth else math.gcd(whole.group, axis.grain))


@dataclass(frozen=True)
class Group:
    """Stands among the weights for the group of `size` consecutive ranks that this rank is in."""

    size: int


def declare(
    name: str, tied_name: str | None = None, /, float32: bool = False, optional: bool = False, **axes: int
) -> Weight:
    """One stored tensor, as in `declare("norm.weight", hidden=576)`."""
    return Weight((StoredTensor(name, tuple(axes.values()), tuple(axes), tied_name, float32, optional),))


def as_floats(weight: Weight) -> Weight:
    return replace(weight, parts=tuple(replace(part, stays_float=True) for part in weight.parts))


def join(*weights: Weight) -> Weight:
    return Weight(tuple(part for weight in weights for part in weight.parts))


def stack_weights(weights: Iterable[Weight]) -> Weight:
    return Weight(join(*weights).parts, stacked=True)
