"""This machine's Neuron devices and SDK, found without importing or starting either."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ...configs.resolved import ResolvedConfig
from ...configs.target import CHIPS, LATER_NEURON_CHIPS
from ...errors import DeviceError

ROOT = Path("/")
PACKAGES = ("torch-neuronx", "neuronx-distributed", "neuronx-cc")
HEADROOM = 0.25  # of the weights and the cache: what programs, scratch and the allocator's rounding may add
_INDEX = "https://pip.repos.neuron.amazonaws.com"
_EXTRAS = {"xla": "neuron", "native": "neuron-native"}


@dataclass(frozen=True)
class Devices:
    family: str  # a target, or else a chip that this package doesn't know
    count: int


def find_devices() -> Devices | None:
    """Find the Neuron devices. A container sees them all in /sys, but can open only those that it has in /dev."""
    names = sorted(path.name for path in (ROOT / "dev").glob("neuron[0-9]*"))
    if not names:
        return None
    family = "unknown"
    with suppress(OSError, ValueError):
        path = ROOT / "sys/devices/virtual/neuron_device" / names[0] / "info/architecture/instance_type"
        family = path.read_text().strip().lower()
    return Devices(next((target for target in CHIPS if family.startswith(target)), family), len(names))


def has_efa() -> bool:
    """Whether this host has AWS's network adapter, through which the native route sends tensors between cores."""
    return any((ROOT / "sys/bus/pci/drivers/efa").glob("*:*"))


def rank_memory(config: ResolvedConfig) -> int:
    chip = CHIPS[config.target]
    return chip.memory // (chip.cores // config.logical_nc_config)


@dataclass(frozen=True)
class Sdk:
    """The Neuron SDK's installed packages."""

    versions: dict[str, str]  # of those of PACKAGES that are installed
    is_native: bool  # both routes have a torch-neuronx

    @classmethod
    def find(cls) -> "Sdk":
        versions, is_native = {}, False
        for name in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                package = metadata.distribution(name)
                versions[name] = package.version
                is_native |= bool(package.entry_points.select(group="torch_dynamo_backends", name="neuron"))
        return cls(versions, is_native)

    @property
    def placeholders(self) -> list[str]:
        """The packages that are PyPI's empty stand-ins, 0.1 or 1.0. AWS's versions have three numbers or more."""
        return [name for name, version in self.versions.items() if not re.match(r"\d+\.\d+\.\d", version)]

    @property
    def route(self) -> str | None:
        """The route whose packages are installed, if any."""
        if self.placeholders or "torch-neuronx" not in self.versions:
            return None
        return "native" if self.is_native else "xla" if "neuronx-distributed" in self.versions else None

    def advice(self, route: str | None = None) -> str:
        """What is here, and what to install if that isn't enough to compile."""
        devices = find_devices()
        install = f"`{install_command(route or self.route or default_route(devices.family if devices else None))}`"
        if self.placeholders:
            found = ", ".join(f"{name} {self.versions[name]}" for name in self.placeholders)
            return (
                f"PyPI's empty placeholders are installed in place of the SDK's packages: {found}. Run `pip uninstall "
                f"{' '.join(self.placeholders)}`, and then {install}."
            )
        needed = [name for name in PACKAGES if not (self.is_native and name == "neuronx-distributed")]
        if missing := [name for name in needed if name not in self.versions]:
            return f"{missing[0]} isn't installed. Run {install}."
        return f"The {self.route} route is installed."

    def route_for(self, target: str, asked: str | None) -> str:
        """The route that compiles for a target. If it isn't installed, the error says what to install."""
        if self.route is None:
            raise DeviceError(f"target={target!r} needs the Neuron SDK. {self.advice(asked or default_route(target))}")
        if self.route == "native" and target not in LATER_NEURON_CHIPS:
            raise DeviceError(
                f"target={target!r} needs the SDK's xla route, but the native one is installed. In another "
                f"environment, run `{install_command('xla')}`."
            )
        if asked and asked != self.route:
            raise DeviceError(
                f"neuron_route={asked!r} isn't installed, but {self.route!r} is. Use neuron_route={self.route!r}, or "
                f"in another environment run `{install_command(asked)}`."
            )
        return self.route


def default_route(target: str | None) -> str:
    """The route that AWS supports on a chip."""
    return "native" if target in LATER_NEURON_CHIPS else "xla"


def install_command(route: str) -> str:
    return f"pip install 'optimum-ext[{_EXTRAS[route]}]' --extra-index-url {_INDEX}"


def usable_chip() -> tuple[str | None, str]:
    """The Neuron target that runs here, if any, and why."""
    if (devices := find_devices()) is None:
        return None, "This machine has no Neuron device."
    if devices.family not in CHIPS:
        return None, f"This machine's Neuron devices are {devices.family!r}, and not one of {', '.join(CHIPS)}."
    try:
        route = Sdk.find().route_for(devices.family, None)
    except DeviceError as error:
        return None, f"This machine has {devices.family} devices, but can't use them: {error}"
    return devices.family, f"This machine has {devices.family} devices, and the SDK's {route} route."


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the length of a block. A value of None unsets one."""
    before = {name: os.environ.get(name) for name in values}
    _set(values)
    try:
        yield
    finally:
        _set(before)


def _set(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
