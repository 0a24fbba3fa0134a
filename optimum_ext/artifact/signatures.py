"""Telling our safetensors files from anyone else's."""

from pathlib import Path

_LONGEST_HEADER = 1 << 27


def has_format(path: Path, name: str) -> bool:
    """Whether the file's metadata has this `format`. The header isn't parsed, so a damaged file counts too."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return size < _LONGEST_HEADER and f'"format":"{name}"'.encode() in file.read(size)
