"""A machine whose Neuron devices and SDK a test chooses. The SDK is the stand-in beside this file."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

from optimum_ext.backends.neuron import cores as seats
from optimum_ext.backends.neuron import host

STAND_IN = Path(__file__).parent / "stand_in"
VERSIONS = {
    "xla": {"torch-neuronx": "2.9.0.2.13.1", "neuronx-distributed": "0.18.1", "neuronx-cc": "2.24.1.0"},
    "native": {"torch-neuronx": "2.14.3.0.1", "neuronx-cc": "2.28.1.0"},
}
_VARIABLES = (
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_CC_FLAGS",
    "NEURON_COMPILER_OPT_LEVEL",
    "NEURON_RT_VISIBLE_CORES",
    "NEURON_RT_ROOT_COMM_ID",
    "STAND_IN_DEVICE",
)
_MODULES = (
    "torch_neuronx",
    "neuronx_distributed",
    "nki",
    "optimum_ext.backends.neuron.decode_kernel",
    "optimum_ext.backends.neuron.xla",
    "optimum_ext.backends.neuron.native",
)


class Machine:
    def __init__(self, folder, patch):
        self._folder, self._patch, self._record = folder, patch, folder / "record.jsonl"
        self._record.write_text("")
        patch.setattr(host, "ROOT", folder / "root")
        patch.setenv("STAND_IN_RECORD", str(self._record))
        self._caches = 0
        self.empty_caches()
        patch.setattr(seats, "_held", [])
        for name in _VARIABLES:
            patch.setenv(name, "")  # so that it is put back
            patch.delenv(name)

    def install(self, route, **versions):
        """A version of None leaves that package out."""
        site = self._folder / "site"
        shutil.rmtree(site, ignore_errors=True)
        changes = {name.replace("_", "-"): version for name, version in versions.items()}
        for name, version in (VERSIONS[route] | changes).items():
            if version is not None:
                (info := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
                (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
                if route == "native" and name == "torch-neuronx":
                    entry = "[torch_dynamo_backends]\nneuron = torch_neuronx:neuron_backend\n"
                    (info / "entry_points.txt").write_text(entry)
        for path in (site, STAND_IN / "shared", STAND_IN / route):
            self._patch.syspath_prepend(path)
        importlib.invalidate_caches()
        return self

    def with_kernels(self):
        self._patch.syspath_prepend(STAND_IN / "kernels")
        return self

    def plug_in(self, family, count=1, has_efa=False):
        """As the driver shows them."""
        root = self._folder / "root"
        shutil.rmtree(root, ignore_errors=True)
        (root / "dev").mkdir(parents=True)
        if has_efa:
            (root / "sys/bus/pci/drivers/efa/0000:00:1b.0").mkdir(parents=True)
        for index in range(count):
            (root / f"dev/neuron{index}").touch()
            (info := root / f"sys/devices/virtual/neuron_device/neuron{index}/info/architecture").mkdir(parents=True)
            (info / "instance_type").write_text(f"{family.capitalize()}\n")
        self._patch.setenv("STAND_IN_DEVICE", family)
        self._patch.setenv("STAND_IN_ROOT", str(root))
        self._patch.setenv("PYTHONPATH", str(STAND_IN / "startup"), prepend=os.pathsep)
        return self

    def empty_caches(self):
        """As on another machine."""
        self._caches += 1
        self._patch.setenv("OPTIMUM_EXT_CACHE", str(self._folder / f"cache{self._caches}"))
        self._patch.setenv("TORCH_NEURONX_NEFF_CACHE_DIR", str(self._folder / f"neffs{self._caches}"))

    def take(self, *kinds):
        """What the SDK has recorded of these kinds since they were last taken."""
        events = [json.loads(line) for line in self._record.read_text().splitlines()]
        self._record.write_text("".join(json.dumps(event) + "\n" for event in events if event["event"] not in kinds))
        return [event for event in events if event["event"] in kinds]

    def close(self):
        getattr(sys.modules.get("stand_in_runtime"), "stop", lambda: None)()
        getattr(sys.modules.get("torch_neuronx"), "uninstall", lambda: None)()
        for name in [name for name in sys.modules if name.startswith(_MODULES)]:
            del sys.modules[name]
