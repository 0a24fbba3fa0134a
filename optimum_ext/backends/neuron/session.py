"""A model on a Neuron device: its programs, its weights and its one KV pool."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from .programs import Program
from .steps import Steps, pack


class Session(ABC):
    """A route gives the three methods that touch the device."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._inputs = {program: steps.inputs(program) for program in steps.programs}
        self._lock = threading.RLock()
        self._unwritten: dict[int, Sequence[Tensor]] = {}
        self._holds_kv = False

    @abstractmethod
    def _run(self, program: Program, integers: Tensor, floats: Tensor) -> Sequence[Tensor]: ...

    @abstractmethod
    def _read_pool(self, layer: int) -> Tensor:
        """A copy on the host."""

    @abstractmethod
    def _write_pool(self, layer: int, pool: Tensor) -> None: ...

    def run(self, program: Program, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The results stay on the device until their `.cpu()`."""
        with self._lock:
            self._write_pages()
            self._holds_kv = True
            results = self._run(program, *pack(self._inputs[program], tensors))
        return dict(zip(self.steps.outputs(program), results, strict=False))

    def pools(self) -> Iterator[Tensor]:
        """A copy of each layer's, one at a time."""
        with self._lock:
            self._write_pages()
            yield from map(self._read_pool, range(len(self.steps.blocks)))

    def write_page(self, page: int, layers: Sequence[Tensor]) -> None:
        """The SDK copies only whole pools, so pages wait until something needs them, and then go together."""
        with self._lock:
            self._unwritten[page] = layers

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For a check's own pages. Other threads wait, and then find the pool as they left it."""
        with self._lock:
            self._write_pages()
            held = list(self.pools()) if self._holds_kv else []
            try:
                yield
            finally:
                for layer, pool in enumerate(held):
                    self._write_pool(layer, pool)
                self._holds_kv = bool(held)

    def _write_pages(self) -> None:
        if self._unwritten:
            for layer in range(len(self.steps.blocks)):
                pool = self._read_pool(layer)
                for page, layers in self._unwritten.items():
                    pool[page] = layers[layer]
                self._write_pool(layer, pool)
            self._unwritten, self._holds_kv = {}, True
