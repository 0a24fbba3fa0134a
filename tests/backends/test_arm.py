"""The kernels' tests on the builds for Arm, under qemu, and on a build by clang. This says nothing about speed.

They need Debian's qemu-user, g++-aarch64-linux-gnu and clang.
"""

import ctypes
import subprocess
from contextlib import ExitStack
from inspect import signature
from pathlib import Path

import pytest
from torch import Tensor

from optimum_ext import errors
from optimum_ext.artifact.cache import CompileCache
from optimum_ext.backends.cores import thread_count
from optimum_ext.backends.cpu.arguments import pack_arguments
from optimum_ext.backends.cpu.kernels import Kernels
from optimum_ext.backends.cpu.library import FLAGS, SOURCES, build_library, library_digest
from optimum_ext.backends.cpu.toolchain import Compiler, instruction_flags, instruction_sets_of, lanes_of
from tests.backends import test_kernels, test_quantized_kernels, test_quantized_kv, test_recurrent_kernels
from tests.backends.kernels import NATIVE

pytestmark = pytest.mark.full

# Each build runs on a CPU that has no more than it asks for: a Neoverse N1 is a Graviton2.
CPUS = {"neon_i8mm": "max", "neon_dotprod": "neoverse-n1", "generic": "cortex-a72"}
CROSS_COMPILERS = {"gcc": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}
BUILDS = [*(("gcc", name) for name in instruction_sets_of("aarch64")), ("clang", "neon_i8mm"), ("clang", NATIVE[0])]

for module in (test_kernels, test_quantized_kernels, test_quantized_kv, test_recurrent_kernels):
    for name, test in vars(module).items():
        # Collectives call back into this process.
        if name.startswith("test_") and "kernels" in signature(test).parameters and "collectives" not in name:
            globals()[f"{module.__name__.rpartition('.')[2]}_{name.removeprefix('test_')}"] = test


class EmulatedKernels(Kernels):
    """Sends each call to kernel_server.cpp."""

    def __init__(self, server, lanes):
        self._server, self.lanes = server, lanes

    def run(self, kernel, *values):
        spans = [(value.data_ptr(), span_of(value)) for value in values if isinstance(value, Tensor)]
        request = kernel.encode(), str(thread_count()).encode(), pack_arguments(values)
        for part in (*request, *(ctypes.string_at(*span) for span in spans)):
            self._server.stdin.write(len(part).to_bytes(8, "little") + part)
        self._server.stdin.flush()
        error = self._receive()
        for address, size in spans:
            data = self._receive()
            assert len(data) == size, "The kernel crashed."
            ctypes.memmove(address, data, size)
        if error:
            raise errors.StepError(error.decode())

    def _receive(self):
        return self._server.stdout.read(int.from_bytes(self._server.stdout.read(8), "little"))


def span_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + last) * tensor.itemsize if tensor.numel() else 0


@pytest.fixture(scope="module", params=BUILDS, ids="-".join)
def kernels(request):
    compiler, name = request.param

    def build_server(folder):
        sources = [*SOURCES.glob("*.cpp"), Path(__file__).with_name("kernel_server.cpp")]
        flags = [*FLAGS, *instruction_flags(name), f"-I{SOURCES}", "-static", "-o", folder / "server.so"]
        subprocess.run([*CROSS_COMPILERS[compiler], *flags, *sources], check=True)
        return folder / "server.so"

    key, cache = f"{compiler}-{name}-{library_digest()}", CompileCache("tests")
    with ExitStack() as stack:
        if name not in CPUS:
            yield Kernels(cache.build(key, lambda folder: build_library(Compiler("clang++", ""), name, folder)))
            return
        (program := cache.build(key, build_server)).chmod(0o700)
        command = ["qemu-aarch64", "-cpu", CPUS[name], program]
        server = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        yield EmulatedKernels(server, lanes_of(name))
