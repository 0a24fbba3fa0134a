"""Choosing a plan's back end, and compiling its graphs."""

import sys
import warnings

import torch

from ..artifact.ciphers import opening_cipher, sealing_cipher
from ..artifact.manifest import MANIFEST_NAME
from ..backends.backend import Backend
from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.files import NoCompilerError, choose_files
from ..backends.cpu.toolchain import find_compiler, runnable_instruction_sets
from ..backends.cuda.backend import CudaBackend, why_not_cuda
from ..backends.eager import EagerBackend
from ..backends.neuron.host import Sdk
from ..configs.neuron_config import NeuronConfig
from ..configs.validated import require
from ..errors import ArtifactError, CompilationError, DeviceError
from .neuron import check_neuron_host, check_neuron_settings, compile_for_neuron
from .plan import Plan
from .ranks import check_ranks


def check_runnable(plan: Plan, *, must_run: bool = True, defer_compile: bool = False) -> None:
    """Everything that can be refused before a weight is fetched or a graph compiled. Neuron compiles with no device."""
    _check_instruction_sets(plan, must_run)
    _check_encryption(plan, must_run)
    check_ranks(plan.config, plan.source.options, must_run)
    check_neuron_settings(plan, defer_compile)
    if plan.config._is_neuron and not defer_compile:
        check_neuron_host(plan, must_run)
    _ = plan.unpacked  # refuses a name that the model lacks
    require(
        not (plan.config.enforce_eager and plan.source.options.require_compiled),
        "require_compiled=True asks for compiled graphs, but enforce_eager=True. Use enforce_eager=False.",
    )
    if plan.config.target == "cuda" and not torch.cuda.is_available():
        raise DeviceError(f"target='cuda' needs a GPU, but torch {torch.__version__} finds none. Use target='cpu'.")


def _check_instruction_sets(plan: Plan, must_run: bool) -> None:
    if (named := plan.source.options.cpu_isa) is None:
        return
    require(
        not plan.config.enforce_eager and not _why_not_cpu(),
        f"cpu_isa={','.join(named)} asks for compiled graphs, which takes Linux and enforce_eager=False.",
    )
    require(
        not must_run or plan.config.target == "cpu",
        f"cpu_isa={','.join(named)} is for exporting, or for running on a CPU, but target={plan.config.target!r}.",
    )
    if must_run and not set(named) & set(runnable := runnable_instruction_sets()):
        raise DeviceError(f"cpu_isa={','.join(named)}, but this CPU runs only {', '.join(runnable)}. Leave it out.")


def _check_encryption(plan: Plan, must_run: bool) -> None:
    source, options = plan.source, plan.source.options
    if source.encryption:
        opening_cipher(source.encryption, options, source.label)
    elif must_run and options.key_file is not None:
        if (source.location.folder / MANIFEST_NAME).exists():  # or plain weights could be slipped in
            raise ArtifactError(
                f"key_file is given, but {source.label} isn't encrypted. Leave it out, or export with it."
            )
        warnings.warn(f"{source.label} isn't encrypted, so key_file applies only to what is saved.", stacklevel=2)
    if options.encrypts:
        sealing_cipher(options, source.encryption)
    check_mappable(plan.config, bool(source.encryption) or options.encrypts)


def check_mappable(config: NeuronConfig, is_encrypted: bool) -> None:
    require(
        not (config.embedding_on_disk and is_encrypted),
        "embedding_on_disk=True maps the table from its file, which can't be done with encrypted weights. "
        "Use embedding_on_disk=False.",
    )


def choose_backend(config: NeuronConfig) -> tuple[str, str]:
    """Its name and the reason. Without a compiler, the cpu back end still runs graphs that are already built."""
    if config._is_neuron:
        if "neuronx-cc" not in Sdk.find().versions:
            return "neuron", "Without neuronx-cc, only programs that are already compiled can run."
        return "neuron", "neuronx-cc compiles its programs."
    if config.enforce_eager:
        return "eager", "enforce_eager asks for it."
    if config.target == "cuda":
        problem = why_not_cuda("cuda") if torch.cuda.is_available() else None  # `plan` asks without a GPU too
        return ("eager", problem) if problem else ("cuda", "Inductor and Triton compile its graphs.")
    if problem := _why_not_cpu():
        return "eager", problem
    if (compiler := find_compiler()) is None:
        return "eager", "No C++ compiler was found, so only graphs that are already built can run. Install g++."
    return "cpu", f"{compiler.version} compiles its graphs."


def _why_not_cpu() -> str | None:
    return None if sys.platform == "linux" else f"This version compiles graphs on Linux only, not on {sys.platform}."


def compile_plan(plan: Plan, defer_compile: bool = False) -> Backend:
    config, source = plan.config, plan.source
    if config._is_neuron:
        return compile_for_neuron(plan, defer_compile)
    if config.enforce_eager:
        return EagerBackend(plan.device)
    if config.target == "cuda":
        if (problem := why_not_cuda(plan.device)) is None:
            (gpu := CudaBackend(plan.device, config.torch_dtype, source.options.require_compiled)).compile(
                plan.graphs()
            )
            return gpu
    elif (problem := _why_not_cpu()) is None:
        try:
            backend = CpuBackend(choose_files(plan.graphs(), source.stores, source.options.cpu_isa))
            backend.compile(plan.graphs())
            return backend
        except NoCompilerError as error:
            problem = str(error)
    if source.options.require_compiled:
        raise CompilationError(problem)
    warnings.warn(f"{problem} The model runs on the eager back end, which is slower.", stacklevel=2)
    return EagerBackend(plan.device)
