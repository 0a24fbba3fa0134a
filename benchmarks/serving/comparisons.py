"""A feature against its absence, or against a peer. The sides take turns, and each one's best round counts."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from functools import partial
from typing import Any, NamedTuple

from benchmarks.job import submit
from benchmarks.method import BATCH_SIZE, ROUNDS, SEQUENCE_LENGTH, WARM_UP_TOKENS, check_new_tokens
from benchmarks.models import SMOLLM2
from benchmarks.peers import Peers
from benchmarks.processes import progress
from benchmarks.recording import cpu_name, marked, record
from benchmarks.serving import workloads
from optimum_ext import NeuronModelForCausalLM, SamplingParams


class Line(NamedTuple):
    """A row of a benchmark's table."""

    name: str
    measured: str
    figure: str = ""
    target: str = ""
    is_met: bool | None = None
    is_recorded: bool = True


def print_lines(lines: Iterable[Line], table: str) -> None:
    """Print the lines, and record those that have a figure in this table of the manual."""
    print("| | measured | figure | target | met |\n|---|---|--:|--:|---|")
    for line in lines:
        print("|", " | ".join((*line[:4], {True: "yes", False: "no", None: ""}[line.is_met])), "|", flush=True)
        if line.figure and line.is_recorded:
            figures = {"figure": marked(line.figure, line.is_met), "target": line.target, "CPU": cpu_name()}
            record(table, {"what": line.name}, figures)


def load(**settings: Any) -> NeuronModelForCausalLM:
    settings |= {"target": "cpu", "torch_dtype": "bfloat16", "sequence_length": SEQUENCE_LENGTH}
    return NeuronModelForCausalLM.from_pretrained(SMOLLM2.id, require_compiled=True, **settings)


def greedy(count: int) -> SamplingParams:
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_of(sides: dict[str, Callable[[], float]]) -> dict[str, float]:
    best: dict[str, float] = {}
    for _ in range(ROUNDS):
        for name, run in sides.items():
            progress(f"{name}: {(seconds := run()):.2f} s")
            best[name] = min(seconds, best.get(name, seconds))
    return best


def speedup(name: str, ours: float, theirs: float, least: float | None = None) -> Line:
    target = "" if least is None else f"above {least:g}" if least == 1 else f"{least:g}"
    is_met = None if least is None else theirs / ours >= least
    return Line(name, f"{ours:.2f} s against {theirs:.2f} s", f"{theirs / ours:.2f} times", target, is_met)


def prefix(peers: Peers) -> Iterator[Line]:
    engine = load(is_prefix_caching=True).engine
    common: list[int] = []

    def first_token(is_cached: bool) -> float:
        if not is_cached:
            common[:] = random.choices(SMOLLM2.ordinary_tokens, k=workloads.PREFIX_TOKENS)
        prompt = common + random.choices(SMOLLM2.ordinary_tokens, k=workloads.QUESTION_TOKENS)
        return timed(partial(engine.generate, [prompt], greedy(1)))

    best = best_of({"uncached": partial(first_token, False), "cached": partial(first_token, True)})
    yield speedup("first token, with the prefix cached and without", best["cached"], best["uncached"], 8)


def batching(peers: Peers) -> Iterator[Line]:
    folder, python, versions = peers.openvino_model(SMOLLM2, "fp16"), peers.openvino_python(), set()

    def ours(continuous: bool) -> float:
        requests = workloads.mixed_requests(SMOLLM2.ordinary_tokens)
        with load(batch_size=BATCH_SIZE, continuous_batching=continuous) as model:
            model.engine.generate([prompt[::-1] for prompt, _ in requests[:BATCH_SIZE]], greedy(WARM_UP_TOKENS))
            start = time.perf_counter()
            outputs = model.engine.generate([prompt for prompt, _ in requests], [greedy(new) for _, new in requests])
            seconds = time.perf_counter() - start
        for request, output in zip(requests, outputs, strict=True):
            check_new_tokens([len(output.token_ids)], request.new_tokens)
        return seconds

    def whole_batches() -> float:
        requests = workloads.mixed_requests(SMOLLM2.ordinary_tokens)
        batches = [requests[first : first + BATCH_SIZE] for first in range(0, len(requests), BATCH_SIZE)]
        with load(batch_size=BATCH_SIZE, continuous_batching=False) as model:
            model.engine.generate([prompt[::-1] for prompt, _ in batches[0]], greedy(WARM_UP_TOKENS))
            calls = [([prompt for prompt, _ in batch], greedy(max(new for _, new in batch))) for batch in batches]
            return sum(timed(partial(model.engine.generate, *call)) for call in calls)

    def theirs(split_fuse: bool) -> float:
        job = str(folder), split_fuse, workloads.mixed_requests(SMOLLM2.ordinary_tokens)
        seconds, version = submit(job, python, "benchmarks.serving.run_openvino")
        versions.add(version)
        return seconds

    sides: dict[str, Callable[[], float]] = {"whole batches": whole_batches}
    sides |= {"continuous": partial(ours, True), "static": partial(ours, False)}
    best = best_of(sides | {f"openvino, dynamic_split_fuse={on}": partial(theirs, on) for on in (True, False)})
    seconds, peer = best["continuous"], min(best[name] for name in best if name not in sides)
    yield speedup("continuous batching and static batches that keep their rows", seconds, best["whole batches"], 1.5)
    yield speedup("continuous batching and static batches that drop finished rows", seconds, best["static"], 1.5)
    yield speedup(f"continuous batching and that of {versions.pop()}", seconds, peer, 1)


def speculation(peers: Peers) -> Iterator[Line]:
    engines = {
        "plain": load().engine,
        "prompt lookup": load(speculation_length=workloads.LOOKUP_TOKENS).engine,
        "a draft model": load(speculation_length=workloads.DRAFT_TOKENS, draft_model=workloads.DRAFT_MODEL).engine,
    }
    prompt = [{"role": "user", "content": workloads.EDIT}]
    (answer,) = engines["plain"].generate([prompt], SamplingParams(max_tokens=400, temperature=0))
    if SequenceMatcher(None, workloads.CODE, answer.text or "", autojunk=False).ratio() < 0.8:
        raise RuntimeError(f"The answer is no edited copy of the code:\n{answer.text}")
    call = [prompt], greedy(len(answer.token_ids))
    best = best_of({name: partial(timed, partial(engine.generate, *call)) for name, engine in engines.items()})
    for name, least in (("prompt lookup", 1.5), ("a draft model", None)):
        share = engines[name].stats.accepted_tokens / engines[name].stats.draft_tokens
        line = speedup(f"an edit with {name} and without", best[name], best["plain"], least)
        yield line._replace(measured=f"{line.measured}; {share:.0%} of drafts right")
