"""Making a reference by running the source checkpoint in transformers."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from .._progress import announce
from ..checkpoint.adapter import MergedTensors
from ..checkpoint.names import MODEL_CONFIG_NAME
from ..configs.tasks import FEATURE_EXTRACTION
from ..errors import ValidationError
from ..modeling.decoder import Decoder
from ..modeling.layers.positions import Rope
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from .comparison import hidden_errors, logit_errors, routing_ties
from .quantized import AsQuantized, check_static_scales, quantize_input, quantizing_cache
from .reference import Probe, Reference, Track, TrackKey, track_key
from .transformers_model import IS_TRANSFORMERS_4, NoReferenceError, Pass, TransformersModel


def record_reference(
    checkpoint: Plan, plan: Plan, probe: Probe, dtype: torch.dtype, activations: str | None
) -> Reference:
    """Run the probe on `checkpoint`, exactly and then with the noise of `dtype`, `activations` and `plan`'s KV."""
    decoder, label = checkpoint.decoder, checkpoint.source.label
    if ignored := decoder.reference_adapter.ignores:
        raise NoReferenceError(f"transformers ignores this model's {' and '.join(ignored)}")
    checked, tensors = CheckedTensors(checkpoint), checkpoint.source.open_tensors()
    routers = {
        index: tree_map(
            lambda weight: checked.read(weight.parts[0]), decoder.blocks[index].weights["mlp"]["layer"]["router"]
        )
        for index in decoder.routers
    }
    wanted: dict[TrackKey, dict[int, int]] = {}  # each position, with the length that the pass needs for it
    for case in probe.cases:
        for position in case.positions:
            length = case.length_at(position)
            lengths = wanted.setdefault(track_key(case.sequence, length, decoder.long_beyond), {})
            lengths[position] = max(length, lengths.get(position, 0))

    is_quantized = any(part.scheme for part in plan.decoder.stored())
    unloaded = set(checked.passed_over)
    if decoder.task == FEATURE_EXTRACTION and decoder.readout:  # sentence-transformers' layers
        unloaded |= {weight.parts[0].name for weight in decoder.readout.declared}
    as_quantized = AsQuantized(tensors, checked, plan)
    tracks: dict[TrackKey, Track] = {}
    unquantized: dict[TrackKey, Tensor] = {}
    for is_long in sorted({key[1] for key in wanted}):
        inputs = {
            key: Pass(probe.sequences[key[0]][: max(lengths.values())], sorted(lengths), probe.images.get(key[0]))
            for key, lengths in wanted.items()
            if key[1] == is_long
        }
        longest = max(len(each.tokens) for each in inputs.values())
        values = decoder.reference_adapter.config(checkpoint.source.json(MODEL_CONFIG_NAME), longest)
        states = 4 * longest * decoder.embedding.layer.hidden * len(decoder.modules)
        if is_quantized and decoder.has_logits and checkpoint.source.declaration() is None:
            model = TransformersModel(values, tensors, decoder, states, unloaded)
            unquantized |= {key: model.logits(inputs[key]) for key in inputs}
            del model
            gc.collect()
        model = TransformersModel(values, as_quantized, decoder, states, unloaded)
        _check_rotation(model, decoder)
        announce(f"Running the reference on {longest:,} tokens{'' if model.is_whole else ', a layer at a time'}")
        tracks |= _record(model, decoder, plan, routers, inputs, dtype, activations)
        del model
        gc.collect()  # its hooks hold the model in cycles
    for key, logits in unquantized.items():
        tracks[key].unquantized_logits = logits
    description = f"transformers {transformers.__version__} on {label}"
    if isinstance(tensors, MergedTensors):
        description += ", as merged here"
    if is_quantized:
        description += ", with the same quantized weights"
    return Reference(description, probe, decoder.long_beyond, dtype, tracks)


def _record(
    model: TransformersModel,
    decoder: Decoder,
    plan: Plan,
    router_weights: dict[int, Any],
    inputs: dict[TrackKey, Pass],
    dtype: torch.dtype,
    activations: str | None,
) -> dict[TrackKey, Track]:
    """A track for each input's tokens and positions. The exact passes come first, as narrowing can't be undone."""
    routed: dict[int, Tensor] = {}  # the last pass's router logits, by block
    model.prepare(partial(_watch_router, decoder, routed))
    tracks, exact_routed = {}, {}
    for key, given in inputs.items():
        tokens, positions, _ = given
        hidden: list[Tensor] = []
        logits = _run(model, given, hidden.append)
        quiet = [torch.zeros(len(tokens))] * len(hidden)
        tracks[key] = Track(positions, logits, torch.zeros(len(positions)), hidden, quiet, noisy_logits=logits)
        exact_routed[key] = dict(routed)
    if dtype != torch.float32:
        model.prepare(partial(_narrow_module, decoder, dtype, activations))
    for key, track in tracks.items():
        if dtype != torch.float32:
            track.hidden_noise = []
            track.noisy_logits = _run(
                model, inputs[key], partial(_add_hidden_noise, track), quantizing_cache(plan, model.config)
            )
            track.noise = logit_errors(track.noisy_logits, track.logits)
        for index, logits in exact_routed[key].items():
            noisy = logits if dtype == torch.float32 else routed[index]
            track.ties[index] = routing_ties(decoder.routers[index], router_weights[index], logits, noisy)
    if plan.decoder.calibrated:
        cache = partial(quantizing_cache, plan, model.config, with_static_scales=False)
        without = [logit_errors(model.logits(inputs[key], cache()), track.logits) for key, track in tracks.items()]
        check_static_scales(plan, torch.cat([track.noise for track in tracks.values()]), torch.cat(without))
    return tracks


def _run(model: TransformersModel, given: Pass, see: Callable[[Tensor], None], cache: Any = None) -> Tensor:
    """The logits at the pass's positions. `see` is shown what goes into the first block, and what comes out of each."""

    def before(block: nn.Module, arguments: tuple[Any, ...], options: Any) -> None:
        see((arguments[0] if arguments else options.get("hidden_states", options.get("x")))[0].clone())

    def after(block: nn.Module, arguments: Any, output: Any) -> None:
        see((output[0] if isinstance(output, tuple) else output)[0].clone())

    with ExitStack() as hooks:
        hooks.enter_context(model.blocks[0].register_forward_pre_hook(before, with_kwargs=True))
        for block in model.blocks:
            hooks.enter_context(block.register_forward_hook(after))
        logits = model.logits(given, cache)
    if not logits.isfinite().all():
        raise ValidationError("The checkpoint gives logits that aren't finite in transformers too. Check its weights.")
    return logits


def _add_hidden_noise(track: Track, hidden: Tensor) -> None:
    track.hidden_noise.append(hidden_errors(hidden, track.hidden[len(track.hidden_noise)]))


def _is_router(decoder: Decoder, module: nn.Module, block: int | None) -> bool:
    """Whether a module's weight has the shape of its block's router. A projection of that shape runs before it."""
    if block is None or (router := decoder.routers.get(block)) is None:
        return False
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.shape == (router.experts, decoder.embedding.layer.hidden)


def _watch_router(decoder: Decoder, routed: dict[int, Tensor], module: nn.Module, block: int | None) -> None:
    if block is not None and _is_router(decoder, module, block):
        module.register_forward_pre_hook(lambda gate, x: routed.update({block: x[0].flatten(0, -2) @ gate.weight.T}))


def _narrow_module(
    decoder: Decoder, dtype: torch.dtype, activations: str | None, module: nn.Module, block: int | None
) -> None:
    """Give a module's weights and output the precision of `dtype`, and its input that of `activations`.

    A router is float32 in every dtype.
    """

    def narrowed(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        narrow = x.to(dtype).float()
        return narrow if dtype == torch.bfloat16 else torch.where(narrow.isinf(), x, narrow)

    weights = [weight for name, weight in module.named_parameters(recurse=False) if "correction" not in name]
    if weights and not _is_router(decoder, module, block):
        for weight in weights:
            weight.data = narrowed(weight.data)
        if activations and any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
            module.register_forward_pre_hook(partial(quantize_input, activations))
        module.register_forward_hook(lambda _, __, output: narrowed(output))


def _check_rotation(model: TransformersModel, decoder: Decoder) -> None:
    """Raise if transformers is known to rotate differently from what we read in config.json.

    Most of its families rotate whole heads whatever that says, and version 4 reads some options from other places.
    """
    theirs = [buffer for name, buffer in model.model.named_buffers() if name.endswith("inv_freq")]
    turned = [2 * len(frequencies) for frequencies in theirs]
    for attention in decoder.attentions.values():
        if not isinstance(rope := attention.positions, Rope):
            continue
        if rope.size < attention.head_size and attention.head_size in turned:
            raise NoReferenceError("transformers ignores this model's partial_rotary_factor")
        if IS_TRANSFORMERS_4 and rope.size in turned:
            alike = (buffer for buffer in theirs if 2 * len(buffer) == rope.size)
            if not any(torch.allclose(buffer, rope.frequencies[0], rtol=1e-4, atol=0) for buffer in alike):
                raise NoReferenceError("transformers 4 reads this model's RoPE options differently from version 5")
