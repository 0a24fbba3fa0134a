"""What the runtime asks of a back end."""

import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..ops.collectives import Collectives
from ..ops.graph import Graph, Operand, Weights
from ..ops.sampling import HostKernel
from ..quantization.matrix import Matrix
from .builds import Builds


class Peers(Collectives, Protocol):
    """A group of ranks, for a back end that has collectives of its own."""

    def share(self, size: int) -> mmap.mmap | None:
        """So many zero bytes that all of them see, if they are on one host."""

    def pause(self) -> bool:
        """Wait a moment for another. Returns whether to go on waiting."""


class Pipe(Protocol):
    """The connection between a rank and its counterpart in the next pipeline stage."""

    def send(self, x: Tensor) -> None: ...

    def receive(self, like: Tensor) -> Tensor:
        """Return the next tensor, which has the shape and dtype of `like` and may be written into it."""


class RankLinks(Protocol):
    """How one rank of a distributed model reaches the others."""

    groups: dict[int, Tensor]  # this rank's groups by their size, in the form that graphs take
    store: Any  # a torch.distributed store that all ranks share
    address: str  # of this host, as the other ranks reach it
    local_ranks: range  # the ranks on this host
    has_nccl: bool  # collectives stay on the GPUs

    @property
    def before(self) -> Pipe | None: ...

    @property
    def after(self) -> Pipe | None: ...

    @property
    def stage(self) -> Collectives:
        """The ranks of this rank's pipeline stage."""

    def tick(self) -> None:
        """Tell the watchdog that this rank is making progress."""

    def without_timeout(self) -> AbstractContextManager[None]:
        """Exempt a long wait, such as for a compiler, from worker_timeout."""


class Backend(Protocol):
    name: str
    device: torch.device
    static_shapes: bool  # whether steps are padded to buckets, with their rows at a fixed stride
    builds: Builds | None  # its compiled files, if it has any that an artifact can carry
    built: list[str]  # what had to be compiled, because no cache held it
    host_sampler: HostKernel | None

    def compile(self, graphs: Sequence[Graph]) -> None:
        """Make the graphs ready, from a cache where possible."""

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        """A compiled graph with one stage's placed weights, as a function of the graph's inputs."""

    def group(self, peers: Peers) -> Tensor:
        """These ranks in the form that the graphs take. All of them call this together."""

    def place(self, pieces: Iterable[Matrix], operand: Operand) -> Matrix:
        """A copy of a weight in the form that the graphs take. A stack comes a matrix at a time, the rest whole."""

    def restore(self, placed: Matrix, operand: Operand, rows: range) -> Matrix:
        """Rows of a placed weight, or of one matrix of a placed stack, on the host, as they were before."""


CompiledStep = Callable[[Mapping[str, int], list[int], AbstractContextManager[None]], list[NDArray[Any]]]


class StepCompiler(Protocol):
    def compile(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Operand]) -> CompiledStep:
        """A function over bound graphs, ops and torch, as one native call that gives its float32 results.

        The step takes the value of each named size, the address of each contiguous input, and a timer for the call.
        """

    def call_back(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Within such a function: have each run of it call Python at this point."""


@runtime_checkable
class WholeSteps(Protocol):
    """A back end that runs a whole pass in one call."""

    def new_step_compiler(self) -> StepCompiler: ...

    def sampler(self, vocabulary: int, most: int) -> Callable[..., Tensor] | None:
        """As that of Replaying."""


Recording = Callable[[], Sequence[Tensor | None]]  # does a function's work again, on the same memory
Recorder = Callable[[Recording], Recording]  # from a function that has run before. Recording it does none of its work


@runtime_checkable
class Replaying(Protocol):
    """A back end whose device is quicker than the host that launches its work."""

    def new_recorder(self) -> Recorder: ...

    def sampler(self, vocabulary: int, most: int) -> Callable[..., Tensor] | None:
        """`ops.sample_tokens` without its last argument, and with any top_k. It gives `most` log-probabilities."""
