"""The workers that a model starts: their lives, and what becomes of the model when one dies or hangs."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.distributed.protocol import Heartbeat
from optimum_ext.distributed.watchdog import EXEMPT, IDLE, WAITING, WORKING, Watchdog
from tests.checkpoints import assert_each_row_as_if_alone, prompt, reference_steps
from tests.distributed.processes import assert_gone, in_a_step, is_alive, listening, spoil_rank, workers_of

TIMEOUT = 6  # which a worker's imports must not trip on a busy machine
SCRIPT = """
import json, sys, time, torch
from optimum_ext import NeuronModelForCausalLM
print("once", flush=True)
model = NeuronModelForCausalLM.from_pretrained(sys.argv[1], tp_degree=2, target="cpu", enforce_eager=True)
print(json.dumps([own.pid for own in model.loaded_model().handle.pool.processes.values()]), flush=True)
while sys.argv[2] != "0":
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=100)
"""


def generate(model):
    return model.generate(prompt(5), max_new_tokens=6, eos_token_id=None)[0, 5:].tolist()


def test_two_models_share_a_process_and_leave_it_as_it_was(eager, llama, reference):
    before = os.sched_getaffinity(0), torch.get_num_threads()
    first, second = eager(llama, tp_degree=2), eager(llama, pp_degree=2)
    pids = [workers_of(first)[1], workers_of(second)[1]]
    for model in (first, second, first):
        assert generate(model) == reference_steps(reference, prompt(5), 6)[0]
    assert (os.sched_getaffinity(0), torch.get_num_threads(), torch.distributed.is_initialized()) == (*before, False)
    assert len(os.sched_getaffinity(pids[0])) == -(-len(before[0]) // 2)
    assert [listening(pid) for pid in pids] == [{"0100007F"}] * 2
    first.close()
    assert list(map(is_alive, pids)) == [False, True]
    with pytest.raises(errors.InputError, match="closed"):
        generate(first)


def test_a_model_that_is_dropped_takes_its_workers_along(llama):
    pids = workers_of(NeuronModelForCausalLM.from_pretrained(llama, tp_degree=2, target="cpu", enforce_eager=True))
    gc.collect()
    assert_gone(pids.values())


@pytest.mark.parametrize("number", [0, signal.SIGINT, signal.SIGKILL])
def test_a_script_with_no_main_guard_leaves_no_process_however_it_ends(number, llama, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", llama, str(int(number))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "once\n"
        pids = json.loads(script.stdout.readline())
        if number == signal.SIGKILL:
            os.kill(pids[0], signal.SIGSTOP)  # so that it can't notice anything itself
        script.send_signal(number)
        output, error = script.communicate(timeout=60)
    assert (script.returncode, output) == (-number, ""), error
    assert_gone(pids)


def test_ctrl_c_in_a_step_leaves_the_ranks_in_step(eager, llama, reference):
    model = eager(llama, tp_degree=2)
    for delay in (0.01, 0.05, 0.13):
        threading.Timer(delay, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            while True:
                generate(model)
    assert_each_row_as_if_alone(model, reference, [prompt(9)])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["os._exit(3)"], "Rank 2 has died: its process exited with status 3"),
        (["time.sleep(600)"], "Rank 2 hung"),
        (in_a_step("os.kill(os.getpid(), 9)"), "Rank 2 has died: its process got SIGKILL"),
        (in_a_step("time.sleep(600)"), f"Rank 2 hung.*worker_timeout={TIMEOUT} "),
        pytest.param(in_a_step("1 / 0"), "Rank 2 failed: ZeroDivisionError", marks=pytest.mark.full),
    ],
    ids=["dies at start", "hangs at start", "dies in a step", "hangs in a step", "raises in a step"],
)
def test_a_worker_that_fails_is_named_and_the_others_end(lines, message, eager, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", spoil_rank(tmp_path, 2, *lines))
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    with pytest.raises(errors.StepError, match=message):  # a death is never left to the timeout
        generate(eager(llama, tp_degree=3, worker_timeout=TIMEOUT * (1 if "hung" in message else 100)))
    assert len(started) >= 2
    assert not any(is_alive(process.pid) for process in started)


@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "hung")])
def test_a_compiled_graph_stops_waiting_for_a_rank_that_is_gone(number, message, llama):
    with NeuronModelForCausalLM.from_pretrained(llama, tp_degree=2, target="cpu", worker_timeout=TIMEOUT) as model:
        pid, pool = workers_of(model)[1], model.loaded_model().handle.pool
        threading.Timer(0.2, os.kill, (pid, number)).start()
        with pytest.raises(errors.StepError, match=f"Rank 1 {message}"):  # noqa: PT012
            while True:
                generate(model)
        with pytest.raises(errors.StepError, match=f"Rank 1 {message}.*Load the model again"):
            generate(model)
    assert (is_alive(pid), pool._worker_thread.is_alive()) == (False, False)


@pytest.mark.full
def test_neither_a_slow_compile_nor_idling_is_a_hang(eager, llama, reference, tmp_path, monkeypatch):
    lines = "from optimum_ext.distributed import worker", "compile_plan = worker.compile_plan"
    slow = f"worker.compile_plan = lambda plan: time.sleep({2 * TIMEOUT + 8}) or compile_plan(plan)"
    monkeypatch.setenv("PYTHONPATH", spoil_rank(tmp_path, 1, *lines, slow))
    model = eager(llama, tp_degree=2, worker_timeout=TIMEOUT + 4)
    time.sleep(2 * TIMEOUT + 8)
    assert generate(model) == reference_steps(reference, prompt(5), 6)[0]


@pytest.mark.parametrize(
    ("states", "hung"),
    [
        ((WAITING, WORKING, IDLE), [1]),
        ((WAITING, EXEMPT, IDLE), []),
        ((WORKING, None, WORKING), [1]),  # it sends no heartbeat, and the others wait on their GPUs
        ((IDLE, WAITING, WAITING), [1, 2]),
    ],
)
def test_the_watchdog_blames_the_rank_that_the_others_wait_for(states, hung):
    watch, verdicts = Watchdog(range(3), 10), []
    for _ in range(100):
        for rank, state in enumerate(states):
            if state:
                watch.observe(rank, Heartbeat(state, 7))
        verdicts.append(watch.hung_after(1))
    assert (any(verdicts[:10]), next(filter(None, verdicts), [])) == (False, hung)
