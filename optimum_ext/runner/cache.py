"""`Cache`: what a rank's layers keep between steps.

Each page group starts with its reserved pages, and grows towards what memory has room for only when requests need more.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from .._progress import logger
from ..backends.runner import GraphRunner
from ..engine.executor import Limits, Row
from ..errors import DeviceError
from ..ops.graph import Operand
from ..plan.graphs import cache_name
from ..plan.memory import pages_on_device, pages_on_host, pool_pages, sliding_pages_with_room, states_with_room
from ..plan.plan import Plan

_ROOM_FOR_PREFIXES = 4  # on a GPU, times what is reserved for the sequences in flight

SavedCache = Mapping[str, Tensor]  # one sequence's, on the host, under the names of `CacheSpec.saved`


def pages_with_room(plan: Plan, coming: Plan | None = None) -> int | None:
    """The pages that this rank has memory for, beside the weights and the largest step. None on Neuron.

    `coming` is a model that is yet to be loaded, with as many pages. It counts if it has the same target.
    """
    plans = [plan, coming] if coming and coming.config.target == plan.config.target else [plan]
    if (free := plan.backend_class.free_memory(plan)) is not None:
        return pages_on_device(plans, free - sum(other.shard_bytes for other in plans[1:]))
    return None if plan.backend_class.fixed_shapes else pages_on_host(plans)


def pages_beside_draft(target: Plan, draft: Plan) -> int | None:
    """The pages that a model will have room for, given its loaded draft model. None if they don't share memory."""
    if draft.config.target != target.config.target:
        return None
    same_pages = draft.config.with_changes(pa_block_size=target.config.pa_block_size)
    return pages_with_room(replace(draft, config=same_pages), coming=target)


def fit_pool(plan: Plan, limits: Limits, room: int | None) -> Limits:
    """Size the pool: as many pages as are of use and have room, unless the user has named a number."""
    config = plan.config
    if room is not None:
        states = states_with_room(plan)  # snapshots may fill them, while each has a page or two in the cache to go with
        snapshots = config.is_prefix_caching * limits.reserved_pages // 2
        limits = replace(limits, states=states, reserved_states=min(states, plan.states + snapshots))
    if room is None or config.pa_num_blocks:
        return limits
    if room < config.pages_per_sequence:
        _report_no_room(plan, room * limits.page_size)
    elif room < limits.pages:
        logger.info("There is room for the KV of %s tokens. Requests beyond that wait.", f"{room * limits.page_size:,}")
    if not plan.backend_class.uses_host_memory:
        reserved = min(limits.reserved_pages * (_ROOM_FOR_PREFIXES if limits.prefix_caching else 1), room)
    else:  # cached prefixes come to fill what is reserved, and other programs share the host's memory
        reserved = min(limits.reserved_pages, room // 2)
    pages = max(pool_pages(config, room), reserved)
    return replace(limits, pages=pages, reserved_pages=reserved, sliding_pages=sliding_pages_with_room(plan, pages))


def _report_no_room(plan: Plan, tokens: int) -> None:
    """Memory doesn't hold one full sequence. On a CPU that is only a warning, since there the room is an estimate."""
    config, shorter = plan.config, f"sequence_length={tokens}, " if tokens else ""
    problem = f"has room for the KV of {tokens:,} tokens, but sequence_length={config.sequence_length}."
    if not plan.backend_class.uses_host_memory:
        raise DeviceError(
            f"Beside the weights and a step, the {plan.backend_class.device_noun} {problem} Use {shorter}"
            "is_chunked_prefill=True, kv_cache_dtype='int8', quantization or a higher tp_degree."
        )
    warnings.warn(
        f"Beside the weights and a step, this machine {problem} A longer request may run out of memory. "
        f"Use {shorter}kv_cache_dtype='int8' or quantization.",
        stacklevel=2,
    )


class Cache:
    """The tensors that the layers' CacheSpecs declare. The engine hands out their pages and slots."""

    def __init__(self, plan: Plan, limits: Limits, runner: GraphRunner) -> None:
        self._plan, self._limits, self._runner = plan, limits, runner
        self._page_slots = limits.page_size // plan.config.num_cores_per_group
        self._groups = {at: plan.windows.index(spec.window) for at, spec in enumerate(plan.caches) if spec.tensors}
        self.states = min(limits.reserved_states, plan.states)  # beside the scratch slot
        self.pages = [limits.reserved_in(window) for window in plan.windows]  # in each group, beside the scratch page
        tensors = self._state_operands(self.states) | plan.lora_operands
        for group, pages in enumerate(self.pages):
            tensors |= self._operands(group, pages)
        try:
            runner.resize_cache(tensors)
        except (OSError, OverflowError, RuntimeError) as cause:
            raise DeviceError(
                f"A KV pool of {max(self.pages):,} pages takes {_size_of(tensors) / 1e9:,.1f} GB, which the "
                f"{runner.device.type} doesn't have. Use a smaller batch_size, sequence_length or pa_num_blocks."
            ) from cause

    def make_room(self, rows: Sequence[Row]) -> None:
        """Grow the groups, if need be, to hold the pages of these rows."""
        for group, pages in enumerate(self.pages):
            if pages < self._limits.pages:
                self._grow_to(group, max(max(row.pages[group]) for row in rows))
        if self.states < self._limits.states:
            self._grow_states_to(max(slot for row in rows for _, slot in row.saves))

    def read(self, pages: Sequence[Sequence[int]], length: int, state: int) -> SavedCache:
        """Copy a sequence's first tokens, and the state in this slot, to the host."""
        saved, read = {}, self._runner.read_pages
        for place, (layer, spec) in enumerate(zip(self._plan.layers, self._plan.caches, strict=True)):
            if spec.tensors:
                by_page = [read(cache_name(place, name), pages[self._groups[place]]) for name in spec.tensors]
                saved[str(layer)] = torch.stack(by_page).transpose(1, 2).flatten(2, 3)[:, :, :length].contiguous()
            saved |= {f"{layer}.{name}": read(cache_name(place, name), [state])[0] for name in spec.states}
        return saved

    def write(self, saved: SavedCache, index: int, pages: Sequence[int]) -> None:
        """Copy page `index` of what `read` gave into one page of each group. A group whose page is 0 is skipped."""
        for group, page in enumerate(pages):
            self._grow_to(group, page)
        for place, group in self._groups.items():
            if pages[group]:
                page_values = page_of(saved[str(self._plan.layers[place])], index, self._page_slots)
                for name, values in zip(self._plan.caches[place].tensors, page_values, strict=True):
                    self._runner.write_page(cache_name(place, name), pages[group], values)

    def write_state(self, saved: SavedCache, slot: int) -> None:
        self._grow_states_to(slot)
        for place, (layer, spec) in enumerate(zip(self._plan.layers, self._plan.caches, strict=True)):
            for name in spec.states:
                self._runner.write_page(cache_name(place, name), slot, saved[f"{layer}.{name}"])

    def _state_operands(self, states: int) -> dict[str, Operand]:
        return {
            cache_name(layer, name): state.operand.sized({"states": states + 1})
            for layer, spec in enumerate(self._plan.caches)
            for name, state in spec.states.items()
        }

    def _operands(self, group: int, pages: int) -> dict[str, Operand]:
        sizes = {"pages": pages + 1, "page_slots": self._page_slots}
        return {
            cache_name(layer, name): operand.sized(sizes)
            for layer, spec in enumerate(self._plan.caches)
            if self._groups.get(layer) == group
            for name, operand in spec.tensors.items()
        }

    def _grow_to(self, group: int, page: int) -> None:
        """Grow a group to hold this page. It at least doubles, so copying costs a constant for each page."""
        if page <= (held := self.pages[group]):
            return
        most = self._limits.most_in(self._plan.windows[group])  # only a pin or a prefix that is to be saved needs more
        pages = min(max(page, 2 * held), most if page <= most else self._limits.pages)
        self._enlarge(self._operands(group, held), self._operands(group, pages))
        self.pages[group] = pages

    def _grow_states_to(self, slot: int) -> None:
        if slot > self.states:
            states = min(max(slot, 2 * self.states), self._limits.states)
            self._enlarge(self._state_operands(self.states), self._state_operands(states))
            self.states = states

    def _enlarge(self, smaller: Mapping[str, Operand], larger: Mapping[str, Operand]) -> None:
        added = _size_of(larger) - _size_of(smaller)
        no_memory = DeviceError(
            f"The KV pool needs {added / 1e9:,.1f} GB more for the requests in flight, which the "
            f"{self._runner.device.type} no longer has. Free some memory, or set pa_num_blocks, whose pages are "
            "reserved when the model is loaded."
        )
        free = self._plan.backend_class.free_memory(self._plan)
        if free is not None and free < added + max((operand.nbytes for operand in larger.values()), default=0):
            raise no_memory
        try:
            self._runner.resize_cache(larger)
        except (OSError, torch.OutOfMemoryError) as cause:
            raise no_memory from cause


def _size_of(tensors: Mapping[str, Operand]) -> int:
    return sum(operand.nbytes for operand in tensors.values())


def page_of(sequence: Tensor, index: int, page_size: int) -> Tensor:
    return sequence[:, :, index * page_size : (index + 1) * page_size]


def in_whole_pages(saved: SavedCache, page_size: int) -> SavedCache:
    paged = {name: tensor for name, tensor in saved.items() if name.isdigit()}
    return {**saved, **{name: functional.pad(kv, (0, 0, 0, -kv.shape[2] % page_size)) for name, kv in paged.items()}}
