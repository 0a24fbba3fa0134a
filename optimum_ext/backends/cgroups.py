"""Where the limits of this process's control groups are."""

from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cgroup_folders(controller: str) -> list[Path]:
    """The root's folder, which is a container's, and those on the way down to this process's group.

    `controller` is one of version 1, such as "memory", or "" for version 2.
    """
    path = "/"
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controller in controllers.split(","):
                path = own
    group = Path(path.lstrip("/"))
    return [_ROOT / controller / folder for folder in (group, *group.parents)]
