"""The chart of `benchmark --plot`."""

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._files import check_replaceable, replace_file
from ..errors import InputError

if TYPE_CHECKING:
    from .timing import Timing

_FORMATS = (".png", ".svg", ".pdf")
_CREATOR = "optimum-ext benchmark --plot, which may replace this file"


def check_plot_file(path: Path) -> None:
    """Refuse before the measurements rather than after them."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot writes {', '.join(_FORMATS)}, but the file is named {path.name!r}.")
    check_replaceable(path.expanduser(), "a chart that --plot drew", _is_our_chart)
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib. Install it with `pip install matplotlib`.")


def _is_our_chart(path: Path) -> bool:
    """All three formats keep their metadata as plain text."""
    return _CREATOR.encode() in path.read_bytes()


def plot(timings: Sequence["Timing"], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "Time to first token, ms": [timing.seconds_to_first_token * 1e3 for timing in timings],
        "Time between tokens, ms": [timing.seconds_between_tokens * 1e3 for timing in timings],
        "Decode, tokens/s": [timing.decode_tokens_per_second for timing in timings],
    }
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for index, (name, values) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, title=name, xlabel="batch")
        axes.bar_label(
            axes.bar([str(timing.batch) for timing in timings], values),
            fmt=lambda value: f"{value:,.{0 if value >= 100 else 1}f}",
        )
        axes.margins(y=0.12)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), metadata={"Creator": _CREATOR})
    check_plot_file(path)  # again, since measuring takes a while
    replace_file(path.expanduser(), image.getvalue())
