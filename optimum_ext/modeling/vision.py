"""How each multimodal family's language model takes the features of its vision tower."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from ..configs.tasks import IMAGE_TEXT_TO_TEXT
from ..errors import UnsupportedArchitectureError
from .decoder import Decoder, Vision
from .hyperparameters import Hyperparameters
from .layers.attention import Attention
from .layers.positions import Positions, Rope
from .rope_scaling import rope_section


def with_vision(decoder: Decoder, config: Hyperparameters, text: Hyperparameters) -> Decoder:
    """Have a language model take images. `config` is the whole config.json, and `text` the language model's."""
    if (fit := VISION_FAMILIES.get(str(config.get("model_type")))) is None:
        raise UnsupportedArchitectureError(
            f"This {config.get('model_type')} model can't take images here: {', '.join(VISION_FAMILIES)} can. Use "
            "the task text-generation for its language model."
        )
    return replace(fit(decoder, config, text), task=IMAGE_TEXT_TO_TEXT)


def _vision(config: Hyperparameters, default_token: int) -> Vision:
    return Vision(
        config.with_fallbacks(image_token_id="image_token_index").integer("image_token_id", default_token, 0), 0
    )


def _idefics3(decoder: Decoder, config: Hyperparameters, text: Hyperparameters) -> Decoder:
    return replace(decoder, vision=_vision(config, 128257))


def _gemma3(decoder: Decoder, config: Hyperparameters, text: Hyperparameters) -> Decoder:
    return replace(decoder, vision=replace(_vision(config, 262144), looks_ahead=frozenset(decoder.attentions)))


def _gemma4(decoder: Decoder, config: Hyperparameters, text: Hyperparameters) -> Decoder:
    """Only the sliding layers may look ahead, and the per-layer tables take the padding token for an image's."""
    sliding = frozenset(index for index, attention in decoder.attentions.items() if attention.window)
    looks_ahead = sliding if text.get("use_bidirectional_attention") == "vision" else frozenset()
    vision = replace(_vision(config, 258880), looked_up=text.integer("pad_token_id", 0, 0), looks_ahead=looks_ahead)
    return replace(decoder, vision=vision)


def _qwen(sections: list[int], stacked: list[int]) -> Callable[[Decoder, Hyperparameters, Hyperparameters], Decoder]:
    """`sections` and `stacked` are the family's defaults for mrope_section and deepstack_visual_indexes."""

    def fit(decoder: Decoder, config: Hyperparameters, text: Hyperparameters) -> Decoder:
        rope = Hyperparameters(rope_section(text))
        if len(counts := rope.integers("mrope_section", sections)) != 3:
            rope.reject("mrope_section", "three numbers")
        tower = config.within("vision_config")
        depths = 1 + (len(tower.integers("deepstack_visual_indexes", stacked)) if stacked else 0)
        if depths > len(decoder.blocks):
            tower.reject("deepstack_visual_indexes", f"fewer than the language model's {len(decoder.blocks)} layers")

        @cache
        def on_grid(positions: Positions) -> Rope:
            """Frequencies take turns at the position, the row and the column, until an axis has had its count."""
            assert isinstance(positions, Rope)
            turns = range(positions.size // 2)
            axes = [[index % 3 == axis and index // 3 < counts[axis] for index in turns] for axis in (1, 2)]
            return replace(positions, grid_axes=torch.tensor(axes, dtype=torch.int32, device="cpu"))

        blocks = list(decoder.blocks)
        for index, attention in decoder.attentions.items():
            mixer: Attention = replace(attention, positions=on_grid(attention.positions))
            blocks[index] = replace(blocks[index], layer=replace(blocks[index].layer, mixer=mixer))
        vision = replace(_vision(config, 151655 if stacked else 248056), depths=depths, has_grid=True)
        return replace(decoder, blocks=tuple(blocks), vision=vision)

    return fit


VISION_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _qwen([24, 20, 20], [8, 16, 24])),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen([11, 11, 10], [])),
}
