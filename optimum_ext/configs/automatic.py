"""What is chosen for a user who leaves it unsaid, and how such a choice gives way to what they do say."""

from collections.abc import Mapping
from typing import Any

from .shapes import USUAL_LENGTH, Buckets
from .target import NEURON_CHIPS, Target
from .validated import Positive, Validated

_LONGEST_SEQUENCE = 2**24  # float32, in which positions are encoded, can't tell later ones apart

AUTOMATIC = (
    "checkpoint_id",
    "checkpoint_revision",
    "target",
    "sequence_length",
    "prefill_chunk_size",
    "enable_bucketing",
    "continuous_batching",
    "torch_dtype",
    "glu_mlp",
    "qk_layernorm",
)

# A prompt isn't cut unasked beside one of these. Under a capacity factor, the result depends on where it is cut.
_DECIDE_THE_CHUNK = ("is_chunked_prefill", "n_active_tokens", "capacity_factor")


def choose(dtype: str) -> dict[str, Any]:
    """The choices for a checkpoint with this dtype, which an artifact keeps."""
    return {
        "torch_dtype": dtype,
        "enable_bucketing": True,
        "continuous_batching": False,  # give_way turns it on with the batch
    }


def choose_lengths(longest_sequence: int) -> dict[str, Any]:
    """The choices for a model with this limit, which every load makes again, and then fits to its memory."""
    return {"sequence_length": min(longest_sequence, _LONGEST_SEQUENCE), "prefill_chunk_size": USUAL_LENGTH}


def give_way(chosen: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that still stand beside the user's own settings."""
    kept = {name: value for name, value in chosen.items() if name not in given}
    shapes = _GivenShapes(**{name: given[name] for name in _GivenShapes.model_fields if name in given})
    if given.get("neuron_route") and kept.get("target") in ("cpu", "cuda"):
        del kept["target"]
    if "continuous_batching" in kept:
        kept["continuous_batching"] = shapes.batch_size > 1
    is_neuron = (shapes.target or kept.get("target")) in NEURON_CHIPS or bool(given.get("neuron_route"))
    if "sequence_length" in kept:
        if is_neuron:  # each bucket is a program to compile
            kept["sequence_length"] = min(kept["sequence_length"], USUAL_LENGTH)
        buckets = (*(shapes.context_encoding_buckets or ()), *(shapes.token_generation_buckets or ()))
        kept["sequence_length"] = max(
            kept["sequence_length"], shapes.max_context_length, shapes.n_active_tokens, *buckets
        )
    if "prefill_chunk_size" in kept:
        is_long = kept.get("sequence_length", shapes.sequence_length) > kept["prefill_chunk_size"]
        is_decided = any(given.get(name) is not None for name in _DECIDE_THE_CHUNK)
        if is_neuron or is_decided or not is_long:
            del kept["prefill_chunk_size"]
    return kept


class _GivenShapes(Validated):
    """Reads the settings that choices depend on, which may still be text from a flag or a preset."""

    target: Target | None = None
    batch_size: Positive = 1
    sequence_length: Positive = 1
    max_context_length: Positive = 1
    n_active_tokens: Positive = 1
    context_encoding_buckets: Buckets | None = None
    token_generation_buckets: Buckets | None = None
