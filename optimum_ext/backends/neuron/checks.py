"""What a plan for a Neuron target must agree with: the compiler, the SDK and this host's devices."""

import os
import warnings

import torch

from ...configs.neuron_config import NEURON_ONLY, NxDNeuronConfig
from ...configs.resolved import ResolvedConfig
from ...configs.target import CHIPS, NEURON_CHIPS
from ...configs.validated import require
from ...errors import DeviceError, UnsupportedSettingError
from ..backend import ModelPlan
from .cores import ROOT_VARIABLE, VISIBLE_VARIABLE, check_cores, check_free, visible_cores, world_size
from .flags import CompilerFlags
from .host import Sdk, find_devices
from .kernel_choice import asked_kernels, check_kernels
from .portability import LARGEST_TOP_K
from .steps import StagePrograms


def check_neuron_settings(plan: ModelPlan, defer_compile: bool) -> None:
    """Refuse the settings that no Neuron machine could honour, and Neuron's settings on other targets."""
    config, workdir = plan.config, plan.source.options.compiler_workdir
    values = config.model_dump()
    if config.target not in NEURON_CHIPS:
        plain = NxDNeuronConfig().model_dump()
        asked = {name: values[name] for name in NEURON_ONLY if values[name] != plain[name]}
        for name, value in (asked | {"compiler_workdir": workdir, "defer_compile": defer_compile}).items():
            if value:
                raise UnsupportedSettingError(
                    f"{name}={value!r} is for the Neuron compiler, but the target is {config.target or 'not Neuron'}. "
                    f"Leave it out, or use a target among {', '.join(NEURON_CHIPS)}."
                )
        return
    require(
        not config.enforce_eager,
        f"enforce_eager=True uses no compiler, but target={config.target!r} runs only compiled programs. Use "
        "target='cpu', which then runs the same ops on static shapes.",
    )
    require(
        not (defer_compile and workdir),
        f"compiler_workdir={workdir!r} is for the compiler, but defer_compile doesn't run it. Give it when loading.",
    )
    require(
        not config.on_device_sampling or min(config.max_topk, plan.vocabulary) <= LARGEST_TOP_K,
        f"max_topk={config.max_topk} is above the {LARGEST_TOP_K} of a Neuron graph. Use max_topk={LARGEST_TOP_K}.",
    )
    _check_degree(config)
    if kernels := asked_kernels(config):
        check_kernels(config, [StagePrograms.of(plan, stage, kernels) for stage in range(config.pp_degree)])


def _check_degree(config: ResolvedConfig) -> None:
    """The chips' links connect only some numbers of cores, and the runtime says so only once all is compiled."""
    ranks, known = config.ranks_per_stage, CHIPS[config.target].tp_degrees
    if ranks in known or (config.target == "trn1" and ranks % known[-1] == 0):
        return
    asked = f"tp_degree={ranks}" if config.ep_degree == 1 else f"tp_degree * ep_degree = {ranks}"
    listed = ", ".join(map(str, known))
    require(config.target != "trn1", f"{asked}, but trn1 can connect only {listed} cores. Use one of those.")
    warnings.warn(f"{asked} is not among those that AWS runs on {config.target}: {listed}.", stacklevel=2)


def missing_device(plan: ModelPlan) -> str | None:
    """Why this host can't run its ranks, or None if it can."""
    config, ids = plan.config, plan.source.options.device_ids
    if (devices := find_devices()) is None or devices.family != config.target:
        return (
            f"target={config.target!r} needs that Neuron device to run, but this machine has "
            f"{f'{devices.family} devices' if devices else 'none'}. Leave the target out to run on what is here."
        )
    physical = config.logical_nc_config
    needed = plan.ranks_on_host
    if (count := len(visible_cores(devices, physical))) > max(ids or [needed - 1]):
        return None
    within = f" within {VISIBLE_VARIABLE}" if os.environ.get(VISIBLE_VARIABLE) else ""
    holds = f"but this host has {count} Neuron cores{within} at logical_nc_config={physical}"
    if ids:
        return f"device_ids={list(ids)}, {holds}. Use ids below {count}."
    return (
        f"tp_degree, pp_degree and ep_degree put {needed} ranks here, {holds}. Use lower degrees, a larger instance, "
        "or several hosts under torchrun."
    )


def core_of(plan: ModelPlan) -> int | None:
    """The core that this rank takes. A lone rank leaves the choice to the runtime, unless device_ids names one."""
    config, devices = plan.config, find_devices()
    if devices is None or (config.world_size == 1 and not plan.source.options.device_ids):
        return None
    return visible_cores(devices, config.logical_nc_config)[plan.device_id]


def check_neuron_host(plan: ModelPlan, must_run: bool) -> None:
    """Check that this machine can compile the programs, and with `must_run` that it can run them."""
    config, missing = plan.config, missing_device(plan)
    if must_run and missing:
        raise DeviceError(missing)
    try:
        route = Sdk.find().route_for(config.target, config.neuron_route)
    except DeviceError as error:
        if must_run:
            raise
        raise DeviceError(
            f"{error} Or export with --defer_compile (in Python, defer_compile=True): that artifact runs here on the "
            "CPU, and compiles when the instance first loads it."
        ) from None
    flags, size = CompilerFlags.of(config, route), world_size(config, route)
    if not missing:
        check_cores(flags.cores, route)
    if must_run:
        check_free(core_of(plan), size > 1)
    if size > 1:
        _check_peers(config, size)


def _check_peers(config: ResolvedConfig, size: int) -> None:
    require(
        size == config.world_size or not os.environ.get(ROOT_VARIABLE),
        f"{ROOT_VARIABLE} gives one address, but each of pp_degree={config.pp_degree} stages needs its own. "
        "Unset it, and they are chosen.",
    )
    if torch.distributed.is_initialized():
        raise DeviceError(
            "For ranks that work together the Neuron SDK makes torch.distributed's default group, but this "
            "process already has one. Use a new process, and don't call init_process_group in it."
        )
