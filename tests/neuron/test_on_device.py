"""What must hold on a Neuron instance, where `make test-neuron` runs it. Each route's stand-in runs it here too."""

import json
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams
from optimum_ext.backends.neuron.host import usable_chip
from optimum_ext.cli.main import main
from tests.checkpoints import TOLERANCE, assert_each_row_as_if_alone, prompt, reference_steps
from tests.neuron.machine import Machine

SHAPES = {"batch_size": 2, "sequence_length": 64, "prefill_chunk_size": 16, "pa_block_size": 8}


@contextmanager
def no_warning_of_ours():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="optimum_ext")
        yield


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("device", marks=[pytest.mark.neuron, pytest.mark.xdist_group("device")]),
        pytest.param("xla", marks=pytest.mark.xdist_group("xla")),
        pytest.param("native", marks=[pytest.mark.full, pytest.mark.xdist_group("native")]),
    ],
)
def chip(request, tmp_path_factory):
    if request.param == "device":
        target, why = usable_chip()
        yield target or pytest.skip(why)
        return
    with pytest.MonkeyPatch.context() as patch:
        machine = Machine(tmp_path_factory.mktemp("machine"), patch).install(request.param).plug_in("trn2")
        yield "trn2"
        machine.close()


@pytest.fixture(scope="module")
def exported(chip, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "artifact"
    flags = [f"--{name}={value}" for name, value in SHAPES.items()]
    with no_warning_of_ours():
        assert main(["export", "-m", str(llama), "--target", chip, "--is_prefix_caching", *flags, str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def loaded(exported):
    with no_warning_of_ours(), torch.inference_mode():
        model = NeuronModelForCausalLM.from_pretrained(exported)
    with model:
        yield model


def generate_on_two_ranks(chip, llama):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    with NeuronModelForCausalLM.export(llama, target=chip, tp_degree=2, **SHAPES) as model:
        assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(17)])


def generate_asynchronously(chip, llama):
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    with NeuronModelForCausalLM.export(llama, target=chip, async_mode=True, **SHAPES) as model:
        assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(17)])


@pytest.mark.full
@pytest.mark.parametrize("generate", [generate_on_two_ranks, generate_asynchronously])
def test_two_ranks_and_async_mode_generate_what_transformers_does(chip, llama, generate):
    """First, and in a process of its own, since this one keeps the cores once it has loaded a model."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(generate, chip, llama).result()


def test_an_export_holds_its_programs_and_loads_on_the_device(chip, exported, loaded):
    manifest = json.loads((exported / "manifest.json").read_text())
    assert manifest["toolchains"][f"neuron/{chip}"]["target"] == chip
    assert len([name for name in manifest["files"] if name.startswith("graphs/neuron/")]) == 1
    assert (loaded.backend, loaded.neuron_config.target) == ("neuron", chip)


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_of_a_batch_generates_as_transformers_does_alone(loaded, reference, side):
    assert_each_row_as_if_alone(loaded, reference, [prompt(length) for length in (1, 3, 16, 17, 40)], side=side)


def test_requests_join_and_leave_a_running_batch(loaded, reference):
    engine, wanted, ended = loaded.engine, {}, {}
    for length, count in ((20, 9), (4, 2), (7, 5), (33, 3)):
        ids = prompt(length, seed=1)
        params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        wanted[engine.add_request(ids[0].tolist(), params)] = reference_steps(reference, ids, count)[0]
        ended |= {output.request_id: output.token_ids for output in engine.step()}
    while engine.has_unfinished():
        ended |= {output.request_id: output.token_ids for output in engine.step()}
    assert ended == wanted


def test_forward_gives_every_tokens_logits(loaded, reference):
    ids = prompt(50)
    torch.testing.assert_close(loaded(ids).logits, reference(ids).logits, atol=TOLERANCE, rtol=0)


def test_verify_passes_and_leaves_the_cached_kv_as_it_was(loaded, reference):
    ids, params = prompt(35, seed=2), SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
    loaded.engine.generate([ids[0].tolist()], params)
    report = loaded.verify()
    assert (report.passed, report.longest) == (True, 64)
    (again,) = loaded.engine.generate([ids[0].tolist()], params)
    assert (again.cached_tokens, again.token_ids) == (32, reference_steps(reference, ids, 6)[0])


def test_a_prefix_passes_between_the_device_and_a_cpu(loaded, llama, reference, tmp_path):
    on_cpu = NeuronModelForCausalLM.from_pretrained(llama, target="cpu", enforce_eager=True, is_prefix_caching=True)
    for seed, (maker, user) in enumerate([(loaded, on_cpu), (on_cpu, loaded)], 3):
        ids = prompt(36, seed)
        maker.engine.save_prefix(ids[0, :32].tolist(), tmp_path / f"{seed}")
        user.engine.load_prefix(tmp_path / f"{seed}")
        (output,) = user.engine.generate([ids[0].tolist()], SamplingParams(max_tokens=4, temperature=0))
        assert (output.cached_tokens, output.token_ids) == (32, reference_steps(reference, ids, 4)[0])
