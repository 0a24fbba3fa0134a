"""Building the kernel library, which links to neither torch nor Python, or finding it in a platform wheel."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ..builds import short_digest, source_digest
from .toolchain import (
    Compiler,
    best_instruction_set,
    find_compiler,
    instruction_flags,
    runnable_instruction_sets,
    without_path,
)

SOURCES = Path(__file__).parent / "csrc"
PREBUILT = Path(__file__).parent / "prebuilt"  # a platform wheel has a library here for each instruction set

FLAGS = (
    *("-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
)


@cache
def library_digest() -> str:
    return short_digest(source_digest(SOURCES, "*"), FLAGS)


def prebuilt_name(instruction_set: str) -> str:
    return f"{platform.machine()}-{instruction_set}-{library_digest()}.so"


def prebuilt_library(instruction_set: str) -> Path | None:
    return path if (path := PREBUILT / prebuilt_name(instruction_set)).is_file() else None


def default_instruction_set() -> str:
    """The best instruction set that this CPU runs, among those prebuilt or else known to the compiler."""
    return next(filter(prebuilt_library, runnable_instruction_sets()), None) or best_instruction_set(find_compiler())


def build_library(compiler: Compiler, instruction_set: str, folder: Path) -> Path:
    def run(*arguments: str | Path) -> None:
        compiler.run(folder, *FLAGS, without_path(SOURCES), *instruction_flags(instruction_set), *arguments)

    def compile_one(source: Path) -> Path:
        run("-c", source, "-o", folder / f"{source.stem}.o")
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.cpp"))))
    run("-shared", *objects, "-o", folder / "kernels.so")
    return folder / "kernels.so"
