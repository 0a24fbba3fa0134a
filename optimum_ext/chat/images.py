"""The images in a chat's messages: taking them out, and decoding them within limits. Only this file needs pillow."""

import base64
import binascii
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..errors import InputError

MAX_PIXELS, MAX_TOTAL_PIXELS = 8192 * 8192, 4 * 8192 * 8192  # of an image, and of all of a prompt's
MAX_IMAGES = 256
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # pillow hands some others to other programs
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")


class PromptImage(NamedTuple):
    data: bytes  # its file
    columns: tuple[int, ...]  # for each run of tokens that it becomes, as ImageRun has it


class ImageExpander(Protocol):
    @property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image."""

    def expand(self, files: Sequence[bytes]) -> Iterator[tuple[str, PromptImage]]:
        """For each image, the text that takes the placeholder's place."""


def take_images(messages: Sequence[Any]) -> tuple[list[Any], list[bytes]]:
    """The messages with each image part as templates expect it, which is empty, and the images' files."""
    bare, files = list(messages), []
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list | tuple) and any(map(_is_image, content)):
            files += [_file_of(part) for part in content if _is_image(part)]
            bare[index] = {**message, "content": [{"type": "image"} if _is_image(part) else part for part in content]}
    return bare, files


def has_images(messages: Sequence[Any]) -> bool:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return any(_is_image(part) for content in contents if isinstance(content, list | tuple) for part in content)


def check_sizes(files: Sequence[bytes]) -> None:
    """Refuse too many images or pixels, by the files' headers alone."""
    if len(files) > MAX_IMAGES:
        raise InputError(f"The prompt has {len(files):,} images, and the limit is {MAX_IMAGES}.")
    total = 0
    for data in files:
        with _opened(data) as image:
            total += image.width * image.height
    if total > MAX_TOTAL_PIXELS:
        raise InputError(f"The prompt's images have {total:,} pixels in all, and the limit is {MAX_TOTAL_PIXELS:,}.")


def decode_image(data: bytes) -> Any:
    """An image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    with _opened(data) as image:
        from PIL import Image, ImageOps

        upright: Any = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):
            upright = upright.convert("I").point(lambda level: level / 256)
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")


def read_data_url(url: str) -> bytes:
    if not (head := DATA_URL.match(url)):
        raise InputError("An image must be a data URL, as in data:image/png;base64,iVBOR... No other URL is fetched.")
    try:
        return base64.urlsafe_b64decode(url[head.end() :] + "==")
    except (binascii.Error, ValueError) as cause:
        raise InputError(f"An image's data URL is not valid base64: {cause}.") from cause


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError as cause:
        raise InputError("Images need pillow. Install it with: pip install 'optimum-ext[images]'") from cause
    too_large = f"An image has more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InputError(too_large)
        yield image
    except InputError:
        raise
    except Image.DecompressionBombError as cause:
        raise InputError(too_large) from cause
    except UnidentifiedImageError as cause:
        raise InputError(f"An image is damaged, or in none of the formats {', '.join(_FORMATS)}.") from cause
    except Exception as cause:  # a decoder may raise anything
        raise InputError(f"An image is damaged: {cause}.") from cause


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def _file_of(part: Mapping[str, Any]) -> bytes:
    """A part as OpenAI's API or transformers has it, whose image is a data URL, a path, a file's bytes or pillow's."""
    key, source = next(((key, part[key]) for key in _SOURCE_KEYS if part.get(key) is not None), (None, None))
    source = source.get("url") if isinstance(source, Mapping) else source
    if isinstance(source, bytes):
        return source
    if source is not None and hasattr(source, "getexif"):
        shown = source if source.mode in ("RGB", "L", "I;16") else source.convert("RGBA")
        shown.save(file := BytesIO(), "PNG", compress_level=0, exif=source.getexif())
        return file.getvalue()
    if isinstance(source, str) and (key == "base64" or source[:5].lower() == "data:" or "://" in source[:16]):
        return read_data_url(f"data:;base64,{source}" if key == "base64" and "," not in source else source)
    if not isinstance(source, str | os.PathLike):
        raise InputError("An image part needs its image: a data URL, a path, a file's bytes or one of pillow's.")
    try:
        return Path(source).expanduser().read_bytes()
    except (OSError, ValueError) as cause:
        raise InputError(
            f"The image {os.fspath(source)!r:.200} can't be read: {getattr(cause, 'strerror', cause)}."
        ) from cause
