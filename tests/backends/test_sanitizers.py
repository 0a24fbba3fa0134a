"""The kernels, the interpreter and the pool under the compiler's sanitizers, each built for the purpose."""

import subprocess
from pathlib import Path

import pytest

from optimum_ext.backends.cpu.toolchain import find_compiler
from tests.backends.kernels import ALL_BUILDS

pytestmark = pytest.mark.full

RUN_TESTS = """
import os, sys, pytest
from optimum_ext.backends.cpu import kernels, library
del os.environ["LD_PRELOAD"]  # or the compiler itself would run under the sanitizer
library.FLAGS += ("-O1", "-g", f"-fsanitize={sys.argv[1]}", "-fno-sanitize-recover=all")
if sys.argv[1] == "thread":  # the sanitizer can't see how OpenMP orders torch's threads, so torch gets only one
    import torch
    torch.set_num_threads = lambda count: None
    kernels.thread_count = lambda: 3
sys.exit(pytest.main([*sys.argv[2:], "-m", "", "-q", "-x", "-s", "-p", "no:cacheprovider"]))
"""
KERNELS = ("kernels", "quantized_kernels", "quantized_kv", "recurrent_kernels", "lowering")


@pytest.fixture
def run_under(python, tmp_path):
    def run(sanitizers, runtime, files, chosen, **environment):
        libraries = [
            subprocess.check_output([find_compiler().command, f"-print-file-name={name}"], text=True).strip()
            for name in (runtime, "libstdc++.so")
        ]
        tests = [Path(__file__).with_name(f"test_{name}.py") for name in files]
        environment |= {"LD_PRELOAD": " ".join(libraries), "OPTIMUM_EXT_TEST_CACHE": str(tmp_path)}
        done = python("-c", RUN_TESTS, sanitizers, *tests, "-k", chosen, **environment)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]

    return run


def of_build(name):
    return f"-{name}- or -{name}] or [{name}- or [{name}]"


@pytest.mark.parametrize("instruction_set", ALL_BUILDS)
def test_the_kernels_are_clean_under_addresssanitizer_and_ubsan(run_under, instruction_set):
    run_under("address,undefined", "libasan.so", KERNELS, of_build(instruction_set), ASAN_OPTIONS="detect_leaks=0")


def test_the_pool_callbacks_and_fuzzed_programs_are_clean_under_addresssanitizer_and_ubsan(run_under):
    chosen = f"{of_build(ALL_BUILDS[0])} or fuzzed or hostile or test_foreign_layers"
    files = ("threads", "programs", "foreign_layers")
    run_under("address,undefined", "libasan.so", files, chosen, ASAN_OPTIONS="detect_leaks=0")


def test_the_interpreter_and_the_pool_are_clean_under_threadsanitizer(run_under):
    chosen = f"({of_build(ALL_BUILDS[0])} or one_native_call) and not collectives and not sleep_when_idle"
    options = {"TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1", "OMP_NUM_THREADS": "1"}
    run_under("thread", "libtsan.so", (*KERNELS, "threads", "programs"), chosen, **options)
