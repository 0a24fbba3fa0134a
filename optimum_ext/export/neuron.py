"""A plan for a Neuron target: what it must agree with, and its programs in the back end's terms."""

from pathlib import Path

from ..backends.neuron import attention
from ..backends.neuron.backend import NeuronBackend, check_cores
from ..backends.neuron.flags import CompilerFlags
from ..backends.neuron.host import Sdk, find_devices
from ..backends.neuron.portability import LARGEST_TOP_K
from ..backends.neuron.steps import Call, Steps
from ..configs.nxd import NEURON_ONLY, NxDNeuronConfig
from ..configs.target import LATER_NEURON_CHIPS, NEURON_CHIPS
from ..configs.validated import require
from ..errors import DeviceError, UnsupportedSettingError
from ..modeling.decoder import AnyStage
from ..modeling.layers.positions import Alibi
from ..ops.sampling import FEW_BIASES
from .plan import Plan

_NOT_ON_NEURON = ("qkv_kernel_enabled", "mlp_kernel_enabled", "mlp_kernel_fuse_residual_add", "async_mode")


def check_neuron_settings(plan: Plan, defer_compile: bool) -> None:
    """For any target. What is refused here is refused on every machine."""
    config, workdir = plan.config, plan.source.options.compiler_workdir
    values = config.model_dump() | config._compiler_settings
    if not config._is_neuron:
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
        (head := plan.sampling_head) is None or head.layer.most <= LARGEST_TOP_K,
        f"max_topk={config.max_topk} is above the {LARGEST_TOP_K} of a Neuron graph. Use max_topk={LARGEST_TOP_K}.",
    )
    if values["attn_kernel_enabled"] and (limit := _kernel_limit(plan)):
        raise UnsupportedSettingError(
            f"attn_kernel_enabled=True asks for the SDK's attention kernel, which {limit}. "
            "Use attn_kernel_enabled=False."
        )


def _kernel_limit(plan: Plan) -> str | None:
    config = plan.config
    if config.target not in LATER_NEURON_CHIPS:
        return f"needs {' or '.join(LATER_NEURON_CHIPS)}, but target={config.target!r}"
    if config._chunk > attention.LONGEST_PROMPT:
        return f"takes up to {attention.LONGEST_PROMPT:,} tokens, but a prompt's row may have {config._chunk:,}"
    for index, layer in enumerate(stage.layer.attention for stage in plan.decoder.blocks):
        if layer.head_size > attention.LARGEST_HEAD:
            return f"takes a head size up to {attention.LARGEST_HEAD}, but layer {index} has {layer.head_size}"
        if (heads := layer.heads * config.ctx_batch_size) > attention.MOST_HEADS:
            return f"takes up to {attention.MOST_HEADS} heads in a batch, but {config.ctx_batch_size} rows have {heads}"
        if isinstance(layer.positions, Alibi) or 0 < layer.chunk < config._chunk:
            return f"has no {'chunked attention' if layer.chunk else 'ALiBi'}, but layer {index} has"
    return None


def has_device(plan: Plan) -> bool:
    return (devices := find_devices()) is not None and devices.family == plan.config.target


def check_neuron_host(plan: Plan, must_run: bool) -> None:
    """That this machine can compile the programs, and if need be run them."""
    config = plan.config
    if must_run and not has_device(plan):
        found = f"has {devices.family} devices" if (devices := find_devices()) else "has none"
        raise DeviceError(
            f"target={config.target!r} needs that Neuron device to run, but this machine {found}. Leave the target "
            "out to run on what is here."
        )
    try:
        Sdk.find().route_for(str(config.target), config.neuron_route)
    except DeviceError as error:
        if must_run:
            raise
        raise DeviceError(
            f"{error} Or export with --defer_compile (in Python, defer_compile=True): that artifact runs here on the "
            "CPU, and compiles when the instance first loads it."
        ) from None
    flags = CompilerFlags.of(config)
    if has_device(plan):
        check_cores(flags.cores)


def compile_for_neuron(plan: Plan, defer_compile: bool) -> NeuronBackend:
    config, source, backend = plan.config, plan.source, NeuronBackend(steps_of(plan), CompilerFlags.of(plan.config))
    if defer_compile:
        backend.steps.check()
    else:
        route, workdir = Sdk.find().route_for(str(config.target), config.neuron_route), source.options.compiler_workdir
        kept = Path(workdir).expanduser().absolute() if workdir else None
        backend.compile_programs(route, source.shipped_graphs(backend.name), kept)
    return backend


def steps_of(plan: Plan) -> Steps:
    config, decoder = plan.config, plan.decoder
    places = {weight: index for index, weight in enumerate(plan.weights)}
    schemes = decoder.schemes
    tables = [schemes.index(stage.layer.attention.positions) for stage in decoder.blocks]

    def call(name: str, stage: AnyStage, table: int = 0) -> Call:
        return Call(name, plan.graph(stage), tuple(places[weight] for weight in stage.declared), table)

    capped = decoder.capped_blocks(config.capacity_factor)
    return Steps(
        plan.programs,
        tuple(map(plan.operand, places)),
        call("the embedding", decoder.embedding),
        tuple(call(f"layer {index}", stage, tables[index]) for index, stage in enumerate(decoder.blocks)),
        {index: call(f"layer {index}", stage, tables[index]) for index, stage in capped.items()},
        call("the head", decoder.head),
        call("the sampling head", plan.sampling_head) if plan.sampling_head else None,
        config._pages + 1,
        config.pa_block_size,
        min(FEW_BIASES, decoder.embedding.layer.vocabulary),
    )
