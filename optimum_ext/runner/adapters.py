"""LoRA adapters that aren't merged: reading one for a model's layers, and laying it out for a rank's slots."""

import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Set

import torch
from torch import Tensor

from ..checkpoint.adapter import Adapter, only_merged
from ..checkpoint.adapter.changes import canonical_ref
from ..checkpoint.location import Location
from ..checkpoint.names import ADAPTER_CONFIG_NAME
from ..configs.validated import require
from ..engine.adapters import LoadedAdapter
from ..errors import CheckpointError
from ..modeling.layers.lora import linear_layers
from ..modeling.layout import Origin
from ..modeling.weights import ShardedWeight, Slice, StoredTensor
from ..plan.graphs import lora_name
from ..plan.plan import Plan
from ..plan.sharding import slice_tensor

Factors = Mapping[str, tuple[Tensor, Tensor, float]]  # A, B and the scale, by the name of a stored tensor

_ANOTHER_BASE = "It was trained on another base."
_LAYER, _HUB_ID = re.compile(r"\.\d+\."), re.compile(r"\w[\w.-]*/[\w.-]+")


def read_adapter(
    plan: Plan, name: str | os.PathLike[str], revision: str | None, subfolder: str | None
) -> LoadedAdapter:
    """Read a PEFT adapter from a folder or the Hub, and check that this model can run it."""
    require(plan.config.max_loras > 0, "Adapters need slots, but max_loras=0. Load the model with max_loras=1 or more.")
    location = Location(name, plan.source.options.elsewhere(revision, subfolder=subfolder), [ADAPTER_CONFIG_NAME])
    if not (location.folder / ADAPTER_CONFIG_NAME).is_file():
        raise CheckpointError(f"{location.label} is no adapter: it has no {ADAPTER_CONFIG_NAME}.")
    changes, label = (adapter := Adapter(location)).low_rank_changes(), f"The adapter {location.label}"
    targets, factors = _find_targets(plan, list(changes)), dict[str, tuple[Tensor, Tensor, float]]()
    adaptable = {
        part for block in plan.decoder.blocks for _, weight in linear_layers(block.weights) for part in weight.parts
    }
    for target, (a, b, scale) in changes.items():
        module = target.removesuffix(".weight")
        if not (parts := targets.get(canonical_ref(target).tensor)):
            raise CheckpointError(f"{label} changes {module}, which {plan.source.label} lacks. {_ANOTHER_BASE}")
        if not adaptable.issuperset(parts):
            raise only_merged(f"{label} changes {module}")
        shape = (origin := next(iter(parts.values()))).shape[:: -1 if origin.transposed else 1]
        if (*b.shape, *a.shape) != (shape[0], len(a), len(a), shape[1]):
            raise CheckpointError(
                f"{label} has factors {list(b.shape)} and {list(a.shape)} for {module}, which is {list(shape)} in "
                f"{plan.source.label}. {_ANOTHER_BASE}"
            )
        require(
            len(a) <= (most := plan.config.max_lora_rank),
            f"{label} has rank {len(a)}, but max_lora_rank={most}. Load the model with max_lora_rank={len(a)}.",
        )
        if not all(each.to(plan.config.torch_dtype).isfinite().all() for each in (a, b.float() * scale)):
            raise CheckpointError(f"{label} has values for {module} that aren't finite in the model's dtype.")
        factors |= {part.name: (a, origin.take_rows(b), scale) for part, origin in parts.items()}
    _check_base(plan, adapter, factors.keys(), {part.name for part in adaptable})
    return LoadedAdapter(_digest(factors), factors)


def _check_base(plan: Plan, adapter: Adapter, changed: Set[str], adaptable: set[str]) -> None:
    """Look for signs of another base that has the same widths: fewer layers, or another name on the Hub."""
    options = adapter.options
    modules = options.get("target_modules")
    is_partial = options.get("layers_to_transform") is not None or options.get("exclude_modules")
    if isinstance(modules, list) and not is_partial and not _LAYER.search(f".{'.'.join(map(str, modules))}."):
        kinds = {_LAYER.sub(".", name) for name in changed}
        if missing := [name for name in adaptable - changed if _LAYER.sub(".", name) in kinds]:
            raise CheckpointError(
                f"The adapter {adapter.label} is for every layer, but has nothing for {min(missing)} of "
                f"{plan.source.label}. {_ANOTHER_BASE}"
            )
    theirs, ours = str(options.get("base_model_name_or_path")), plan.config.checkpoint_id or ""
    if all(map(_HUB_ID.fullmatch, (theirs, ours))) and theirs.split("/")[1].lower() != ours.split("/")[1].lower():
        warnings.warn(f"The adapter {adapter.label} was trained on {theirs}, but this model is {ours}.", stacklevel=4)


def _find_targets(plan: Plan, names: list[str]) -> dict[str, dict[StoredTensor, Origin]]:
    """The model's matrices by their names in transformers, under the layout that has most of the adapter's."""
    wanted, best, most = {canonical_ref(name).tensor for name in names}, {}, -1
    weights = (weight for module in plan.decoder.modules for weight in module.declared)
    # One expert stands for its stack, which is only ever refused.
    parts = [part for each in weights if each.is_matrix for part in each.parts[: 1 if each.stacked else None]]
    for layout in plan.decoder.layouts:
        found: dict[str, dict[StoredTensor, Origin]] = {}
        for part, origin in layout.locate(dict.fromkeys(parts)).items():
            for name in origin.names:
                found.setdefault(canonical_ref(name).tensor, {})[part] = origin
        if (count := len(wanted & found.keys())) > most:
            best, most = found, count
        if most == len(wanted):
            break
    return best


def _digest(factors: Factors) -> bytes:
    """A cryptographic digest, since it is all that keeps two adapters' cached pages apart."""
    digest = hashlib.sha256()
    for name, (a, b, scale) in sorted(factors.items()):
        digest.update(f"{name} {len(a)} {scale!r}".encode())
        for factor in (a, b):
            digest.update(factor.float().contiguous().numpy().data)
    return digest.digest()


def slot_contents(plan: Plan, factors: Factors) -> Iterator[tuple[str, Tensor]]:
    """What this rank's slot holds of an adapter, as each cache tensor's name and values."""
    for index, layers in zip(plan.layers, plan.lora_slots, strict=True):
        for layer, (_, weight) in zip(layers, linear_layers(plan.shard.blocks[index].weights), strict=True):
            names = [lora_name(index, name) for name in layer.names]
            operands = (plan.lora_operands[name] for name in names)
            down, up, ranks = (torch.zeros(each.sizes[1:], dtype=each.dtype, device="cpu") for each in operands)
            pieces = zip(weight.parts, down.split(layer.rank), up.split(list(layer.widths), dim=1), strict=True)
            for place, (part, part_down, part_up) in enumerate(pieces):
                if part.name in factors:
                    a, b, scale = factors[part.name]
                    if isinstance(weight, ShardedWeight):
                        rows, columns = weight.slices[place]
                        a, b = slice_tensor(a, [Slice(0, len(a), len(a)), columns]), slice_tensor(b, [rows])
                    part_down[: len(a)], part_up[: len(a)], ranks[place] = a, b.T.float() * scale, len(a)
            yield from zip(names, (down, up, ranks), strict=True)
