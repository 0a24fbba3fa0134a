"""Measures how we share a machine: decode beside a busy process, an idle server, and Ctrl-C. Prints a table."""

import argparse
import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

from benchmarks.cpu import cpu_model
from benchmarks.entries import Entry, prepare, threads
from benchmarks.formats import INT8, OURS
from benchmarks.method import DECODE_STEPS, LONG_PROMPT_TOKENS, NEW_TOKENS, PROMPT_TOKENS, add_rounds_option
from benchmarks.models import SMOLLM2
from benchmarks.peers import add_cache_option
from benchmarks.processes import progress
from benchmarks.results import label
from benchmarks.server.client import Streamed, serving
from benchmarks.serving.comparisons import Line, greedy, print_lines, timed
from optimum_ext import NeuronModelForCausalLM

NAMES = (OURS, *INT8.peers, "idle", "interrupt")
LEAST_SHARE, LEAST_RATIO = 0.5, 1.5
IDLE_SECONDS, MOST_IDLE_SHARE = 10, 0.01
MOST_INTERRUPT_SECONDS = 1

# It ends by itself if the benchmark is killed.
SPIN = """
import os
while os.getppid() == {pid}:
    for _ in range(10**7):
        pass
"""
# From another process, since a thread might have to wait for the GIL. The clock is the same in both.
INTERRUPT = """
import os, signal, time
time.sleep({delay})
print(time.monotonic(), flush=True)
os.kill({pid}, signal.SIGINT)
"""


@contextmanager
def running(code: str) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def decode_speed(entry: Entry) -> float:
    first, last = entry.visit("decode")[0].seconds
    return DECODE_STEPS / (last - first)


def busy(names: Collection[str], cache: Path, rounds: int) -> Iterator[Line]:
    """Decode beside a busy process. The median round counts, since in the best that process was least in the way."""
    settings = {engine: tried for engine, tried in INT8.settings(SMOLLM2).items() if engine in names}
    entries = [prepare(engine, setting, SMOLLM2, cache) for engine, tried in settings.items() for setting in tried]
    speeds: list[list[tuple[float, float]]] = [[] for _ in entries]
    for _ in range(rounds):
        for entry, pairs in zip(entries, speeds, strict=True):
            alone = decode_speed(entry)
            with running(SPIN.format(pid=os.getpid())):
                beside = decode_speed(entry)
            pairs.append((alone, beside))
            progress(f"{label(entry.engine, entry.setting)}: {beside:.1f} tokens/s, and {alone:.1f} alone")
    best: dict[str, float] = {}
    for entry, pairs in zip(entries, speeds, strict=True):
        alone, beside = map(median, zip(*pairs, strict=True))
        best[entry.engine] = max(beside, best.get(entry.engine, 0))
        name = "decode beside a busy process and alone"
        name += "" if entry.engine == OURS else f", {label(entry.engine, entry.setting)}"
        line = Line(
            name,
            f"{beside:.1f} against {alone:.1f} tokens/s",
            f"{beside / alone:.0%}",
            is_recorded=entry.engine == OURS,
        )
        if entry.engine == OURS:
            line = line._replace(target=f"at least {LEAST_SHARE:.0%}", is_met=beside / alone >= LEAST_SHARE)
        yield line
    if (ours := best.pop(OURS, None)) and best:
        peer = max(best.values())
        yield Line(
            f"decode beside a busy process, {OURS} and the fastest peer there",
            f"{ours:.1f} against {peer:.1f} tokens/s",
            f"{ours / peer:.2f} times",
            f"at least {LEAST_RATIO}",
            ours / peer >= LEAST_RATIO,
        )


def cpu_seconds(pid: int) -> float:
    """The user and system time of a process and all its descendants, living or ended, over all their threads."""
    parents, ticks = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has ended since
            fields, each = path.read_text().rpartition(")")[2].split(), int(path.parent.name)
            parents[each], ticks[each] = int(fields[1]), sum(map(int, fields[11:15]))  # utime, stime, cutime, cstime

    def total(root: int) -> int:
        return ticks[root] + sum(total(child) for child, parent in parents.items() if parent == root)

    return total(pid) / os.sysconf("SC_CLK_TCK")


def idle() -> Line:
    progress("an idle server")
    with serving(SMOLLM2.id, {"target": "cpu", "require_compiled": True}) as server:
        reply = Streamed()
        asyncio.run(server.stream(random.choices(SMOLLM2.ordinary_tokens, k=PROMPT_TOKENS), NEW_TOKENS, reply))
        if reply.tokens != NEW_TOKENS:
            raise SystemExit("The server's reply was cut short.")
        before = cpu_seconds(server.pid)
        time.sleep(IDLE_SECONDS)
        used = cpu_seconds(server.pid) - before
    share, measured = used / IDLE_SECONDS, f"{used:.2f} s of CPU time in {IDLE_SECONDS} s"
    target = f"under {MOST_IDLE_SHARE:.0%}"
    return Line("an idle server, after a request", measured, f"{share:.1%} of a core", target, share < MOST_IDLE_SHARE)


def interrupt(rounds: int) -> Line:
    """The slowest response to Ctrl-C in an unchunked prompt. Between chunks Python would see the signal anyway."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    model = NeuronModelForCausalLM.from_pretrained(
        SMOLLM2.id, target="cpu", require_compiled=True, is_chunked_prefill=False
    )

    def prefill() -> None:
        model.engine.generate([random.choices(SMOLLM2.ordinary_tokens, k=LONG_PROMPT_TOKENS)], greedy(1))

    def wait(delay: float) -> float:
        with running(INTERRUPT.format(delay=delay, pid=os.getpid())) as sender:
            try:
                prefill()
            except KeyboardInterrupt:
                raised = time.monotonic()
                sender.kill()
                if not (sent := sender.communicate()[0]):  # the user's own Ctrl-C
                    raise
                progress(f"SIGINT {delay:.1f} s into the prompt: {raised - float(sent):.3f} s")
                return raised - float(sent)
        raise SystemExit("The prompt ended without a KeyboardInterrupt.")

    with model:
        whole = timed(prefill)
        slowest = max(wait(whole / 2 * round_ / (rounds + 1)) for round_ in range(1, rounds + 1))
    name = f"from SIGINT to KeyboardInterrupt, in a prompt of {LONG_PROMPT_TOKENS:,} tokens"
    measured, target = f"a pass of {whole:.1f} s", f"at most {MOST_INTERRUPT_SECONDS} s"
    return Line(name, measured, f"{slowest:.3f} s", target, slowest <= MOST_INTERRUPT_SECONDS)


def measure(names: Collection[str], cache: Path, rounds: int) -> Iterator[Line]:
    yield from busy(names, cache, rounds)
    if "idle" in names:
        yield idle()
    if "interrupt" in names:
        yield interrupt(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharing", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME", help="measure only these of: %(choices)s"
    )
    add_rounds_option(parser, "of decode, whose median counts, and of interrupts, whose slowest does")
    add_cache_option(parser)
    arguments = parser.parse_args()
    print_lines(measure(arguments.only, arguments.cache_dir, arguments.rounds), "sharing")
    print(f"\n- {SMOLLM2.id}, in int8 for decode and otherwise in bf16, on {threads()} cores of {cpu_model()}.")


if __name__ == "__main__":
    main()
