"""What is chosen for a user who leaves it unsaid, and how such a choice gives way to what they do say."""

from collections.abc import Mapping
from typing import Any

from .shapes import Buckets
from .validated import Positive, Validated

LONGEST_AUTOMATIC_SEQUENCE = 4096

AUTOMATIC = (
    "checkpoint_id",
    "checkpoint_revision",
    "target",
    "sequence_length",
    "enable_bucketing",
    "continuous_batching",
    "torch_dtype",
    "glu_mlp",
    "qk_layernorm",
)


def choose(dtype: str, longest_sequence: int) -> dict[str, Any]:
    """The choices for a checkpoint with this dtype and this limit."""
    return {
        "torch_dtype": dtype,
        "sequence_length": min(longest_sequence, LONGEST_AUTOMATIC_SEQUENCE),
        "enable_bucketing": True,
        "continuous_batching": False,  # give_way turns it on with the batch
    }


def give_way(chosen: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that still stand beside the user's own settings."""
    kept = {name: value for name, value in chosen.items() if name not in given}
    shapes = _GivenShapes(**{name: given[name] for name in _GivenShapes.model_fields if name in given})
    if given.get("neuron_route") and kept.get("target") in ("cpu", "cuda"):
        del kept["target"]
    if "continuous_batching" in kept:
        kept["continuous_batching"] = shapes.batch_size > 1
    if "sequence_length" in kept:
        buckets = (*(shapes.context_encoding_buckets or ()), *(shapes.token_generation_buckets or ()))
        kept["sequence_length"] = max(
            kept["sequence_length"], shapes.max_context_length, shapes.n_active_tokens, *buckets
        )
    return kept


class _GivenShapes(Validated):
    """Reads the settings that choices depend on, which may still be text from a flag or a preset."""

    batch_size: Positive = 1
    max_context_length: Positive = 1
    n_active_tokens: Positive = 1
    context_encoding_buckets: Buckets | None = None
    token_generation_buckets: Buckets | None = None
