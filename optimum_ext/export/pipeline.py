"""The export pipeline: check the plan, compile it, check the logits, and write an artifact."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..artifact.manifest import REFERENCE_NAME, Manifest, Validation
from ..backends.backend import Backend
from ..backends.memory import available_memory
from ..distributed.launch import reporting_to_rank_0
from ..distributed.model import ModelLoader
from ..plan.compilation import bundled_graphs, check_runnable, compile_draft_head, compile_plan
from ..plan.memory import check_fixed_shapes_fit
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from ..runner.assets import ModelAssets
from ..runner.loading import LoadedModel
from ..runner.tower import check_has_tower, read_tower
from ..validation.comparison import Report
from ..validation.sources import CheckpointLocation, dump_reference, find_reference
from ..validation.transformers_model import NoReferenceError
from ..validation.verifier import compare
from .calibration import learn_quantization, read_calibration_text
from .writing import Output, write_artifact


class Check(NamedTuple):
    """The outcome of checking an export's logits. `record` and `report` are None if the check couldn't run."""

    reference_logits: bytes | None  # for the artifact to store
    record: Validation | None = None  # for its manifest
    report: Report | None = None


class Exported(NamedTuple):
    folder: Path
    manifest: Manifest
    backend: Backend
    compiled: list[str]  # what no cache held
    check: Check

    @property
    def report(self) -> Report | None:
        return self.check.report


def export_artifact(
    plan: Plan,
    prepare: Callable[[], Output],
    validate: bool,
    defer_compile: bool = False,
    atol: float | None = None,
    *,
    assets: ModelAssets | None = None,
    loaded: LoadedModel | None = None,
    check: Check | None = None,
) -> Exported:
    """Write an artifact where `prepare` says, which only rank 0 calls. Whatever is quick to refuse is refused first.

    The keywords are what a caller may already have. Without a `loaded` model, the weights go from the checkpoint to
    the artifact a tensor at a time, and are all in memory only for the check.
    """
    if loaded is None:
        check_plan(plan, must_run=False, defer_compile=defer_compile)
    with nullcontext() if loaded else ModelLoader(plan, defer_compile, is_needed=validate) as loader:
        output = prepare()
        assets = assets or ModelAssets(plan.source, plan.config.torch_dtype)
        load: Callable[[], LoadedModel | None]
        head = (loaded and loaded.draft and (loaded.draft.backend, loaded.draft)) or compile_draft_head(
            plan, defer_compile
        )
        if loaded:
            backend, read, load = loaded.backend, loaded.read, lambda: loaded
        else:
            assert loader is not None
            plan.source.check_json()
            read_calibration_text(plan, assets)
            tensors, backend = CheckedTensors(plan), compile_plan(plan, defer_compile)
            learn_quantization(plan)
            read, load = tensors.read, partial(_load_if_it_fits, loader, backend, tensors)
        graphs, compiled = bundled_graphs(plan, backend, head[0] if head else None)
        if check is None:
            check = check_logits(plan, assets, load, atol) if validate else Check(plan.reference_logits())
    files = assets.small_files() | ({REFERENCE_NAME: check.reference_logits} if check.reference_logits else {})
    tower = loaded.tower.stored if loaded and loaded.tower else partial(read_tower, plan.source)
    manifest = write_artifact(plan, output, read, files, graphs, check.record, tower, head[1].read if head else None)
    return Exported(output.folder, manifest, backend, compiled, check)


def check_plan(plan: Plan, *, must_run: bool, defer_compile: bool) -> None:
    """Refuse all that can be refused before a weight is fetched or a rank is started."""
    with reporting_to_rank_0():
        check_runnable(plan, must_run=must_run, defer_compile=defer_compile)
        check_fixed_shapes_fit(plan)
        if plan.decoder.vision:
            check_has_tower(plan.source)


def check_logits(plan: Plan, assets: ModelAssets, load: Callable[[], LoadedModel | None], atol: float | None) -> Check:
    """Run an export's short check. `load` is called once transformers' copy of the model has been freed."""
    try:
        reference = find_reference(plan, assets.working_tokenizer(), CheckpointLocation(), None)
    except NoReferenceError as cause:
        warnings.warn(f"The export is not validated, since it has no reference: {cause}.", stacklevel=3)
        return Check(plan.reference_logits())
    is_from_checkpoint = reference.columns is None
    logits = dump_reference(reference) if is_from_checkpoint else plan.reference_logits()
    if (loaded := load()) is None:
        return Check(logits)
    report = compare(loaded, reference, atol, " Nothing was written; disable_validation skips this check.")
    recorded = ("positions", "worst_error", "mean_kl", "top1_agreement", "quantization_kl")
    figures = {name: getattr(report, name) for name in recorded}
    record = Validation(against_checkpoint=is_from_checkpoint, ran_on=loaded.backend.description, **figures)
    return Check(logits, record, report)


def _load_if_it_fits(loader: ModelLoader, backend: Backend, tensors: CheckedTensors) -> LoadedModel | None:
    needed, memory = loader.plan.shard_bytes * loader.plan.config.local_ranks_size, available_memory()
    if needed <= memory:
        return loader.place(backend, tensors)
    warnings.warn(
        f"The export is not validated: its weights take {needed / 1e9:,.1f} GB, and "
        f"{memory / 1e9:,.1f} GB of memory is free. Run verify where it fits.",
        stacklevel=4,
    )
    return None
