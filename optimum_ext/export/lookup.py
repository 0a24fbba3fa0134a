"""Which of the native code that a plan needs exists, and where."""

from typing import Any

from ..artifact.stores import OWN
from ..backends.builds import Builds
from ..backends.cpu.files import CpuFiles
from ..backends.cpu.library import usual_instruction_set
from ..backends.neuron.host import Sdk
from ..errors import UnsupportedSettingError
from .neuron import check_neuron_settings
from .plan import Plan
from .programs import neuron_backend

_PACKAGE = "the package"


def look_up(plan: Plan) -> dict[str, Any]:
    """Nothing is compiled or fetched."""
    config, stores = plan.config, plan.source.stores
    files: list[dict[str, Any]] = []

    def add(builds: Builds, key: str, is_prebuilt: bool = False) -> None:
        files.append({"for": builds.flavour, "key": key, "in": [_PACKAGE] * is_prebuilt + builds.holders(key)})

    check_neuron_settings(plan, False)
    if config._is_neuron:
        builds, keys = neuron_backend(plan).keys(Sdk.find().route_for(str(config.target), config.neuron_route), stores)
        for key in keys.values():
            add(builds, key)
    elif config.enforce_eager or config.target == "cuda":
        setting = "enforce_eager=True" if config.enforce_eager else "target='cuda'"
        raise UnsupportedSettingError(f"With {setting} nothing comes from this cache. Use a CPU or Neuron target.")
    for name in plan.source.options.cpu_isa or [usual_instruction_set()] * (not config._is_neuron):
        own = CpuFiles(name, stores)
        add(own.builds, own.kernels_key, is_prebuilt=own.prebuilt is not None)
    return {
        "shared_cache": stores.shared and stores.shared.repo_id,
        "files": files,
        "to_compile": sum({OWN, _PACKAGE}.isdisjoint(own["in"]) for own in files),
        "to_compile_if_trusted": sum(not own["in"] for own in files),
    }
