"""optimum-neuron's stateful `forward`."""

import math
from typing import Any

import torch

from ..engine.admission import check_params, check_prompt
from ..engine.core import EngineCore
from ..engine.executor import Want
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from .generation import new_seed
from .inputs import PaddedBatch, matrix


class Slots:
    """Sequences that the caller numbers and feeds. Each is a paused request, whose pages are lent while it waits."""

    def __init__(self, core: EngineCore, output_logits: bool) -> None:
        self._core = core
        on_device = Want.TOKEN_AND_LOGITS if output_logits else Want.TOKEN
        self._want = Want.LAST_LOGITS if core.limits.max_topk is None else on_device
        self._slots: dict[int, tuple[Request, int]] = {}  # with how many tokens it has been fed

    def step(self, batch: PaddedBatch, position_ids: Any, seq_ids: Any, sampling_params: Any) -> Any:
        core, rows = self._core, len(batch.ids)
        slots, feeds = self._read_slots(seq_ids, rows), batch.runs(position_ids)
        with core.lock:
            arguments = zip(slots, feeds, self._read_params(sampling_params, rows), strict=True)
            prepared = [self._prepare(slot, *feed, params) for slot, feed, params in arguments]
            for slot, (start, tokens), own in zip(slots, feeds, prepared, strict=True):
                if start == 0:
                    self._free(slot)
                request = self._slots.get(slot, (own,))[0]
                self._slots[slot] = request, start + len(tokens)
                request.params, request.seed = own.params, own.seed
                core.resume(request, start, tokens, 1)
                if request is own:
                    core.add([request])
            requests = [self._slots[slot][0] for slot in slots]
            core.run(requests, raises=False)
            for slot in [slot for slot, (request, _) in self._slots.items() if request.error]:
                self._free(slot)
            core.run(requests)
            drawn = torch.tensor([request.tokens[-1] for request in requests], device="cpu").to(batch.device)
            if self._want is Want.TOKEN:
                return drawn
            logits = torch.stack([request.logits for request in requests]).to(batch.device)
        return logits if self._want is Want.LAST_LOGITS else (drawn, logits)

    def reset(self) -> None:
        with self._core.lock:
            for slot in list(self._slots):
                self._free(slot)

    def _free(self, slot: int) -> None:
        if slot in self._slots:
            self._core.remove(self._slots[slot][0])
            del self._slots[slot]

    def _prepare(self, slot: int, start: int, tokens: list[int], params: SamplingParams) -> Request:
        """Checks a row, changing nothing. The request is the slot's new one, or else only carries the parameters."""
        known, fed = (self._slots[slot][0].tokens, self._slots[slot][1]) if slot in self._slots else ([], 0)
        if start > fed:
            raise InputError(
                f"Slot {slot} holds {fed} tokens, so position {start} doesn't follow them. Encode its context first, "
                "with positions from 0."
            )
        if start == 0:
            check_prompt(tokens, False, self._core.limits)
        self._core.check_resumable(known[:start] + tokens, len(tokens), 1)
        params = check_params(params, self._core.limits)
        return Request(
            -1, list(tokens), params, math.inf, seed=new_seed() if params.temperature else 0, want=self._want
        )

    def _read_slots(self, seq_ids: Any, rows: int) -> list[int]:
        slots, count = seq_ids.tolist() if hasattr(seq_ids, "tolist") else seq_ids, self._core.limits.max_batch_size
        fits = isinstance(slots, list | tuple) and all(type(slot) is int and 0 <= slot < count for slot in slots)
        if not fits or not len(set(slots)) == len(slots) == rows:
            raise InputError(
                f"seq_ids must give each of the {rows} rows a slot of its own, from 0 to {count - 1} as "
                f"max_batch_size={count}, not {slots!r:.80}."
            )
        return list(slots)

    def _read_params(self, sampling_params: Any, rows: int) -> list[SamplingParams]:
        if sampling_params is None:
            return [SamplingParams(temperature=0)] * rows
        table = matrix(sampling_params, "sampling_params")
        if table.shape != (rows, 3):
            raise InputError(
                f"sampling_params must hold top_k, top_p and temperature for each row, in the shape [{rows}, 3], "
                f"not {list(table.shape)}."
            )
        return [SamplingParams(top_k=k, top_p=p, temperature=t) for k, p, t in table.tolist()]
