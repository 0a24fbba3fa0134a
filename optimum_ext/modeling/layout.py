"""Where a family's checkpoints keep the tensors that its layers declare."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..checkpoint.tensors import Header
from .weights import StoredTensor

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_UNIT = "1"  # the name of an axis that only the checkpoint has
_OTHER_PREFIXES = (
    (r"\Amodel\.", ""),
    (r"\A", "model."),
    (r"\Amodel\.", "model.language_model."),
    (r"\A", "language_model."),
    (r"\Amodel\.", "model.text_model."),
    (r"\Amodel\.", "language_model."),
)


@dataclass(frozen=True)
class Origin:
    """The part of a checkpoint's tensor that is one declared tensor."""

    names: tuple[str, ...]  # a tied tensor has two
    shape: tuple[int, ...]  # of the whole, as the checkpoint has it
    axes: tuple[str, ...]
    span: slice  # of the rows of each group
    expert: int | None = None  # its place in a stack
    groups: int = 1  # runs of rows, each of which has a share of every fused tensor
    transposed: bool = False
    flips_groups: bool = False  # each group's share is transposed
    by_columns: bool = False  # `span` is of the columns

    def extract(self, whole: Tensor) -> Tensor:
        """Take the declared tensor out of the checkpoint's."""
        return self._view(whole).flatten(0, 1)

    def insert(self, whole: Tensor, declared: Tensor) -> None:
        """Write the declared tensor into its place in the checkpoint's."""
        (view := self._view(whole)).copy_(declared.reshape(view.shape))

    def take_rows(self, whole: Tensor) -> Tensor:
        """Take the declared rows out of a tensor with its outputs first, as codes and their scales are."""
        return self._by_group(whole).flatten(0, 1)

    def _view(self, whole: Tensor) -> Tensor:
        if self.by_columns:
            return whole[None, :, self.span]
        view = self._by_group(whole.mT if self.transposed else whole.squeeze(1) if _UNIT in self.axes else whole)
        return view.mT if self.flips_groups else view

    def _by_group(self, whole: Tensor) -> Tensor:
        return (whole if self.expert is None else whole[self.expert]).unflatten(0, (self.groups, -1))[:, self.span]


@dataclass(frozen=True)
class Layout:
    """Regular expressions, applied in order, that turn a declared name into the checkpoint's.

    Tensors that end up with one name are fused in the checkpoint, in the order of their declaration: along their first
    axis, and experts along a new one before it. The other fields are patterns of final names, but for `flipped`.
    """

    renames: Mapping[str, str] = field(default_factory=dict)
    transposed: str | None = None  # matrices that have their input first
    interleaved: Mapping[str, int] = field(default_factory=dict)  # fused in so many turns, such as head by head
    flipped: str | None = None  # declared names of interleaved matrices whose share of each turn is transposed
    side_by_side: str | None = None  # fused along their second axis
    depthwise: str | None = None  # convolutions' weights, with an axis of 1 before the taps

    def then(self, renames: Mapping[str, str]) -> "Layout":
        return replace(self, renames={**self.renames, **renames})

    def locate(self, parts: Iterable[StoredTensor]) -> dict[StoredTensor, Origin]:
        fused: dict[str, dict[int | None, list[StoredTensor]]] = {}
        for part in parts:
            name, expert = self._rename(part.name, part), _EXPERT.search(part.name)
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
        first, axis = members[0], int(_matches(self.side_by_side, name))
        groups = next((turns for pattern, turns in self.interleaved.items() if _matches(pattern, name)), 1)
        flips = [_matches(self.flipped, member.name) for member in members]
        shapes = [
            (member.shape[1] * groups, member.shape[0] // groups) if is_flipped else member.shape
            for member, is_flipped in zip(members, flips, strict=True)
        ]
        shape, axes = list(shapes[0]), list(members[-1].axes)
        shape[axis] = sum(each[axis] for each in shapes)
        axes[axis] = " + ".join(member.axes[axis] for member in members[:6]) + " + ..." * (len(members) > 6)
        if transposed := len(shape) == 2 and _matches(self.transposed, name):
            shape, axes = shape[::-1], axes[::-1]
        if len(shape) == 2 and _matches(self.depthwise, name):
            shape, axes = [shape[0], 1, shape[1]], [axes[0], _UNIT, axes[1]]
        if place is not None:
            shape, axes = [count, *shape], ["experts", *axes]
        names = (name, self._rename(first.tied_name, first)) if first.tied_name else (name,)
        origins, start = {}, 0
        for member, each, is_flipped in zip(members, shapes, flips, strict=True):
            span = slice(start, start := start + each[axis] // groups)
            origins[member] = Origin(
                names, tuple(shape), tuple(axes), span, place, groups, transposed, is_flipped, bool(axis)
            )
        return origins

    def _rename(self, name: str, part: StoredTensor) -> str:
        for pattern, replacement in () if part.keeps_name else self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def _matches(pattern: str | None, name: str) -> bool:
    return bool(pattern and re.search(pattern, name))


def best_layout(
    layouts: Sequence[Layout], parts: Sequence[StoredTensor], headers: Mapping[str, Header]
) -> dict[StoredTensor, Origin]:
    """Locate the parts by the first layout that finds the most of them in a checkpoint, by name and then by shape."""
    best: dict[StoredTensor, Origin] = {}
    most, probe = (-1, 0), parts[len(parts) // 2]  # one name rules most layouts out, where there may be 100,000
    likely = [layout for layout in layouts if layout.locate([probe])[probe].names[0] in headers]
    for layout in likely or layouts:
        origins = layout.locate(parts)
        found = [[headers[name].shape == at.shape for name in at.names if name in headers] for at in origins.values()]
        if (score := (sum(map(bool, found)), sum(map(any, found)))) > most:
            best, most = origins, score
        if min(score) == len(parts) or not headers:
            break
    return best


def with_other_prefixes(layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    """The layouts, and then each under the prefixes that base models, wrappers and multimodal models save it with."""
    return (*layouts, *(layout.then({pattern: prefix}) for pattern, prefix in _OTHER_PREFIXES for layout in layouts))


# How transformers 5 holds experts, and saves them when it isn't asked for the original form.
STACKED_EXPERTS = Layout(
    {
        r"experts\.\d+\.(gate|up)_proj\.weight": "experts.gate_up_proj",
        r"experts\.\d+\.down_proj\.weight": "experts.down_proj",
    }
)
