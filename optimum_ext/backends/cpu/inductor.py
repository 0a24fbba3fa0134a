"""Compiling a graph with torch.export and AOTInductor. Importing this takes seconds, so only a cache miss does."""

import platform
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._inductor import cpu_vec_isa
from torch._inductor.utils import fresh_cache

from ...artifact.cache import CompileCache
from ...ops.graph import Graph
from ...ops.library import PORTABLE
from ..environment import environment
from ..tracing import ONE_AT_A_TIME, export_graph
from .kernels import c_declaration
from .library import build_library
from .toolchain import Compiler, lanes_of

_EXAMPLE_SIZE = 512  # inductor decides from the example's sizes which loops are worth threading


def compile_graph(
    graph: Graph, compiler: Compiler, instruction_set: str, kernels: Path, parts: CompileCache, folder: Path
) -> Path:
    """Leave in the folder a shared library that takes any value of each named size."""
    # inductor doesn't quote the paths in its commands, so all of them must lead through a folder with a plain name.
    parent = None if shlex.quote(tempfile.gettempdir()) == tempfile.gettempdir() else "/tmp"
    with tempfile.TemporaryDirectory(prefix="optimum-ext-", dir=parent) as scratch:
        _write_sources(graph, compiler, instruction_set, Path(scratch))
        return Path(shutil.copy(build_library(Path(scratch), compiler, instruction_set, kernels, parts), folder))


def _write_sources(graph: Graph, compiler: Compiler, instruction_set: str, folder: Path) -> None:
    command = Path(compiler.command)
    if shlex.quote(compiler.command) != compiler.command:
        (command := folder / command.name).symlink_to(Path(compiler.command).absolute())
    options: dict[str, Any] = {
        "aot_inductor.output_path": str(folder / "graph.so"),
        "aot_inductor.package_cpp_only": True,
        "aot_inductor.custom_ops_to_c_shims": {op: [c_declaration(op)] for op in PORTABLE},
        "aot_inductor.precompile_headers": False,  # its own need openssl, and leave out the runtime
        "cpp.cxx": (None, str(command)),
        "cpp.dynamic_threads": True,
        "cpp.vec_isa_ok": True,  # skips trial builds that take longer than the graph's own
    }
    with (
        ONE_AT_A_TIME,
        _working_in(folder),
        _vectorizing_for(instruction_set),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        program, examples = export_graph(graph, torch.device("cpu"), _EXAMPLE_SIZE)
        torch._inductor.aot_compile(program.module(), examples, options=options)


@contextmanager
def _vectorizing_for(instruction_set: str) -> Iterator[None]:
    """Inductor writes for the CPU that it runs on, and has no option for another in every version that we support."""
    by_lanes = {16: [cpu_vec_isa.VecAVX512()], 8: [cpu_vec_isa.VecAVX2()]}
    vectors = by_lanes.get(lanes_of(instruction_set), [cpu_vec_isa.VecNEON()] * (platform.machine() == "aarch64"))
    with (
        mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", return_value=vectors),
        environment({"ATEN_CPU_CAPABILITY": None}),
    ):
        yield


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Have inductor keep its files in the folder."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # torch's notes to itself about deprecations
        stack.enter_context(fresh_cache(dir=str(folder), delete=False))
        try:
            yield
        finally:
            stack.close()  # as if all went well: fresh_cache would log that it keeps a folder which is about to go
