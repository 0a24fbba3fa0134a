"""Watching and spoiling the processes that a test starts."""

import time
from pathlib import Path

# As sitecustomize.py. A worker's first argument is its rank, and torchrun's ranks have theirs in the environment.
SPOILER = """
import os, sys, time
if (os.environ.get("RANK") or (sys.orig_argv[3:] or [""])[0]) == "{rank}":
{body}
"""


def spoil_rank(folder, rank, *lines):
    """Have that rank run these lines as it starts. Returns what PYTHONPATH must be for that."""
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site/sitecustomize.py").write_text(
        SPOILER.format(rank=rank, body="\n".join(f"    {line}" for line in lines))
    )
    return str(folder / "site")


def in_a_step(statement, number=3):
    """Lines that run the statement in the middle of a step: in the attention of that number."""
    return (
        "from optimum_ext.modeling.layers.attention import Attention; import itertools",
        "attend, calls = Attention.__call__, itertools.count(1)",
        f"Attention.__call__ = lambda *a, **k: (next(calls) == {number} and {statement}, attend(*a, **k))[1]",
    )


def workers_of(model):
    return {rank: process.pid for rank, process in model.loaded_model().handle.pool.processes.items()}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_gone(pids):
    for _ in range(200):
        if not any(map(is_alive, pids)):
            return
        time.sleep(0.05)
    raise AssertionError(f"{pids} are still running")


def listening(pid):
    """The addresses of its listening TCP sockets, in the kernel's hexadecimal."""
    descriptors = {str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in descriptors}
