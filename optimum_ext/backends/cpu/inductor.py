"""Compiling a graph with torch.export and AOTInductor. Importing this takes seconds, so only a cache miss does."""

import os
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
from torch._inductor.utils import fresh_cache
from torch.utils import cpp_extension

from ...ops.graph import Graph
from ...ops.library import PORTABLE
from ..tracing import ONE_AT_A_TIME, export_graph
from .kernels import c_declaration
from .toolchain import Compiler

_EXAMPLE_SIZE = 512  # inductor decides from the example's sizes which loops are worth threading


def compile_graph(graph: Graph, compiler: Compiler, library: Path, folder: Path) -> Path:
    """Leave in the folder a shared library that takes any value of each named size."""
    # inductor doesn't quote the paths in its commands, so all of them must lead through a folder with a plain name.
    parent = None if shlex.quote(tempfile.gettempdir()) == tempfile.gettempdir() else "/tmp"
    with tempfile.TemporaryDirectory(prefix="optimum-ext-", dir=parent) as scratch:
        return Path(shutil.copy(_compile(graph, compiler, library, Path(scratch)), folder))


def _compile(graph: Graph, compiler: Compiler, library: Path, folder: Path) -> Path:
    (folder / "libkernels.so").symlink_to(library)
    options: dict[str, Any] = {
        "aot_inductor.output_path": str(folder / "graph.so"),
        "aot_inductor.custom_ops_to_c_shims": {op: [c_declaration(op)] for op in PORTABLE},
        "aot_inductor.custom_op_libs": ["kernels"],
        "aot_inductor.precompile_headers": False,  # they pay off only in a cache that outlives this folder
        "cpp.cxx": (None, compiler.command),
        "cpp.dynamic_threads": True,
        "cpp.vec_isa_ok": True,  # skips trial builds that take longer than the graph's own
    }
    with ONE_AT_A_TIME, _working_in(folder), torch.inference_mode(False), torch.no_grad():
        program, examples = export_graph(graph, torch.device("cpu"), _EXAMPLE_SIZE)
        return Path(str(torch._inductor.aot_compile(program.module(), examples, options=options)))


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Have inductor keep its files in the folder, and find its libraries through it."""
    (folder / "torch").symlink_to(cpp_extension.TORCH_LIB_PATH)
    search_path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LIBRARY_PATH"))))
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, LIBRARY_PATH=search_path))
        stack.enter_context(mock.patch.object(cpp_extension, "TORCH_LIB_PATH", str(folder / "torch")))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # torch's notes to itself about deprecations
        stack.enter_context(fresh_cache(dir=str(folder), delete=False))
        try:
            yield
        finally:
            stack.close()  # as if all went well: fresh_cache would log that it keeps a folder which is about to go
