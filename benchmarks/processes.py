"""Runs other programs, keeping stdout for the results."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def progress(message: str) -> None:
    print(f"[benchmarks] {message}", file=sys.stderr, flush=True)


def run(
    *command: object, folder: Path = ROOT, variables: Mapping[str, str] | None = None, with_stderr: bool = False
) -> str:
    """Returns the command's stdout, and `with_stderr` that after it. Otherwise stderr is shown only on a failure."""
    words = [str(word) for word in command]
    environment = {**os.environ, **(variables or {})}
    try:
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise SystemExit(f"The benchmark needs {words[0]}, which was not found. Install it and run again.") from None
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}\n`{' '.join(words)}` failed with status {done.returncode}.")
    return done.stdout + done.stderr if with_stderr else done.stdout


def compile_native(source: Path, program: Path, *flags: object) -> None:
    run(os.environ.get("CXX", "g++"), "-std=c++17", "-O3", "-march=native", source, "-o", program, *flags)
