"""Static KV scales, from the largest keys and values that a model has on some text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._progress import track
from ..engine.core import EngineCore
from ..errors import StepError
from ..modeling.decoder import Decoder
from ..modeling.layers.attention import Attention
from ..modeling.layers.positions import Rope

_HEADROOM = 1.25  # other text goes a little further, and clipping costs more than a coarser step
_LEAST_SHARE = 2.0**-10  # of its head's largest scale, for a channel that the text leaves silent


def calibrate(core: EngineCore, decoder: Decoder, pieces: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    """Compute the scales from these prompts, under the names that `Attention.declare_kv_scales` gives them."""
    attentions = {index: layer for index, layer in decoder.attentions.items() if layer.kv_source is None}
    peaks = dict.fromkeys(attentions, torch.zeros((), device="cpu"))
    for piece in track(pieces, "Calibrating"):
        for saved in core.compute_kv(piece).values():
            peaks = {at: peak.maximum(_channel_peaks(attentions[at], saved[str(at)])) for at, peak in peaks.items()}
    scales: dict[str, Tensor] = {}
    for (index, attention), peak in zip(attentions.items(), peaks.values(), strict=True):
        if not peak.isfinite().all():
            raise StepError(f"Layer {index} has keys or values that aren't finite on this text. Run verify.")
        steps = peak.maximum(peak.amax(2, keepdim=True) * _LEAST_SHARE).clamp(min=1e-12) * (_HEADROOM / 127)
        names = (part.name for part in attention.declare_kv_scales(index).parts)
        scales |= zip(names, steps.flatten(1), strict=True)
    return scales


def _channel_peaks(attention: Attention, kv: Tensor) -> Tensor:
    """[tensors, KV heads, tokens, head size] -> [tensors, KV heads, head size]

    At some later position, RoPE turns the whole length of a key's pair of channels into either.
    """
    sizes = kv.float().abs()
    if isinstance(rope := attention.positions, Rope):
        sizes[0, ..., : rope.size] = torch.hypot(*sizes[0, ..., : rope.size].chunk(2, -1)).repeat(1, 1, 2)
    return sizes.amax(2)
