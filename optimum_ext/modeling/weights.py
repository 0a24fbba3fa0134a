"""How a layer declares its weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # what each dimension counts: hidden, heads, kv_heads, mlp or vocab
    tied_name: str | None = None  # another name that the same tensor may be stored under, instead or as well


@dataclass(frozen=True)
class Weight:
    """An input of a graph: stored tensors, joined along their first axis."""

    parts: tuple[Stored, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])


def declare(name: str, tied_name: str | None = None, /, **axes: int) -> Weight:
    """One stored tensor, as in `declare("norm.weight", hidden=576)`."""
    return Weight((Stored(name, tuple(axes.values()), tuple(axes), tied_name),))


def join(*weights: Weight) -> Weight:
    return Weight(tuple(part for weight in weights for part in weight.parts))
