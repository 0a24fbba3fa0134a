"""Gets every engine ready, then measures them in turn, round after round."""

import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.cpu import cpu_model
from benchmarks.formats import LIMITS, OURS, Format
from benchmarks.job import Job, Outcome, Setting, submit
from benchmarks.limits import LimitSampler
from benchmarks.method import ROUNDS, best_speeds
from benchmarks.models import Model
from benchmarks.peers import Peers
from benchmarks.processes import progress
from benchmarks.quality import Reference
from benchmarks.results import Measurement, Results, label


@dataclass(frozen=True)
class Entry:
    engine: str
    setting: Setting
    module: str
    model: str
    python: Path = Path(sys.executable)


def prepare(engine: str, setting: Setting, model: Model, peers: Peers) -> Entry:
    if engine == "openvino":
        folder = peers.openvino_model(model, setting["weights"])
        return Entry(engine, setting, "run_openvino", str(folder), peers.openvino_python())
    if engine == "llama.cpp":
        return Entry(engine, setting, "run_llama_cpp", str(peers.gguf_model(model, setting["weights"])))
    return Entry(engine, setting, "run_optimum_ext" if engine == OURS else "run_transformers", model.id)


def measure(
    entry: Entry, model: Model, cache: Path, threads: int, reference: Reference | None
) -> tuple[Outcome, float | None]:
    """One round of one engine, and with a reference its KL divergence."""
    with tempfile.TemporaryDirectory() as folder:
        pieces = reference.pieces if reference else None
        job = Job(
            entry.model, model.ordinary_tokens, entry.setting, cache, threads, pieces, Path(folder) / "logits.f32"
        )
        outcome = submit(job, entry.python, f"benchmarks.engines.{entry.module}")
        kl = reference.divergence(job.logits_file) if reference and job.logits_file.exists() else None
    speeds = " / ".join(f"{speed:,.1f}" for speed in best_speeds([outcome.seconds]))
    progress(f"{label(entry.engine, entry.setting)}: {speeds} tokens/s" + ("" if kl is None else f", KL {kl:.5f}"))
    return outcome, kl


def run_suite(model: Model, weight_format: Format, names: Collection[str], cache: Path, with_kl: bool) -> Results:
    checkpoint = model.checkpoint()
    entries = [
        prepare(engine, setting, model, Peers(cache))
        for engine, settings in weight_format.settings.items()
        if engine in names
        for setting in settings
    ]
    reference = None
    if with_kl and entries:
        progress("computing the float32 reference")
        reference = Reference(checkpoint)
    # torch and OpenVINO take one thread for each physical core by themselves; llama.cpp is told the same number.
    threads = torch.get_num_threads()
    sampler = LimitSampler(model, weight_format) if LIMITS in names else None
    visits: list[list[tuple[Outcome, float | None]]] = [[] for _ in entries]
    for round_ in range(1, ROUNDS + 1):
        progress(f"round {round_} of {ROUNDS}")
        if sampler:
            sampler.sample()
        for entry, own in zip(entries, visits, strict=True):
            own.append(measure(entry, model, cache, threads, reference if round_ == ROUNDS else None))
    measurements = [
        Measurement(entry.engine, entry.setting, own[-1][0].version, best_speeds(o.seconds for o, _ in own), own[-1][1])
        for entry, own in zip(entries, visits, strict=True)
    ]
    return Results(model, weight_format, cpu_model(), threads, sampler.limits() if sampler else None, measurements)
