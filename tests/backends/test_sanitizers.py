import subprocess
from pathlib import Path

import pytest

from optimum_ext.backends.cpu.toolchain import find_compiler

RUN_KERNEL_TESTS = """
import sys, pytest
from optimum_ext.backends.cpu import kernels
kernels._FLAGS += ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
sys.exit(pytest.main([*sys.argv[1:], "-m", "", "-q", "-x", "-s", "-p", "no:cacheprovider"]))
"""


@pytest.mark.full
def test_the_kernels_are_clean_under_the_sanitizers(python, tmp_path):
    libraries = [
        subprocess.check_output([find_compiler().command, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = Path(__file__).with_name("test_kernels.py")
    done = python("-c", RUN_KERNEL_TESTS, tests, OPTIMUM_EXT_TEST_CACHE=str(tmp_path), **environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
