"""Choosing a plan's back end, and compiling its graphs."""

import sys
import warnings

import torch

from ..backends.backend import Backend
from ..backends.cpu.backend import CpuBackend, NoCompilerError
from ..backends.eager import EagerBackend
from ..configs.validated import require
from ..errors import CompilationError, DeviceError
from .plan import Plan
from .rules import refuse_unbuilt


def check_runnable(plan: Plan) -> None:
    """Everything that can be refused before a weight is fetched or a graph compiled."""
    refuse_unbuilt(plan.config)
    _ = plan.unpacked  # refuses a name that the model lacks
    require(
        not (plan.config.enforce_eager and plan.source.options.require_compiled),
        "require_compiled=True asks for compiled graphs, but enforce_eager=True. Use enforce_eager=False.",
    )
    if plan.config.target == "cuda" and not torch.cuda.is_available():
        raise DeviceError(f"target='cuda' needs a GPU, but torch {torch.__version__} finds none. Use target='cpu'.")


def compile_plan(plan: Plan) -> Backend:
    config, source = plan.config, plan.source
    if config.enforce_eager:
        return EagerBackend(str(config.target))
    if config.target == "cuda":
        problem = "This version compiles no graphs for CUDA."
    elif sys.platform != "linux":
        problem = f"This version compiles graphs on Linux only, not on {sys.platform}."
    else:
        try:
            shipped = source.manifest.toolchains.get(CpuBackend.name) if source.manifest else None
            backend = CpuBackend(source.trusted_graphs(), shipped)
            backend.compile(plan.graphs())
            return backend
        except NoCompilerError as error:
            problem = str(error)
            if shipped and not source.options.trust_remote_code:
                problem += " If you trust the artifact, trust_remote_code lets its own graphs run."
    if source.options.require_compiled:
        raise CompilationError(problem)
    warnings.warn(f"{problem} The model runs on the eager back end, which is slower.", stacklevel=2)
    return EagerBackend(str(config.target))
