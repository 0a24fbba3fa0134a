"""From a prompt's images, as files or as a processor's tensors, to the engine's runs of image tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from hashlib import blake2b
from itertools import groupby

import torch
from torch import Tensor

from ..chat.images import PromptImage, decode_image
from ..engine.admission import TOO_LONG
from ..engine.images import ImageRun
from ..errors import InputError
from .assets import ModelAssets
from .image_formats import IMAGE_FORMATS, ImageFormat, Processed, Tile
from .tower import Tower


class ImageProcessor:
    """The checkpoint's image processor, as chats use it. It needs no weights, so the server's front has one too."""

    def __init__(self, assets: ModelAssets, longest_prompt: int) -> None:
        self._assets, self._longest = assets, longest_prompt

    @cached_property
    def format(self) -> ImageFormat:
        return IMAGE_FORMATS[self._assets.config.model_type](self._assets.config)

    @property
    def placeholder(self) -> str:
        return self._token_text(self.format.placeholder_key)

    def expand(self, files: Sequence[bytes]) -> Iterator[tuple[str, PromptImage]]:
        """The text that stands for each image. Pixels aren't kept: they may be thousands of times a file's size."""
        tokens, token = 0, self._token_text("image_token_id")
        for count, data in enumerate(files, 1):
            text = self.format.text(processed := self.process(data), self._token_text)
            if (tokens := tokens + text.count(token)) > self._longest:
                raise InputError(
                    f"{TOO_LONG}: its first {count} images take {tokens:,} tokens, but only {self._longest:,} fit."
                )
            yield text, PromptImage(data, tuple(tile.columns for tile in self.format.tiles(processed)))

    def process(self, data: bytes) -> Processed:
        image, processor = decode_image(data), self._assets.image_processor
        try:
            return processor(
                images=[image], return_tensors="pt", input_data_format="channels_last", **self.format.options
            )
        except (ValueError, ZeroDivisionError) as cause:
            raise InputError(
                f"The model can't take an image of {image.width} by {image.height} pixels: {cause}"
            ) from cause

    def _token_text(self, key: str) -> str:
        return self._assets.tokenizer.convert_ids_to_tokens(getattr(self._assets.config, key))


class ImageEncoder:
    """Pairs a prompt's runs of image tokens with the tiles that they stand for."""

    def __init__(self, processor: ImageProcessor, tower: Tower, token: int) -> None:
        self.processor, self.tower, self._token = processor, tower, token

    def of_files(self, tokens: Sequence[int], images: Sequence[PromptImage]) -> list[ImageRun]:
        sources = []
        for data, columns in images:
            tiles = cache(lambda data=data: self.processor.format.tiles(self.processor.process(data)))
            digest = blake2b(data, digest_size=20, person=b"file").digest()
            sources += [(digest, partial(_item, tiles, index), count) for index, count in enumerate(columns)]
        return self._runs([tokens], sources)[0]

    def of_tensors(self, prompts: Sequence[Sequence[int]], processed: Processed) -> list[list[ImageRun]]:
        """Each prompt's runs, from what the processor gave for the whole batch."""
        try:
            tiles = self.processor.format.tiles(processed) if processed else []
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as cause:
            keys = " and ".join(self.processor.format.keys)
            raise InputError(f"This model takes images as {keys}, as its processor gives them: {cause!r}.") from cause
        return self._runs(
            prompts, [(_digest(tile), partial(_item, lambda: tiles, at), tile.columns) for at, tile in enumerate(tiles)]
        )

    def _runs(
        self, prompts: Sequence[Sequence[int]], sources: Sequence[tuple[bytes, Callable[[], Tile], int]]
    ) -> list[list[ImageRun]]:
        spans = [self._spans(prompt) for prompt in prompts]
        if (count := sum(map(len, spans))) != len(sources):
            raise InputError(
                f"The prompt has {count} runs of image tokens, but its images have {len(sources)} tiles. Give the "
                "processor the text and the images together, with a placeholder for each image."
            )
        remaining = iter(sources)
        return [
            [
                ImageRun(start, end, digest, cache(partial(self._features, tile, end - start)), columns)
                for (start, end), (digest, tile, columns) in zip(of_prompt, remaining, strict=False)
            ]
            for of_prompt in spans
        ]

    def _spans(self, prompt: Sequence[int]) -> list[tuple[int, int]]:
        spans, start = [], 0
        for is_image, run in groupby(prompt, self._token.__eq__):
            end = start + len(list(run))
            spans += [(start, end)] * is_image
            start = end
        return spans

    def _features(self, tile: Callable[[], Tile], tokens: int) -> Tensor:
        features = self.tower(tile().inputs)
        if features.shape[1] != tokens:
            raise InputError(f"An image has {tokens} tokens in the prompt, but the tower gives {features.shape[1]}.")
        return features


def _item(tiles: Callable[[], list[Tile]], index: int) -> Tile:
    return tiles()[index]


def _digest(tile: Tile) -> bytes:
    state = blake2b(
        repr([(name, each.shape, each.dtype) for name, each in tile.inputs.items()]).encode(), digest_size=20
    )
    for tensor in tile.inputs.values():
        state.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return state.digest()
