"""Which of a model's weights are quantized and how, and the form of its KV."""

import math
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ..artifact.source import Source
from ..checkpoint.adapter import MergedTensors
from ..checkpoint.published import PublishedTensors
from ..configs.neuron_config import NeuronConfig
from ..errors import IncompatibleConfigError
from ..modeling.decoder import AnyStage, Decoder, Stage
from ..modeling.layers.block import Block
from ..modeling.layout import best_layout
from ..modeling.weights import StoredTensor, Weight
from ..quantization.scheme import Scheme

SETTINGS = ("quantization", "expert_quantization", "quantization_group_size")

Schemes = Mapping[str, Scheme]  # by the name of a stored tensor


def apply_precision(source: Source, decoder: Decoder, config: NeuronConfig, reads_weights: bool) -> Decoder:
    """For a source that is quantized already, the config's unset settings are filled in to say how."""
    parts = _quantizable(decoder)
    held, dequantized = _held(source, decoder, parts, reads_weights)
    if held:
        _follow(source, config, parts, held)
    if schemes := held or _asked(config, parts):
        decoder = _with_schemes(decoder, schemes)
    if floats := {part: reason for part, reason in dequantized.items() if part.name not in schemes}:
        _warn_of_dequantizing(source, config, floats, can_quantize=not held)
    if config.kv_cache_dtype:
        blocks = (
            _with_int8_kv(stage, index, config.kv_scale_dir is not None) for index, stage in enumerate(decoder.blocks)
        )
        decoder = replace(decoder, blocks=tuple(blocks))
    return decoder


def _quantizable(decoder: Decoder) -> dict[StoredTensor, str]:
    """Each with the setting that decides. Routers and a table of positions are small, and stay as they are."""
    return {
        part: SETTINGS[weight.stacked]
        for stage in decoder.stages
        for weight in stage.declared
        for part in weight.parts
        if weight.is_matrix and not part.float32 and "positions" not in part.axes
    }


def _asked(config: NeuronConfig, parts: Mapping[StoredTensor, str]) -> Schemes:
    schemes = {}
    for part, setting in parts.items():
        kind, group = getattr(config, setting), config.quantization_group_size
        if kind == "int4" and "vocab" in part.axes:  # the head's errors go straight into the logits
            kind, group = "int8", None
        if kind:
            schemes[part.name] = Scheme.ours(kind, group, part.shape[-1])
    return schemes


def _held(
    source: Source, decoder: Decoder, parts: Mapping[StoredTensor, str], reads_weights: bool
) -> tuple[Schemes, dict[StoredTensor, str]]:
    """The schemes of the matrices that stay in the source's codes, and the reason for each that can't."""
    if source.manifest and source.holds_weights:
        return {name: entry.scheme for entry in source.manifest.quantized for name in entry.tensors}, {}
    if (declaration := source.declaration()) is None:
        return {}, {}
    files = source.open_tensors() if reads_weights else None
    origins = best_layout(decoder.layouts, decoder.stored(), files.headers if files else ())
    held, dequantized = {}, {}
    for part in parts:
        name, scheme = origins[part].names[0], None
        if isinstance(files, PublishedTensors | MergedTensors):
            scheme = files.schemes.get(name)
            if name in files.dequantized:
                dequantized[part] = files.dequantized[name]
        elif source.provenance.base_model is None:  # only an adapter's tensors tell which matrices it leaves alone
            scheme = declaration.guess(name, part.shape[-1])
        if scheme:
            held[part.name] = scheme
    for part in _mismatched(decoder, held):
        if held.pop(part.name, None):
            dequantized[part] = "different formats among matrices that are multiplied together"
    return held, dequantized


def _mismatched(decoder: Decoder, schemes: Schemes) -> list[StoredTensor]:
    """The matrices that one op multiplies together, such as a layer's q, k and v, but whose formats differ."""

    def formats(*weights: Weight) -> set[Scheme | None]:
        return {schemes.get(part.name) for weight in weights for part in weight.parts}

    def mismatched_weights(stage: AnyStage) -> Iterator[Weight]:
        yield from (weight for weight in stage.declared if len(formats(weight)) > 1)
        if experts := [weight for weight in stage.declared if weight.stacked]:
            gate, up, down = experts
            if len(formats(gate, up)) > 1 or len(formats(down)) > 1 or None in formats(*experts):
                yield from experts

    return [part for stage in decoder.stages for weight in mismatched_weights(stage) for part in weight.parts]


def _warn_of_dequantizing(
    source: Source, config: NeuronConfig, reasons: Mapping[StoredTensor, str], can_quantize: bool
) -> None:
    size = sum(math.prod(part.shape) for part in reasons) * config.torch_dtype.itemsize
    advice = " quantization='int8' makes them smaller, by quantizing them a second time." if can_quantize else ""
    warnings.warn(
        f"{len(reasons):,} matrices of {source.label} are dequantized, because of "
        f"{' and '.join(dict.fromkeys(reasons.values()))}. They take {size / 1e6:,.1f} MB, at "
        f"{8 * config.torch_dtype.itemsize} bits a weight, and run as an unquantized model's do.{advice}",
        stacklevel=2,
    )


def _follow(source: Source, config: NeuronConfig, parts: Mapping[StoredTensor, str], held: Schemes) -> None:
    inner = {part: held.get(part.name) for part in parts if "vocab" not in part.axes}
    actual: dict[str, Any] = {}
    for setting in SETTINGS[:2]:
        kinds = Counter(scheme and scheme.kind for part, scheme in inner.items() if parts[part] == setting)
        if setting in parts.values():
            actual[setting] = next((kind for kind, _ in kinds.most_common() if kind), None)
        else:
            actual[setting] = getattr(config, setting) if setting in config.model_fields_set else actual[SETTINGS[0]]
    changed = [name for name in actual if name in config.model_fields_set and getattr(config, name) != actual[name]]
    if group := config.quantization_group_size:
        others = [own.group for part, own in inner.items() if own and own.group != min(group, part.shape[-1])]
        actual[SETTINGS[2]], changed = next(iter(others), group), changed + [SETTINGS[2]] * bool(others)
    if changed:
        name = changed[0]
        raise IncompatibleConfigError(
            f"{name}={getattr(config, name)!r}, but {source.label} is already quantized, with {name}={actual[name]!r}, "
            f"and its weights are never rounded twice. Leave it out, or run: {_export_command(source, config)}"
        )
    config.__dict__.update(actual)


def _export_command(source: Source, config: NeuronConfig) -> str:
    is_known = config.checkpoint_id and source.declaration() is None
    words = [
        "optimum-cli",
        "export",
        "neuron",
        "-m",
        str(config.checkpoint_id) if is_known else "UNQUANTIZED_CHECKPOINT",
    ]
    if is_known:
        options = source.provenance.model_dump(include={"subfolder", "weight_file", "base_model"})
        for name, value in (options | {"revision": config.checkpoint_revision}).items():
            words += [f"--{name}", value] if value else []
    for name in SETTINGS:
        value = getattr(config, name)
        if value != (config.quantization if name == SETTINGS[1] else None):
            words += [f"--{name}", str(value).lower()]
    return shlex.join([*words, "OUTPUT"])


def _with_schemes(decoder: Decoder, schemes: Schemes) -> Decoder:
    def of_weight(weight: Weight) -> Weight:
        return replace(weight, parts=tuple(replace(part, scheme=schemes.get(part.name)) for part in weight.parts))

    def of_stage(stage: Stage[Any]) -> Stage[Any]:
        return replace(stage, weights=tree_map(of_weight, stage.weights))

    blocks = tuple(map(of_stage, decoder.blocks))
    return replace(decoder, embedding=of_stage(decoder.embedding), blocks=blocks, head=of_stage(decoder.head))


def _with_int8_kv(stage: Stage[Block], index: int, is_static: bool) -> Stage[Block]:
    attention, weights = replace(stage.layer.attention, kv_dtype=torch.int8), stage.weights
    if is_static:
        layer = weights["attention"]["layer"] | {"kv_scales": attention.declare_kv_scales(index)}
        weights = weights | {"attention": weights["attention"] | {"layer": layer}}
    return Stage(stage.name, replace(stage.layer, attention=attention), weights)
