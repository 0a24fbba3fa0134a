"""Which of a plan's compiled files exist, and where."""

from typing import Any

from ..artifact.stores import OWN
from ..backends.builds import Builds
from ..backends.cpu.files import CpuFiles
from ..backends.cpu.toolchain import best_instruction_set, find_compiler
from ..backends.neuron.host import Sdk
from ..errors import UnsupportedSettingError
from .neuron import check_neuron_settings
from .plan import Plan
from .programs import neuron_backend


def look_up(plan: Plan) -> dict[str, Any]:
    """Nothing is compiled or fetched."""
    config, stores = plan.config, plan.source.stores
    needs: list[tuple[Builds, list[str]]] = []
    check_neuron_settings(plan, False)
    if config._is_neuron:
        builds, keys = neuron_backend(plan).keys(Sdk.find().route_for(str(config.target), config.neuron_route), stores)
        needs.append((builds, list(keys.values())))
    elif config.enforce_eager or config.target == "cuda":
        setting = "enforce_eager=True" if config.enforce_eager else "target='cuda'"
        raise UnsupportedSettingError(f"With {setting} nothing comes from this cache. Use a CPU or Neuron target.")
    for name in plan.source.options.cpu_isa or [best_instruction_set(find_compiler())] * (not config._is_neuron):
        needs.append(((own := CpuFiles(name, stores)).builds, own.keys(plan.graphs())))
    files: list[dict[str, Any]] = [
        {"for": builds.flavour, "key": key, "in": builds.holders(key)} for builds, keys in needs for key in keys
    ]
    return {
        "shared_cache": stores.shared and stores.shared.repo_id,
        "files": files,
        "to_compile": sum(OWN not in own["in"] for own in files),
        "to_compile_if_trusted": sum(not own["in"] for own in files),
    }
