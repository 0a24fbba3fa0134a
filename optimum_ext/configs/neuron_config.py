"""NeuronConfig: the sections put together, and the record of where each value came from."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field, PrivateAttr, model_validator
from typing_extensions import Self

from ..errors import ConfigError
from .automatic import AUTOMATIC, give_way
from .files import CLASS_KEY, read_config_file, read_saved, refuse_unknown, to_saved, write_config_file
from .optimum_neuron import is_from_optimum_neuron, read_optimum_neuron
from .parallel import ParallelSection
from .precision import PrecisionSection
from .shapes import BucketingSection, ExpertsSection, ModelSection, SamplingSection
from .target import FIRST_NEURON_CHIPS, LATER_NEURON_CHIPS, SourceSection, TargetSection
from .validated import Integer, Positive, read_token, require

_CLASSES: dict[str, type["NeuronConfig"]] = {}

Config = TypeVar("Config", bound="NeuronConfig")


def register_neuron_config(cls: type[Config]) -> type[Config]:
    """Admit a subclass of NeuronConfig, so that loading a config that it saved returns that class."""
    if not (isinstance(cls, type) and issubclass(cls, NeuronConfig)):
        raise TypeError(f"register_neuron_config takes a subclass of NeuronConfig, not {cls!r}.")
    known = _CLASSES.get(cls.__name__, cls)
    if known.__module__ != cls.__module__:
        raise ConfigError(f"{known.__module__} has already registered a {cls.__name__}. Use another class name.")
    _CLASSES[cls.__name__] = cls
    return cls


class NeuronConfig(
    ModelSection,
    ExpertsSection,
    PrecisionSection,
    ParallelSection,
    SamplingSection,
    BucketingSection,
    TargetSection,
    SourceSection,
):
    """Every setting of an export: frozen, hashable and validated.

    A value was set by the user, or chosen for them from the checkpoint and the machine, or follows from the others.
    Only the first kind is fixed: `replace` and loading work the rest out again.
    """

    _chosen: dict[str, Any] = PrivateAttr(default_factory=dict)

    def __init__(self, /, **values: Any) -> None:
        given = {name: value for name, value in values.items() if value is not None or not self._none_is_unset(name)}
        super().__init__(**(self._implied(given) | given))
        self.model_fields_set.intersection_update(given)

    @classmethod
    def _none_is_unset(cls, name: str) -> bool:
        field = cls.model_fields.get(name)
        if field is None or name == "expert_quantization":  # there None says that the experts stay unquantized
            return False
        return field.default_factory is not None or name in AUTOMATIC

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        require(
            not (self.speculation_length and self.role == "prefill"),
            f"speculation_length={self.speculation_length} speeds up token generation, but role='prefill' has none. "
            "Use speculation_length=0.",
        )
        return self

    @property
    def weights_to_skip_layout_optimization(self) -> list[str]:
        """Checkpoint tensors, by name or glob pattern, that stay unpacked. A subclass overrides this."""
        return []

    @property
    def context_lengths(self) -> tuple[int, ...]:
        """That a static graph pads a prompt's row to."""
        return _reaching(self.context_encoding_buckets, self.chunk_size)

    @property
    def generation_lengths(self) -> tuple[int, ...]:
        return _reaching(self.token_generation_buckets, self.sequence_length)

    @property
    def compiler_settings(self) -> dict[str, Any]:
        """Those of NxDNeuronConfig, at their defaults if this isn't one."""
        nxd = _CLASSES["NxDNeuronConfig"]
        own = self if isinstance(self, nxd) else nxd(target=self.target)
        return {name: getattr(own, name) for name in nxd.model_fields if name not in NeuronConfig.model_fields}

    @property
    def neuron_config(self) -> "NeuronConfig":
        return self

    @property
    def is_length_automatic(self) -> bool:
        return "sequence_length" in self._chosen

    def with_changes(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with these changes. Values that the user never set are worked out again."""
        chosen = {name: value for name, value in self._chosen.items() if name != "target"}
        return self._assemble(self._set_by_user() | changes, chosen)

    def to_dict(self) -> dict[str, Any]:
        """Every value as JSON holds it, and under keys that begin with "_", which of them the user set."""
        values = self.model_dump(mode="json")
        worked_out = {
            name: value
            for name, value in values.items()
            if name not in self.model_fields_set
            and (name in self._chosen or value != type(self).model_fields[name].default)
        }
        return to_saved(type(self).__name__, values, self.model_fields_set, worked_out)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "NeuronConfig":
        """Read what `to_dict` gave, a plain dict of settings, or a config of optimum-neuron's."""
        config_class, given, chosen = cls._read(data)
        return config_class._assemble(given, chosen)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write neuron_config.json into the folder. One that is there is replaced only if optimum-ext saved it."""
        write_config_file(save_directory, self.to_dict())

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
    ) -> "NeuronConfig":
        """Read a folder, a JSON or YAML file, or a Hub repository."""
        token = read_token(token)
        hub = {"revision": revision, "token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        config_class, given, chosen = cls._read(read_config_file(name_or_path, subfolder, **hub))
        refuse_unknown(given, config_class.model_fields, name_or_path)
        return config_class._assemble(given, chosen)

    @classmethod
    def _read(cls, data: Mapping[str, Any]) -> tuple[type["NeuronConfig"], dict[str, Any], dict[str, Any]]:
        """The class that the data calls for, the values that the user set, and those that were chosen for them."""
        if is_from_optimum_neuron(data):
            return _CLASSES["NxDNeuronConfig"], read_optimum_neuron(data, _CLASSES["NxDNeuronConfig"]), {}
        name = str(data.get(CLASS_KEY, cls.__name__))
        if name != cls.__name__ and name not in _CLASSES:
            raise ConfigError(
                f"This config was saved by the class {name!r}, which isn't registered. Import the module that defines "
                f"it under @register_neuron_config. Known: {', '.join(_CLASSES)}."
            )
        saved_class = _CLASSES.get(name, cls)
        config_class = cls if issubclass(cls, saved_class) else saved_class
        given, worked_out = read_saved(data, config_class)
        chosen = {name: value for name, value in worked_out.items() if name in AUTOMATIC}
        return config_class._widened_for(given), given, chosen

    @classmethod
    def _widened_for(cls, settings: Mapping[str, Any]) -> type["NeuronConfig"]:
        """NxDNeuronConfig in place of the base class, where the settings go beyond it."""
        beyond = _CLASSES["NxDNeuronConfig"].model_fields.keys() - cls.model_fields.keys()
        return _CLASSES["NxDNeuronConfig"] if cls is NeuronConfig and beyond & settings.keys() else cls

    @classmethod
    def _assemble(cls, given: Mapping[str, Any], chosen: Mapping[str, Any]) -> Self:
        """Build from what the user set, over what was chosen for them."""
        given = {name: value for name, value in given.items() if value is not None or not cls._none_is_unset(name)}
        kept = give_way(chosen, given)
        config = cls(**(kept | given))
        config.model_fields_set.intersection_update(given)
        config._chosen = kept
        return config

    def _set_by_user(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.model_fields_set}

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash((type(self), *(self.__dict__[name] for name in NeuronConfig.model_fields)))


def _reaching(buckets: tuple[int, ...] | None, longest: int) -> tuple[int, ...]:
    return (*(bucket for bucket in buckets or () if bucket < longest), longest)


register_neuron_config(NeuronConfig)


# What means something only to the Neuron compiler.
NEURON_ONLY = ("neuron_route", "logical_nc_config", "cc_pipeline_tiling_factor", "optlevel")


@register_neuron_config
class NxDNeuronConfig(NeuronConfig):
    """A NeuronConfig with the options of the Neuron compiler."""

    attn_kernel_enabled: bool = False
    """Use the Neuron SDK's attention kernel. Other targets always use their own."""
    qkv_kernel_enabled: bool = False
    """Accepted for optimum-neuron's sake. Export for Neuron refuses it, and other targets use their own kernels."""
    mlp_kernel_enabled: bool = False
    """Accepted for optimum-neuron's sake. Export for Neuron refuses it, and other targets use their own kernels."""
    mlp_kernel_fuse_residual_add: bool = False
    """Accepted for optimum-neuron's sake. Export for Neuron refuses it, and other targets use their own kernels."""
    logical_nc_config: Annotated[Integer, Field(ge=1, le=2)] = Field(
        default_factory=lambda given: 2 if given["target"] in LATER_NEURON_CHIPS else 1
    )
    """Physical Neuron cores in a logical one. By default 2 on trn2 and trn3, else 1."""
    cc_pipeline_tiling_factor: Positive = 2
    """How finely the Neuron compiler tiles collectives to overlap them with compute."""
    optlevel: Annotated[Integer, Field(ge=1, le=3)] | None = None
    """The Neuron compiler's -O. By default 1 for prompts and 2 for token generation."""

    @model_validator(mode="after")
    def _check_chip(self) -> Self:
        if self.target in FIRST_NEURON_CHIPS:
            for name, works in (
                ("qkv_kernel_enabled", False),
                ("mlp_kernel_enabled", False),
                ("mlp_kernel_fuse_residual_add", False),
                ("logical_nc_config", 1),
            ):
                require(
                    getattr(self, name) == works,
                    f"{name}={getattr(self, name)} needs trn2 or trn3, but target={self.target!r}. Use {name}={works}.",
                )
        return self
