"""Reading the settings out of the configs that optimum-neuron saved, from 0.1 onwards."""

import warnings
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from .precision import dtype_name

# optimum-neuron's names for our settings. They are accepted as keywords and flags too.
OPTIMUM_NEURONS_NAMES = {
    "tensor_parallel_size": "tp_degree",
    "num_cores": "tp_degree",
    "auto_cast_type": "torch_dtype",
    "instance_type": "target",
}
_RENAMED = OPTIMUM_NEURONS_NAMES | {"fuse_qkv": "fused_qkv", "all_reduce_dtype": "rpl_reduce_dtype"}
_PROVENANCE = ("_serialized_key", "optimum_neuron_version", "neuronxcc_version", "compiler_type", "compiler_version")
_OF_THE_CHECKPOINT = ("glu_mlp", "qk_layernorm")  # which it saved whatever the model had
_UNHONOURED = (  # on some chip or for some model, where they would be refused
    "attn_kernel_enabled",
    "qkv_kernel_enabled",
    "mlp_kernel_enabled",
    "mlp_kernel_fuse_residual_add",
    "async_mode",
)


def is_from_optimum_neuron(data: Mapping[str, Any]) -> bool:
    return "optimum_neuron_version" in data or isinstance(data.get("neuron"), dict)


def read_optimum_neuron(data: Mapping[str, Any], cls: type[BaseModel]) -> dict[str, Any]:
    """The settings that the config's author must have set: those that differ from what we would derive."""
    values = {
        _RENAMED.get(name, name): value
        for name, value in (data["neuron"] if isinstance(data.get("neuron"), dict) else data).items()
        if value is not None and name not in (*_PROVENANCE, "task", *_OF_THE_CHECKPOINT)
    }
    unhonoured = [name for name in _UNHONOURED if values.get(name)]
    if values.get("speculation_length") and values.get("on_device_sampling"):
        unhonoured.append("on_device_sampling")
    unknown = sorted(values.keys() - cls.model_fields.keys())
    for dropped, why in ((unhonoured, "can't be honoured"), (unknown, "have no meaning here")):
        if dropped:
            warnings.warn(f"Dropped optimum-neuron's settings that {why}: {', '.join(dropped)}.", stacklevel=2)
    values = {name: dtype_name(value) if name.endswith("dtype") else value for name, value in values.items()}
    given = {name: value for name, value in values.items() if name not in (*unhonoured, *unknown)}
    derived = [name for name in given if cls.model_fields[name].default_factory is not None]
    defaults = cls(**{name: value for name, value in given.items() if name not in derived}).model_dump(mode="json")
    return {name: value for name, value in given.items() if name not in derived or value != defaults[name]}
