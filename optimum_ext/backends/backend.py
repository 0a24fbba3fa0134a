"""`Backend`: the one interface between the package and a device."""

import mmap
from collections.abc import Iterable, Set
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..artifact.source import Source
from ..artifact.stores import Stores
from ..configs.resolved import ResolvedConfig
from ..engine.executor import Executor, Limits
from ..errors import CompilationError, DeviceError, UnsupportedSettingError
from ..ops.collectives import Collectives, group_tensor
from ..ops.graph import Graph, Operand
from ..ops.sampling import HostKernel
from ..quantization.matrix import Matrix
from .builds import Builds
from .cores import allowed_cpus
from .memory import host_memory
from .runner import GraphRunner, RunnerSetup
from .stage import StageGraphs


class ModelPlan(Protocol):
    """What a back end is told of a model. `plan.plan.Plan` implements it."""

    @property
    def config(self) -> ResolvedConfig: ...

    @property
    def source(self) -> Source: ...

    @property
    def rank(self) -> int: ...

    @property
    def device_id(self) -> int: ...

    @property
    def ranks_on_host(self) -> int: ...

    @property
    def shard_bytes(self) -> int: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def expert_share(self) -> Fraction | None: ...

    @property
    def states(self) -> int: ...

    def graphs(self) -> list[Graph]: ...

    def stage_graphs(self, stage: int | None = None, *, always_logits: bool = False) -> StageGraphs: ...


class Peers(Collectives, Protocol):
    """A group of ranks, with what a back end needs in order to implement the collectives itself."""

    def share(self, size: int) -> mmap.mmap | None:
        """Allocate `size` zeroed bytes shared by all ranks; None if they span hosts."""

    def pause(self) -> bool:
        """Sleep briefly while waiting for another rank. Returns whether to go on waiting."""


class Pipe(Protocol):
    """The connection between a rank and the matching rank of the next pipeline stage."""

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


class Diagnosis(NamedTuple):
    """A back end's part of `doctor`'s report."""

    facts: dict[str, Any]  # for --json
    rows: list[tuple[str, str]]  # a label and a line of text each
    remark: str = ""  # whether its device can be used, as a sentence


class BackendUnavailableError(CompilationError):
    """This machine lacks what a back end needs, so the target's next back end may take over."""


class Backend:
    """A way to run graphs on one kind of device.

    The class methods describe the machine and check a plan, and cost little. An instance belongs to one rank of one
    model. The defaults run the portable ops on the host, so a new back end overrides only what its device changes.
    """

    name: ClassVar[str]
    targets: ClassVar[tuple[str, ...]]
    device_noun: ClassVar[str] = "core"  # what a rank runs on, for messages
    is_eager: ClassVar[bool] = False  # it compiles nothing, so enforce_eager chooses it
    uses_host_memory: ClassVar[bool] = True  # a host's ranks share its memory, and have no device ids
    fixed_shapes: ClassVar[bool] = False  # the lengths, the batch, the draft length and the one cache are compiled in
    memory_headroom: ClassVar[float] = 0.0  # with `fixed_shapes`, what else needs memory, as a share of the footprint
    serving_batch_size: ClassVar[int] = 4  # beyond this many rows a step only gets longer

    builds: Builds | None = None  # the compiled files that an artifact can bundle
    host_sampler: HostKernel | None = None  # a faster form of the portable sampler, for logits on the host
    fork_obstacle: str | None = None  # why a forked child can't run the model

    def __init__(self, plan: ModelPlan) -> None:
        self.device = torch.device("cpu")  # where torch holds this rank's tensors
        self.built: list[str] = []  # what had to be compiled, because no cache held it

    # The machine

    @classmethod
    def present_target(cls) -> str | None:
        """The one among `targets` that this machine can run."""
        return cls.targets[0]

    @classmethod
    def unusable_device(cls) -> str | None:
        """If the machine has this back end's device but can't use it, a sentence that says why."""
        return None

    @classmethod
    def rank_capacity(cls) -> int | None:
        """How many ranks this host has devices for. None if only `check_machine` can tell."""
        return len(allowed_cpus())

    @classmethod
    def total_memory(cls, config: ResolvedConfig) -> int | None:
        """The bytes of the device that a rank runs on. None if that takes a device that isn't here."""
        return host_memory()

    @classmethod
    def free_memory(cls, plan: ModelPlan) -> int | None:
        """The bytes now free on this rank's device. None with `uses_host_memory` or `fixed_shapes`."""
        return None

    @classmethod
    def availability(cls, stores: Stores) -> tuple[bool, str]:
        """Whether the tools that it needs are here, and a sentence that says so."""
        return True, "It needs no compiler."

    @classmethod
    def diagnose(cls) -> Diagnosis:
        return Diagnosis({}, [])

    # A plan, before anything is compiled or fetched

    @classmethod
    def check_settings(cls, plan: ModelPlan, defer_compile: bool) -> None:
        """Refuse what no machine could honour. Every back end is asked, since its settings may be given in vain."""

    @classmethod
    def check_machine(cls, plan: ModelPlan, must_run: bool, defer_compile: bool) -> None:
        """Refuse a plan that this machine can't compile, or with `must_run` can't run. Every back end is asked."""

    @classmethod
    def check_weights_fit(cls, plan: ModelPlan) -> None:
        """Refuse weights that would only get the process killed."""
        needed = plan.shard_bytes * plan.config.local_ranks_size
        if needed > (memory := host_memory()):
            raise weights_too_large(plan.config, needed, memory, "cpu")

    @classmethod
    def has_device(cls, plan: ModelPlan) -> bool:
        """Whether the plan's device is here. If not, it can only be exported, and the portable ops check it."""
        return True

    @classmethod
    def weight_bytes(cls, operand: Operand) -> int:
        """The size of a weight as `place` lays it out."""
        return operand.nbytes

    @classmethod
    def activation_format(cls, config: ResolvedConfig, weight_formats: Set[str]) -> str | None:
        """The format, "int8" or "fp8", that the kernels quantize activations to, which a check must allow for."""
        return None

    @classmethod
    def describe_graphs(cls, plan: ModelPlan) -> list[dict[str, Any]]:
        """What would be compiled, for `plan`'s report."""
        return [] if cls.is_eager else [{"name": graph.name} for graph in plan.graphs()]

    @classmethod
    def trace_graphs(cls, plan: ModelPlan) -> list[dict[str, Any]]:
        """The counted work of each of `describe_graphs`, with the "seconds" that the device needs for it at least."""
        raise UnsupportedSettingError(
            f"trace_programs counts the work of Neuron's programs, but the target is {plan.config.target}. "
            "Use a Neuron target, such as trn2."
        )

    @classmethod
    def cache_entries(cls, plan: ModelPlan) -> list[tuple[Builds, str, bool]]:
        """The key of each file that the plan needs from the compile cache, and whether the package brings it."""
        return []

    @classmethod
    def builds_to_bundle(cls, plan: ModelPlan, running: "Backend") -> list[Builds]:
        """This back end's files for an artifact whose model was compiled by `running`."""
        return [running.builds] if type(running) is cls and running.builds else []

    # One rank of one model

    def compile(self, plan: ModelPlan, defer_compile: bool = False) -> None:
        """Make the plan's graphs ready, from a cache where possible. May raise BackendUnavailableError."""

    @property
    def can_run(self) -> bool:
        """Whether the compiled graphs can run here. If not, only a check can run, on the portable ops."""
        return True

    @property
    def description(self) -> str:
        """Where a check ran, for an artifact's manifest."""
        return self.builds.platform if self.builds else f"{self.device.type}/{self.name}"

    @property
    def device_uuid(self) -> str | None:
        """Ranks whose UUIDs all differ use NCCL. None for a device that it doesn't serve."""
        return None

    def tower_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype for a vision tower, which torch runs on `device`. Most CPUs are slow in 16 bits."""
        return torch.float32 if self.device.type == "cpu" else dtype

    def activate(self) -> None:
        """Make this rank's device the calling thread's current one."""

    def has_passed(self, weights_digest: str) -> bool:
        """Whether an artifact's programs may be used here without first matching its reference logits."""
        return True

    def record_pass(self, weights_digest: str) -> None:
        """Record that the programs gave the right logits with these weights on this machine."""

    def group(self, peers: Peers) -> Tensor:
        """Turn a group of ranks into the tensor that graphs take. All its members call this together."""
        return group_tensor(peers, self.device)

    def place(self, pieces: Iterable[Matrix], operand: Operand) -> Matrix:
        """Copy a weight into the layout that the graphs take. A stack comes a matrix at a time, any other whole."""
        placed = tree_map(lambda part: torch.empty(part.sizes, dtype=part.dtype, device=self.device), operand.portable)
        for index, piece in enumerate(pieces):
            destination = placed[index] if operand.is_stack else placed
            for target, source in zip(tree_leaves(destination), tree_leaves(piece), strict=True):
                target.copy_(source)
        return placed

    def restore(self, placed: Matrix, operand: Operand, rows: range) -> Matrix:
        """Undo `place` for some rows of a weight, or of one matrix of a stack, and return them on the host."""
        return tree_map(lambda part: part[rows.start : rows.stop].to("cpu", copy=True), placed)

    def load(self, plan: ModelPlan, weights: list[Matrix], links: RankLinks | None) -> Any:
        """Finish loading the placed weights, and return them as `make_runner` takes them. All ranks call this."""
        return weights

    def make_runner(self, setup: RunnerSetup) -> GraphRunner:
        """Make the runner for one engine. A model may have several at once, as during a check."""
        return GraphRunner(self.device, setup)

    def warm_up(self, executor: Executor, config: ResolvedConfig, limits: Limits, is_serving: bool) -> None:
        """Do on rank 0, at load, what would delay a new engine's first requests. A server may take longer."""

    def borrow_cache(self, weights: Any) -> AbstractContextManager[None]:
        """With `fixed_shapes`, lend the model's one cache to a check, and restore it afterwards."""
        return nullcontext()


class EagerBackend(Backend):
    """No compiler: the portable ops, on the padded static shapes that a Neuron target gets."""

    name, targets, is_eager = "eager", ("cpu",), True


def weights_too_large(config: ResolvedConfig, needed: int, memory: int, place: str, remedy: str = "") -> DeviceError:
    if config.quantization:
        advice = "a smaller model" if config.quantization == "int4" else "quantization='int4'"
    else:
        advice = "torch_dtype='bfloat16'" if config.torch_dtype == torch.float32 else "quantization='int8'"
    return DeviceError(
        f"The weights take {needed / 1e9:,.1f} GB, but the {place} has {memory / 1e9:,.1f} GB of memory. "
        f"Use {advice}{remedy}."
    )
