"""optimum-ext as it was at a git revision."""

import tarfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import built
from benchmarks.processes import run


@dataclass(frozen=True)
class Revision:
    commit: str  # abbreviated
    folder: Path


def export_revision(name: str, cache: Path) -> Revision:
    """Exports the package without its benchmarks, so that today's method times both sides."""
    commit = run("git", "rev-parse", "--verify", "--short=10", "--end-of-options", f"{name}^{{commit}}").strip()
    folder = cache / "revisions" / commit

    def export() -> None:
        run("git", "archive", "--output", folder / "sources.tar", commit, "optimum_ext")
        with tarfile.open(folder / "sources.tar") as archive:
            archive.extractall(folder, filter="data")

    return Revision(commit, built(folder, commit, export))
