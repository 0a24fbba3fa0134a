"""The table of back ends, and the choice among them."""

from typing import TypeVar

from ..artifact.stores import Stores
from .backend import Backend, EagerBackend, ModelPlan
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend, EagerCudaBackend
from .neuron.backend import NeuronBackend

SomeBackend = TypeVar("SomeBackend", bound=type[Backend])

# Best first, both among targets and among the back ends of one target.
BACKENDS: list[type[Backend]] = [NeuronBackend, CudaBackend, EagerCudaBackend, CpuBackend, EagerBackend]


def register_backend(backend: SomeBackend) -> SomeBackend:
    """Have a back end serve its targets, ahead of those that are already registered."""
    BACKENDS.insert(0, backend)
    return backend


def backend_for(target: str | None) -> type[Backend]:
    """A target's best back end. All back ends of a target agree about its device and its memory."""
    return backends_for(target, enforce_eager=False)[0]


def backends_for(target: str | None, enforce_eager: bool) -> list[type[Backend]]:
    """The back ends to try in turn. A target with no eager one refuses enforce_eager in `check_settings`."""
    serving = [backend for backend in BACKENDS if target in backend.targets]
    eager = [backend for backend in serving if backend.is_eager]
    return eager if enforce_eager and eager else serving


def choose_backend(target: str | None, enforce_eager: bool, stores: Stores) -> tuple[type[Backend], str]:
    """The back end that a model would get here, and a sentence that says why. Nothing is compiled."""
    *preferred, last = backends_for(target, enforce_eager)
    reason = "enforce_eager asks for it." if enforce_eager and last.is_eager else None
    for backend in preferred:
        is_available, reason = backend.availability(stores)
        if is_available:
            return backend, reason
    return last, reason or last.availability(stores)[1]


def usable_targets(enforce_eager: bool = False) -> tuple[str, ...]:
    """The targets that this machine can run, best first."""
    found = (backend.present_target() for backend in BACKENDS if backend.is_eager or not enforce_eager)
    return tuple(dict.fromkeys(filter(None, found)))


def unusable_device() -> str | None:
    """If the machine has a device that it can't use, a sentence that says why."""
    return next(filter(None, (backend.unusable_device() for backend in BACKENDS)), None)


def stand_in_backend(plan: ModelPlan) -> Backend:
    """What checks a model whose device isn't here: the portable ops, on the host."""
    return EagerBackend(plan)
