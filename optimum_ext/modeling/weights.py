"""How a layer declares its weights. Names and shapes are Llama's; a `Layout` says where other checkpoints differ."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Stored:
    """A tensor as an artifact stores it. A matrix has its output axis first."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # what each dimension counts: hidden, heads, kv_heads, mlp, vocab and so on
    tied_name: str | None = None  # another name that the same tensor may be stored under, instead or as well
    float32: bool = False  # whatever the model's dtype
    optional: bool = False  # zeros where a checkpoint lacks it


@dataclass(frozen=True)
class Weight:
    """An input of a graph: stored tensors, joined along their first axis or stacked along a new one."""

    parts: tuple[Stored, ...]
    stacked: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        if self.stacked:
            return (len(self.parts), *self.parts[0].shape)
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def is_matrix(self) -> bool:
        """Whether only the linear ops read it, so that a back end may pack it."""
        return len(self.parts[0].axes) == 2 and "hidden" in self.parts[0].axes


def declare(
    name: str, tied_name: str | None = None, /, float32: bool = False, optional: bool = False, **axes: int
) -> Weight:
    """One stored tensor, as in `declare("norm.weight", hidden=576)`."""
    return Weight((Stored(name, tuple(axes.values()), tuple(axes), tied_name, float32, optional),))


def join(*weights: Weight) -> Weight:
    return Weight(tuple(part for weight in weights for part in weight.parts))


def pile(weights: Iterable[Weight]) -> Weight:
    return Weight(join(*weights).parts, stacked=True)
