"""Where a reference comes from: transformers on the source checkpoint, or else the logits that an artifact stores."""

import os
import warnings
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError

from ..artifact.manifest import REFERENCE_NAME
from ..artifact.source import Source
from ..checkpoint.names import MODEL_CONFIG_NAME
from ..errors import ArtifactError, CheckpointError
from ..modeling.hyperparameters import Hyperparameters
from ..plan.facts import build_model
from ..plan.plan import Plan
from .comparison import logit_errors
from .image_case import with_image_case
from .quantized import activation_format
from .recording import record_reference
from .reference import Case, Probe, Reference, Track, coarsest, make_probe
from .transformers_model import NoReferenceError

_BEST_COLUMNS, _SPREAD_COLUMNS = 16, 1024
# The noise of a coarser dtype than the stored logits were made for, which they couldn't measure.
_ASSUMED_NOISE = {torch.float32: 0.0, torch.float16: 0.005, torch.bfloat16: 0.04}


class CheckpointLocation(NamedTuple):
    """Where the user says that the source checkpoint is. The options are as for loading."""

    checkpoint: str | os.PathLike[str] | None = None
    weight_file: str | os.PathLike[str] | None = None
    base_model: str | os.PathLike[str] | None = None


def find_reference(plan: Plan, tokenizer: Any, given: CheckpointLocation, max_length: int | None) -> Reference:
    """The reference for a check up to `max_length`, or for an export's short one. A `given` checkpoint must serve."""
    stored = load_reference(plan)
    # An artifact's weights stay as coarse as they have ever been.
    configs = [config for config in (plan.config, plan.source.saved_config) if config]
    dtype = coarsest(*(config.torch_dtype for config in configs), stored.dtype if stored else torch.float32)
    activations = activation_format(plan, on_any_host=max_length is None)  # an artifact stores the short check's noise
    dtype = torch.bfloat16 if activations or plan.config.kv_cache_dtype else dtype
    try:
        checkpoint = _source_checkpoint(plan, given)
        probe = make_probe(plan, tokenizer, max_length)
        probe = with_image_case(probe, checkpoint, plan) if plan.decoder.vision else probe
        return record_reference(checkpoint, plan, probe, dtype, activations)
    except (CheckpointError, NoReferenceError) as cause:
        if given != CheckpointLocation():
            raise
        is_absent = isinstance(cause, CheckpointError)
        reason = f"its checkpoint can't be had ({str(cause).rstrip('.')})" if is_absent else str(cause)
        if (fitted := fit_reference(plan, stored, max_length)) is None:
            lack = ", and it keeps no reference logits for these settings and lengths" if plan.source.manifest else ""
            raise NoReferenceError(reason + lack) from cause
        warnings.warn(f"Using the logits that {plan.source.label} keeps, since {reason}.", stacklevel=4)
        return fitted


def _source_checkpoint(plan: Plan, given: CheckpointLocation) -> Plan:
    """The plan for the checkpoint that is given, that was loaded or that an artifact records, with its overrides."""
    loaded, config, provenance = plan.source, plan.config, plan.source.provenance
    moved = {name: value for name in ("weight_file", "base_model") if (value := getattr(given, name)) is not None}
    if given.checkpoint is not None:
        source = Source(given.checkpoint, loaded.options.elsewhere(**moved))
    elif loaded.manifest is None and not moved:
        return plan
    elif config.checkpoint_id is None:
        raise CheckpointError(f"{loaded.label} doesn't record its checkpoint.")
    else:
        recorded = provenance.model_dump(exclude={"config_overrides", "base_revision"})
        options = loaded.options.elsewhere(config.checkpoint_revision, **(recorded | moved))
        source = Source(config.checkpoint_id, options, None if given.base_model else provenance.base_revision)
    if source.manifest is not None:
        raise CheckpointError(f"{source.label} is an artifact, not a checkpoint.")
    for overrides in provenance.config_overrides:
        source.change_config(overrides)
    decoder = build_model(source, config.task, Hyperparameters(source.json(MODEL_CONFIG_NAME)))
    ours, theirs = ({part.name: part.shape for part in each.stored()} for each in (plan.decoder, decoder))
    if ours != theirs:
        name = min(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
        raise CheckpointError(f"{source.label} is another model than {loaded.label}: they differ in {name}.")
    return replace(plan, source=source, decoder=decoder)


def dump_reference(reference: Reference) -> bytes:
    """The reference logits for an artifact to store: each position's best, and others from all over the vocabulary."""
    images = reference.probe.images  # their features aren't stored
    tracks = {key: track for key, track in reference.tracks.items() if key[0] not in images}
    logits = torch.cat([track.logits for track in tracks.values()])
    vocabulary = logits.shape[1]
    spread = torch.arange(0, vocabulary, max(1, vocabulary // _SPREAD_COLUMNS))
    columns = torch.cat((logits.topk(min(_BEST_COLUMNS, vocabulary)).indices.flatten(), spread)).unique()
    cases = [
        astuple(case)[: 5 if case.spread else 3]
        for case in reference.probe.cases
        if not (case.undropped or case.sequence in images)
    ]
    tensors = {"columns": columns, "cases": torch.tensor(cases), "dtype": torch.zeros(1, dtype=reference.dtype)}
    tensors |= {f"tokens.{index}": torch.tensor(tokens) for index, tokens in enumerate(reference.probe.sequences)}
    for (sequence, is_long), track in tracks.items():
        assert track.noisy_logits is not None
        parts = {"positions": torch.tensor(track.positions), "logits": track.logits[:, columns]}
        parts["noise"] = logit_errors(track.noisy_logits[:, columns], parts["logits"])
        tensors |= {f"{name}.{sequence}.{int(is_long)}": tensor.contiguous() for name, tensor in parts.items()}
    return safetensors.torch.save(tensors)


def load_reference(plan: Plan) -> Reference | None:
    """The reference logits that the plan's artifact stores, if it has any for this model."""
    if (data := plan.reference_logits()) is None:
        return None
    try:
        tensors = safetensors.torch.load(data)
        keys = [tuple(map(int, name.split(".")[1:])) for name in tensors if name.startswith("logits.")]
        tracks = {}
        for sequence, is_long in keys:
            positions, logits, noise = (tensors[f"{n}.{sequence}.{is_long}"] for n in ("positions", "logits", "noise"))
            tracks[sequence, bool(is_long)] = Track(positions.tolist(), logits, noise)
        sequences = [tensors[f"tokens.{index}"].tolist() for index in range(1 + max(key[0] for key in keys))]
        probe = Probe(sequences, [Case(*values) for values in tensors["cases"].tolist()])
        description, dtype = "the reference logits that the artifact keeps", tensors["dtype"].dtype
        return Reference(description, probe, plan.decoder.long_beyond, dtype, tracks, tensors["columns"])
    except (SafetensorError, KeyError, TypeError, ValueError) as cause:
        raise ArtifactError(f"{REFERENCE_NAME} of {plan.source.label} is damaged ({cause!r}). Export again.") from cause


def fit_reference(plan: Plan, stored: Reference | None, max_length: int | None = None) -> Reference | None:
    """Cut a stored reference to the cases that the plan has room for, if any, and add the noise of its settings."""
    if stored is None:
        return None
    config = plan.config
    # An older export measured fp8 without the rounding to int8 that a CPU now adds in a 16-bit model.
    rounds_fp8 = "fp8" in (config.quantization, config.expert_quantization) and config.torch_dtype != torch.float32
    is_rounded = config.kv_cache_dtype or rounds_fp8  # which adds about as much as bfloat16
    dtype = torch.bfloat16 if is_rounded else coarsest(stored.dtype, config.torch_dtype)
    longest = min(plan.longest_check, max_length or config.sequence_length)
    cases = [
        replace(case, steps=min(case.steps, longest - case.prompt))
        for case in stored.probe.cases
        if case.prompt <= min(config.max_context_length, longest)
    ]
    noise = _ASSUMED_NOISE[dtype] if dtype != stored.dtype or is_rounded else 0
    fitted = replace(stored, probe=replace(stored.probe, cases=cases), dtype=dtype)
    return fitted.logits_alone(plan.decoder, noise) if cases else None
