"""The build hook of `make wheel`, which adds the kernels for each instruction set. Other builds are pure Python."""

import platform
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

from optimum_ext.artifact.stores import Stores
from optimum_ext.backends.cpu.files import CpuFiles
from optimum_ext.backends.cpu.library import PREBUILT, prebuilt_name
from optimum_ext.backends.cpu.toolchain import instruction_sets_of


class PlatformWheel(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        machine, (libc, libc_version) = platform.machine(), platform.libc_ver()
        for name in instruction_sets_of(machine):
            self.app.display_info(f"Adding the {name} kernels")
            place = f"optimum_ext/backends/cpu/{PREBUILT.name}/{prebuilt_name(name)}"
            build_data["force_include"][str(CpuFiles(name, Stores()).kernels)] = place
        # The libraries need the C and C++ runtimes of this system or a later one, and no particular Python.
        system = f"manylinux_{libc_version.replace('.', '_')}" if libc == "glibc" else "linux"
        if mac_version := platform.mac_ver()[0]:
            system = f"macosx_{mac_version.partition('.')[0]}_0"
        build_data.update(pure_python=False, tag=f"py3-none-{system}_{machine}")
