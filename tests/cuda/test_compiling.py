"""The kernels through Triton's compiler and ptxas, which need no GPU."""

import json
import re
from pathlib import Path

import pytest

from optimum_ext.backends.cuda import kernels

SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}  # for a program. sm_86 and sm_89 take sm_80's code, and have the least


@pytest.mark.parametrize("sweep", ["quick", pytest.param("thorough", marks=pytest.mark.full)])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_in_shared_memory(python, tmp_path, capability, sweep):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = python("-m", "tests.cuda.compiling", capability, sweep, cwd=Path(__file__).parents[2], **environment)
    assert done.returncode == 0, done.stderr[-3000:]
    names, sizes, shared = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert set(names) == set(re.findall(r"kernel\.launch\(\s*(\w+)", source))
    assert min(sizes) > 0
    assert max(shared) <= SHARED_MEMORY[capability]
