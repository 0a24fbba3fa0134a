"""The images in a request's prompt, as the engine sees them: runs of tokens whose embeddings come from a tower."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class ImageRun(NamedTuple):
    """Consecutive tokens that stand for an image, or for one tile of it."""

    start: int
    end: int
    digest: bytes  # of the image, since all images have the same tokens
    features: Callable[[], Any]  # gives [depths, tokens, hidden]. The tower runs at the first call, if there is one
    columns: int = 0  # if its tokens have positions on a grid


class ImagePiece(NamedTuple):
    """The part of an ImageRun that lies in one row."""

    start: int
    end: int
    features: Any
    before: int  # the run's tokens that came before it
    columns: int


def overlapping(images: Sequence[ImageRun], start: int, end: int) -> Iterator[ImageRun]:
    return (image for image in images if image.start < end and start < image.end)


def pieces_of(images: Sequence[ImageRun], start: int, end: int) -> list[ImagePiece]:
    pieces = []
    for image in overlapping(images, start, end):
        first, last = max(image.start, start), min(image.end, end)
        features = image.features()[:, first - image.start : last - image.start]
        pieces.append(ImagePiece(first, last, features, first - image.start, image.columns))
    return pieces


def grid_positions(images: Sequence[ImageRun], length: int) -> list[int]:
    """Each of a prompt's positions, and the next. A grid's tokens share one, and then its longer side is skipped."""
    positions, following = list[int](), 0
    for image in images:
        count = image.start - len(positions)
        positions += [*range(following, following + count), *[following + count] * (image.end - image.start)]
        following += count + max(image.columns, (image.end - image.start) // image.columns)
    return [*positions, *range(following, following + length + 1 - len(positions))]
