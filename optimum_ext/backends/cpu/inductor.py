"""Compiling a graph with torch.export and AOTInductor. Importing this takes seconds, so only a cache miss does."""

import os
import platform
import re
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
from torch._inductor import cpp_builder, cpu_vec_isa
from torch._inductor.utils import fresh_cache
from torch.utils import cpp_extension

from ...ops.graph import Graph
from ...ops.library import PORTABLE
from ..environment import environment
from ..tracing import ONE_AT_A_TIME, export_graph
from .kernels import c_declaration
from .toolchain import Compiler, instruction_flags, lanes_of

_EXAMPLE_SIZE = 512  # inductor decides from the example's sizes which loops are worth threading
_MACHINE_FLAGS = re.compile(r"\s-m(arch=|cpu=|avx|amx|fma|f16c)\S*")


def compile_graph(graph: Graph, compiler: Compiler, instruction_set: str, library: Path, folder: Path) -> Path:
    """Leave in the folder a shared library that takes any value of each named size."""
    # inductor doesn't quote the paths in its commands, so all of them must lead through a folder with a plain name.
    parent = None if shlex.quote(tempfile.gettempdir()) == tempfile.gettempdir() else "/tmp"
    with tempfile.TemporaryDirectory(prefix="optimum-ext-", dir=parent) as scratch:
        return Path(shutil.copy(_compile(graph, compiler, instruction_set, library, Path(scratch)), folder))


def _compile(graph: Graph, compiler: Compiler, instruction_set: str, library: Path, folder: Path) -> Path:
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
    with (
        ONE_AT_A_TIME,
        _working_in(folder),
        _building_for(instruction_set),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        program, examples = export_graph(graph, torch.device("cpu"), _EXAMPLE_SIZE)
        return Path(str(torch._inductor.aot_compile(program.module(), examples, options=options)))


@contextmanager
def _building_for(instruction_set: str) -> Iterator[None]:
    """Inductor builds for the CPU that it runs on, and has no option for another in every version that we support."""
    by_lanes = {16: [cpu_vec_isa.VecAVX512()], 8: [cpu_vec_isa.VecAVX2()]}
    vectors = by_lanes.get(lanes_of(instruction_set), [cpu_vec_isa.VecNEON()] * (platform.machine() == "aarch64"))
    command_line = cpp_builder.CppBuilder.get_command_line

    def with_our_flags(builder: Any) -> str:
        return " ".join([_MACHINE_FLAGS.sub("", command_line(builder)), *instruction_flags(instruction_set)])

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", return_value=vectors))
        stack.enter_context(mock.patch.object(cpp_builder.CppBuilder, "get_command_line", with_our_flags))
        stack.enter_context(environment({"ATEN_CPU_CAPABILITY": None}))
        yield


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """Have inductor keep its files in the folder, and find its libraries through it."""
    (folder / "torch").symlink_to(cpp_extension.TORCH_LIB_PATH)
    search_path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LIBRARY_PATH"))))
    with ExitStack() as stack:
        stack.enter_context(environment({"LIBRARY_PATH": search_path}))
        stack.enter_context(mock.patch.object(cpp_extension, "TORCH_LIB_PATH", str(folder / "torch")))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # torch's notes to itself about deprecations
        stack.enter_context(fresh_cache(dir=str(folder), delete=False))
        try:
            yield
        finally:
            stack.close()  # as if all went well: fresh_cache would log that it keeps a folder which is about to go
