"""The engine's executor for a model over several ranks."""

import weakref
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor

from ..engine.executor import Limits, Row, RowResult
from ..engine.timeline import Timeline
from ..errors import DeviceError
from ..modeling.weights import Slice
from ..plan.plan import Plan
from ..plan.sharding import Heads, RankPlacement, slice_tensor
from ..runner.cache import page_of
from ..runner.stages import HiddenStateHook
from .coordinator import PendingCall, WorkerPool
from .messages import Message, pack_rows, unpack_outcomes


@dataclass(frozen=True)
class _Launched:
    asked: PendingCall
    timeline: Timeline

    def read(self) -> list[RowResult]:
        with self.timeline.span("ranks"):
            (answer,) = self.asked.wait().values()
        return unpack_outcomes(answer.tensors)


class DistributedExecutor:
    """Each rank has an executor, and so a KV pool, that goes when this does."""

    def __init__(
        self,
        plan: Plan,
        crew: WorkerPool,
        owner: object,
        limits: Limits,
        timeline: Timeline,
        hook: HiddenStateHook | None,
    ) -> None:
        """`owner` keeps the ranks alive."""
        self._plan, self._crew, self._owner, self._timeline, self._hook = plan, crew, owner, timeline, hook
        self._page_size, self._kv_group, self._id = limits.page_size, plan.config.num_cores_per_group, id(self)
        self._answering = (plan.config.world_size - plan.place.width,)
        settings = plan.config.model_dump(include={"on_device_sampling", "async_mode", "capacity_factor"})
        weakref.finalize(self, crew.tell, {"do": "drop", "core": self._id})
        opening = {"do": "open", "core": self._id, "limits": asdict(limits), "settings": settings}
        crew.timelines[self._id] = timeline
        for rank, answer in sorted(
            crew.ask(Message(opening | {"is_tapped": hook is not None}), crew.everyone).wait().items()
        ):
            if refusal := answer.header["refusal"]:
                raise DeviceError(f"Rank {rank}: {refusal}")

    def launch(self, rows: Sequence[Row], after: _Launched | None) -> _Launched:
        with self._timeline.span("send"):
            header = {"do": "step", "core": self._id, "after": after and after.asked.number}
            show = partial(self._show, rows) if self._hook else None
            asked = self._crew.ask(Message(header, pack_rows(rows)), self._answering, show)
        if self._hook:  # it is called from other threads, and must find the requests as they are now
            asked.wait()
        return _Launched(asked, self._timeline)

    def read_kv(self, pages: Sequence[Sequence[int]], length: int) -> list[Tensor]:
        """As one rank would hold it, so that it can be loaded under any degrees."""
        kv_group, blocks, held = self._kv_group, self._plan.decoder.blocks, -(-length // self._kv_group)
        command = Message({"do": "read_kv", "core": self._id, "pages": list(pages), "length": held})
        states = (stage.layer.attention.state(self._plan.config.torch_dtype) for stage in blocks)
        pages_of_all = (state.sized({"pages": 1, "page_slots": held * kv_group}) for state in states)
        whole = [torch.empty(page.sizes[1:], dtype=page.dtype, device="cpu") for page in pages_of_all]
        for rank, answer in self._crew.ask(command, self._crew.everyone).wait().items():
            for (index, heads), own in zip(self._heads_of(rank), answer.tensors, strict=True):
                whole[index][:, heads.start : heads.stop, rank % kv_group :: kv_group] = own[:, : len(heads)]
        return [layer[:, :, :length].contiguous() for layer in whole]

    def write_kv(self, kv: Sequence[Tensor], index: int, pages: Sequence[int]) -> None:
        layers, kv_group = [page_of(sequence, index, self._page_size) for sequence in kv], self._kv_group

        def own(rank: int) -> Message:
            tensors = [
                slice_tensor(layers[layer][:, :, rank % kv_group :: kv_group], (Slice(0, 2, 2), heads))
                for layer, heads in self._heads_of(rank)
            ]
            return Message({"do": "write_kv", "core": self._id, "pages": list(pages)}, tensors)

        self._crew.ask([own(rank) for rank in self._crew.everyone])

    def _heads_of(self, rank: int) -> list[tuple[int, Slice]]:
        """Its layers, each with its KV heads."""
        place, blocks = RankPlacement.of(self._plan.config, rank), self._plan.decoder.blocks
        return [
            (i, Heads.of(blocks[i].layer.attention, place.width, place.index).kv) for i in place.layers(len(blocks))
        ]

    def _show(self, rows: Sequence[Row], message: Message) -> Tensor:
        assert self._hook is not None
        spans = [(rows[index], range(start, stop)) for index, start, stop in message.header["spans"]]
        with torch.inference_mode():
            self._hook(message.header["stage"], message.tensors[0], spans)
        return message.tensors[0]
