"""What each multimodal family's image processor gives, and the text that stands for an image in its prompts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

Processed = Mapping[str, Any]  # what an image processor returns
TokenText = Callable[[str], str]  # the text of the token whose id config.json has under this name


class Tile(NamedTuple):
    """An image or a part of one, which the tower takes alone and which becomes one run of tokens."""

    inputs: dict[str, Tensor]
    columns: int = 0  # of the run's grid, in a family that has one


class ImageFormat(ABC):
    keys: ClassVar[tuple[str, ...]] = ("pixel_values",)  # the tensors that the tower takes
    options: ClassVar[dict[str, Any]] = {}  # for the image processor
    placeholder_key: ClassVar[str] = "image_token_id"  # of the token that the chat template writes for an image

    def __init__(self, config: Any) -> None:
        self._config, self._tower = config, config.vision_config

    def tiles(self, processed: Processed) -> list[Tile]:
        count = len(processed["pixel_values"])
        return [Tile({key: processed[key][index : index + 1] for key in self.keys}) for index in range(count)]

    @abstractmethod
    def text(self, processed: Processed, token: TokenText) -> str:
        """What takes the placeholder's place, for one image."""

    @abstractmethod
    def example(self) -> Processed:
        """The tensors of a small image, for a check. It needs no image processor."""


class Idefics3(ImageFormat):
    keys, options = ("pixel_values", "pixel_attention_mask"), {"return_row_col_info": True}

    def tiles(self, processed: Processed) -> list[Tile]:
        """A batch's rows are padded with tiles of zeros."""
        flat = {key: processed[key].flatten(0, 1) for key in self.keys if processed.get(key) is not None}
        real = (index for index, pixels in enumerate(flat["pixel_values"]) if pixels.any())
        return [Tile({key: tensor[None, index : index + 1] for key, tensor in flat.items()}) for index in real]

    def text(self, processed: Processed, token: TokenText) -> str:
        side = self._tower.image_size // self._tower.patch_size // self._config.scale_factor
        run, mark = token("image_token_id") * side**2, "<fake_token_around_image>"
        rows, columns = (range(1, int(processed[key][0][0]) + 1) for key in ("rows", "cols"))
        lines = ["".join(f"{mark}<row_{row}_col_{column}>{run}" for column in columns) + "\n" for row in rows]
        return "\n".join(filter(None, ("".join(lines), f"{mark}<global-img>{run}{mark}")))

    def example(self) -> Processed:
        return {"pixel_values": _pattern(1, 1, 3, self._tower.image_size, self._tower.image_size)}


class Gemma3(ImageFormat):
    options, placeholder_key = {"do_pan_and_scan": False}, "boi_token_index"

    def text(self, processed: Processed, token: TokenText) -> str:
        run = token("image_token_index") * self._config.mm_tokens_per_image
        return f"\n\n{token('boi_token_index')}{run}{token('eoi_token_index')}\n\n"

    def example(self) -> Processed:
        return {"pixel_values": _pattern(1, 3, self._tower.image_size, self._tower.image_size)}


class Gemma4(ImageFormat):
    keys = ("pixel_values", "image_position_ids")

    def text(self, processed: Processed, token: TokenText) -> str:
        run = token("image_token_id") * int(processed["num_soft_tokens_per_image"][0])
        return f"{token('boi_token_id')}{run}{token('eoi_token_id')}"

    def example(self) -> Processed:
        rows, columns = (torch.arange(count * self._tower.pooling_kernel_size, device="cpu") for count in (2, 3))
        places = torch.cartesian_prod(rows, columns).flip(1)[None]
        return {
            "pixel_values": _pattern(1, places.shape[1], 3 * self._tower.patch_size**2).abs(),
            "image_position_ids": places,
        }


class Qwen(ImageFormat):
    keys = ("pixel_values", "image_grid_thw")

    def tiles(self, processed: Processed) -> list[Tile]:
        grids, merged = processed["image_grid_thw"], self._tower.spatial_merge_size
        each = zip(processed["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True)
        return [
            Tile({"pixel_values": pixels, "image_grid_thw": grid[None]}, int(grid[2]) // merged)
            for pixels, grid in each
        ]

    def text(self, processed: Processed, token: TokenText) -> str:
        return token("image_token_id") * (len(processed["pixel_values"]) // self._tower.spatial_merge_size**2)

    def example(self) -> Processed:
        tower, merged = self._tower, self._tower.spatial_merge_size
        pixels = _pattern(6 * merged**2, tower.in_channels * tower.temporal_patch_size * tower.patch_size**2)
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 2 * merged, 3 * merged]], device="cpu")}


def _pattern(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu").mul(0.37).sin().view(shape)


IMAGE_FORMATS: dict[str, type[ImageFormat]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
}
