"""Results as the README's chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.formats import OURS
from benchmarks.results import Results

TITLES = ("prefill", "decode", "decode, batch 16")


def plot(results: Results, path: Path) -> None:
    """Each engine at its best setting for each workload."""
    engines = list(dict.fromkeys(each.engine for each in results.measurements))
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    model = f"{results.model.id.rpartition('/')[2]} in {results.weight_format.name}"
    figure.suptitle(f"Tokens/s: {model}, {results.threads} cores of {results.cpu}", size=10, parse_math=False)
    for index, title in enumerate(TITLES):
        axes = figure.add_subplot(1, len(TITLES), index + 1, title=title, xticks=[], frame_on=False)
        speeds = [max(each.speeds[index] for each in results.measurements if each.engine == name) for name in engines]
        bars = axes.barh(engines, speeds, color=["#d9622b" if name == OURS else "#9aa5b1" for name in engines])
        axes.bar_label(bars, fmt=lambda value: f"{value:,.{0 if value >= 100 else 1}f}", padding=3)
        axes.tick_params(left=False, labelleft=index == 0)
        axes.margins(x=0.2)
        axes.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
