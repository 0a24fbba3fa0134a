"""Choosing a plan's back end, and compiling its graphs."""

import sys
import warnings

import torch

from ..artifact.stores import Stores
from ..backends.backend import Backend
from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.files import NoCompilerError, choose_files
from ..backends.cpu.toolchain import find_compiler
from ..backends.cuda.backend import CudaBackend, why_not_cuda
from ..backends.eager import EagerBackend
from ..backends.neuron.host import Sdk
from ..configs.neuron_config import NeuronConfig
from ..errors import CompilationError
from .plan import Plan
from .programs import compile_for_neuron


def choose_backend(config: NeuronConfig, stores: Stores) -> tuple[str, str]:
    """Its name and the reason. Without a compiler, the cpu back end still runs kernels that are already built."""
    if config._is_neuron:
        if "neuronx-cc" not in Sdk.find().versions:
            return "neuron", "Without neuronx-cc, only programs that are already compiled can run."
        return "neuron", "neuronx-cc compiles its programs."
    if config.enforce_eager:
        return "eager", "enforce_eager asks for it."
    if config.target == "cuda":
        problem = why_not_cuda("cuda") if torch.cuda.is_available() else None  # `plan` asks without a GPU too
        return ("eager", problem) if problem else ("cuda", "Inductor and Triton compile its graphs.")
    if problem := why_not_cpu():
        return "eager", problem
    if (files := choose_files(stores)).prebuilt:
        return "cpu", "The package brings its kernels."
    if files.builds.find(files.kernels_key):
        return "cpu", "Its kernels are already built."
    if (compiler := find_compiler()) is None:
        return "eager", "No C++ compiler was found to build the kernels. Install g++, or a platform wheel."
    return "cpu", f"{compiler.version} builds its kernels, once."


def why_not_cpu() -> str | None:
    return None if sys.platform == "linux" else f"This version compiles graphs on Linux only, not on {sys.platform}."


def compile_plan(plan: Plan, defer_compile: bool = False) -> Backend:
    config, source = plan.config, plan.source
    if config._is_neuron:
        return compile_for_neuron(plan, defer_compile)
    if config.enforce_eager:
        return EagerBackend(plan.device)
    if config.target == "cuda":
        if (problem := why_not_cuda(plan.device)) is None:
            gpu = CudaBackend(plan.device, config.torch_dtype, source.options.require_compiled)
            gpu.compile(plan.graphs())
            return gpu
    elif (problem := why_not_cpu()) is None:
        try:
            backend = CpuBackend(choose_files(source.stores, source.options.cpu_isa))
            backend.compile(plan.graphs())
            return backend
        except NoCompilerError as error:
            problem = str(error)
    if source.options.require_compiled:
        raise CompilationError(problem)
    warnings.warn(f"{problem} The model runs on the eager back end, which is slower.", stacklevel=2)
    return EagerBackend(plan.device)
