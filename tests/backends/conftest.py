from pathlib import Path
from unittest import mock

import pytest
import torch

from optimum_ext.artifact.cache import CompileCache
from optimum_ext.artifact.stores import Stores
from optimum_ext.backends.cpu.files import CpuFiles
from optimum_ext.backends.cpu.kernels import Kernels
from optimum_ext.backends.cpu.library import build_library, library_digest
from optimum_ext.backends.cpu.toolchain import find_compiler
from tests.backends.kernels import ALL_BUILDS, EMULATED, NATIVE

# Each takes a build, so the quick tests have only this CPU's best, one of 8 lanes, and AMX in one way or the other.
QUICK = {NATIVE[0], "avx2", "amx" if "amx" in NATIVE else "emulated_amx"}
BUILDS = [pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK)) for name in ALL_BUILDS]


@pytest.fixture(scope="module", params=BUILDS)
def kernels(request):
    def build_emulated(folder):
        stand_in = Path(__file__).with_name("emulated")
        flags = ["-O1", f"-I{stand_in}", *(f"-D__{feature}__" for feature in EMULATED[request.param])]
        with mock.patch("optimum_ext.backends.cpu.library.instruction_flags", return_value=flags):
            return build_library(find_compiler(), request.param, folder)

    if request.param not in EMULATED:
        return Kernels(CpuFiles(request.param, Stores()).kernels)
    return Kernels(CompileCache("tests").build(f"{request.param}-{library_digest()}", build_emulated))


@pytest.fixture(scope="module", params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)
