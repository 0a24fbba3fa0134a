"""Choosing a model's task, and refusing the settings that don't apply to it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..artifact.source import Source
from ..checkpoint.names import MODEL_CONFIG_NAME, PROCESSOR_FILES
from ..checkpoint.sentence_modules import has_pooling
from ..configs.resolved import ResolvedConfig
from ..configs.shapes import ShapesSection
from ..configs.tasks import CLASS_NAMES, FEATURE_EXTRACTION, IMAGE_TEXT_TO_TEXT, TEXT_GENERATION
from ..configs.validated import require
from ..errors import CheckpointError
from ..modeling.decoder import Decoder
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.registry import build_decoder
from ..modeling.tasks import declared_task
from ..modeling.vision import VISION_FAMILIES

# Each with the value at which it does nothing.
_FOR_GENERATING: dict[str, Any] = {
    **dict.fromkeys(("async_mode", "on_device_sampling", "vocab_parallel", "flash_decoding_enabled"), False),
    **{"speculation_length": 0, "max_loras": 0, "role": "both", "capacity_factor": None},
}
_FOR_A_CACHE: dict[str, Any] = {"kv_cache_dtype": None, "is_prefix_caching": False, "pa_num_blocks": None}


def choose_task(source: Source, given: Any, allowed: Sequence[str]) -> str:
    """The task that is given, or that an artifact was exported for, or that the checkpoint is for.

    With `allowed`, it is one of those, and for a checkpoint by default the first.
    """
    named = ShapesSection(task=given).task
    require(
        not (named and allowed) or named in allowed,
        f"task={named!r}, but this class or command is for {' or '.join(allowed)}. Leave it out.",
    )
    if not (source.manifest and source.saved_config):
        return named or (allowed[0] if allowed else _task_of_checkpoint(source))
    saved = source.saved_config.task or TEXT_GENERATION
    task = named or (saved if not allowed or saved in allowed else allowed[0])
    advice = f"Export its checkpoint with --task {task}"
    if task == TEXT_GENERATION:  # which its checkpoint may be unable to do as well
        advice = f"Load it with {CLASS_NAMES[saved]}"
    require(
        task == saved or (task, saved) == (TEXT_GENERATION, IMAGE_TEXT_TO_TEXT),
        f"{source.label} was exported for {saved}, and so can't do {task}. {advice}.",
    )
    return task


def _task_of_checkpoint(source: Source) -> str:
    config = Hyperparameters(source.json(MODEL_CONFIG_NAME))
    if has_pooling(source.small_files):  # its config.json may still name the class that it was trained from
        return FEATURE_EXTRACTION
    if declared := declared_task(config):
        return declared
    if config.get("model_type") in list(VISION_FAMILIES) and source.small_files.keys() & PROCESSOR_FILES:
        from transformers import CONFIG_MAPPING

        if config.get("model_type") in CONFIG_MAPPING:  # which has the tower
            return IMAGE_TEXT_TO_TEXT
    with suppress(CheckpointError):  # reading the model for its task reports that
        return build_decoder(config).task
    return TEXT_GENERATION


def check_task_settings(config: ResolvedConfig, decoder: Decoder) -> None:
    def refuse(settings: dict[str, Any], reason: str) -> None:
        for name, idle in settings.items():
            require(getattr(config, name) == idle, f"{name}={getattr(config, name)!r} {reason}. Leave it out.")

    if not config.generates:
        refuse(_FOR_GENERATING, f"is for generating, but the task is {config.task}")
    if decoder.is_bidirectional:
        refuse(_FOR_A_CACHE, "is for a KV cache, which an encoder doesn't have")
        name = "prefill_chunk_size" if config.prefill_chunk_size else "n_active_tokens"
        require(
            config.chunk_size == config.max_context_length,
            f"{name}={getattr(config, name)} would cut a text, but an encoder sees all of it at once. Leave it out.",
        )
    if decoder.vision and decoder.vision.looks_ahead:
        require(
            not config.flash_decoding_enabled,
            "flash_decoding_enabled=True can't have an image's tokens see each other, as this model's do. Leave it "
            f"out, or use task={TEXT_GENERATION!r}.",
        )
