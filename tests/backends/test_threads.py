"""The pool of threads, and its size."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from optimum_ext import errors, ops
from optimum_ext.backends import cores
from optimum_ext.backends import cores as cgroups
from optimum_ext.backends import cores as threads
from optimum_ext.backends.cpu import kernels as kernels_module
from optimum_ext.ops.graph import Operand
from tests.backends.kernels import compiled, random


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.fixture
def pool_of(monkeypatch):
    """Sets the kernels' threads, and leaves torch's alone."""
    return lambda count: monkeypatch.setattr(kernels_module, "thread_count", lambda: count)


@pytest.mark.parametrize(
    ("cpus", "files", "torchs", "variable", "expected"),
    [
        (range(16), {}, 8, None, 8),
        (range(16), {}, 16, None, 16),  # set before we were imported
        ([0, 1, 8, 9], {}, 8, None, 2),
        (range(16), {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 8, None, 3),
        (range(16), {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 8, None, 1),
        (range(16), {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, None, 8),
        (range(16), {"cpu.max": "200000 100000"}, 8, "8", 8),
        (range(16), {"cpu.max": "200000 100000"}, 5, None, 5),
    ],
)
def test_it_is_sized_by_affinity_quota_and_cores_unless_the_user_says(
    cpus, files, torchs, variable, expected, tmp_path, monkeypatch
):
    """On a stand-in for a machine with 8 cores of two hardware threads."""
    for name, text in (files | {"membership": "2:cpu,cpuacct:/\n0::/pod/app"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_core_of", lambda cpu: (0, cpu % 8))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
    monkeypatch.setattr(threads, "_thread_count", threads._thread_count.__wrapped__)
    monkeypatch.setattr(threads, "_AT_IMPORT", torchs)
    monkeypatch.setenv("OMP_NUM_THREADS", variable or "")
    monkeypatch.setattr(torch, "get_num_threads", lambda: torchs)
    assert threads.thread_count() == expected
    monkeypatch.setattr(torch, "get_num_threads", lambda: 24)
    assert threads.thread_count() == 24


def test_its_threads_follow_the_count_sleep_when_idle_and_end_with_their_caller(kernels, pool_of):
    x, weight = random(9, 64), random(400, 64)

    def is_asleep(thread):
        return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0] == "S"

    def call():
        before = thread_ids()
        for count in (4, 2, 3):
            pool_of(count)
            kernels.call(ops.linear, x, weight, None, 400)
            assert wait_until(lambda count=count: len(thread_ids() - before) == count - 1)
            assert wait_until(lambda: all(map(is_asleep, thread_ids() - before)))
        return thread_ids() - before

    with ThreadPoolExecutor(1) as caller:
        workers = caller.submit(call).result()
    assert wait_until(lambda: not workers & thread_ids())


def test_many_short_jobs_from_several_callers_on_more_threads_than_cores_lose_no_item(kernels, pool_of):
    pool_of(5)

    def call(rows):
        x, weight = random(rows, 40), random(30 * rows, 40)
        expected = x.double() @ weight.double().T
        return all(
            (kernels.call(ops.linear, x, weight, None, 30 * rows) - expected).abs().max() < 1e-4 for _ in range(150)
        )

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(call, (1, 3, 14)))


def test_a_process_exits_cleanly_while_a_daemon_thread_is_in_a_step(llama, model, python):
    code = f"""
import threading, time
from optimum_ext import NeuronModelForCausalLM, SamplingParams
model, started = NeuronModelForCausalLM.from_pretrained({str(llama)!r}, target="cpu"), threading.Event()
def work():
    while True:  # through the engine, which calls no op of torch's: those abort a daemon thread at exit
        model.engine.generate([[1] * 500] * 4, SamplingParams(max_tokens=1, temperature=0))
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
time.sleep(0.05)
"""
    done = python("-c", code)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("count", [1, 3])
def test_a_signals_handler_runs_in_the_middle_of_a_step_and_can_end_it(kernels, pool_of, count):
    pool_of(count)
    weight, reached = random(2000, 2000), torch.zeros(1)

    def endless(x, flag):
        for _ in range(2000):  # minutes of work
            x = ops.linear(x, weight, None, 2000)
        flag.fill_(1)
        return x

    run = compiled(kernels, endless, Operand(("tokens", 2000), torch.float32), Operand((1,), torch.float32))
    x, errors_inside = torch.zeros(1000, 2000), []

    def handler(*_):
        with pytest.raises(errors.StepError, match="in the middle of another") as caught:
            run(x, reached)
        errors_inside.append(caught)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(KeyboardInterrupt):
            run(x, reached)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (reached.item(), len(errors_inside)) == (0, 1)
    torch.testing.assert_close(
        kernels.call(ops.linear, weight[:3], weight, None, 2000), weight[:3] @ weight.T, atol=1e-2, rtol=1e-4
    )
