"""Which reference a check gets: transformers on the source checkpoint, or else the logits that an artifact keeps."""

import warnings
from typing import Any

import torch

from ..errors import CheckpointError
from ..plan.plan import Plan
from .kept import fit_kept, keep, read_kept
from .origin import CheckpointLocation, source_checkpoint
from .probe import make_probe
from .quantized import rounded_activations
from .recording import record_reference
from .reference import Reference, coarsest
from .transformers_model import NoReferenceError


def find_reference(plan: Plan, tokenizer: Any, given: CheckpointLocation, max_length: int | None) -> Reference:
    """With no `max_length`, for the short check. Nothing stands in for a checkpoint that was named."""
    data = plan.reference_logits()
    kept = None if data is None else read_kept(plan, data)
    # An artifact's weights stay as coarse as they have ever been.
    configs = [config for config in (plan.config, plan.source.saved_config) if config]
    dtype = coarsest(*(config.torch_dtype for config in configs), kept.dtype if kept else torch.float32)
    activations = rounded_activations(plan, on_any_cpu=max_length is None)  # an artifact keeps the short check's noise
    dtype = torch.bfloat16 if activations or plan.config.kv_cache_dtype else dtype
    try:
        checkpoint = source_checkpoint(plan, given)
        return record_reference(checkpoint, plan, make_probe(plan, tokenizer, max_length), dtype, activations)
    except (CheckpointError, NoReferenceError) as cause:
        if given != CheckpointLocation():
            raise
        is_absent = isinstance(cause, CheckpointError)
        reason = f"its checkpoint can't be had ({str(cause).rstrip('.')})" if is_absent else str(cause)
        kept = kept and fit_kept(plan, kept, max_length or plan.config.sequence_length)
        if not kept or not kept.probe.cases:
            lack = ", and it keeps no reference logits for these settings and lengths" if plan.source.manifest else ""
            raise NoReferenceError(reason + lack) from cause
        warnings.warn(f"Using the logits that {plan.source.label} keeps, since {reason}.", stacklevel=4)
        return kept


def reference_for_export(plan: Plan, tokenizer: Any) -> tuple[Reference | None, bytes | None]:
    """For the short check, if there is one, and the logits for the artifact to keep."""
    try:
        reference = find_reference(plan, tokenizer, CheckpointLocation(), None)
    except NoReferenceError as cause:
        warnings.warn(f"The export is not validated, since it has no reference: {cause}.", stacklevel=4)
        return None, plan.reference_logits()
    return reference, keep(reference) if reference.columns is None else plan.reference_logits()
