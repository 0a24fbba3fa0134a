"""Which of the SDK's kernels a model uses: those that a setting asks for, and by default those that pass a trial."""

import warnings
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from ...configs.resolved import ResolvedConfig
from ...configs.target import LATER_NEURON_CHIPS
from ...errors import UnsupportedSettingError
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


def passing_kernels(config: ResolvedConfig, stages: list[StagePrograms], toolchain: object, *machine: Any) -> list[str]:
    """The kernels that `stages` use, without those that nobody asked for and that fail a trial on this machine."""
    asked, failed = asked_kernels(config), set[str]()
    for trial in (trial for steps in stages for trial in trials_of(steps, *machine)):
        kernel = trial.use.kernel
        if kernel not in (*asked, *failed) and (reason := trial.failure(toolchain)):
            failed.add(kernel)
            warnings.warn(
                f"The SDK's {kernel} kernel failed its trial, so the portable form runs in its place: {reason}. "
                f"{SETTINGS[kernel]}=False skips the trial.",
                stacklevel=2,
            )
    return [kernel for kernel in used_kernels(stages) if kernel not in failed]
