"""Which of the SDK's kernels a model uses: those that a setting asks for, and by default those that pass a trial."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec

from filelock import FileLock

from ..._files import replace_file
from ...artifact.cache import cache_folder
from ...configs.resolved import ResolvedConfig
from ...configs.target import LATER_NEURON_CHIPS
from ...errors import UnsupportedSettingError
from ..builds import short_digest, traced_digest
from .cores import CoreAssignment
from .flags import CompilerFlags
from .host import Sdk
from .kernels import SETTINGS
from .steps import StagePrograms
from .trial import trials_of

_FUSED = "MLP with the residual add"
# Why a setting's kernels have no place, in a model that doesn't even come up against one of their limits.
_NEEDS = {
    "attn_kernel_enabled": "needs a layer with attention",
    "qkv_kernel_enabled": "needs a layer with attention, and weights that aren't quantized",
    "mlp_kernel_enabled": "needs gated MLPs with SiLU and no bias, and weights that aren't quantized",
    "mlp_kernel_fuse_residual_add": "needs the MLP kernel, which this model can't use",
}


def asked_kernels(config: ResolvedConfig) -> list[str]:
    asked = [kernel for kernel, setting in SETTINGS.items() if getattr(config, setting)]
    return [kernel for kernel in SETTINGS if kernel in asked or (kernel == "MLP" and _FUSED in asked)]


def possible_kernels(config: ResolvedConfig) -> list[str]:
    """The kernels that no setting rules out. If this SDK has none for the chip, only those that are asked for."""
    if config.target not in LATER_NEURON_CHIPS or find_spec("nkilib") is None:
        return asked_kernels(config)
    allowed = [kernel for kernel, setting in SETTINGS.items() if getattr(config, setting) is not False]
    return [kernel for kernel in SETTINGS if kernel in (*allowed, *asked_kernels(config))]


def used_kernels(stages: Iterable[StagePrograms]) -> list[str]:
    """Those of the programs' kernels that have a place in one of them."""
    used = {use.kernel for steps in stages if steps.options.kernels for *_, each in steps.traces() for use in each.uses}
    return [kernel for kernel in SETTINGS if kernel in used]


def check_kernels(config: ResolvedConfig, stages: list[StagePrograms]) -> None:
    """Refuse a setting whose kernels no layer of any program can use. `stages` have the kernels that are asked for."""
    has_kernels = config.target in LATER_NEURON_CHIPS
    used = used_kernels(stages) if has_kernels else []
    for setting, reason in _NEEDS.items():
        kernels = [kernel for kernel, name in SETTINGS.items() if name == setting]
        if not getattr(config, setting) or set(kernels) & set(used):
            continue
        if has_kernels:
            traces = (each for steps in stages for each in steps.traces())
            found = ((call.label, traced.declined.get(kernel)) for _, call, traced in traces for kernel in kernels)
            reason = next((why.format(layer=label) for label, why in found if why), reason)
        else:
            reason = f"needs {' or '.join(LATER_NEURON_CHIPS)}, but target={config.target!r}"
        raise UnsupportedSettingError(
            f"{setting}=True asks for the SDK's {kernels[0]} kernel, which {reason}. Leave {setting} out."
        )


def with_used_kernels(steps: StagePrograms, kernels: Iterable[str]) -> StagePrograms:
    """The programs with those of these kernels that have a place in them."""
    steps = steps.with_kernels(list(kernels))
    return steps.with_kernels(used_kernels([steps]))


def with_fewer_kernels(steps: StagePrograms, asked: Sequence[str]) -> Iterator[StagePrograms]:
    """The programs with each subset of their kernels that has those that are asked for, the largest first."""
    optional = [kernel for kernel in steps.options.kernels if kernel not in asked]
    for count in range(len(optional) + 1):
        for dropped in itertools.combinations(optional, count):
            yield steps.with_kernels([kernel for kernel in steps.options.kernels if kernel not in dropped])


def with_passing_kernels(
    steps: StagePrograms, asked: Sequence[str], flags: CompilerFlags, assignment: CoreAssignment | None
) -> StagePrograms:
    """The programs without the kernels that nobody asked for and that fail a trial on this machine."""
    failed = set[str]()
    for trial in trials_of(steps, flags, assignment) if steps.options.kernels else ():
        if (kernel := trial.use.kernel) not in (*asked, *failed):
            shapes = trial.use, trial.model.programs, steps.page_size, steps.options.dtype
            advice = f"The portable form runs in place of the SDK's {kernel} kernel, which failed its trial"
            if has_failed(advice, trial.failure, shapes, flags, assignment is None):
                failed.add(kernel)
    return with_used_kernels(steps, (kernel for kernel in steps.options.kernels if kernel not in failed))


def has_failed(outcome: str, attempt: Callable[[], str | None], *key: object) -> bool:
    """Make an attempt once on this machine, so that all its ranks and later loads choose alike. Warn if it failed.

    `attempt` returns the reason for its failure, or None.
    """
    path = cache_folder() / "neuron" / "kernels" / short_digest(Sdk.find().versions, traced_digest("neuron"), key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            replace_file(path, (attempt() or "").encode())
        reason = path.read_text()
    if reason:
        warnings.warn(f"{outcome}: {reason.rstrip('.')}. To try again, delete {path}.", stacklevel=2)
    return bool(reason)
