"""The options of loading, which say where a model comes from and how it is checked, and are never saved."""

import os
import pkgutil
import posixpath
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from ..errors import ConfigError
from .neuron_config import NxDNeuronConfig, none_is_unset
from .optimum_neuron import OPTIMUM_NEURONS_NAMES
from .overrides import read_overrides
from .shapes import split_list
from .target import InstructionSet
from .validated import Count, Number, PathText, Validated, fold_case, read_token, require


def _check_function(given: Any) -> Any:
    if not (callable(given) or (isinstance(given, str) and ":" in given)):
        raise ValueError("it should be a function, or one's name as module:function")
    return given


# A user's function as an option: itself, or its name as module:function.
Function = Annotated[Callable[[bytes], bytes] | str, PlainValidator(_check_function)]

Subfolder = Annotated[
    PathText, AfterValidator(lambda path: "" if posixpath.normpath(path) == "." else posixpath.normpath(path))
]


class LoadOptions(Validated):
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    token: str | bool | None = None
    """A Hugging Face access token. By default the one that you logged in with."""
    subfolder: Subfolder | None = None
    """The model's folder within the repository or folder."""
    cache_dir: PathText | None = None
    """Where downloads from the Hub are stored."""
    local_files_only: bool = False
    """Use only what is already downloaded."""
    trust_remote_code: bool = False
    """Run code that comes with the model: compiled files from an artifact or the shared cache, a custom tokenizer."""
    require_compiled: bool = False
    """Fail rather than fall back: to the eager back end, to a portable kernel, or to another target."""
    cpu_isa: Annotated[tuple[InstructionSet, ...], BeforeValidator(split_list), Field(min_length=1)] | None = None
    """Instruction sets to build for, with commas between, in place of this CPU's best."""
    disable_neuron_cache: bool = False
    """Neither read nor write the compile cache, this machine's or the shared one."""
    key_file: PathText | None = None
    """A file with a key of 32 bytes, which decrypts an artifact's weights and encrypts those that are saved."""
    decrypt: Function | None = None
    """module:function, from bytes to bytes, that undoes what encrypt did to an artifact's weights."""
    encrypt: Function | None = None
    """module:function, from bytes to bytes, that encrypts the weights and prefixes that are saved."""
    tokenizer: PathText | None = None
    """A tokenizer in place of the model's: a folder, a Hub id or a tokenizer.json."""
    weight_file: PathText | None = None
    """The weights, or the index of their shards, if the checkpoint's folder doesn't have them under a usual name."""
    config_overrides: Annotated[dict[str, Any] | None, BeforeValidator(read_overrides)] = None
    """Changes to config.json, as a JSON object or a file that holds one."""
    base_model: PathText | None = None
    """The checkpoint that a PEFT adapter is merged into, in place of the one that it names."""
    draft_model: PathText | None = None
    """What proposes draft tokens: a smaller model, an EAGLE-3 head, or mtp for the checkpoint's prediction layer."""
    calibration_file: PathText | None = None
    """Text or JSON Lines like what the model will see, which makes its int4 weights more accurate."""
    compiler_workdir: PathText | None = None
    """A folder in which each run of the Neuron compiler leaves a new folder of logs and working files."""
    device_ids: Annotated[tuple[Count, ...], BeforeValidator(split_list), Field(min_length=1)] | None = None
    """The GPU or Neuron core of each of this host's ranks, with commas between. By default 0, 1 and so on."""
    worker_timeout: Annotated[Number, Field(gt=0, le=1e6)] = 300.0
    """Seconds that a rank may go without progress before it counts as hung. Compiling and fetching don't count."""

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**(values | {"token": read_token(values.get("token"))}))

    @property
    def encrypts(self) -> bool:
        """Whether what is saved is to be encrypted."""
        return self.key_file is not None or self.encrypt is not None

    def with_changes(self, **changes: Any) -> "LoadOptions":
        return LoadOptions(**(dict(self) | changes))

    def elsewhere(self, revision: str | None = None, **options: Any) -> "LoadOptions":
        """Options for another folder or repository: the same access to the Hub, and nothing about this model."""
        shared = self.model_dump(
            include={"token", "cache_dir", "local_files_only", "trust_remote_code", "disable_neuron_cache"}
        )
        return LoadOptions(**shared, revision=revision, **options)


ALIASES = OPTIMUM_NEURONS_NAMES | {"dtype": "torch_dtype"}
KEYWORDS = frozenset((*NxDNeuronConfig.model_fields, *LoadOptions.model_fields, *ALIASES))


def _refuses_none(name: str) -> bool:
    field = NxDNeuronConfig.model_fields.get(name)
    return field is not None and field.default is not None and not none_is_unset(NxDNeuronConfig, name)


def split_keywords(keywords: Mapping[str, Any]) -> tuple[LoadOptions, dict[str, Any]]:
    """Split a call's keywords into the options of loading and the config's settings, under our names."""
    options: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for keyword, value in keywords.items():
        name = ALIASES.get(keyword, keyword)
        if name in LoadOptions.model_fields:
            if value is not None:
                options[name] = value
        elif value is None and (name != keyword or _refuses_none(name)):  # a caller's unused optional argument
            continue
        elif name not in settings:
            settings[name] = value
        elif fold_case(settings[name]) != fold_case(value):
            raise ConfigError(f"{name} is given twice, as {settings[name]!r} and as {keyword}={value!r}. Give it once.")
    if fold_case(settings.get("torch_dtype")) == "auto":  # transformers' word for the checkpoint's dtype
        del settings["torch_dtype"]
    return LoadOptions(**options), settings


class Bound(Validated):
    atol: Annotated[Number, Field(ge=0)] | None = None
    """The largest error in a logit that passes, in place of the tolerances that follow from the dtype."""

    @classmethod
    def of(cls, atol: Any, disable_validation: bool = False) -> float | None:
        require(atol is None or not disable_validation, "atol is for the check, but disable_validation skips that.")
        return cls(atol=atol).atol


def import_function(function: Function, option: str) -> Callable[[bytes], bytes]:
    """Import a function that is given by name. Its module may be in the current folder too."""
    if not isinstance(function, str):
        return function
    sys.path.append(here := os.getcwd())
    try:
        found = pkgutil.resolve_name(function)
    except Exception as cause:  # a module may raise anything
        raise ConfigError(f"{option}={function!r} can't be imported: {cause!r}.") from cause
    finally:  # remove our entry, the last, and not one that was there before
        sys.path.reverse()
        sys.path.remove(here)
        sys.path.reverse()
    if not callable(found):
        raise ConfigError(f"{option}={function!r} is a {type(found).__name__}, not a function.")
    return found


def name_of(function: Function) -> str | None:
    """The name by which another process can import the function, or None if it has none."""
    if isinstance(function, str):
        return function
    name = f"{getattr(function, '__module__', '__main__')}:{getattr(function, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        return name if not name.startswith("__main__:") and pkgutil.resolve_name(name) == function else None
    return None
