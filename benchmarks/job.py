"""What passes between the benchmark and the process of one engine. Standard library only."""

import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from benchmarks.method import Rows
from benchmarks.processes import ROOT, run

Setting = dict[str, Any]
Workloads = Literal["short", "decode", "long", "none"]


@dataclass(frozen=True)
class Job:
    """One round of one engine. With `pieces` it writes `logits_file`: float32, `[pieces, scored tokens, vocab]`."""

    engine: str
    model: str
    ordinary_tokens: range
    setting: Setting
    cache: Path
    threads: int
    workloads: Workloads
    pieces: Rows | None
    logits_file: Path
    avx2: bool = False  # whether the engine may use nothing newer


@dataclass(frozen=True)
class Outcome:
    seconds: tuple[float, ...]  # `Seconds`, `time_decode`'s pair, `LongSeconds` or empty, by the job's workloads
    version: str


def submit(job: object, python: Path, module: str, sources: Path = ROOT, variables: Mapping[str, str] = {}) -> Any:
    """Run the module's `measure` on the job in a new process, with the optimum_ext that is in `sources`."""
    # Another revision gets a compile cache of its own, where today's code can't evict its entries.
    if sources != ROOT:
        variables = {**variables, "PYTHONPATH": str(ROOT), "OPTIMUM_EXT_CACHE": str(sources / "cache")}
    with tempfile.TemporaryDirectory() as folder:
        mailbox = Path(folder, "job.pickle")  # a file, because engines print to stdout as they please
        mailbox.write_bytes(pickle.dumps(job))
        run(python, "-m", module, mailbox, folder=sources, variables=variables)  # -m looks there first
        return pickle.loads(mailbox.read_bytes())


def serve(measure: Callable[[Any], object]) -> None:
    """The child's half of `submit`: read the job, measure it, and write the result in its place."""
    mailbox = Path(sys.argv[1])
    mailbox.write_bytes(pickle.dumps(measure(pickle.loads(mailbox.read_bytes()))))
