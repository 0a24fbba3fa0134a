"""Results as a Markdown table or as JSON."""

import json
from dataclasses import is_dataclass
from typing import Any

from benchmarks.formats import OURS
from benchmarks.method import Speeds
from benchmarks.models import Targets
from benchmarks.recording import cpu_name, marked, record
from benchmarks.results import Results, label


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def speeds_row(name: str, speeds: Speeds, kl: str = "") -> str:
    return row(name, *(f"{speed:,.1f}" for speed in speeds), kl)


def target_row(targets: Targets, speeds: dict[str, float]) -> str:
    name = f"target: {' / '.join(map(str, targets.ratios.values()))} times the fastest peer"
    if targets.max_share_of_limit is not None:
        name += f", at most {targets.max_share_of_limit:.0%} of the limit"
    cells = (f"{speeds[workload]:,.1f}" if workload in speeds else "" for workload in Speeds._fields)
    return row(name, *cells, "" if targets.max_kl is None else f"{targets.max_kl}")


def table(results: Results) -> list[str]:
    lines = [row("tokens/s", "prefill", "decode", "batch 16", "KL"), "|---|--:|--:|--:|--:|"]
    for each in filter(None, (*results.measurements, results.earlier)):
        kl = "" if each.kl is None else f"{max(each.kl, 0.0):.5f}"
        lines.append(speeds_row(label(each.engine, each.setting), each.speeds, kl))
    if results.fastest_peer:
        lines.append(speeds_row("fastest peer", results.fastest_peer))
    if results.limits:
        lines.append(speeds_row("limit of this machine", results.limits.speeds))
    if results.target:
        lines.append(target_row(results.targets, results.target))
    if results.ratio:
        lines.append(row(f"{OURS} / fastest peer", *(f"{ratio:.2f}" for ratio in results.ratio), ""))
    if results.earlier and results.ratio_to_earlier:
        ratios = (f"{ratio:.2f}" for ratio in results.ratio_to_earlier)
        lines.append(row(f"{OURS} now / {results.earlier.engine}", *ratios, ""))
    if results.share_of_limit:
        lines.append(row(f"{OURS} / limit", *(f"{share:.0%}" for share in results.share_of_limit), ""))
    if results.met:
        words = {name: "yes" if met else "no" for name, met in results.met.items()}
        lines.append(row("target met", *(words.get(name, "") for name in (*Speeds._fields, "kl"))))
    return lines


def as_markdown(results: Results) -> str:
    notes = [f"- {results.model.id} in {results.weight_format.name}, on {results.threads} cores of {results.cpu}."]
    if limits := results.limits:
        notes.append(
            f"- Memory reads at {limits.bytes_per_second / 1e9:.1f} GB/s, and a decode step reads "
            f"{limits.bytes_a_step / 1e6:,.0f} MB of our weights. The best dot product, {limits.instruction}, "
            f"does {limits.operations_per_second / 1e9:,.0f} G operations/s."
        )
    versions = {each.engine: each.version for each in results.measurements}
    notes += [f"- {engine} {version}." for engine, version in versions.items()]
    return "\n".join([*table(results), "", *notes])


def record_ratios(results: Results, avx2: bool) -> None:
    if results.ratio:
        key = {"model": results.model.name, "weights": results.weight_format.name, "CPU": cpu_name() + ", AVX2" * avx2}
        ratios = results.ratio._asdict().items()
        record(
            "speed",
            key,
            {name.replace("_", " "): marked(f"{ratio:.2f}", results.met.get(name)) for name, ratio in ratios},
        )


def plain(value: Any) -> Any:
    if isinstance(value, Speeds):
        return value._asdict()
    if is_dataclass(value):
        return {name: plain(field) for name, field in vars(value).items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


def as_json(results: Results) -> str:
    names = ("fastest_peer", "targets", "target", "ratio", "ratio_to_earlier", "share_of_limit", "met")
    derived = {name: plain(getattr(results, name)) for name in names}
    return json.dumps({**plain(results), "model": results.model.id, **derived}, indent=2)
