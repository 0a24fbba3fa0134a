"""The two back ends for a GPU: the portable ops, and graphs compiled around Triton kernels."""

import os
import shutil
from collections.abc import Callable, Set
from importlib.util import find_spec
from typing import Any

import torch

from ..._progress import announce
from ...artifact.stores import Stores
from ...configs.resolved import ResolvedConfig
from ...engine.executor import Executor, Limits
from ...errors import CompilationError, DeviceError
from ..backend import Backend, BackendUnavailableError, Diagnosis, ModelPlan, weights_too_large
from ..runner import GraphRunner, RunnerSetup
from .runner import CudaRunner
from .warm_up import run_warm_up

_LEAST_CAPABILITY = (8, 0)
_COMPILED: dict[tuple[str, torch.dtype, torch.device], Callable[..., Any]] = {}  # they hold no weights


def _device_name(plan: ModelPlan) -> str:
    """torch's name for a rank's GPU. A lone rank uses the current one, unless device_ids names another."""
    return f"cuda:{plan.device_id}" if plan.config.world_size > 1 or plan.source.options.device_ids else "cuda"


def gpu_memory(device: str) -> int | None:
    """A GPU's total bytes, or None if there is no GPU."""
    return torch.cuda.mem_get_info(device)[1] if torch.cuda.is_available() else None


def free_on_gpu(device: str) -> int:
    """A GPU's free bytes, including those that torch has reserved and doesn't use."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def why_not_cuda(device: str) -> str | None:
    """What this machine lacks for the back end, given that it has the GPU."""
    if (capability := torch.cuda.get_device_capability(device)) < _LEAST_CAPABILITY:
        return f"The CUDA kernels need compute capability 8.0, and this GPU has {'.'.join(map(str, capability))}."
    if find_spec("triton") is None:
        return "The CUDA kernels need Triton, which comes with torch's CUDA builds for Linux, and it isn't installed."
    if not any(shutil.which(name) for name in ([os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and none was found. Install gcc, or point CC at one."
    return None


class EagerCudaBackend(Backend):
    """The portable ops on a GPU."""

    name, targets, is_eager = "eager", ("cuda",), True
    device_noun = "GPU"
    uses_host_memory = False
    fork_obstacle = "its GPU context belongs to the parent"

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        # A tensor's device has an index, which matters because the current GPU differs between threads.
        self.device = torch.empty(0, device=_device_name(plan)).device

    @classmethod
    def present_target(cls) -> str | None:
        return "cuda" if torch.cuda.is_available() else None

    @classmethod
    def rank_capacity(cls) -> int:
        return torch.cuda.device_count()

    @classmethod
    def total_memory(cls, config: ResolvedConfig) -> int | None:
        return gpu_memory("cuda")

    @classmethod
    def free_memory(cls, plan: ModelPlan) -> int:
        return free_on_gpu(_device_name(plan))

    @classmethod
    def check_machine(cls, plan: ModelPlan, must_run: bool, defer_compile: bool) -> None:
        if plan.config.target in cls.targets and not torch.cuda.is_available():
            raise DeviceError(f"target='cuda' needs a GPU, but torch {torch.__version__} finds none. Use target='cpu'.")

    @classmethod
    def check_weights_fit(cls, plan: ModelPlan) -> None:
        if (needed := plan.shard_bytes) > (memory := gpu_memory(_device_name(plan)) or 0):
            gpus = plan.config.world_size * -(-needed // max(1, int(0.8 * memory)))
            remedy = f", or {gpus} GPUs with tp_degree or pp_degree"
            raise weights_too_large(plan.config, needed, memory, "cuda", remedy)

    @property
    def device_uuid(self) -> str | None:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def activate(self) -> None:
        torch.cuda.set_device(self.device)


class CudaBackend(EagerCudaBackend):
    """Graphs compiled by Inductor around Triton kernels, and decode steps replayed as CUDA graphs.

    Weights lie as the portable ops take them, so that any kernel can fall back to its portable form.
    """

    name, is_eager = "cuda", False
    serving_batch_size = 64

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        self._is_strict = plan.source.options.require_compiled  # a kernel that falls back is then an error
        self._dtype, self._compiled = plan.config.torch_dtype, dict[str, Callable[..., Any]]()

    @classmethod
    def availability(cls, stores: Stores) -> tuple[bool, str]:
        problem = why_not_cuda("cuda") if torch.cuda.is_available() else None  # `plan` asks without a GPU too
        return problem is None, problem or "Inductor and Triton compile its graphs."

    @classmethod
    def diagnose(cls) -> Diagnosis:
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        remark = "" if torch.cuda.is_available() else f"torch {torch.__version__} finds no GPU."
        return Diagnosis({"gpus": names}, [("GPUs", ", ".join(names) or "none")], remark)

    @classmethod
    def activation_format(cls, config: ResolvedConfig, weight_formats: Set[str]) -> str | None:
        return "fp8" if config.quantization == "fp8" and config.torch_dtype == torch.bfloat16 else None

    def compile(self, plan: ModelPlan, defer_compile: bool = False) -> None:
        if problem := why_not_cuda(str(self.device)):
            raise BackendUnavailableError(problem)
        from .inductor import compile_graph

        for graph in plan.graphs():
            if (key := (repr(graph), self._dtype, self.device)) not in _COMPILED:
                announce(f"Compiling the {graph.name} graph")
                self.built.append(f"the {graph.name} graph")
                try:
                    _COMPILED[key] = compile_graph(graph, self._dtype, self.device)
                except Exception as cause:
                    reason = (str(cause).strip().splitlines() or [repr(cause)])[0]
                    raise CompilationError(
                        f"Compiling the {graph.name} graph failed: {reason}. Triton needs a C compiler and Python's "
                        "headers; enforce_eager=True runs without them."
                    ) from cause
            self._compiled[repr(graph)] = _COMPILED[key]

    def make_runner(self, setup: RunnerSetup) -> GraphRunner:
        return CudaRunner(self.device, setup, self._compiled, self._is_strict)

    def warm_up(self, executor: Executor, config: ResolvedConfig, limits: Limits, is_serving: bool) -> None:
        run_warm_up(executor, config, limits, is_serving)
