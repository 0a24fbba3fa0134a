import subprocess
from pathlib import Path

import pytest

from optimum_ext.backends.cpu.toolchain import find_compiler
from tests.backends.kernels import ALL_BUILDS

RUN_KERNEL_TESTS = """
import os, sys, pytest
from optimum_ext.backends.cpu import kernels
del os.environ["LD_PRELOAD"]  # or the compiler itself would run under the sanitizer
kernels._FLAGS += ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
sys.exit(pytest.main([*sys.argv[1:], "-m", "", "-q", "-x", "-s", "-p", "no:cacheprovider"]))
"""


@pytest.mark.full
@pytest.mark.parametrize("instruction_set", ALL_BUILDS)
def test_the_kernels_are_clean_under_the_sanitizers(python, tmp_path, instruction_set):
    libraries = [
        subprocess.check_output([find_compiler().command, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in ("kernels", "quantized_kernels", "quantized_kv")]
    done = python(
        "-c",
        RUN_KERNEL_TESTS,
        *tests,
        "-k",
        f"-{instruction_set}- or -{instruction_set}] or [{instruction_set}- or [{instruction_set}]",
        OPTIMUM_EXT_TEST_CACHE=str(tmp_path),
        **environment,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
