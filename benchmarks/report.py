"""Results as a Markdown table or as JSON."""

import json
from dataclasses import is_dataclass
from typing import Any

from benchmarks.formats import OURS
from benchmarks.method import MODEL_ID, Speeds
from benchmarks.results import MAX_SHARE_OF_LIMIT, Results, label


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def speeds_row(name: str, speeds: Speeds, kl: str = "") -> str:
    return row(name, *(f"{speed:,.1f}" for speed in speeds), kl)


def table(results: Results) -> list[str]:
    weight_format = results.weight_format
    lines = [row("tokens/s", "prefill", "decode", "batch 16", "KL"), "|---|--:|--:|--:|--:|"]
    for each in results.measurements:
        kl = "" if each.kl is None else f"{max(each.kl, 0.0):.5f}"
        lines.append(speeds_row(label(each.engine, each.setting), each.speeds, kl))
    if results.fastest_peer:
        lines.append(speeds_row("fastest peer", results.fastest_peer))
    if results.limits:
        lines.append(speeds_row("limit of this machine", results.limits.speeds))
    if results.target:
        ratios = " / ".join(f"{ratio}" for ratio in weight_format.target_ratios)
        name = f"target: {ratios} times the fastest peer, at most {MAX_SHARE_OF_LIMIT:.0%} of the limit"
        lines.append(speeds_row(name, results.target, f"{weight_format.max_kl}"))
    if results.ratio:
        lines.append(row(f"{OURS} / fastest peer", *(f"{ratio:.2f}" for ratio in results.ratio), ""))
    if results.met:
        words = {name: "yes" if met else "no" for name, met in results.met.items()}
        lines.append(row("target met", *(words.get(name, "") for name in (*Speeds._fields, "kl"))))
    return lines


def as_markdown(results: Results) -> str:
    notes = [f"- {MODEL_ID} in {results.weight_format.name}, on {results.threads} cores of {results.cpu}."]
    if limits := results.limits:
        notes.append(
            f"- Memory reads at {limits.bytes_per_second / 1e9:.1f} GB/s. The best dot product, {limits.instruction}, "
            f"does {limits.operations_per_second / 1e9:,.0f} G operations/s."
        )
    versions = {each.engine: each.version for each in results.measurements}
    notes += [f"- {engine} {version}." for engine, version in versions.items()]
    return "\n".join([*table(results), "", *notes])


def plain(value: Any) -> Any:
    if isinstance(value, Speeds):
        return value._asdict()
    if is_dataclass(value):
        return {name: plain(field) for name, field in vars(value).items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


def as_json(results: Results) -> str:
    derived = {name: plain(getattr(results, name)) for name in ("fastest_peer", "target", "ratio", "met")}
    return json.dumps({"model": MODEL_ID, **plain(results), **derived}, indent=2)
