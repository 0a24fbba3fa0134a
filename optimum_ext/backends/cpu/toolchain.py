"""The C++ compiler, and the instruction sets that the kernels are built for."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# The features that each build of the kernels needs, as Linux names them. Best first.
INSTRUCTION_SETS = {
    "amx": (*_AVX512, "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"),
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2_vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
    "neon_i8mm": ("asimddp", "i8mm", "bf16"),
    "neon_dotprod": ("asimddp",),
    "generic": (),
}
# For each of Arm's features, its name to a compiler and to macOS.
_ARM = {"asimddp": ("dotprod", "DotProd"), "i8mm": ("i8mm", "I8MM"), "bf16": ("bf16", "BF16")}


@dataclass(frozen=True)
class Compiler:
    command: str
    version: str

    def run(self, scratch: Path, *arguments: str | Path) -> None:
        environment = os.environ | {"TMPDIR": str(scratch), "LC_ALL": "C"}
        command = [self.command, without_path(scratch), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if done.returncode:
            raise RuntimeError(done.stderr or f"{self.command} exited with {done.returncode}")


def without_path(folder: str | Path) -> str:
    """The flag that keeps a folder's path out of `__FILE__`, and so out of compiled files, which may be published."""
    return f"-ffile-prefix-map={folder}=."


def find_compiler() -> Compiler | None:
    """Find $CXX, or else g++ or clang++."""
    for name in [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]:
        if (command := shutil.which(name)) and (version := _version(command)):
            return Compiler(command, version)
    return None


@cache
def _version(command: str) -> str:
    try:
        answer = subprocess.run([command, "--version"], capture_output=True, text=True, errors="replace", check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return answer.stdout.partition("\n")[0]


@cache
def cpu_features() -> frozenset[str]:
    """This CPU's features, among those that INSTRUCTION_SETS names."""
    if sys.platform == "darwin":
        return frozenset(name for name, (_, apple) in _ARM.items() if _sysctl(f"hw.optional.arm.FEAT_{apple}"))
    if sys.platform != "linux":
        return frozenset()
    with open("/proc/cpuinfo") as lines:
        listed = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
    features = frozenset(listed.split()).intersection(set[str]().union(*INSTRUCTION_SETS.values()))
    return features if "amx_tile" not in features or _request_amx() else features - {"amx_tile"}


def _sysctl(name: str) -> int:
    """A number from macOS, or 0 if it has none of that name."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _request_amx() -> bool:
    """Ask Linux for the use of the matrix unit, which a sandbox may refuse."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0


def instruction_sets_of(machine: str) -> list[str]:
    """The builds for an architecture, as `platform.machine()` names it."""
    prefixes = {"x86_64": ("amx", "avx"), "aarch64": ("neon",), "arm64": ("neon",)}.get(machine, ())
    return [name for name in INSTRUCTION_SETS if name.startswith((*prefixes, "generic"))]


def runnable_instruction_sets() -> list[str]:
    return [name for name, needs in INSTRUCTION_SETS.items() if cpu_features().issuperset(needs)]


@cache
def best_instruction_set(compiler: Compiler | None) -> str:
    """The best instruction set that the CPU runs and the compiler knows."""
    for name in runnable_instruction_sets():
        command = [compiler.command, *instruction_flags(name), "-E", "-x", "c++", os.devnull] if compiler else None
        if command is None or subprocess.run(command, capture_output=True).returncode == 0:
            return name
    return "generic"


def lanes_of(instruction_set: str) -> int:
    """Columns in a strip of a packed weight, as in vec.h."""
    features = INSTRUCTION_SETS[instruction_set]
    return 16 if "avx512f" in features else 8 if "avx2" in features else 4


def instruction_flags(name: str) -> list[str]:
    if name.startswith("neon"):
        return ["+".join(["-march=armv8.2-a", *(_ARM[feature][0] for feature in INSTRUCTION_SETS[name])])]
    return ["-m" + feature.replace("_", "-" if "amx" in feature else "") for feature in INSTRUCTION_SETS[name]]


def describe_machine(instruction_set: str) -> dict[str, str]:
    """What a built library depends on. It uses no CPU feature beyond its instruction set's."""
    system = " ".join((sys.platform, *platform.libc_ver()))
    return {"CPU": f"{platform.machine()} {instruction_set}", "system": system}
