"""Measures a prompt of 4,096 tokens and the decode after it, beside OpenVINO and llama.cpp, and prints a table."""

import argparse
from collections.abc import Collection, Iterator
from pathlib import Path

from benchmarks.cpu import cpu_model
from benchmarks.entries import prepare, threads
from benchmarks.formats import BF16, FORMATS, INT8, OURS, Format
from benchmarks.job import Outcome
from benchmarks.method import LONG_PROMPT_TOKENS, LongSpeeds, add_rounds_option, best_long_speeds
from benchmarks.models import SMOLLM2
from benchmarks.peers import add_cache_option
from benchmarks.processes import progress
from benchmarks.report import row
from benchmarks.results import label

INT8_KV = "int8-kv"
PEERS = ("openvino", "llama.cpp")
NAMES = (OURS, INT8_KV, *PEERS)


def measure(weight_format: Format, names: Collection[str], cache: Path, rounds: int) -> Iterator[str]:
    """Measure the engines in turn, and yield the report's lines."""
    settings = weight_format.settings(SMOLLM2) | {INT8_KV: [weight_format.ours(SMOLLM2) | {"kv_cache_dtype": "int8"}]}
    chosen = [(name, setting) for name in NAMES if name in names for setting in settings[name]]
    entries = [prepare(name if name in PEERS else OURS, setting, SMOLLM2, cache) for name, setting in chosen]
    outcomes: list[list[Outcome]] = [[] for _ in entries]
    for round_ in range(1, rounds + 1):
        progress(f"round {round_} of {rounds}")
        for entry, visits in zip(entries, outcomes, strict=True):
            visits.append(outcome := entry.visit("long")[0])
            progress(f"{label(entry.engine, entry.setting)}: {' / '.join(cells(best_long_speeds([outcome.seconds])))}")
    best = [best_long_speeds(each.seconds for each in visits) for visits in outcomes]

    yield from (row("tokens/s", "prefill", "decode"), "|---|--:|--:|")
    for entry, speeds in zip(entries, best, strict=True):
        yield row(label(entry.engine, entry.setting), *cells(speeds))
    yield from comparison([(name, speeds) for (name, _), speeds in zip(chosen, best, strict=True)])
    yield (
        f"\n- {SMOLLM2.id} in {weight_format.name}, with a prompt of {LONG_PROMPT_TOKENS:,} tokens, "
        f"on {threads()} cores of {cpu_model()}."
    )
    versions = (f"- {entry.engine} {visits[-1].version}." for entry, visits in zip(entries, outcomes, strict=True))
    yield from dict.fromkeys(versions)


def cells(speeds: LongSpeeds) -> list[str]:
    return [f"{speed:,.1f}" for speed in speeds]


def comparison(best: list[tuple[str, LongSpeeds]]) -> Iterator[str]:
    if not (peers := [speeds for name, speeds in best if name in PEERS]):
        return
    fastest = LongSpeeds(*map(max, zip(*peers, strict=True)))
    yield row("fastest peer", *cells(fastest))
    for name, speeds in best:
        ratios = [speed / peer for speed, peer in zip(speeds, fastest, strict=True)]
        if name == OURS:
            yield row(f"{OURS} / fastest peer", *(f"{ratio:.2f}" for ratio in ratios))
            yield row("target met: ahead of the fastest peer", *("yes" if ratio > 1 else "no" for ratio in ratios))
        elif name == INT8_KV:
            yield row(f"{OURS} with int8 KV / fastest peer", *(f"{ratio:.2f}" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long", description=__doc__)
    formats = (BF16.name, INT8.name)
    parser.add_argument("--format", choices=formats, default=BF16.name, help="of the weights (default: %(default)s)")
    parser.add_argument(
        "--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME", help="measure only these of: %(choices)s"
    )
    add_rounds_option(parser)
    add_cache_option(parser)
    arguments = parser.parse_args()
    print(*measure(FORMATS[arguments.format], arguments.only, arguments.cache_dir, arguments.rounds), sep="\n")


if __name__ == "__main__":
    main()
