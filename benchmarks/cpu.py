"""What Linux says about this CPU."""

import platform
from pathlib import Path


def cpu_field(*names: str) -> str:
    """The first core's value in /proc/cpuinfo under any of `names`, which differ between x86 and Arm."""
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() in names:
            return value.strip()
    return ""


def cpu_model() -> str:
    name = cpu_field("model name") or platform.machine()
    # Virtual machines often hide the product's name, but not its generation.
    family = cpu_field("cpu family")
    return f"{name} (family {family}, model {cpu_field('model')})" if family else name
