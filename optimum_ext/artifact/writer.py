"""Writing an artifact."""

import filecmp
import os
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from torch import Tensor

from .._files import copy_permissions, restore_backup, write_synced, writing
from ..checkpoint.names import is_small_file
from ..errors import ArtifactError, DestinationError, DiskFullError
from ..quantization.matrix import Matrix, Quantized
from .atomic import staging, swap_in, sync
from .encryption import ID_BYTES, SUFFIX, Cipher, Head, seal
from .manifest import GRAPHS_FOLDER, MANIFEST_NAME, WEIGHTS_FOLDER, Encryption, Manifest, QuantizedEntry, is_editable

_FILE_BYTES = 128 << 20  # tensors are held until they fill a file, so this bounds the memory of an export


class ArtifactWriter:
    def __init__(self, folder: Path, cipher: Cipher | None) -> None:
        self._folder, self._cipher = folder, cipher
        encryption = Encryption(scheme=cipher.scheme, id=secrets.token_hex(ID_BYTES)) if cipher else None
        self.manifest = Manifest(files={}, encryption=encryption)

    def add(self, name: str, data: bytes | bytearray) -> None:
        write_synced(self._folder / name, data)
        self.manifest.record(name, data)

    def add_graphs(self, platform: str, toolchain: dict[str, str], files: dict[str, bytes]) -> None:
        for name, data in files.items():
            self.add(f"{GRAPHS_FOLDER}/{platform}/{name}", data)
            self.manifest.toolchains[platform] = toolchain

    def add_weights(self, module: str, tensors: Iterable[tuple[str, Matrix]]) -> None:
        for index, group in enumerate(_group_into_files(self._parts_of(*named) for named in tensors)):
            name = f"{WEIGHTS_FOLDER}/{module}.{index}.safetensors"
            data = safetensors.torch.save(group, {"format": "pt"})
            if self._cipher and (encryption := self.manifest.encryption):
                head = Head("weights", encryption.scheme, bytes.fromhex(encryption.id))
                self.add(name + SUFFIX, seal(data, self._cipher, head, name + SUFFIX))
            else:
                self.add(name, data)

    def _parts_of(self, name: str, tensor: Matrix) -> dict[str, Tensor]:
        if not isinstance(tensor, Quantized):
            return {name: tensor}
        entries = self.manifest.quantized
        entry = next((known for known in entries if (known.scheme, known.depth) == (tensor.scheme, tensor.depth)), None)
        if entry is None:
            entries.append(entry := QuantizedEntry(**asdict(tensor.scheme), depth=tensor.depth, tensors=[]))
        entry.tensors.append(name)
        return {f"{name}.{kind}": part for kind, part in tensor.parts.items()}


def _group_into_files(tensors: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    for parts in tensors:
        group |= parts
        if sum(tensor.nbytes for tensor in group.values()) >= _FILE_BYTES:
            yield group
            group = {}
    if group:
        yield group


def check_destination(given: str | os.PathLike[str], overwrite: bool, needed_bytes: int = 0) -> Path:
    """The folder that an artifact would be written to, or an error that says why it can't be."""
    destination = Path(given).expanduser().resolve()
    with writing(destination):
        restore_backup(destination)
        if destination.exists():
            _check_replaceable(destination, overwrite)
        free = shutil.disk_usage(next(parent for parent in destination.parents if parent.exists())).free
    if free < needed_bytes:
        raise DiskFullError(
            f"The artifact needs {needed_bytes / 1e6:,.1f} MB, but the disk of {destination} has {free / 1e6:,.1f} MB "
            "free. Free some space or choose another place."
        )
    return destination


def _check_replaceable(destination: Path, overwrite: bool) -> None:
    if not destination.is_dir():
        raise DestinationError(f"{destination} is a file, but an artifact is a folder. Choose another name.")
    if any(destination.iterdir()):
        if _old_manifest(destination) is None:
            raise DestinationError(
                f"{destination} holds files and is not an artifact whose manifest can be read, so it is never "
                "replaced. Choose a new folder."
            )
        if not overwrite:
            raise DestinationError(
                f"{destination} already holds an artifact. Replace it with --overwrite (in Python, overwrite=True)."
            )
    if os.path.ismount(destination) or destination == Path.cwd():
        raise DestinationError(
            f"An artifact is swapped in whole, which {destination} can't be: it is a mount point or the current "
            "folder. Name a folder inside it."
        )


@contextmanager
def new_artifact(destination: Path, overwrite: bool, cipher: Cipher | None = None) -> Iterator[ArtifactWriter]:
    """The artifact appears at its checked destination when the block ends, and not at all if the block fails."""
    with writing(destination), staging(destination) as folder:
        writer = ArtifactWriter(folder, cipher)
        yield writer
        write_synced(folder / MANIFEST_NAME, writer.manifest.to_bytes())
        if destination.exists():
            _check_replaceable(destination, overwrite)  # again: an export takes a while
            _preserve_user_files(destination, folder)
        swap_in(folder, destination)


def _old_manifest(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(folder / MANIFEST_NAME)
    except (ArtifactError, FileNotFoundError, IsADirectoryError):
        return None


def _folders(folder: Path) -> Iterator[Path]:
    """A folder and all below it. os.walk would silently skip one that it fails to read."""
    yield folder
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            yield from _folders(path)


def _preserve_user_files(old: Path, new: Path) -> None:
    """Link into the new artifact what a user put into the old: notes, a model card, a git repository, an edit."""
    ours = {old / name for name in _unedited_files(old)}
    ours |= {parent for path in ours for parent in path.parents}
    for directory in _folders(old):
        for path in sorted(set(directory.iterdir()) - ours):
            name = path.relative_to(old).as_posix()
            target = new / name
            if path.is_dir() and not path.is_symlink():
                target.mkdir(parents=True, exist_ok=True)
                continue
            if path.is_file() and target.is_file() and filecmp.cmp(path, target, shallow=False):
                continue  # the new artifact was made from the old one, and has the edit
            if is_small_file(name) or os.path.lexists(target):  # it would be read as part of the new model
                while target == new / name or os.path.lexists(target) or os.path.lexists(old / target.relative_to(new)):
                    target = target.with_name(f"{target.name}.old")
                warnings.warn(f"{path} belonged to the old model, and is kept as {target.name}.", stacklevel=2)
            _link_or_copy(path, target)


def _unedited_files(folder: Path) -> Iterator[str]:
    """The artifact's files, less the texts that someone has edited."""
    yield MANIFEST_NAME
    if manifest := _old_manifest(folder):
        for name in manifest.files:
            if not (is_editable(name) and (folder / name).is_file()) or manifest.matches(name, folder / name):
                yield name


def _link_or_copy(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(path, target, follow_symlinks=False)
    except OSError:  # a file system without hard links
        shutil.copyfile(path, target, follow_symlinks=False)
        if not path.is_symlink():
            sync(target)
            copy_permissions(path, target)
