"""What a plan for a Neuron target must agree with: the compiler, the SDK and this host's devices."""

import os

import torch

from ...configs.neuron_config import NEURON_ONLY, NxDNeuronConfig
from ...configs.target import LATER_NEURON_CHIPS, NEURON_CHIPS
from ...configs.validated import require
from ...errors import DeviceError, UnsupportedSettingError
from ..backend import ModelPlan
from .cores import ROOT_VARIABLE, VISIBLE_VARIABLE, check_cores, check_free, visible_cores
from .flags import CompilerFlags
from .host import Sdk, find_devices
from .portability import LARGEST_TOP_K
from .sdk_ops import LARGEST_HEAD, LONGEST_PROMPT, MOST_HEADS

_NOT_ON_NEURON = ("qkv_kernel_enabled", "mlp_kernel_enabled", "mlp_kernel_fuse_residual_add", "async_mode")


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
    for name in _NOT_ON_NEURON:
        if values[name]:
            raise UnsupportedSettingError(f"{name}=True isn't supported on Neuron. Use {name}=False.")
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
    if values["attn_kernel_enabled"] and (limit := _kernel_limit(plan)):
        raise UnsupportedSettingError(
            f"attn_kernel_enabled=True asks for the SDK's attention kernel, which {limit}. "
            "Use attn_kernel_enabled=False."
        )


def _kernel_limit(plan: ModelPlan) -> str | None:
    """The limit of the SDK's attention kernel that the plan exceeds, if any."""
    config = plan.config
    if config.target not in LATER_NEURON_CHIPS:
        return f"needs {' or '.join(LATER_NEURON_CHIPS)}, but target={config.target!r}"
    if config.chunk_size > LONGEST_PROMPT:
        return f"takes up to {LONGEST_PROMPT:,} tokens, but a prompt's row may have {config.chunk_size:,}"
    if config.num_cores_per_group > 1:
        return "needs all of a prompt's keys on one rank, but flash_decoding_enabled=True splits them"
    for index, layer in plan.attention_shapes.items():
        if layer.head_size > LARGEST_HEAD:
            return f"takes a head size up to {LARGEST_HEAD}, but layer {index} has {layer.head_size}"
        if (heads := layer.heads * config.ctx_batch_size) > MOST_HEADS:
            return f"takes up to {MOST_HEADS} heads on a rank, but {config.ctx_batch_size} rows have {heads}"
        if layer.extra or 0 < layer.chunk < config.chunk_size:
            return f"has no {layer.extra or 'chunked attention'}, but layer {index} has"
    return None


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
        Sdk.find().route_for(config.target, config.neuron_route)
    except DeviceError as error:
        if must_run:
            raise
        raise DeviceError(
            f"{error} Or export with --defer_compile (in Python, defer_compile=True): that artifact runs here on the "
            "CPU, and compiles when the instance first loads it."
        ) from None
    flags = CompilerFlags.of(config)
    if not missing:
        check_cores(flags.cores)
    if must_run:
        check_free(core_of(plan), plan.config.ranks_per_stage > 1)
    if plan.config.ranks_per_stage > 1:
        _check_peers(plan)


def _check_peers(plan: ModelPlan) -> None:
    require(
        plan.config.pp_degree == 1 or not os.environ.get(ROOT_VARIABLE),
        f"{ROOT_VARIABLE} gives one address, but each of pp_degree={plan.config.pp_degree} stages needs its own. "
        "Unset it, and they are chosen.",
    )
    if torch.distributed.is_initialized():
        raise DeviceError(
            "With tp_degree or ep_degree above 1 the Neuron SDK makes torch.distributed's default group, but this "
            "process already has one. Use a new process, and don't call init_process_group in it."
        )
