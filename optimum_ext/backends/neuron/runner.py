"""`NeuronRunner`: running each pass as the smallest compiled program that can take it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...engine.executor import Row, Want
from ...errors import UnsupportedSettingError
from ...ops.graph import Operand
from ...ops.sampling import SamplingTensors, needs_only_the_largest
from ..buckets import Buckets, Shape
from ..memory import Pending
from ..runner import SAMPLING_INPUTS, Batch, GraphRunner, Microbatch, Results, RunnerSetup
from ..stage import PassKind
from .programs import Program
from .session import Session, download


class NeuronRunner(GraphRunner):
    def __init__(self, setup: RunnerSetup) -> None:
        super().__init__(torch.device("cpu"), setup)
        self._session: Session = setup.weights
        self.buckets = Buckets.exact(setup.config)
        programs = [program for program in self._session.steps.programs if not program.is_greedy]
        self._scoring = programs.pop() if setup.config.generates else None
        self._programs = sorted(programs, key=lambda program: (program.tokens, program.positions, not program.is_fresh))
        self._pools = {name: index for index, name in enumerate(self.stage.cache)}
        self.keeps_tokens, self.passes_hidden = self._session.steps.kept_tokens > 0, self._session.passes_hidden

    def resize_cache(self, operands: Mapping[str, Operand]) -> None:
        """The cache's size is compiled in."""

    def read_pages(self, name: str, pages: Sequence[int]) -> Tensor:
        return self._session.read_pool(self._pools[name])[list(pages)]

    def write_page(self, name: str, page: int, values: Tensor) -> None:
        self._session.write_pages(self._pools[name], [page], [values])

    def divide(self, rows: Sequence[Row]) -> Iterator[Microbatch]:
        # A row with more biases than a program has room for is sampled on the host.
        by_sampler: dict[bool, list[int]] = {}
        for index, row in enumerate(rows):
            if row.want is not Want.ALL_LOGITS or self._scoring is None:
                fits = row.want is Want.NOTHING or row.sampling.bias_count <= self.setup.limits.most_biases
                by_sampler.setdefault(fits or not self.setup.config.on_device_sampling, []).append(index)
                continue
            stride = self._scoring.stride
            if row.images and self.setup.limits.whole_images and len(row.tokens) > stride:
                raise UnsupportedSettingError(
                    f"On Neuron every token's logits come {stride} at a time, which may cut an image whose tokens see "
                    "each other. Ask for the last token's alone, with logits_to_keep=1."
                )
            for first in range(0, len(row.tokens), stride):  # every token's logits come a piece at a time
                yield _microbatch([index], [row.piece(first, stride)], self._scoring, False)
        for fits, indices in by_sampler.items():
            for places, _ in self.buckets.divide([rows[index] for index in indices]):
                members = [indices[place] for place in places]
                chosen = [rows[index] for index in members]
                yield _microbatch(
                    members, chosen, next(each for each in self._programs if self._takes(each, chosen)), fits
                )

    def run(self, microbatch: Microbatch, kind: PassKind, batch: Batch, timer: AbstractContextManager[None]) -> Results:
        program = microbatch.variant
        assert isinstance(program, Program)
        inputs = self.host_tensors(kind, batch) | dict(self.setup.groups)
        inputs.setdefault("capacity", inputs["length"])  # a capped program then drops nothing
        if self.keeps_tokens:
            inputs |= self._kept_slots(microbatch, program, batch.turn)
        if batch.complete:
            batch.complete(inputs)
        greedy = replace(program, is_greedy=True)
        if greedy in self._session.steps.programs and (not kind.samples or _is_greedy(inputs)):
            program = greedy
        with timer:
            results = inputs | self._session.run(program, inputs)
            if self.setup.on_progress:
                self.setup.on_progress()
            names = [name for name in self.result_names(kind) if name != "hidden" or not self.passes_hidden]
            waits = {name: Pending(partial(download, results[name])) for name in names}
            return {
                name: wait if name == "sampled" and self.keeps_tokens else wait.read() for name, wait in waits.items()
            }

    def _kept_slots(self, microbatch: Microbatch, program: Program, turn: int) -> dict[str, Tensor]:
        """Where the step before left each row's token, and where this one leaves those that it samples."""
        half = self._session.steps.kept_tokens // 2
        now, before = 1 + turn * half, 1 + (1 - turn) * half
        sources, rows = [0] * program.tokens, microbatch.rows
        for place, row in enumerate(rows):
            if row.follows is not None:
                sources[place * program.stride] = before + row.follows
        wanting = (index for index, row in zip(microbatch.members, rows, strict=True) if row.want is not Want.NOTHING)
        slots = {"kept_from": sources, "kept_to": [now + index for index in wanting if microbatch.samples]}
        return {name: torch.tensor(values, dtype=torch.int32, device="cpu") for name, values in slots.items()}

    def _takes(self, program: Program, rows: Sequence[Row]) -> bool:
        is_capped = self.setup.config.capacity_factor is not None and any(row.is_prompt for row in rows)
        if is_capped and program.share is None:
            return False
        return len(rows) <= program.rows and all(
            len(row.tokens) <= (program.stride if is_capped else program.undropped)
            and row.end <= program.positions
            and (program.all_logits or not row.drafts)
            and not (program.generates and row.images)
            and not (program.is_fresh and row.start)
            for row in rows
        )


def _microbatch(members: list[int], rows: list[Row], program: Program, may_sample: bool) -> Microbatch:
    shape = Shape(program.rows, program.stride, program.positions)
    return Microbatch(members, rows, shape, program.samples and may_sample, program)


def _is_greedy(inputs: Mapping[str, Tensor]) -> bool:
    return needs_only_the_largest(SamplingTensors._make(inputs[name] for name in SAMPLING_INPUTS))
