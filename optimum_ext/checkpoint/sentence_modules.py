"""What a sentence-transformers checkpoint does around its transformer: prompts, a length limit, pooling and layers."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, PositiveInt, TypeAdapter, ValidationError

from ..errors import CheckpointError, UnsupportedArchitectureError
from .names import SENTENCE_CONFIG_NAME, SENTENCE_MODULES_NAME, SENTENCE_TRANSFORMER_CONFIGS

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Parsed = TypeVar("Parsed")

# Before version 5.4 each way of pooling had a switch.
_SWITCHES: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": "linear", **{name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")}}
_WITH_WEIGHTS = ("Dense", "LayerNorm")
_POOLED = "sentence_embedding"


class _Entry(BaseModel):
    path: str = ""
    type: str


class _PoolingConfig(BaseModel, extra="allow"):
    pooling_mode: Pooling | tuple[Pooling, ...] | None = None
    include_prompt: bool = True


class TransformerConfig(BaseModel, extra="allow"):
    max_seq_length: PositiveInt | None = None
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    do_lower_case: bool = False


class SentenceConfig(BaseModel, validate_assignment=True):
    prompts: Annotated[dict[str, str | None], BeforeValidator(lambda given: given or {})] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None  # of a cross-encoder's scores


class SentenceModules(NamedTuple):
    """The modules after the transformer. A plain checkpoint has none."""

    pooling: tuple[Pooling, ...] = ()
    pools_prompt: bool = True
    layers: tuple[tuple[str, str, dict[str, Any]], ...] = ()  # each one's class, its folder and its config


def has_pooling(files: Mapping[str, bytes]) -> bool:
    return any(kind == "Pooling" for kind, _ in _entries(files))


def folders_with_weights(files: Mapping[str, bytes]) -> list[str]:
    return [path for kind, path in _entries(files) if kind in _WITH_WEIGHTS and f"{path}/config.json" in files]


def read_sentence_modules(files: Mapping[str, bytes]) -> SentenceModules:
    """Read the modules from a model's small files. Raises UnsupportedArchitectureError for one that we lack."""
    modules = SentenceModules()
    for index, (kind, path) in enumerate(_entries(files)):
        name = f"{path}/config.json"
        if kind in ("Pooling", *_WITH_WEIGHTS) and name not in files:
            raise CheckpointError(f"{SENTENCE_MODULES_NAME} lists {path!r:.80}, but there is no {name:.80}.")
        if kind == "Pooling" and not modules.pooling:
            config = _parse(files, name, _PoolingConfig)
            switched = tuple(mode for key, mode in _SWITCHES.items() if getattr(config, f"pooling_mode_{key}", False))
            modes = config.pooling_mode or switched or "mean"
            modules = SentenceModules((modes,) if isinstance(modes, str) else modes, config.include_prompt)
        elif kind in ("Normalize", *_WITH_WEIGHTS) and modules.pooling:
            modules = modules._replace(layers=(*modules.layers, (kind, path, _layer_config(files, name, kind))))
        elif kind != "Dropout" and (kind, index) != ("Transformer", 0):
            raise UnsupportedArchitectureError(
                f"{SENTENCE_MODULES_NAME} has the module {kind!r:.80} at place {index}, which isn't supported. After "
                "the Transformer and one Pooling, it may have Dense, LayerNorm, Dropout and Normalize."
            )
    return modules


def read_sentence_config(files: Mapping[str, bytes]) -> SentenceConfig:
    return _parse(files, SENTENCE_CONFIG_NAME, SentenceConfig)


def read_transformer_config(files: Mapping[str, bytes]) -> TransformerConfig:
    name = min((name for name in files if fnmatchcase(name, SENTENCE_TRANSFORMER_CONFIGS)), default="")
    config = _parse(files, name, TransformerConfig)
    others = config.model_extra or {}
    unsupported = [key for key in ("processing_kwargs", "query_expansion") if others.get(key)]
    if "message" in (others.get("modality_config") or ()):
        unsupported.append("a chat template, by its modality_config")
    if unsupported:
        raise UnsupportedArchitectureError(
            f"{name} prepares texts with {unsupported[0]}, which isn't supported. Tokenize them yourself, and call "
            "the model with the tokens."
        )
    return config


def activation_named(path: Any, where: str) -> str:
    """transformers' name for one of torch's activation classes. Nothing is imported."""
    if not str(path).startswith("torch.") or (name := _ACTIVATIONS.get(str(path).rpartition(".")[2])) is None:
        raise UnsupportedArchitectureError(
            f"{where} has the activation {path!r:.80}, which isn't supported. Supported: {', '.join(_ACTIVATIONS)}."
        )
    return name


def _layer_config(files: Mapping[str, bytes], name: str, kind: str) -> dict[str, Any]:
    values = _parse(files, name, dict[str, Any])
    for key in ("module_input_name", "module_output_name"):
        if values.get(key) not in (None, _POOLED):
            raise UnsupportedArchitectureError(f"{name} has {key}={values[key]!r:.80}. Only {_POOLED!r} is supported.")
    if kind == "Dense":
        values["activation_function"] = activation_named(values.get("activation_function", "torch.nn.Tanh"), name)
    return values


def _entries(files: Mapping[str, bytes]) -> list[tuple[str, str]]:
    """Each module's class and folder. Another package's class keeps its whole name, and so is none that we know."""
    entries = _parse(files, SENTENCE_MODULES_NAME, list[_Entry]) if SENTENCE_MODULES_NAME in files else []
    return [
        (entry.type.rpartition(".")[2] if entry.type.startswith("sentence_transformers.") else entry.type, entry.path)
        for entry in entries
    ]


def _parse(files: Mapping[str, bytes], name: str, kind: type[Parsed]) -> Parsed:
    try:
        return TypeAdapter(kind).validate_json(files.get(name, b"{}"))
    except ValidationError as cause:
        problem = cause.errors()[0]
        where = f" at {problem['loc'][0]}" if problem["loc"] else ""
        raise CheckpointError(f"{name} is not valid{where}: {problem['msg']}.") from None
