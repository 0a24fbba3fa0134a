"""A plan's way through its back end: checking it, compiling it, and the compiled files that an artifact bundles."""

import warnings
from itertools import chain, pairwise
from typing import Any

from .._progress import logger
from ..artifact.encryption import opening_cipher, sealing_cipher
from ..artifact.manifest import MANIFEST_NAME
from ..artifact.stores import LOCAL_CACHE
from ..backends.backend import Backend, BackendUnavailableError
from ..backends.registry import BACKENDS, backends_for
from ..configs.neuron_config import NEURON_ONLY
from ..configs.resolved import ResolvedConfig
from ..configs.validated import require
from ..errors import ArtifactError, CompilationError, DeviceError, UnsupportedSettingError
from .plan import Plan
from .ranks import Torchrun
from .tensors import CheckedTensors

Graphs = dict[str, tuple[dict[str, str], dict[str, bytes]]]  # by platform: the toolchain, and the files by name

_NOT_IN_GRAPHS = {"target", "enforce_eager", "checkpoint_id", "checkpoint_revision", "kv_scale_dir", *NEURON_ONLY}
_LENGTHS = {
    *("sequence_length", "max_context_length", "n_active_tokens", "prefill_chunk_size", "is_chunked_prefill"),
    *("context_encoding_buckets", "token_generation_buckets"),
}
_PACKAGE = "the package"


def check_settings(plan: Plan, defer_compile: bool = False) -> None:
    """Refuse settings that no machine could honour."""
    for backend in BACKENDS:
        backend.check_settings(plan, defer_compile)


def check_runnable(plan: Plan, *, must_run: bool = True, defer_compile: bool = False) -> None:
    """Refuse all that can be refused before a weight is fetched. Without `must_run` the model is only exported."""
    _check_encryption(plan, must_run)
    _check_ranks(plan, must_run)
    check_settings(plan, defer_compile)
    _ = plan.unpacked  # refuses a name that the model lacks
    require(
        not (plan.config.enforce_eager and plan.source.options.require_compiled),
        "require_compiled=True asks for compiled graphs, but enforce_eager=True. Use enforce_eager=False.",
    )
    for backend in reversed(BACKENDS):  # a mistaken option of the host's comes before a missing device
        backend.check_machine(plan, must_run, defer_compile)


def _check_ranks(plan: Plan, must_run: bool) -> None:
    """Refuse ranks that this host can't have."""
    config, backend = plan.config, plan.backend_class
    world, ids, torchrun = config.world_size, plan.source.options.device_ids, Torchrun.find()
    if ids is not None and backend.uses_host_memory:
        raise UnsupportedSettingError(
            f"device_ids={list(ids)} names GPUs or Neuron cores, but the target is {config.target}, whose ranks share "
            "the cores that this process may use. Leave it out, and choose those with taskset."
        )
    start, size = 0, world
    if torchrun and world > 1:
        require(
            torchrun.world_size == world,
            f"tp_degree, pp_degree and ep_degree make {world} ranks, but torchrun started {torchrun.world_size}. "
            "Change the degrees, or --nnodes and --nproc_per_node; `plan --nnodes` prints each host's command.",
        )
        start, size = torchrun.rank - torchrun.local_rank, torchrun.local_size
    may_be_for_another_host = backend.fixed_shapes and not must_run
    require(
        (config.start_rank_id, config.local_ranks_size) == (start, size) or may_be_for_another_host,
        f"start_rank_id={config.start_rank_id} and local_ranks_size={config.local_ranks_size}, but this host has "
        f"{size} ranks from rank {start}. Leave them out: they follow torchrun, which is how to use several hosts.",
    )
    require(
        ids is None or len(ids) == size,
        f"device_ids={list(ids or ())} names {len(ids or ())} devices, but this host has {size} ranks. Name one each.",
    )
    count = None if backend.uses_host_memory else backend.rank_capacity()
    if count and count <= max(ids or [size - 1]):
        asked = f"device_ids={list(ids)}" if ids else f"This host's {size} ranks need as many {backend.device_noun}s"
        raise DeviceError(f"{asked}, but torch finds {count}. Use lower degrees, or device_ids below {count}.")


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


def compile_plan(plan: Plan, defer_compile: bool = False) -> Backend:
    """Compile on the target's best back end, or with a warning on the next if the machine lacks what that needs."""
    candidates = backends_for(plan.config.target, plan.config.enforce_eager)
    for backend_class, fallback in pairwise(candidates):
        try:
            backend = backend_class(plan)
            backend.compile(plan, defer_compile)
            return backend
        except BackendUnavailableError as problem:
            if plan.source.options.require_compiled:
                raise CompilationError(str(problem)) from None
            warnings.warn(f"{problem} The model runs on the {fallback.name} back end, which is slower.", stacklevel=2)
    backend = candidates[-1](plan)
    backend.compile(plan, defer_compile)
    return backend


def compile_draft_head(plan: Plan, defer_compile: bool) -> tuple[Backend, CheckedTensors] | None:
    """Check the tensors of a plan's draft head, if it has one, and then compile it."""
    if plan.draft is None:
        return None
    tensors = CheckedTensors(plan.draft)
    return compile_plan(plan.draft, defer_compile), tensors


def bundled_graphs(plan: Plan, backend: Backend, draft_backend: Backend | None) -> tuple[Graphs, list[str]]:
    """The compiled files for an artifact, with the source's for other targets, and the names of what was compiled."""
    bundled = [builds for backend_class in BACKENDS for builds in backend_class.builds_to_bundle(plan, backend)]
    graphs = {builds.platform: (builds.record, builds.files) for builds in bundled}
    compiled = [what for builds in bundled if builds is not backend.builds for what in builds.built]
    if plan.draft and draft_backend:
        for builds in (builds for each in BACKENDS for builds in each.builds_to_bundle(plan.draft, draft_backend)):
            if builds.platform in graphs:
                record, files = graphs[builds.platform]
                graphs[builds.platform] = record, files | builds.files
                compiled += builds.built
    return _inherited(plan, set(graphs)) | graphs, backend.built + compiled


def _inherited(plan: Plan, replaced: set[str]) -> Graphs:
    """The source artifact's graphs for the other platforms, if they still suit the plan and may be passed on."""
    source, stores, graphs = plan.source, plan.source.stores, Graphs()
    for platform in stores.toolchains.keys() - replaced:
        assert source.saved_config is not None
        # A length that nobody set is chosen again for the target that loads the artifact.
        unset = _LENGTHS - source.saved_config.model_fields_set - plan.config.neuron_config.model_fields_set
        before, now = source.saved_config.model_dump(), plan.config.model_dump(exclude=_NOT_IN_GRAPHS | unset)
        changed = [name for name in now if name in before and before[name] != now[name]]
        if source.options.config_overrides:
            changed.append("config_overrides")
        if changed:
            logger.warning("The graphs for %s are left out, since %s has changed.", platform, changed[0])
        elif (files := stores.read_trusted_files(platform)) is None:
            why = "some are damaged" if stores.is_trusted else "they weren't built here; trust_remote_code keeps them"
            logger.warning("The graphs for %s are left out, since %s.", platform, why)
        else:
            graphs[platform] = stores.toolchains[platform], files
    return graphs


def look_up(plan: Plan) -> dict[str, Any]:
    """Report which of the native code that a plan needs exists, and where. Nothing is compiled or fetched."""
    config, stores = plan.config, plan.source.stores
    check_settings(plan)
    entries = {} if config.enforce_eager else {backend: backend.cache_entries(plan) for backend in BACKENDS}
    if not entries.get(plan.backend_class):
        setting = "enforce_eager=True" if config.enforce_eager else f"target={config.target!r}"
        raise UnsupportedSettingError(f"With {setting} nothing comes from this cache. Use a CPU or Neuron target.")
    files = [
        {"for": builds.platform, "key": key, "in": ([_PACKAGE] if is_prebuilt else []) + builds.stores_with(key)}
        for builds, key, is_prebuilt in chain.from_iterable(entries.values())
    ]
    return {
        "shared_cache": stores.shared and stores.shared.repo_id,
        "files": files,
        "to_compile": sum({LOCAL_CACHE, _PACKAGE}.isdisjoint(file["in"]) for file in files),
        "to_compile_if_trusted": sum(not file["in"] for file in files),
    }
