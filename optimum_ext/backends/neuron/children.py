"""Calling a function in a new process: the Neuron SDK reads its settings once in a process, and starts once."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..builds import PACKAGE


def call_in_child(
    function: Callable[[], Any],
    variables: Mapping[str, str] | None = None,
    log: Path | None = None,
    seconds: float | None = None,
) -> Any:
    """Return the function's result, or raise RuntimeError with its error. What it prints goes to `log`."""
    search_path = os.pathsep.join([*map(os.path.abspath, filter(None, sys.path)), str(PACKAGE.parent)])
    with tempfile.TemporaryDirectory(prefix="optimum-ext-") as folder:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps(function),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(variables or {}), "PYTHONPATH": search_path},
            cwd=folder,
            timeout=seconds,
        )
        output, outcome = done.stdout.decode(errors="replace").strip(), Path(folder, "outcome")
        if log:
            log.write_text(output)
        if not outcome.exists():
            raise RuntimeError(f"its process ended with status {done.returncode}: {output[-400:]}")
        result, error = pickle.loads(outcome.read_bytes())
    if error is not None:
        raise RuntimeError(error)
    return result


def _main() -> None:
    outcome, result, reason = Path("outcome").absolute(), None, None
    try:
        result = pickle.load(sys.stdin.buffer)()
    except Exception as error:
        traceback.print_exc()
        reason = str(getattr(error, "inner_exception", error))  # Dynamo wraps a back end's error
    outcome.write_bytes(pickle.dumps((result, reason)))


if __name__ == "__main__":
    _main()
