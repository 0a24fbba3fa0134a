"""The few reference logits that an artifact keeps, for a check where the checkpoint can't be had."""

from dataclasses import astuple, replace

import safetensors.torch
import torch
from safetensors import SafetensorError

from ..artifact.manifest import REFERENCE_NAME
from ..errors import ArtifactError
from ..plan.plan import Plan
from .probe import Case, Probe
from .reference import Reference, Track, coarsest
from .tolerance import logit_errors

_BEST_COLUMNS, _SPREAD_COLUMNS = 16, 1024
# Noise that a kept reference couldn't measure: of a coarser dtype than it was made for.
_ASSUMED_NOISE = {torch.float32: 0.0, torch.float16: 0.005, torch.bfloat16: 0.04}


def keep(reference: Reference) -> bytes:
    """Each position's best tokens, and others from all over the vocabulary."""
    logits = torch.cat([track.logits for track in reference.tracks.values()])
    vocabulary = logits.shape[1]
    spread = torch.arange(0, vocabulary, max(1, vocabulary // _SPREAD_COLUMNS))
    columns = torch.cat((logits.topk(min(_BEST_COLUMNS, vocabulary)).indices.flatten(), spread)).unique()
    cases = [astuple(case)[:3] for case in reference.probe.cases if not case.undropped]
    tensors = {"columns": columns, "cases": torch.tensor(cases), "dtype": torch.zeros(1, dtype=reference.dtype)}
    tensors |= {f"tokens.{index}": torch.tensor(tokens) for index, tokens in enumerate(reference.probe.sequences)}
    for (sequence, is_long), track in reference.tracks.items():
        assert track.noisy_logits is not None
        own = track.logits[:, columns]
        parts = {"positions": torch.tensor(track.positions), "logits": own}
        parts["noise"] = logit_errors(track.noisy_logits[:, columns], own)
        tensors |= {f"{name}.{sequence}.{int(is_long)}": tensor.contiguous() for name, tensor in parts.items()}
    return safetensors.torch.save(tensors)


def read_kept(plan: Plan, data: bytes) -> Reference:
    try:
        tensors = safetensors.torch.load(data)
        keys = [tuple(map(int, name.split(".")[1:])) for name in tensors if name.startswith("logits.")]
        tracks = {}
        for sequence, is_long in keys:
            positions, logits, noise = (tensors[f"{n}.{sequence}.{is_long}"] for n in ("positions", "logits", "noise"))
            tracks[sequence, bool(is_long)] = Track(positions.tolist(), logits, noise)
        sequences = [tensors[f"tokens.{index}"].tolist() for index in range(1 + max(key[0] for key in keys))]
        probe = Probe(sequences, [Case(*values) for values in tensors["cases"].tolist()])
        description = "the reference logits that the artifact keeps"
        return Reference(
            description, probe, plan.decoder.long_beyond, tensors["dtype"].dtype, tracks, tensors["columns"]
        )
    except (SafetensorError, KeyError, TypeError, ValueError) as cause:
        raise ArtifactError(f"{REFERENCE_NAME} of {plan.source.label} is damaged ({cause!r}). Export again.") from cause


def fit_kept(plan: Plan, kept: Reference, max_length: int) -> Reference:
    """With the cases that these settings have room for, and the noise that they add."""
    config, dtype = plan.config, coarsest(kept.dtype, plan.config.torch_dtype)
    dtype = torch.bfloat16 if config.kv_cache_dtype else dtype  # which adds about as much
    longest = min(plan.longest_check, max_length)
    cases = [
        replace(case, steps=min(case.steps, longest - case.prompt))
        for case in kept.probe.cases
        if case.prompt <= min(config.max_context_length, longest)
    ]
    fitted = replace(kept, probe=replace(kept.probe, cases=cases), dtype=dtype)
    return fitted.logits_alone(
        plan.decoder, _ASSUMED_NOISE[dtype] * (dtype != kept.dtype or bool(config.kv_cache_dtype))
    )
