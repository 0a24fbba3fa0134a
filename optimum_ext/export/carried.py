"""The compiled files that an artifact carries."""

from dataclasses import replace

from .._progress import logger
from ..backends.backend import Backend
from ..backends.builds import Builds
from ..backends.cpu.files import CpuFiles
from ..backends.cpu.library import prebuilt_library
from ..backends.cpu.toolchain import INSTRUCTION_SETS
from ..configs.nxd import NEURON_ONLY
from .plan import Plan

Graphs = dict[str, tuple[dict[str, str], dict[str, bytes]]]  # by flavour: the toolchain, and the files by name

_NOT_IN_GRAPHS = {"target", "enforce_eager", "checkpoint_id", "checkpoint_revision", "kv_scale_dir", *NEURON_ONLY}
_LENGTHS = {
    *("sequence_length", "max_context_length", "n_active_tokens", "prefill_chunk_size", "is_chunked_prefill"),
    *("context_encoding_buckets", "token_generation_buckets"),
}


def graphs_to_carry(plan: Plan, backend: Backend) -> tuple[Graphs, list[str]]:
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
    for graph in replace(plan, config=plan.config.model_copy(update={"target": "cpu"})).graphs():
        files.program(graph)
    return files.builds


def _inherited(plan: Plan, replaced: set[str]) -> Graphs:
    source, stores, graphs = plan.source, plan.source.stores, Graphs()
    for flavour in stores.toolchains.keys() - replaced:
        assert source.saved_config is not None
        # A length that nobody set is chosen again for the target that loads the artifact.
        unset = _LENGTHS - source.saved_config.model_fields_set - plan.config.model_fields_set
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
