"""Choosing a plan's back end, and compiling its graphs."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._progress import logger
from ..artifact.encryption import opening_cipher, sealing_cipher
from ..artifact.manifest import MANIFEST_NAME
from ..artifact.stores import OWN, Stores
from ..backends.backend import Backend
from ..backends.builds import Builds
from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.files import CpuFiles, NoCompilerError, choose_files
from ..backends.cpu.library import prebuilt_library, usual_instruction_set
from ..backends.cpu.toolchain import INSTRUCTION_SETS, find_compiler, runnable_instruction_sets
from ..backends.cuda.backend import CudaBackend, why_not_cuda
from ..backends.eager import EagerBackend
from ..backends.neuron import attention
from ..backends.neuron.backend import NeuronBackend, check_cores
from ..backends.neuron.cores import ROOT_VARIABLE, VISIBLE_VARIABLE, check_free, visible_cores
from ..backends.neuron.flags import CompilerFlags
from ..backends.neuron.host import Sdk, find_devices
from ..backends.neuron.portability import LARGEST_TOP_K
from ..backends.neuron.steps import ByPosition, Call, Steps, group_name
from ..configs.neuron_config import NEURON_ONLY, NxDNeuronConfig
from ..configs.resolved import ResolvedConfig
from ..configs.target import LATER_NEURON_CHIPS, NEURON_CHIPS
from ..configs.validated import require
from ..errors import ArtifactError, CompilationError, DeviceError, UnsupportedSettingError
from ..modeling.decoder import AnyStage, Decoder
from ..modeling.layers.positions import Alibi
from ..modeling.weights import Group, Weight
from ..ops.graph import Operand
from ..ops.sampling import FEW_BIASES
from .plan import Plan
from .ranks import check_ranks
from .torchrun import Torchrun


def choose_backend(config: ResolvedConfig, stores: Stores) -> tuple[str, str]:
    """Its name and the reason. Without a compiler, the cpu back end still runs kernels that are already built."""
    if config.is_neuron:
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
    if config.is_neuron:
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


def check_runnable(plan: Plan, *, must_run: bool = True, defer_compile: bool = False) -> None:
    """Without `must_run` the model is only exported, and Neuron compiles with no device."""
    _check_instruction_sets(plan, must_run)
    _check_encryption(plan, must_run)
    check_ranks(plan.config, plan.source.options, must_run)
    check_neuron_settings(plan, defer_compile)
    if plan.config.is_neuron and not defer_compile:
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
        not plan.config.enforce_eager and not why_not_cpu(),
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


def check_mappable(config: ResolvedConfig, is_encrypted: bool) -> None:
    require(
        not (config.embedding_on_disk and is_encrypted),
        "embedding_on_disk=True maps the table from its file, which can't be done with encrypted weights. "
        "Use embedding_on_disk=False.",
    )


Graphs = dict[str, tuple[dict[str, str], dict[str, bytes]]]  # by flavour: the toolchain, and the files by name

_NOT_IN_GRAPHS = {"target", "enforce_eager", "checkpoint_id", "checkpoint_revision", "kv_scale_dir", *NEURON_ONLY}
_LENGTHS = {
    *("sequence_length", "max_context_length", "n_active_tokens", "prefill_chunk_size", "is_chunked_prefill"),
    *("context_encoding_buckets", "token_generation_buckets"),
}


def bundled_graphs(plan: Plan, backend: Backend) -> tuple[Graphs, list[str]]:
    """The back end's own, those that cpu_isa asks for, and the source's for other targets. With what was compiled."""
    named, builds = plan.source.options.cpu_isa or (), [backend.builds] if backend.builds else []
    if named and backend.builds and backend.name == "cpu" and backend.builds.flavour.partition("/")[2] not in named:
        builds = []  # they only stood in for the check
    # Where the package brings the kernels, the source's CPUs cost nothing to keep, and need no trust.
    kept = [
        name for name in INSTRUCTION_SETS if f"cpu/{name}" in plan.source.stores.toolchains and prebuilt_library(name)
    ]
    wanted = dict.fromkeys((*named, *kept))
    others = [_for_cpu(plan, name) for name in wanted if all(own.flavour != f"cpu/{name}" for own in builds)]
    graphs = {own.flavour: (own.record, own.files) for own in (*builds, *others)}
    return _inherited(plan, set(graphs)) | graphs, backend.built + [what for own in others for what in own.built]


def _for_cpu(plan: Plan, instruction_set: str) -> Builds:
    files = CpuFiles(instruction_set, plan.source.stores)
    _ = files.kernels
    for graph in replace(plan, config=plan.config.with_changes(**{"target": "cpu"})).graphs():
        files.program(graph)
    return files.builds


def _inherited(plan: Plan, replaced: set[str]) -> Graphs:
    source, stores, graphs = plan.source, plan.source.stores, Graphs()
    for flavour in stores.toolchains.keys() - replaced:
        assert source.saved_config is not None
        # A length that nobody set is chosen again for the target that loads the artifact.
        unset = _LENGTHS - source.saved_config.model_fields_set - plan.config.neuron_config.model_fields_set
        before, now = (own.model_dump(exclude=_NOT_IN_GRAPHS | unset) for own in (source.saved_config, plan.config))
        changed = [name for name in now if name in before and before[name] != now[name]]
        if changed := changed + ["config_overrides"] * bool(source.options.config_overrides):
            logger.warning("The graphs for %s are left out, since %s has changed.", flavour, changed[0])
        elif (files := stores.vouched_for(flavour)) is None:
            why = "some are damaged" if stores.is_trusted else "they weren't built here; trust_remote_code keeps them"
            logger.warning("The graphs for %s are left out, since %s.", flavour, why)
        else:
            graphs[flavour] = stores.toolchains[flavour], files
    return graphs


_PACKAGE = "the package"


def look_up(plan: Plan) -> dict[str, Any]:
    """Nothing is compiled or fetched."""
    config, stores = plan.config, plan.source.stores
    files: list[dict[str, Any]] = []

    def add(builds: Builds, key: str, is_prebuilt: bool = False) -> None:
        files.append({"for": builds.flavour, "key": key, "in": [_PACKAGE] * is_prebuilt + builds.holders(key)})

    check_neuron_settings(plan, False)
    if config.is_neuron:
        builds, keys = neuron_backend(plan).keys(Sdk.find().route_for(str(config.target), config.neuron_route), stores)
        for key in keys.values():
            add(builds, key)
    elif config.enforce_eager or config.target == "cuda":
        setting = "enforce_eager=True" if config.enforce_eager else "target='cuda'"
        raise UnsupportedSettingError(f"With {setting} nothing comes from this cache. Use a CPU or Neuron target.")
    for name in plan.source.options.cpu_isa or [usual_instruction_set()] * (not config.is_neuron):
        own = CpuFiles(name, stores)
        add(own.builds, own.kernels_key, is_prebuilt=own.prebuilt is not None)
    return {
        "shared_cache": stores.shared and stores.shared.repo_id,
        "files": files,
        "to_compile": sum({OWN, _PACKAGE}.isdisjoint(own["in"]) for own in files),
        "to_compile_if_trusted": sum(not own["in"] for own in files),
    }


_NOT_ON_NEURON = ("qkv_kernel_enabled", "mlp_kernel_enabled", "mlp_kernel_fuse_residual_add", "async_mode")


def check_neuron_settings(plan: Plan, defer_compile: bool) -> None:
    """For any target. What is refused here is refused on every machine."""
    config, workdir = plan.config, plan.source.options.compiler_workdir
    values = config.model_dump() | config.compiler_settings
    if not config.is_neuron:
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
    if config.chunk_size > attention.LONGEST_PROMPT:
        return f"takes up to {attention.LONGEST_PROMPT:,} tokens, but a prompt's row may have {config.chunk_size:,}"
    if config.num_cores_per_group > 1:
        return "needs all of a prompt's keys on one rank, but flash_decoding_enabled=True splits them"
    for index, layer in enumerate(stage.layer.attention for stage in plan.shard.blocks):
        if layer.head_size > attention.LARGEST_HEAD:
            return f"takes a head size up to {attention.LARGEST_HEAD}, but layer {index} has {layer.head_size}"
        if (heads := layer.heads * config.ctx_batch_size) > attention.MOST_HEADS:
            return f"takes up to {attention.MOST_HEADS} heads on a rank, but {config.ctx_batch_size} rows have {heads}"
        if isinstance(layer.positions, Alibi) or 0 < layer.chunk < config.chunk_size:
            return f"has no {'chunked attention' if layer.chunk else 'ALiBi'}, but layer {index} has"
    return None


def has_device(plan: Plan) -> bool:
    return _missing(plan) is None


def _missing(plan: Plan) -> str | None:
    """Why this host can't run its ranks."""
    config, ids = plan.config, plan.source.options.device_ids
    if (devices := find_devices()) is None or devices.family != config.target:
        return (
            f"target={config.target!r} needs that Neuron device to run, but this machine has "
            f"{f'{devices.family} devices' if devices else 'none'}. Leave the target out to run on what is here."
        )
    physical = config.compiler_settings["logical_nc_config"]
    needed = config.local_ranks_size if Torchrun.find() else config.world_size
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


def core_of(plan: Plan) -> int | None:
    """This rank's. A lone rank leaves it to the runtime, unless device_ids names one."""
    config, devices = plan.config, find_devices()
    if devices is None or (config.world_size == 1 and not plan.source.options.device_ids):
        return None
    return visible_cores(devices, config.compiler_settings["logical_nc_config"])[plan.device_id]


def check_neuron_host(plan: Plan, must_run: bool) -> None:
    """That this machine can compile the programs, and if need be run them."""
    config, missing = plan.config, _missing(plan)
    if must_run and missing:
        raise DeviceError(missing)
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
    if not missing:
        check_cores(flags.cores)
    if must_run:
        check_free(core_of(plan), plan.place.width > 1)
    if plan.place.width > 1:
        _check_peers(plan)


def _check_peers(plan: Plan) -> None:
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


def neuron_backend(plan: Plan) -> NeuronBackend:
    """With nothing compiled. Rank 0 gets every pipeline stage's programs, since it is the one that saves them."""
    place = plan.place
    numbers = [place.stage] if plan.rank else range(place.stages)
    stages = {number: steps_of(replace(plan, rank=number * place.width)) for number in numbers}
    return NeuronBackend(stages, place.stage, CompilerFlags.of(plan.config), has_device(plan))


def compile_for_neuron(plan: Plan, defer_compile: bool) -> NeuronBackend:
    config, source, backend = plan.config, plan.source, neuron_backend(plan)
    if defer_compile:
        backend.check_programs()
        return backend
    route, workdir = Sdk.find().route_for(str(config.target), config.neuron_route), source.options.compiler_workdir
    kept = Path(workdir).expanduser().absolute() if workdir else None
    backend.compile_programs(route, source.stores, kept)
    if kept and not backend.built and not plan.rank:
        warnings.warn(f"Nothing had to be compiled, so compiler_workdir, {kept}, gets no files.", stacklevel=2)
    return backend


def steps_of(plan: Plan) -> Steps:
    """Of the rank's pipeline stage."""
    config, own, place, schemes = plan.config, plan.shard, plan.place, plan.shard.schemes
    operands, places = list[Operand](), dict[Weight | Group, Sequence[int | str]]()
    for weight in plan.weights:
        first = len(operands)
        operands += tree_leaves(plan.operand(weight).portable)
        places[weight] = range(first, len(operands))

    def call(name: str, stage: AnyStage, table: int = 0) -> Call:
        leaves = ([group_name(leaf.size)] if isinstance(leaf, Group) else places[leaf] for leaf in stage.leaves)
        return Call(name, plan.graph(stage), tuple(each for leaf in leaves for each in leaf), table)

    def blocks(decoder: Decoder, layers: Sequence[int]) -> tuple[tuple[Call, ...], dict[int, Call]]:
        def block(index: int, stage: AnyStage) -> Call:
            return call(f"layer {index}", stage, schemes.index(decoder.blocks[index].layer.attention.positions))

        capped = decoder.capped_blocks(config.capacity_factor)
        plain = tuple(block(index, decoder.blocks[index]) for index in layers)
        return plain, {at: block(index, capped[index]) for at, index in enumerate(layers) if index in capped}

    by_position = None
    if (split := plan.by_position) and (layers := [i for i in plan.layers if split.blocks[i].layer.by_position]):
        scatter, rejoin = (call(f"sequence parallelism's {stage.name}", stage) for stage in own.around_positions)
        by_position = ByPosition(scatter, *blocks(split, layers), rejoin)
    return Steps(
        plan.programs,
        tuple(operands),
        call("the embedding", own.embedding) if place.is_first and not plan.embeds_on_host else None,
        *blocks(own, plan.layers),
        by_position,
        call("the head", own.head) if place.is_last else None,
        call("the sampling head", plan.sampling_head) if place.is_last and plan.sampling_head else None,
        config.num_pages + 1,
        config.pa_block_size,
        min(FEW_BIASES, own.embedding.layer.vocabulary),
        place.width,
        config.num_cores_per_group,
    )
