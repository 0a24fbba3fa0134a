"""A model in a child process that was forked after loading. Each parent is a new interpreter with several threads."""

import json

import pytest

from tests.checkpoints import prompt

IDS = prompt(40)  # enough tokens for the kernels and torch to use their threads
PRELUDE = f"""
import json, os, signal, sys, threading, torch
from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors

torch.set_num_threads(2)
ids = torch.tensor({IDS.tolist()})
load = lambda **settings: NeuronModelForCausalLM.from_pretrained(sys.argv[1], sequence_length=64, **settings)

def report(model):
    def attempt(call):
        try:
            return call()
        except errors.DeviceError as error:
            return str(error)

    calls = (
        lambda: model.generate(ids, max_new_tokens=1)[0, -1].item(),
        lambda: model.engine.generate(ids[0], SamplingParams(max_tokens=1))[0].token_ids[0],
        lambda: model(ids).logits[0, -1].argmax().item(),
    )
    print(json.dumps([attempt(call) for call in calls]), flush=True)

def report_in_child(model):
    if not os.fork():
        signal.alarm(60)  # ends a child that hangs
        report(model)
        model.close()
        sys.exit()  # unlike os._exit, this runs finalizers
    assert os.wait()[1] == 0
"""


@pytest.fixture
def run(python, llama):
    def run(code):
        done = python("-c", PRELUDE + code, llama)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.fixture
def right(reference):
    return [reference(IDS).logits[0, -1].argmax().item()] * 3


@pytest.mark.usefixtures("model")  # which has compiled the graphs
def test_a_child_runs_the_model_unless_another_thread_was_in_a_step(run, right):
    after_loading, parent, after_generating, mid_step, parent_again = run("""
model = load(target="cpu")
report_in_child(model)
report(model)
report_in_child(model)

in_step, forked = threading.Event(), threading.Event()
def hold(row, tokens):
    in_step.set()
    forked.wait()
    return [5]
options = {"prefix_allowed_tokens_fn": hold, "max_new_tokens": 1}
thread = threading.Thread(target=model.generate, args=[ids], kwargs=options, daemon=True)
thread.start()
in_step.wait()
report_in_child(model)
forked.set()
report(model)
""")
    assert after_loading == parent == after_generating == parent_again == right
    assert all("forked child process, because another thread" in message for message in mid_step)


@pytest.mark.full
def test_a_childs_exit_leaves_the_parents_temporary_compiled_files(run, right):
    child, (is_there,) = run("""
model = load(enforce_eager=True, disable_neuron_cache=True)
folder = model.plan.source.stores._scratch
report_in_child(model)
print(json.dumps([folder.is_dir()]))
""")
    assert (child, is_there) == (right, True)


@pytest.mark.full
def test_a_child_is_told_that_the_ranks_are_the_parents_and_leaves_them_running(run, right):
    child, parent = run("""
model = load(enforce_eager=True, tp_degree=2)
report_in_child(model)
report(model)
""")
    assert all("its ranks belong to the parent" in message for message in child)
    assert parent == right
