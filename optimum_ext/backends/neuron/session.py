"""A model on a Neuron device: its programs, its weights and its one cache."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...errors import StepError
from ..stage import LORA_PREFIX
from .programs import Program
from .steps import StagePrograms, pack

_NUMERICAL_ERROR = re.compile("numerical error", re.IGNORECASE)


class Session(ABC):
    """The loaded programs. Each route of the SDK implements the three methods that touch the device."""

    passes_hidden = False  # `_run` receives hidden states from the pipeline stage before, and sends them to the next

    def __init__(self, steps: StagePrograms) -> None:
        self.steps = steps
        self._inputs = {program: steps.inputs(program) for program in steps.programs}
        self._outputs = {program: steps.outputs(program) for program in steps.programs}
        self._lock = threading.RLock()
        self._unwritten: dict[int, dict[int, Tensor]] = {}  # pages, by their pool and their number
        self._holds_kv = False
        for index, (name, pool) in enumerate(zip(steps.stage.cache, steps.pools, strict=False)):
            if name.startswith(LORA_PREFIX):  # a runtime may leave a pool's memory as it found it
                self._unwritten[index] = dict.fromkeys(range(pool.sizes[0]), torch.zeros((), device="cpu"))

    @abstractmethod
    def _run(self, program: Program, *inputs: Tensor) -> Sequence[Tensor]:
        """Start a program on what `pack` gives. It need not wait for it, if `_read_pool` and `_write_pool` do."""

    @abstractmethod
    def _read_pool(self, index: int) -> Tensor:
        """Copy one of `steps.pools` to the host."""

    @abstractmethod
    def _write_pool(self, index: int, pool: Tensor) -> None: ...

    def run(self, program: Program, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Start a program. Its results stay on the device until their `download`."""
        with self._lock, _numerical_errors():
            self._write_pages()
            self._holds_kv = True
            results = self._run(program, *pack(self._inputs[program], tensors))
        return dict(zip(self._outputs[program], results, strict=False))

    def read_pool(self, index: int) -> Tensor:
        with self._lock:
            self._write_pages()
            return self._read_pool(index)

    def write_pages(self, index: int, pages: Iterable[int], values: Iterable[Tensor]) -> None:
        """The SDK copies only whole pools, so pages wait until something needs them, and then go together."""
        with self._lock:
            self._unwritten.setdefault(index, {}).update(zip(pages, values, strict=True))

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


def download(result: Tensor) -> Tensor:
    """Wait for a program's result, and copy it to the host."""
    with _numerical_errors():
        return result.cpu()


@contextmanager
def _numerical_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _NUMERICAL_ERROR.search(str(error)):
            raise
        raise StepError(
            "The Neuron runtime stopped a step that gave NaN, from bad weights or an overflow in float16. It may fail "
            "every later step of this process too. Without NEURON_RT_NUMERICAL_ERRORS_VERBOSITY and "
            "NEURON_FAIL_ON_NAN, only the request that gave NaN fails."
        ) from error
