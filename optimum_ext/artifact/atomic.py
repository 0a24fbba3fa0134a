"""Writing a folder so that its destination only ever holds the old one or the new one, whole."""

import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .._files import backup_path, copy_permissions, restore_backup

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_RANDOM_BYTES = 6  # in a working folder's name


@contextmanager
def working_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder, removed on leaving. Those that killed processes left behind are removed on entering."""
    remove_abandoned(parent, prefix)
    while True:
        folder = parent / f"{prefix}{secrets.token_hex(_RANDOM_BYTES)}"
        try:
            folder.mkdir()
            with ExitStack() as stack:
                with suppress(FileNotFoundError):
                    stack.enter_context(_locked(folder, waits=True))
                if folder.exists():  # or another process removed it before it was locked
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove the working folders that no process has locked."""
    for stale in parent.glob(glob.escape(prefix) + "[0-9a-f]" * 2 * _RANDOM_BYTES):
        with suppress(OSError), _locked(stale):
            shutil.rmtree(stale)


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A working folder beside the destination. Parents made for it go again if it is never swapped in."""
    made = [parent for parent in destination.parents if not parent.exists()]
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with working_folder(destination.parent, f".{destination.name}.partial-") as folder:
            if destination.exists():  # the old folder may be private, so this one is until it takes those permissions
                with suppress(OSError):  # a file system without modes
                    folder.chmod(folder.stat().st_mode & ~0o077)
            yield folder
    finally:
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def swap_in(folder: Path, destination: Path) -> None:
    """Move the folder, whose files are already synced, to the destination. What was there is dropped."""
    for directory, _, _ in os.walk(folder):
        sync(Path(directory))
    if not destination.exists():
        folder.rename(destination)
    else:
        _inherit_permissions(destination, folder)
        if not _exchange(folder, destination):
            _replace_in_two_steps(folder, destination)
    sync(destination.parent)


def _inherit_permissions(old: Path, new: Path) -> None:
    """Each file and folder takes those of the one that it replaces. The top goes last, as it shields the rest."""
    if new.is_symlink() or not old.exists() or old.is_dir() != new.is_dir() or old.samefile(new):
        return
    for path in new.iterdir() if new.is_dir() else ():
        _inherit_permissions(old / path.name, path)
    copy_permissions(old, new)


def _replace_in_two_steps(folder: Path, destination: Path) -> None:
    backup = backup_path(destination)
    shutil.rmtree(backup, ignore_errors=True)
    try:
        destination.rename(backup)
        folder.rename(destination)
    finally:
        restore_backup(destination)
    shutil.rmtree(backup, ignore_errors=True)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one step, if the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, os.fsencode(a), _AT_FDCWD, os.fsencode(b), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), str(b))


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, waits: bool = False) -> Iterator[None]:
    """Lock the folder. The system lets go when the process ends, however it ends."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except OSError:
            if not waits:  # a wait fails only on a file system without locks, where nothing is removed either
                raise
        yield


def sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
