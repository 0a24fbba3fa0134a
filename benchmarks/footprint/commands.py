"""The processes that the footprint is measured in."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.method import SEQUENCE_LENGTH
from benchmarks.models import Model
from benchmarks.processes import progress, run

BATCH_SIZE = 4


class Export(NamedTuple):
    """What a whole `export` command cost."""

    seconds: float
    builds: int
    peak_bytes: int  # resident, in the largest of its processes


def probe(name: str, model: Model, *arguments: object) -> Any:
    progress(f"probing {name}")
    return json.loads(run(sys.executable, "-m", "benchmarks.footprint.probes", name, model.name, *arguments))


def export(checkpoint: Path, artifact: Path, *options: str) -> Export:
    progress(f"exporting {artifact.name}")
    flags = ("--batch_size", BATCH_SIZE, "--sequence_length", SEQUENCE_LENGTH, "--json", *options)
    # Under a parent of its own, as the system keeps one peak for all of a process's children.
    return Export(*json.loads(run(sys.executable, "-m", __name__, "-m", checkpoint, *flags, artifact)))


if __name__ == "__main__":
    started = time.perf_counter()
    report = json.loads(run(sys.executable, "-m", "optimum_ext", "export", *sys.argv[1:]))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(json.dumps(Export(time.perf_counter() - started, len(report["compiled"]), peak)))
