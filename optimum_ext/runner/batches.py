"""From the engine's rows to the flat arrays of one pass."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..backends.buckets import Shape
from ..engine.executor import Limits, Row, Want
from ..modeling.decoder import Vision


class RowLayout(NamedTuple):
    """A pass's rows as arrays of int32, and where each row lies in them."""

    arrays: dict[str, "array[Any]"]  # named as in StepInputs, with a page group's index after "slots" and "page_table"
    sizes: dict[str, int]
    token_ranges: list[range]  # each row's tokens among the pass's
    logit_ranges: list[range]  # each row's logits among those that are computed


def lay_out_rows(rows: Sequence[Row], shape: Shape | None, limits: Limits) -> RowLayout:
    """Put the rows end to end, or with a shape at its stride. Padding is token 0, and is written to page 0."""
    # Plain lists: after a pass over the weights the CPU's caches are cold, and each call into a library is slow.
    row_count, stride, reach = shape or (len(rows), 0, max(row.end for row in rows))
    page_size, long_beyond = limits.page_size, limits.reencode_beyond  # LongRoPE's threshold, between its two regimes
    tokens, positions, regimes, wanted = list[int](), list[int](), list[int](), list[int]()
    token_ranges, logit_ranges = [], []
    for row in rows:
        first, size = len(tokens), len(row.tokens)
        padding = [0] * (stride - size)
        tokens += [*row.tokens, *padding]
        positions += [*(row.positions or range(row.start, row.start + size)), *padding]
        regimes += [int(long_beyond is not None and row.total > long_beyond)] * size + padding
        logits = 0 if row.want is Want.NOTHING else size if row.want is Want.ALL_LOGITS else 1 + row.drafts
        token_ranges.append(range(first, first + size))
        logit_ranges.append(range(len(wanted), len(wanted) + logits))
        wanted += [first] if row.want is Want.FIRST_LOGITS else range(first + size - logits, first + size)

    count, width = row_count * stride or len(tokens), -(-reach // page_size)
    if shape is None:
        offsets, least_wanted = [span.start for span in token_ranges], 1
    else:
        wants_many = any(row.drafts or row.want is Want.ALL_LOGITS for row in rows)
        offsets, least_wanted = list(range(0, count, stride)), count if wants_many else row_count
    arrays = {
        "tokens": padded(tokens, count),
        "positions": padded(positions, count),
        "regimes": padded(regimes, count),
        "every_token": array("i", range(count)),
        "logit_index": padded(wanted, least_wanted),
        "offset": array("i", offsets),
        "length": padded([len(row.tokens) for row in rows], row_count),
        "start": padded([row.start for row in rows], row_count),
    }
    if not limits.generates:
        arrays["token_types"] = types = padded([], count)
        for row, span in zip(rows, token_ranges, strict=True):
            types[span.start : span.start + len(row.token_types)] = array("i", row.token_types)
    for group in range(len(limits.windows)):
        slots, table = list[int](), list[int]()
        for row in rows:
            pages, span = row.pages[group][:width], range(row.start, row.end)
            slots += [pages[position // page_size] * page_size + position % page_size for position in span]
            slots += [0] * (stride - len(span))
            table += [*pages, *[0] * (width - len(pages))]
        arrays[f"slots.{group}"], arrays[f"page_table.{group}"] = padded(slots, count), padded(table, row_count * width)
    sizes = {"tokens": count, "rows": row_count, "table_width": width, "wanted": len(arrays["logit_index"])}
    if limits.adapters:
        arrays["adapters"] = padded([row.adapter for row in rows for _ in range(stride or len(row.tokens))], count)
    if limits.states:
        sizes["saves"] = max(min(stride, limits.most_saves), *(len(row.saves) for row in rows))
        arrays |= _state_arrays(rows, row_count, sizes["saves"])
    return RowLayout(arrays, sizes, token_ranges, logit_ranges)


def add_images(layout: RowLayout, rows: Sequence[Row], vision: Vision, hidden: int) -> None:
    """Add what a pass with images reads, and put the id that the tables are to look up in the image tokens' place."""
    count, arrays = layout.sizes["tokens"], layout.arrays
    arrays |= {"is_image": padded([], count), "ahead": padded([], count), "grid": padded([], 2 * count)}
    names = [f"image_features.{depth}" for depth in range(vision.depths)]
    arrays |= {name: array("f", bytes(4 * count * hidden)) for name in names}
    for row, span in zip(rows, layout.token_ranges, strict=True):
        for image in row.images:
            inside = range(max(image.start, row.start) - image.start, min(image.end, row.end) - image.start)
            first = span.start + image.start - row.start
            for index in inside:
                at = first + index
                arrays["tokens"][at], arrays["is_image"][at], arrays["ahead"][at] = (
                    vision.looked_up,
                    1,
                    inside[-1] - index,
                )
                if image.columns:
                    arrays["grid"][2 * at], arrays["grid"][2 * at + 1] = divmod(image.before + index, image.columns)
            for name, features in zip(names, image.features if inside else (), strict=False):
                every = torch.frombuffer(arrays[name], dtype=torch.float32).view(count, hidden)
                every[first + inside.start : first + inside.stop] = features[inside.start : inside.stop]


def add_features(layout: RowLayout, rows: Sequence[Row], width: int) -> None:
    """Add what a draft head reads beside its tokens."""
    count = layout.sizes["tokens"]
    features, is_draft = array("f", bytes(4 * count * width)), padded([], count)
    every = torch.frombuffer(features, dtype=torch.float32).view(count, width)
    for row, span in zip(rows, layout.token_ranges, strict=True):
        every[span.start : span.stop, : row.features.shape[1]] = row.features
        is_draft[span.start] = row.is_draft  # such a row has one token
    layout.arrays.update(features=features, is_draft=is_draft)


def _state_arrays(rows: Sequence[Row], row_count: int, saves: int) -> dict[str, "array[Any]"]:
    """A row with fewer saves than there is room for repeats its last, into the scratch slot."""
    after, to = list[int](), list[int]()
    for row in rows:
        for position, slot in (*row.saves, *[(row.end, 0)] * (saves - len(row.saves))):
            after.append(position - row.start)
            to.append(slot)
    source = padded([row.state for row in rows], row_count)
    return {"source": source, "save_after": padded(after, row_count * saves), "save_to": padded(to, row_count * saves)}


def padded(values: list[int], size: int) -> "array[int]":
    """The values as int32, followed by zeros up to at least this size."""
    return array("i", values + [0] * (size - len(values)) if len(values) < size else values)
