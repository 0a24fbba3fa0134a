"""Building a shared library from the sources that AOTInductor wrote for a graph.

Most of its own build goes into what every graph has in common: parsing torch's headers, and compiling its runtime. We
keep both in the compile cache.
"""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

from ...artifact.cache import CompileCache
from ..builds import short_digest
from .toolchain import Compiler, instruction_flags, without_path

_UNWANTED_FLAG = re.compile(r"-(g\d?$|m(arch=|cpu=|avx|amx|fma|f16c))")  # debug information, and this machine's CPU
_GCC = re.compile(r"\S+ \(.*\) \d")
_END_OF_RUNTIME = '} // extern "C"'
_HEADERS = """\
#include <regex>
#include <torch/csrc/inductor/aoti_include/cpu.h>
#include <torch/csrc/inductor/cpp_prefix.h>
"""
# Each graph's constructor reads a device's name with std::regex, which takes longer to compile than all the rest.
_REGEX = "\n#ifdef __GLIBCXX__\n{} class std::__detail::_Compiler<std::regex_traits<char>>;\n#endif\n"
_DEBUG_CHECKS = "__check_inputs_outputs(input_handles, output_handles);"  # long, and off unless a variable is set


@dataclass(frozen=True)
class _Parts:
    """What graphs share, when they are built with the same flags."""

    compiler: Compiler
    flags: list[str]
    cache: CompileCache

    def runtime(self, source: str) -> Path:
        return self._compiled("runtime", source, ".o", "-O1", "-x", "c++")

    def header(self, folder: Path) -> Path:
        (header := folder / "headers.h").write_text(_HEADERS)
        if _GCC.match(self.compiler.version):  # clang refuses a precompiled header whose source has moved
            header.with_suffix(".h.gch").symlink_to(self._compiled("headers", _HEADERS, ".gch", "-x", "c++-header"))
        return header

    def _compiled(self, name: str, source: str, suffix: str, *arguments: str) -> Path:
        def make(folder: Path) -> Path:
            (written := folder / name).write_text(source)
            self.compiler.run(folder, *self.flags, *arguments, "-c", written, "-o", written.with_suffix(suffix))
            return written.with_suffix(suffix)

        return self.cache.build(
            f"{name}-{short_digest(source, self.flags, self.compiler.version, torch.__version__)}", make
        )


def build_library(folder: Path, compiler: Compiler, instruction_set: str, kernels: Path, parts: CompileCache) -> Path:
    """`folder` holds the sources, and nothing of another graph's."""

    def read(ending: str) -> str:
        return next(folder.rglob(f"*{ending}")).read_text()

    flags = _compile_flags(json.loads(read("_compile_flags.json")), instruction_set)
    shared, constants = _Parts(compiler, flags, parts), next(folder.rglob("*.o"))
    runtime, end, calls = read(".wrapper.cpp").partition(_END_OF_RUNTIME)
    source, library = folder / "graph.cpp", folder / "graph.so"
    source.write_text(_REGEX.format("extern template") + calls.replace(_DEBUG_CHECKS, ""))
    inputs = (source, shared.runtime(runtime + end + _REGEX.format("template")), constants, kernels)
    libraries = _link_flags(json.loads(read("_linker_flags.json")))
    compiler.run(folder, *flags, "-include", shared.header(folder), "-shared", *inputs, *libraries, "-o", library)
    return library


def _compile_flags(saved: dict[str, list[str]], instruction_set: str) -> list[str]:
    given = shlex.split(" ".join([*(f"-{own}" for own in saved["cflags"]), *saved["passthrough_args"]]))
    return [
        *(flag for flag in given if not _UNWANTED_FLAG.match(flag)),
        *instruction_flags(instruction_set),
        *(f"-D{own.strip()}" for own in saved["definitions"]),
        *(f"-I{own}" for own in saved["include_dirs"]),
        *map(without_path, saved["include_dirs"]),
        "-w",
    ]


def _link_flags(saved: dict[str, list[str]]) -> list[str]:
    # The constants' object would ask for an executable stack, and glibc 2.41 refuses to load a library that does.
    libraries = [*(f"-L{own}" for own in saved["libraries_dirs"]), *(f"-l{own}" for own in saved["libraries"])]
    return [*libraries, "-Wl,-z,noexecstack"]
