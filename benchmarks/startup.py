"""Measures the time from starting `optimum-cli neuron generate` to its first token, and prints a table."""

import argparse
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.cpu import cpu_model
from benchmarks.entries import threads
from benchmarks.method import add_rounds_option
from benchmarks.models import llama_config
from benchmarks.processes import ROOT, progress, run
from benchmarks.random_model import write_random_model
from benchmarks.serving.comparisons import Line, print_lines, timed
from benchmarks.serving.workloads import DRAFT_MODEL as MODEL

WHEELS = "dist/optimum_ext-*-py3-none-manylinux*.whl"
FLAGS = ("--prompt", "The capital of France is", "--max_new_tokens", "8", "--require_compiled")
TINY = llama_config(layers=2, hidden=256, width=704, heads=8, kv_heads=2)
NO_COMPILER = {"CXX": "/nonexistent/c++"}

COLD = "an empty cache, installed from source"
WARM = "a warm cache"
NEW_SHAPE = "a model of a new shape, once the kernels are built, with no compiler"
WHEEL = "an empty cache, from the platform wheel, with no compiler"
TARGETS = {WARM: 2.5, COLD: 15, WHEEL: 2.5, NEW_SHAPE: None}  # in multiples of `import torch`


@dataclass(frozen=True)
class Installation:
    """A virtual environment with an optimum-ext of its own, and this one's other packages."""

    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def import_torch(self) -> float:
        return timed(partial(run, self.python, "-I", "-c", "import torch", folder=self.folder))

    def first_token(self, model: str | Path, cache: Path, **variables: str) -> float | str:
        """Seconds to the first byte on stdout, or the command's error."""
        script = Path(sysconfig.get_path("scripts"), "optimum-cli")
        command = [str(word) for word in (self.python, "-I", script, "neuron", "generate", "-m", model, *FLAGS)]
        environment = os.environ | variables | {"OPTIMUM_EXT_CACHE": str(cache), "CUSTOM_CACHE_REPO": ""}
        environment.pop("PYTHONPATH", None)
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            start = time.perf_counter()
            with subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, stderr=errors
            ) as process:
                assert process.stdout is not None
                first = process.stdout.read(1)
                seconds = time.perf_counter() - start
                text = first + process.stdout.read()
            if process.returncode:
                errors.seek(0)
                return errors.read().strip().rpartition("\n")[2] or f"status {process.returncode}"
        return seconds if text.strip() else "it printed no text"


def install(package: Path, folder: Path) -> Installation:
    """Installs a wheel, or a folder of sources."""
    progress(f"installing {package}")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(run(folder / "bin" / "python", "-c", "import site; print(site.getsitepackages()[0])").strip())
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", packages, package)
    # Python skips the .pth files of a folder that is added like this, so an editable checkout stays out of sight.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return Installation(folder)


def measure(wheel: Path | None, rounds: int, folder: Path) -> Iterator[Line]:
    source, binary = install(ROOT, folder / "source"), install(wheel, folder / "wheel") if wheel else None
    tiny = write_random_model(TINY, folder / "tiny")
    run(sys.executable, "-m", "optimum_ext", "generate", "-m", MODEL, *FLAGS[:-1], "--enforce_eager")  # downloads it
    imports: list[float] = []
    outcomes: dict[str, list[float | str]] = {name: [] for name in TARGETS}
    for round_ in range(1, rounds + 1):
        progress(f"round {round_} of {rounds}")
        cache = folder / f"cache-{round_}"  # the first side fills it for the next two
        sides = {
            COLD: partial(source.first_token, MODEL, cache),
            WARM: partial(source.first_token, MODEL, cache),
            NEW_SHAPE: partial(source.first_token, tiny, cache, **NO_COMPILER),
        }
        if binary:
            sides[WHEEL] = partial(binary.first_token, MODEL, folder / f"wheel-cache-{round_}", **NO_COMPILER)
        for name, side in sides.items():
            imports.append(source.import_torch())
            outcomes[name].append(outcome := side())
            progress(f"{name}: {outcome if isinstance(outcome, str) else f'{outcome:.2f} s'}")
    yield Line("`import torch`", f"{min(imports):.2f} s")
    yield from (line(name, results, min(imports)) for name, results in outcomes.items())


def line(name: str, outcomes: list[float | str], baseline: float) -> Line:
    most = TARGETS[name]
    target = "works" if most is None else f"at most {most}"
    if not outcomes:
        return Line(name, "not measured: run `make wheel` first", "", target)
    if errors := [each for each in outcomes if isinstance(each, str)]:
        return Line(name, f"fails: {errors[0]}", "", target, False)
    best = min(map(float, outcomes))
    return Line(name, f"{best:.2f} s", f"{best / baseline:.2f} times", target, most is None or best / baseline <= most)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    newest = max(ROOT.glob(WHEELS), key=os.path.getmtime, default=None)
    parser.add_argument("--wheel", type=Path, default=newest, metavar="PATH", help=f"(default: the newest {WHEELS})")
    add_rounds_option(parser)
    arguments = parser.parse_args()
    if (wheel := arguments.wheel and arguments.wheel.resolve()) and not wheel.is_file():
        parser.error(f"--wheel names {wheel}, which is not a file. `make wheel` builds one.")
    with tempfile.TemporaryDirectory() as folder:
        print_lines(list(measure(wheel, arguments.rounds, Path(folder))), "startup")
    print(f"\n- {MODEL}, already downloaded, to its first token, on {threads()} cores of {cpu_model()}.")
    if wheel:
        print(f"- {wheel.name}.")


if __name__ == "__main__":
    main()
