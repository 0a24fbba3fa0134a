"""A folder of static KV scales, as `calibrate` writes it. An artifact that has scales is such a folder."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..checkpoint.tensors import digest_tensor, has_format
from ..errors import InputError
from .manifest import KV_SCALES_NAME, digest

FORMAT_NAME, FORMAT_VERSION = "optimum-ext KV scales", 1
BUNDLED_SCALES = "<artifact>"  # the kv_scale_dir that an artifact saves
_AGAIN = "Run calibrate on this model."


def dump_kv_scales(scales: Mapping[str, Tensor]) -> bytes:
    metadata = {"format": FORMAT_NAME, "format_version": str(FORMAT_VERSION), "xxh3_128": _digest(scales)}
    return safetensors.torch.save({name: tensor.clone() for name, tensor in scales.items()}, metadata)


def is_kv_scales_file(path: Path) -> bool:
    """Whether `dump_kv_scales` made the file, even if it has been damaged since."""
    return has_format(path, FORMAT_NAME)


def read_kv_scales(folder: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Read the scales in a folder, and check them against the `shapes` that the model calls for."""
    if not (path := Path(folder).expanduser() / KV_SCALES_NAME).is_file():
        raise InputError(f"kv_scale_dir={folder!r} is not a folder with a {KV_SCALES_NAME}. {_AGAIN}")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            scales = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  (not a dict)
        version = int(metadata.get("format_version", FORMAT_VERSION))
    except (SafetensorError, OSError, ValueError) as cause:
        raise InputError(f"{path} is damaged or unreadable ({cause}). {_AGAIN}") from cause
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, but this version reads up to {FORMAT_VERSION}. Upgrade optimum-ext."
        )
    for name in {**shapes, **scales}:
        if problem := _problem(scales.get(name), shapes.get(name)):
            raise InputError(f"{name} of {path} {problem}. {_AGAIN}")
    if metadata.get("xxh3_128", _digest(scales)) != _digest(scales):  # scales from another tool have none
        raise InputError(f"{path} doesn't match its digest. {_AGAIN}")
    return scales


def _problem(scales: Tensor | None, shape: tuple[int, ...] | None) -> str | None:
    if scales is None or shape is None:
        return "is missing" if scales is None else "has no place in the model"
    if (scales.shape, scales.dtype) != (shape, torch.float32):
        return f"is {scales.dtype} {list(scales.shape)}, but the model calls for torch.float32 {list(shape)}"
    return None if (scales.isfinite() & (scales > 0)).all() else "holds a scale that isn't a positive number"


def _digest(scales: Mapping[str, Tensor]) -> str:
    return digest("".join(f"{name} {digest_tensor(scales[name])}\n" for name in sorted(scales)).encode())
