"""`NeuronConfig`: every setting, and the record of which values the user gave and which are automatic."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import PrivateAttr, model_validator
from typing_extensions import Self

from ..errors import ConfigError
from .files import CLASS_KEY, read_config_file, read_saved, refuse_unknown, to_saved, write_config_file
from .optimum_neuron import is_from_optimum_neuron, read_optimum_neuron
from .parallel import ParallelSection
from .precision import PrecisionSection
from .shapes import (
    BUCKET_LISTS,
    DEFAULT_CHUNK,
    USUAL_LENGTH,
    BatchingSection,
    BucketingSection,
    Buckets,
    ModelSection,
)
from .target import NEURON_CHIPS, CompilerSection, Target, TargetSection
from .tasks import GENERATING_TASKS
from .validated import Count, Positive, Validated, read_token, require

# The settings that mean something only to the Neuron compiler.
NEURON_ONLY = ("neuron_route", "logical_nc_config", "cc_pipeline_tiling_factor", "optlevel")

# The settings that `resolve` chooses from the checkpoint and the machine, unless the user gives them.
_AUTOMATIC = (
    "checkpoint_id",
    "checkpoint_revision",
    "target",
    "task",
    "sequence_length",
    "prefill_chunk_size",
    "enable_bucketing",
    "continuous_batching",
    "torch_dtype",
    "glu_mlp",
    "qk_layernorm",
)

# Giving one of these turns automatic chunking off. Under a capacity factor, the result depends on the chunks.
_OVERRIDE_CHUNKING = ("is_chunked_prefill", "n_active_tokens", "capacity_factor")


class Sections(ModelSection, PrecisionSection, ParallelSection, BatchingSection, BucketingSection, TargetSection):
    """The fields that NeuronConfig and ResolvedConfig share. A saved config lists the last section first."""

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        require(
            not (self.speculation_length and self.role == "prefill"),
            f"speculation_length={self.speculation_length} speeds up token generation, but role='prefill' has none. "
            "Use speculation_length=0.",
        )
        return self


class NeuronConfig(Sections):
    """Every setting of an export: frozen, hashable and validated.

    A value was given by the user, or chosen from the checkpoint and the machine, or is derived from the others.
    Only the first kind is fixed: `replace` and loading compute the rest again.
    """

    _automatic: dict[str, Any] = PrivateAttr(default_factory=dict)

    def __init__(self, /, **values: Any) -> None:
        given = _without_unset(type(self), values)
        implied: dict[str, Any] = {"enable_bucketing": True} if given.keys() & BUCKET_LISTS else {}
        if "is_chunked_prefill" in given and Preview.of(given).lacks_chunk_size:
            given.pop("prefill_chunk_size", None)
            implied["prefill_chunk_size"] = DEFAULT_CHUNK
        super().__init__(**(implied | given))
        self.model_fields_set.intersection_update(given)

    @property
    def weights_to_skip_layout_optimization(self) -> list[str]:
        """Checkpoint tensors, by name or glob pattern, that stay unpacked. A subclass overrides this."""
        return []

    def replace(self, **changes: Any) -> Self:
        """A validated copy with these changes. Values that the user never set are computed again."""
        automatic = {name: value for name, value in self._automatic.items() if name != "target"}
        return self.assemble(self.config_inputs.given | changes, automatic, {})

    def to_dict(self) -> dict[str, Any]:
        """Every value as JSON holds it, and under keys that begin with "_", which of them the user set."""
        values = self.model_dump(mode="json")
        computed = {
            name: value
            for name, value in values.items()
            if name not in self.model_fields_set
            and (name in self._automatic or value != type(self).model_fields[name].default)
        }
        return to_saved(type(self).__name__, values, self.model_fields_set, computed)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "NeuronConfig":
        """Read what `to_dict` gave, a plain dict of settings, or a config of optimum-neuron's."""
        return read_inputs(data, cls).build()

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
        inputs = read_inputs(read_config_file(name_or_path, subfolder, **hub), cls)
        refuse_unknown(inputs.given, inputs.widened_class.model_fields, name_or_path)
        return inputs.build()

    # The next two are the package's way to and from the record, and are not part of the public interface.

    @property
    def config_inputs(self) -> "ConfigInputs":
        given = {name: self.__dict__[name] for name in self.model_fields_set}
        return ConfigInputs(type(self), given, self._automatic)

    @classmethod
    def assemble(cls, given: Mapping[str, Any], automatic: Mapping[str, Any], derived: Mapping[str, Any]) -> Self:
        given = _without_unset(cls, given)
        automatic = _adjust_automatic(automatic, given)
        config = cls(**{**automatic, **given, **derived})
        config.model_fields_set.intersection_update(given)
        config._automatic = automatic
        return config

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash((type(self), *(self.__dict__[name] for name in NeuronConfig.model_fields)))


class NxDNeuronConfig(CompilerSection, NeuronConfig):
    """A NeuronConfig with the options of the Neuron compiler."""


COMPILER_SETTINGS = tuple(name for name in NxDNeuronConfig.model_fields if name not in NeuronConfig.model_fields)

_REGISTERED: dict[str, type[NeuronConfig]] = {"NeuronConfig": NeuronConfig, "NxDNeuronConfig": NxDNeuronConfig}

Config = TypeVar("Config", bound=NeuronConfig)


def register_neuron_config(cls: type[Config]) -> type[Config]:
    """Admit a subclass of NeuronConfig, so that loading a config that it saved returns that class."""
    if not (isinstance(cls, type) and issubclass(cls, NeuronConfig)):
        raise TypeError(f"register_neuron_config takes a subclass of NeuronConfig, not {cls!r}.")
    known = _REGISTERED.get(cls.__name__, cls)
    if known.__module__ != cls.__module__:
        raise ConfigError(f"{known.__module__} has already registered a {cls.__name__}. Use another class name.")
    _REGISTERED[cls.__name__] = cls
    return cls


@dataclass(frozen=True)
class ConfigInputs:
    """What a NeuronConfig is built from. It isn't validated yet, since a checkpoint may still complete it."""

    config_class: type[NeuronConfig] = NeuronConfig
    given: dict[str, Any] = field(default_factory=dict)  # by the user
    automatic: dict[str, Any] = field(default_factory=dict)  # chosen from a checkpoint and a machine

    def over(self, config: NeuronConfig | None) -> "ConfigInputs":
        """These inputs, with those of `config` wherever they have no value, and the more derived class."""
        if config is None:
            return self
        base = config.config_inputs
        config_class = base.config_class if issubclass(base.config_class, self.config_class) else self.config_class
        return ConfigInputs(config_class, base.given | self.given, base.automatic | self.automatic)

    @property
    def widened_class(self) -> type[NeuronConfig]:
        """NxDNeuronConfig in place of NeuronConfig, if a compiler setting is given."""
        is_too_narrow = self.config_class is NeuronConfig and self.given.keys() & COMPILER_SETTINGS
        return NxDNeuronConfig if is_too_narrow else self.config_class

    def build(self, **derived: Any) -> NeuronConfig:
        """Validate the inputs. The `derived` values override them, but are recorded as neither given nor automatic."""
        return self.widened_class.assemble(self.given, self.automatic, derived)


def read_inputs(data: Mapping[str, Any], cls: type[NeuronConfig] = NeuronConfig) -> ConfigInputs:
    """Read a saved config, a plain dict of settings, or a config of optimum-neuron's, without validating it."""
    if is_from_optimum_neuron(data):
        return ConfigInputs(NxDNeuronConfig, read_optimum_neuron(data, NxDNeuronConfig))
    name = str(data.get(CLASS_KEY, cls.__name__))
    if name != cls.__name__ and name not in _REGISTERED:
        raise ConfigError(
            f"This config was saved by the class {name!r}, which isn't registered. Import the module that defines "
            f"it under @register_neuron_config. Known: {', '.join(_REGISTERED)}."
        )
    saved_class = _REGISTERED.get(name, cls)
    config_class = cls if issubclass(cls, saved_class) else saved_class
    given, computed = read_saved(data, config_class)
    chosen = _AUTOMATIC if data.get("task") in (None, *GENERATING_TASKS) else {*_AUTOMATIC, "batch_size"}
    return ConfigInputs(config_class, given, {name: value for name, value in computed.items() if name in chosen})


def none_is_unset(cls: type[NeuronConfig], name: str) -> bool:
    """Whether giving None for this setting is the same as leaving it out."""
    if name not in cls.model_fields or name == "expert_quantization":  # there None leaves the experts unquantized
        return False
    return cls.model_fields[name].default_factory is not None or name in _AUTOMATIC


def _without_unset(cls: type[NeuronConfig], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None or not none_is_unset(cls, name)}


class Preview(Validated):
    """The given settings that other values depend on, parsed early: they may still be text from a flag or a preset."""

    target: Target | None = None
    enforce_eager: bool = False
    batch_size: Positive = 1
    max_batch_size: Positive | None = None
    sequence_length: Positive = 1
    max_context_length: Positive = 1
    n_active_tokens: Positive = 1
    context_encoding_buckets: Buckets = ()
    token_generation_buckets: Buckets = ()
    prefill_chunk_size: Count = 0
    is_chunked_prefill: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        return cls(**{name: given[name] for name in cls.model_fields if given.get(name) is not None})

    @property
    def lacks_chunk_size(self) -> bool:
        return self.is_chunked_prefill and not self.prefill_chunk_size


def _adjust_automatic(automatic: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Drop or change the automatic values so that none contradicts a given one."""
    adjusted, preview = {name: value for name, value in automatic.items() if name not in given}, Preview.of(given)
    if given.get("neuron_route") and adjusted.get("target") not in NEURON_CHIPS:
        adjusted.pop("target", None)
    if "continuous_batching" in adjusted:
        adjusted["continuous_batching"] = preview.batch_size > 1
    is_for_chip = (preview.target or adjusted.get("target")) in NEURON_CHIPS or bool(given.get("neuron_route"))
    if "batch_size" in adjusted:  # for a task that generates nothing. On a chip each size is more programs to compile
        adjusted["batch_size"] = (
            1 if is_for_chip else min(adjusted["batch_size"], preview.max_batch_size or sys.maxsize)
        )
    if "sequence_length" in adjusted:
        length = adjusted["sequence_length"]
        if is_for_chip:  # each bucket is a program to compile
            length = min(length, USUAL_LENGTH)
        buckets = preview.context_encoding_buckets + preview.token_generation_buckets
        adjusted["sequence_length"] = max(length, preview.max_context_length, preview.n_active_tokens, *buckets)
    if "prefill_chunk_size" in adjusted:
        is_long = adjusted.get("sequence_length", preview.sequence_length) > adjusted["prefill_chunk_size"]
        if is_for_chip or not is_long or any(given.get(name) is not None for name in _OVERRIDE_CHUNKING):
            del adjusted["prefill_chunk_size"]
    return adjusted
