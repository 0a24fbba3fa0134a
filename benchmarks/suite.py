"""Gets every engine ready, then measures them in turn, round after round."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from benchmarks.cpu import cpu_model
from benchmarks.entries import Entry, prepare, threads
from benchmarks.formats import LIMITS, OURS, Format
from benchmarks.ggml import IK_LLAMA_CPP
from benchmarks.job import Outcome
from benchmarks.limits import LimitSampler
from benchmarks.method import best_speeds
from benchmarks.models import Model
from benchmarks.processes import progress
from benchmarks.quality import Reference
from benchmarks.results import Measurement, Results, label
from benchmarks.revisions import Revision
from optimum_ext.backends.cpu.toolchain import runnable_instruction_sets


def measure(entry: Entry, reference: Reference | None) -> tuple[Outcome, float | None]:
    outcome, quality = entry.visit("short", reference)
    kl = quality.kl if quality else None
    speeds = " / ".join(f"{speed:,.1f}" for speed in best_speeds([outcome.seconds]))
    progress(f"{label(entry.engine, entry.setting)}: {speeds} tokens/s" + ("" if kl is None else f", KL {kl:.5f}"))
    return outcome, kl


def run_suite(
    model: Model,
    weight_format: Format,
    names: Collection[str],
    cache: Path,
    rounds: int,
    with_kl: bool,
    against: Revision | None,
    avx2: bool = False,
    every_build: bool = False,
) -> Results:
    settings = {engine: tried for engine, tried in weight_format.settings(model).items() if engine in names}
    if OURS in settings:
        builds = runnable_instruction_sets() if every_build else ["avx2"] if avx2 else []
        settings[OURS] = [settings[OURS][0] | {"cpu_isa": name} for name in builds] or settings[OURS]
    entries = [prepare(engine, setting, model, cache) for engine, tried in settings.items() for setting in tried]
    entries = [replace(entry, avx2=avx2) for entry in entries]
    if against:  # next in turn after today's code, which is first
        entries.insert(1, replace(entries[0], engine=f"{OURS} at {against.commit}", sources=against.folder))
        settings[entries[1].engine] = settings[OURS]
    reference = Reference(model, cache) if with_kl and entries else None
    sampler = LimitSampler(model, weight_format, avx2) if LIMITS in names else None
    visits: list[list[tuple[Outcome, float | None]]] = [[] for _ in entries]
    for round_ in range(1, rounds + 1):
        progress(f"round {round_} of {rounds}")
        if sampler:
            sampler.sample()
        for entry, history in zip(entries, visits, strict=True):
            is_scored = round_ == rounds and entry.setting == settings[entry.engine][0]
            is_scored &= entry.engine != IK_LLAMA_CPP.name  # it reads llama.cpp's weights
            history.append(measure(entry, reference if is_scored else None))
    measurements = []
    for entry, history in zip(entries, visits, strict=True):
        (last, kl), speeds = history[-1], best_speeds(outcome.seconds for outcome, _ in history)
        measurements.append(Measurement(entry.engine, entry.setting, last.version, speeds, kl))
    earlier, limits = measurements.pop(1) if against else None, sampler.limits() if sampler else None
    return Results(
        model, weight_format, cpu_model() + ", held to AVX2" * avx2, threads(), limits, measurements, earlier
    )
