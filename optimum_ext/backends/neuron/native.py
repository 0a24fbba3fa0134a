"""The native route: torch.compile's "neuron" back end. What is stored is the SDK's own cache of compiled programs.

The SDK reads its target, its cache's folder and whether it only compiles once in a process. So programs are compiled
by another one, which runs this module.
"""

import os
import pickle
import re
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch_neuronx
from torch import Tensor, fx

from ..._files import replace_file
from ..._progress import track
from ...configs.hardware import INSTANCES
from ...configs.programs import Program
from ...errors import CompilationError
from ...ops.graph import Operand
from ..builds import PACKAGE
from .attention import calling, causal_attention
from .flags import CompilerFlags, environment
from .session import Session
from .steps import Steps, substitute

_DEVICE = "neuron"
_CACHE_VARIABLE, _DEFAULT_CACHE = "TORCH_NEURONX_NEFF_CACHE_DIR", "/tmp/neff_cache"
_CACHE_ENTRY = re.compile(r"(\w+/)*\w+\.neff")


def build(
    steps: Steps, graphs: dict[Program, fx.GraphModule], flags: CompilerFlags, workdir: Path, folder: Path
) -> Path:
    """Needs no device."""
    programs = {program: (graph, steps.idle_inputs(program)) for program, graph in graphs.items()}
    cache, path = folder / "cache", folder / "programs.zip"
    variables = flags.platform | {
        "TORCH_NEURONX_COMPILE_ONLY": "1",
        _CACHE_VARIABLE: str(cache),
        "TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS": "1",
        "TORCH_NEURONX_DEBUG_DIR": str(workdir),
    }
    # Any instance with the chip will do, but only trn2's names are published.
    if "NEURON_RT_FAKE_INSTANCE_TYPE" not in os.environ and (name := f"{flags.target}.48xlarge") in INSTANCES:
        variables["NEURON_RT_FAKE_INSTANCE_TYPE"] = name
    search_path = os.pathsep.join([str(PACKAGE.parent), *filter(None, sys.path)])
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps(([*steps.weights, *steps.pools], flags, programs)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | variables | {"PYTHONPATH": search_path},
        cwd=folder,
    )
    output = done.stdout.decode(errors="replace").strip()
    (workdir / "compile.log").write_text(output)
    if done.returncode:
        raise RuntimeError(output.rpartition("\n")[2] or f"its process ended with status {done.returncode}")
    if not (entries := sorted(cache.rglob("*.neff"))):
        raise RuntimeError("the SDK stored nothing in its cache. Unset TORCH_NEURONX_NEFF_DISABLE_CACHE")
    with zipfile.ZipFile(path, "w") as archive:
        for entry in entries:
            archive.write(entry, entry.relative_to(cache))
    return path


def _first_call(program: Program, graph: fx.GraphModule, flags: CompilerFlags, operands: Sequence[Tensor]) -> Any:
    """That is when the SDK reads the flags. Each graph has code of its own, so Dynamo's limit is never neared."""
    if program.kernel:
        from nkilib.core.attention.attention_cte import attention_cte

        substitute(graph, {causal_attention: calling(torch_neuronx.wrap_nki(attention_cte)[(flags.cores,)])})
    compiled = torch.compile(graph.forward, backend=_DEVICE, fullgraph=True, dynamic=False)
    with environment({"NEURON_COMPILER_OPT_LEVEL": flags.level(program), "NEURON_CC_FLAGS": flags.tuning(program)}):
        _call(compiled, operands)
    return compiled


def _call(compiled: Any, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.inference_mode(False), torch.no_grad():  # Dynamo would compile again for a caller in another mode
        return compiled(*operands)


def _upload(tensors: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False):
        return [tensor.to(_DEVICE) for tensor in tensors]


class OnDevice(Session):
    def __init__(self, steps: Steps, flags: CompilerFlags, path: Path, weights: Sequence[Tensor]) -> None:
        super().__init__(steps)
        _fill_cache(path)
        self._weights = _upload(weights)
        self._pools = [_upload([torch.zeros(own.sizes, dtype=own.dtype, device="cpu")])[0] for own in steps.pools]
        self._compiled, graphs = {}, steps.graphs()
        torch_neuronx.clear_op_tracking()
        for program in track(steps.programs, "Loading programs"):
            operands = [*self._weights, *self._pools, *_upload(steps.idle_inputs(program))]
            self._compiled[program] = _first_call(program, graphs[program], flags, operands)
        getattr(torch, _DEVICE).synchronize()
        if fallen := torch_neuronx.get_fallback_ops():
            raise CompilationError(
                f"The Neuron SDK ran {', '.join(sorted(set(fallen)))} on the CPU, and not on the device. "
                "Use another version of it, or neuron_route='xla'."
            )

    def _run(self, program: Program, integers: Tensor, floats: Tensor) -> Sequence[Tensor]:
        return _call(self._compiled[program], [*self._weights, *self._pools, *_upload((integers, floats))])

    def _read_pool(self, layer: int) -> Tensor:
        return self._pools[layer].to("cpu", copy=True)

    def _write_pool(self, layer: int, pool: Tensor) -> None:
        self._pools[layer].copy_(pool)


def _fill_cache(path: Path) -> None:
    """Put the programs where this process's SDK looks, under the names that it gave them."""
    cache = Path(os.environ.get(_CACHE_VARIABLE) or _DEFAULT_CACHE)
    with zipfile.ZipFile(path) as archive:
        for name in filter(_CACHE_ENTRY.fullmatch, archive.namelist()):
            replace_file(cache / name, archive.read(name))


def _compile_only(held: list[Operand], flags: CompilerFlags, programs: dict[Program, Any]) -> None:
    blanks = [torch.empty(own.sizes, dtype=own.dtype, device=_DEVICE) for own in held]
    for program, (graph, inputs) in programs.items():
        _first_call(program, graph, flags, [*blanks, *_upload(inputs)])
    getattr(torch, _DEVICE).synchronize()  # the compiler's errors come out here


if __name__ == "__main__":
    _compile_only(*pickle.load(sys.stdin.buffer))
