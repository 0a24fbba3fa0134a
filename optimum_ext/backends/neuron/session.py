"""A model on a Neuron device: its programs, its weights and its one cache, and running passes on them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from ...engine.executor import Row, Want
from ...ops.graph import Operand
from ...ops.sampling import FEW_BIASES
from ..buckets import Buckets, Shape
from ..runner import Batch, GraphRunner, Microbatch, Results, RunnerSetup
from ..stage import PassKind
from .programs import Program, StagePrograms, pack


class Session(ABC):
    """The loaded programs. Each route of the SDK implements the three methods that touch the device."""

    def __init__(self, steps: StagePrograms) -> None:
        self.steps = steps
        self._inputs = {program: steps.inputs(program) for program in steps.programs}
        self._outputs = {program: steps.outputs(program) for program in steps.programs}
        self._lock = threading.RLock()
        self._unwritten: dict[int, dict[int, Tensor]] = {}  # pages, by their pool and their number
        self._holds_kv = False

    @abstractmethod
    def _run(self, program: Program, integers: Tensor, floats: Tensor) -> Sequence[Tensor]: ...

    @abstractmethod
    def _read_pool(self, index: int) -> Tensor:
        """Copy one of `steps.pools` to the host."""

    @abstractmethod
    def _write_pool(self, index: int, pool: Tensor) -> None: ...

    def run(self, program: Program, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run a program. Its results stay on the device until their `.cpu()`."""
        with self._lock:
            self._write_pages()
            self._holds_kv = True
            results = self._run(program, *pack(self._inputs[program], tensors))
        return dict(zip(self._outputs[program], results, strict=False))

    def read_pool(self, index: int) -> Tensor:
        with self._lock:
            self._write_pages()
            return self._read_pool(index)

    def write_page(self, index: int, page: int, values: Tensor) -> None:
        """The SDK copies only whole pools, so pages wait until something needs them, and then go together."""
        with self._lock:
            self._unwritten.setdefault(index, {})[page] = values

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Lend the cache to a check. Other threads wait, and then find it as they left it."""
        with self._lock:
            self._write_pages()
            saved = [self._read_pool(index) for index in range(len(self.steps.pools))] if self._holds_kv else []
            try:
                yield
            finally:
                for index, pool in enumerate(saved):
                    self._write_pool(index, pool)
                self._holds_kv = bool(saved)

    def _write_pages(self) -> None:
        for index, pages in self._unwritten.items():
            pool = self._read_pool(index)
            for page, values in pages.items():
                pool[page] = values
            self._write_pool(index, pool)
            self._holds_kv = True
        self._unwritten = {}


class NeuronRunner(GraphRunner):
    """Runs each pass as the smallest compiled program that can take it, and waits for its results."""

    def __init__(self, setup: RunnerSetup) -> None:
        super().__init__(torch.device("cpu"), setup)
        self._session: Session = setup.weights
        self.buckets = Buckets.exact(setup.config)
        *programs, self._scoring = self._session.steps.programs
        self._programs = sorted(programs, key=lambda program: (program.tokens, program.positions, not program.kernel))
        self._pools = {name: index for index, name in enumerate(self.stage.cache)}

    def resize_cache(self, operands: Mapping[str, Operand]) -> None:
        """The cache's size is compiled in."""

    def read_pages(self, name: str, pages: Sequence[int]) -> Tensor:
        return self._session.read_pool(self._pools[name])[list(pages)]

    def write_page(self, name: str, page: int, values: Tensor) -> None:
        self._session.write_page(self._pools[name], page, values)

    def divide(self, rows: Sequence[Row]) -> Iterator[Microbatch]:
        others, stride = [], self._scoring.stride
        for index, row in enumerate(rows):
            if row.want is not Want.ALL_LOGITS:
                others.append(index)
                continue
            for first in range(0, len(row.tokens), stride):  # every token's logits come a piece at a time
                yield _microbatch([index], [row.piece(first, stride)], self._scoring)
        for places, _ in self.buckets.divide([rows[index] for index in others]):
            members = [others[place] for place in places]
            chosen = [rows[index] for index in members]
            yield _microbatch(members, chosen, next(each for each in self._programs if self._takes(each, chosen)))

    def run(self, microbatch: Microbatch, kind: PassKind, batch: Batch, timer: AbstractContextManager[None]) -> Results:
        program = microbatch.variant
        assert isinstance(program, Program)
        inputs = self.host_tensors(kind, batch) | dict(self.setup.groups)
        inputs.setdefault("capacity", inputs["length"])  # a capped program then drops nothing
        if batch.complete:
            batch.complete(inputs)
        with timer:
            results = inputs | self._session.run(program, inputs)
            if self.setup.on_progress:
                self.setup.on_progress()
            return {name: results[name].cpu() for name in self.result_names(kind)}

    def _takes(self, program: Program, rows: Sequence[Row]) -> bool:
        is_capped = self.setup.config.capacity_factor is not None and any(row.is_prompt for row in rows)
        if is_capped and program.share is None:
            return False
        return len(rows) <= program.rows and all(
            len(row.tokens) <= (program.stride if is_capped else program.undropped)
            and row.end <= program.positions
            and (program.all_logits or not row.drafts)
            and not (program.kernel and row.start)
            for row in rows
        )


def _microbatch(members: list[int], rows: list[Row], program: Program) -> Microbatch:
    """Make a pass for a program. If a row has more biases than the program has room for, the host samples."""
    states = (row.sampling for row in rows if row.want is not Want.NOTHING)
    fits = all(len(state.params.logit_bias or ()) + len(state.banned) <= FEW_BIASES for state in states)
    shape = Shape(program.rows, program.stride, program.positions)
    return Microbatch(members, rows, shape, program.samples and fits, program)
