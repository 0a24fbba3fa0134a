"""Which of a model's weights are quantized and how, and the form of its KV."""

import math
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from ..artifact.source import Source
from ..configs.neuron_config import NeuronConfig
from ..configs.resolved import ResolvedConfig
from ..configs.validated import require
from ..errors import IncompatibleConfigError
from ..modeling.decoder import AnyModule, Decoder, Module
from ..modeling.layers.attention import Attention
from ..modeling.layers.bidirectional import BidirectionalAttention
from ..modeling.layers.block import Block
from ..modeling.layout import best_layout
from ..modeling.weights import StoredTensor, Weight
from ..quantization.scheme import Scheme

QUANTIZATION_SETTINGS = ("quantization", "expert_quantization", "quantization_group_size")

_EXPERTS_GROUP = 32  # they are nearly all of their model, so no 8-bit matrices make up for coarser groups

Schemes = Mapping[str, Scheme]  # by the name of a stored tensor


class QuantizationFacts(NamedTuple):
    """How a source's matrices are stored, apart from the embedding and the head."""

    kinds: Mapping[str, str | None]  # the most common format under each setting that the model has matrices for
    groups: Sequence[tuple[int, int]]  # the group sizes, each with the width of a matrix that has it
    original: Mapping[str, str | None] | None = None  # the options that read the unquantized checkpoint, if known


class StoredSchemes(NamedTuple):
    """What a source holds quantized. All but `label` is empty for one that holds floats."""

    label: str
    schemes: Schemes  # of the matrices that are used as they are stored
    dequantized: Mapping[StoredTensor, str]  # the matrices that can't be, each with the reason
    facts: QuantizationFacts | None


def apply_precision(decoder: Decoder, config: ResolvedConfig, stored: StoredSchemes) -> Decoder:
    """Give a decoder's weights the stored schemes or else the config's, and its KV the config's dtype."""
    if schemes := stored.schemes or _requested_schemes(decoder, config):
        decoder = with_schemes(decoder, schemes)
    if floats := {part: reason for part, reason in stored.dequantized.items() if part.name not in schemes}:
        _warn_of_dequantizing(stored, config, floats)
    if decoder.is_bidirectional:
        decoder = replace(decoder, blocks=tuple(_with_products_in(config.torch_dtype, each) for each in decoder.blocks))
    if config.kv_cache_dtype:
        is_static = config.kv_scale_dir is not None
        blocks = (_with_int8_kv(module, index, is_static) for index, module in enumerate(decoder.blocks))
        decoder = replace(decoder, blocks=tuple(blocks))
    return decoder


def _quantizable(decoder: Decoder) -> dict[StoredTensor, str]:
    """The matrices that may be quantized, each with its setting. Routers and a table of positions are too small."""
    return {
        part: "expert_quantization" if weight.stacked else "quantization"
        for module in decoder.modules
        for weight in module.declared
        for part in weight.parts
        if weight.is_matrix and not (part.float32 or part.stays_float) and "positions" not in part.axes
    }


def _sensitive(decoder: Decoder) -> set[StoredTensor]:
    """The matrices in which an error costs most for its bytes: each layer's q, k and v, and the last dense MLP."""
    projections = (decoder.blocks[index].weights["mixer"]["layer"]["qkv"]["weight"] for index in decoder.attentions)
    last_mlp = (weight for weight in decoder.blocks[-1].declared if "mlp" in weight.parts[0].axes)
    return {part for weight in (*projections, *last_mlp) if not weight.stacked for part in weight.parts}


def _requested_schemes(decoder: Decoder, config: ResolvedConfig) -> Schemes:
    """Under int4 the vocabulary's matrices are int8, and unless a group size is given so are the sensitive ones."""
    schemes, sensitive = {}, set() if config.quantization_group_size else _sensitive(decoder)
    for part, setting in _quantizable(decoder).items():
        kind, group = getattr(config, setting), config.quantization_group_size
        if kind in ("int4", "mxfp4") and ("vocab" in part.axes or part in sensitive):
            kind, group = "int8", None
        elif kind == "int4" and setting == "expert_quantization":
            group = group or _EXPERTS_GROUP
        if kind:
            schemes[part.name] = Scheme.ours(kind, group, part.shape[-1])
    return schemes


def check_calibration(source: Source, config: ResolvedConfig, stored: StoredSchemes, has_other_hosts: bool) -> None:
    """Refuse a calibration_file that can't be used."""
    require(
        not stored.schemes,
        f"calibration_file is for quantizing, but {source.label} is already quantized. Leave it out, or name the "
        "unquantized checkpoint.",
    )
    require(
        "int4" in (config.quantization, config.expert_quantization),
        f"calibration_file is for 4-bit weights, but quantization={config.quantization!r}. Use quantization='int4'.",
    )
    require(
        not (source.encryption or source.options.encrypts),
        "calibration_file leaves the weights unencrypted in a temporary folder while it works. Export without "
        "encryption to a safe place, and then export that artifact with it.",
    )
    require(
        not has_other_hosts,
        "calibration_file doesn't work under torchrun. Export without torchrun: the artifact serves any degrees.",
    )


def read_stored_schemes(source: Source, decoder: Decoder, reads_weights: bool) -> StoredSchemes:
    """Without `reads_weights`, a published checkpoint's schemes are inferred from its config.json."""
    if source.manifest and source.holds_weights:
        schemes = {name: entry.scheme for entry in source.manifest.quantized for name in entry.tensors}
        dequantized: dict[StoredTensor, str] = {}
    else:
        schemes, dequantized = _published_schemes(source, decoder, reads_weights)
    return StoredSchemes(source.label, schemes, dequantized, _facts(source, decoder, schemes) if schemes else None)


def _published_schemes(
    source: Source, decoder: Decoder, reads_weights: bool
) -> tuple[dict[str, Scheme], dict[StoredTensor, str]]:
    if (declaration := source.declaration()) is None:
        return {}, {}
    files = source.open_tensors() if reads_weights else None
    origins = best_layout(decoder.layouts, decoder.stored(), files.headers if files else {})
    schemes, dequantized = {}, {}
    for part in _quantizable(decoder):
        name, scheme = origins[part].names[0], None
        if files:
            scheme = files.schemes.get(name)
            if name in files.dequantized:
                dequantized[part] = files.dequantized[name]
            elif scheme and origins[part].by_columns:
                dequantized[part], scheme = "scales that several layers' tables share", None
        elif source.provenance.base_model is None:  # only an adapter's tensors tell which matrices it leaves alone
            scheme = declaration.expected_scheme(name, part.shape[-1])
        if scheme:
            schemes[part.name] = scheme
    for part in _mismatched(decoder, schemes):
        if schemes.pop(part.name, None):
            dequantized[part] = "different formats among matrices that are multiplied together"
    return schemes, dequantized


def _mismatched(decoder: Decoder, schemes: Schemes) -> list[StoredTensor]:
    """The matrices that one op multiplies together, such as a layer's q, k and v, but whose formats differ."""

    def formats(*weights: Weight) -> set[Scheme | None]:
        return {schemes.get(part.name) for weight in weights for part in weight.parts}

    def mismatched_weights(module: AnyModule) -> Iterator[Weight]:
        yield from (weight for weight in module.declared if len(formats(weight)) > 1)
        if experts := [weight for weight in module.declared if weight.stacked and weight.is_matrix]:
            *first, down = experts
            if len(formats(*first)) > 1 or len(formats(down)) > 1 or None in formats(*experts):
                yield from experts

    return [part for module in decoder.modules for weight in mismatched_weights(module) for part in weight.parts]


def _warn_of_dequantizing(stored: StoredSchemes, config: ResolvedConfig, reasons: Mapping[StoredTensor, str]) -> None:
    size = sum(math.prod(part.shape) for part in reasons) * config.torch_dtype.itemsize
    advice = "" if stored.schemes else " quantization='int8' makes them smaller, by quantizing them a second time."
    warnings.warn(
        f"{len(reasons):,} matrices of {stored.label} are dequantized, because of "
        f"{' and '.join(dict.fromkeys(reasons.values()))}. They take {size / 1e6:,.1f} MB, at "
        f"{8 * config.torch_dtype.itemsize} bits a weight, and run as an unquantized model's do.{advice}",
        stacklevel=2,
    )


def _facts(source: Source, decoder: Decoder, schemes: Schemes) -> QuantizationFacts:
    kinds, groups, sensitive = dict[str, str | None](), [], _sensitive(decoder)
    for setting in dict.fromkeys((settings := _quantizable(decoder)).values()):
        parts = [part for part in settings if settings[part] == setting and "vocab" not in part.axes]
        quantized = [part for part in parts if part.name in schemes]
        usual = [part for part in quantized if part not in sensitive] or quantized
        kinds[setting] = Counter(schemes[part.name].kind for part in usual).most_common(1)[0][0] if usual else None
        groups += [(schemes[part.name].group, part.shape[-1]) for part in quantized]
    original = source.provenance.model_dump(include={"subfolder", "weight_file", "base_model"})
    return QuantizationFacts(kinds, list(dict.fromkeys(groups)), None if source.declaration() else original)


def stored_quantization_settings(config: NeuronConfig, stored: QuantizationFacts, label: str) -> dict[str, Any]:
    """The settings that describe weights that are already quantized. A given one that disagrees is refused."""
    actual: dict[str, Any] = dict(stored.kinds)
    if "expert_quantization" not in actual and "expert_quantization" not in config.model_fields_set:
        actual["expert_quantization"] = actual["quantization"]
    if size := config.quantization_group_size:
        other_sizes = (group for group, width in stored.groups if group != min(size, width))
        actual["quantization_group_size"] = next(other_sizes, size)
    for name in QUANTIZATION_SETTINGS:
        if name in actual and name in config.model_fields_set and getattr(config, name) != actual[name]:
            raise IncompatibleConfigError(
                f"{name}={getattr(config, name)!r}, but {label} is already quantized, with {name}={actual[name]!r}, "
                f"and its weights are never quantized twice. Leave it out, or run: {_export_command(config, stored)}"
            )
    return actual


def _export_command(config: NeuronConfig, stored: QuantizationFacts) -> str:
    """The command that exports the original checkpoint with the config's formats."""
    model, flags = "UNQUANTIZED_CHECKPOINT", {}
    if config.checkpoint_id and stored.original is not None:
        model, flags = config.checkpoint_id, {**stored.original, "revision": config.checkpoint_revision}
    for name in QUANTIZATION_SETTINGS:
        if getattr(config, name) != (config.quantization if name == "expert_quantization" else None):
            flags[name] = str(getattr(config, name)).lower()
    words = [word for name, value in flags.items() if value for word in (f"--{name}", value)]
    return shlex.join(["optimum-cli", "export", "neuron", "-m", model, *words, "OUTPUT"])


def with_schemes(decoder: Decoder, schemes: Schemes) -> Decoder:
    def of_weight(weight: Weight) -> Weight:
        return replace(weight, parts=tuple(replace(part, scheme=schemes.get(part.name)) for part in weight.parts))

    def of_module(module: Module[Any]) -> Module[Any]:
        return replace(module, weights=tree_map(of_weight, module.weights))

    blocks = tuple(map(of_module, decoder.blocks))
    return replace(decoder, embedding=of_module(decoder.embedding), blocks=blocks, head=of_module(decoder.head))


def _with_products_in(dtype: torch.dtype, module: Module[Block]) -> Module[Block]:
    assert isinstance(module.layer.mixer, BidirectionalAttention)
    return replace(module, layer=replace(module.layer, mixer=replace(module.layer.mixer, dtype=dtype)))


def _with_int8_kv(module: Module[Block], index: int, is_static: bool) -> Module[Block]:
    if not isinstance(module.layer.mixer, Attention):  # a recurrent state stays float32
        return module
    attention, weights = replace(module.layer.mixer, kv_dtype=torch.int8), module.weights
    if is_static:
        layer = weights["mixer"]["layer"] | {"kv_scales": attention.declare_kv_scales(index)}
        weights = weights | {"mixer": weights["mixer"] | {"layer": layer}}
    return Module(module.name, replace(module.layer, mixer=attention), weights)
