"""Where a family's checkpoints keep the tensors that its layers declare."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from .weights import StoredTensor

_EXPERT = re.compile(r"\.experts\.(\d+)\.")


@dataclass(frozen=True)
class Origin:
    """The part of a checkpoint's tensor that is one declared tensor."""

    names: tuple[str, ...]  # a tied tensor has two
    shape: tuple[int, ...]  # of the whole, as the checkpoint has it
    axes: tuple[str, ...]
    transposed: bool
    index: tuple[int | slice, ...]

    def extract(self, whole: Tensor) -> Tensor:
        """Take the declared tensor out of the checkpoint's."""
        return (whole.mT if self.transposed else whole)[self.index]


@dataclass(frozen=True)
class Layout:
    """Regular expressions, applied in order, that turn a declared name into the checkpoint's.

    Tensors that end up with one name are fused in the checkpoint, in the order of their declaration: along their first
    axis, and experts along a new one before it. Matrices whose final name matches `transposed` have their input first.
    """

    renames: Mapping[str, str] = field(default_factory=dict)
    transposed: str | None = None

    def then(self, renames: Mapping[str, str]) -> "Layout":
        return Layout({**self.renames, **renames}, self.transposed)

    def locate(self, parts: Iterable[StoredTensor]) -> dict[StoredTensor, Origin]:
        fused: dict[str, dict[int | None, list[StoredTensor]]] = {}
        for part in parts:
            name, expert = self._rename(part.name), _EXPERT.search(part.name)
            place = int(expert[1]) if expert and not _EXPERT.search(name) else None
            fused.setdefault(name, {}).setdefault(place, []).append(part)
        origins: dict[StoredTensor, Origin] = {}
        for name, stack in fused.items():
            for place, members in stack.items():
                origins |= self._locate_fused(name, members, place, len(stack))
        return origins

    def _locate_fused(
        self, name: str, members: list[StoredTensor], place: int | None, count: int
    ) -> dict[StoredTensor, Origin]:
        first = members[0]
        shape = (sum(member.shape[0] for member in members), *first.shape[1:])
        axes = (" + ".join(member.axes[0] for member in members), *first.axes[1:])
        if transposed := len(shape) == 2 and bool(self.transposed and re.search(self.transposed, name)):
            shape, axes = shape[::-1], axes[::-1]
        if place is not None:
            shape, axes = (count, *shape), ("experts", *axes)
        names = (name, self._rename(first.tied_name)) if first.tied_name else (name,)
        origins, start = {}, 0
        for member in members:
            rows = slice(start, start := start + member.shape[0])
            origins[member] = Origin(names, shape, axes, transposed, (rows,) if place is None else (place, rows))
        return origins

    def _rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def best_layout(
    layouts: Iterable[Layout], parts: Sequence[StoredTensor], names: Container[str]
) -> dict[StoredTensor, Origin]:
    """Locate the parts by the first layout that finds the most of them among a checkpoint's `names`."""
    best: dict[StoredTensor, Origin] = {}
    most = -1
    for layout in layouts:
        origins = layout.locate(parts)
        found = sum(any(name in names for name in origin.names) for origin in origins.values())
        if found > most:
            best, most = origins, found
        if found == len(parts) or not names:
            break
    return best


def with_other_prefixes(layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    """The layouts, then each without `model.`, as a base model saves it, and with another, as a wrapper does."""
    bare = [layout.then({r"^model\.": ""}) for layout in layouts]
    wrapped = [layout.then({"^": "model."}) for layout in layouts]
    return (*layouts, *bare, *wrapped)


# How transformers 5 holds experts, and saves them when it isn't asked for the original form.
STACKED_EXPERTS = Layout(
    {
        r"experts\.\d+\.(gate|up)_proj\.weight": "experts.gate_up_proj",
        r"experts\.\d+\.down_proj\.weight": "experts.down_proj",
    }
)
