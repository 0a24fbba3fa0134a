"""Reading safetensors files a tensor at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import OptimumExtError


@dataclass(frozen=True)
class Header:
    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: BF16


class TensorFiles:
    def __init__(self, paths: Sequence[Path], label: str, error: type[OptimumExtError]) -> None:
        self.label, self.error = label, error
        self.headers: dict[str, Header] = {}
        for path in paths:
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if name in self.headers:
                        raise error(f"{label} holds {name} twice, in {self.headers[name].path.name} and {path.name}.")
                    part = file.get_slice(name)
                    self.headers[name] = Header(path, tuple(part.get_shape()), part.get_dtype())

    def read(self, name: str) -> Tensor:
        """A view of the file. Each has a mapping of its own, so dropping it gives the memory back."""
        with self._open(self.headers[name].path) as file:
            return file.get_tensor(name)

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except (SafetensorError, OSError) as cause:
            raise self.error(
                f"{path.name} of {self.label} is damaged or unreadable ({cause}). Copy or download it again."
            ) from cause
