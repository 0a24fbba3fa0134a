"""Whole models on the cuda back end. Without a GPU its kernels are interpreted, and nothing is recorded."""

from functools import partial
from unittest import mock

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, NeuronModelForImageTextToText, SamplingParams, errors, ops
from optimum_ext.backends import registry
from optimum_ext.backends.backend import Backend
from optimum_ext.backends.cuda import inductor
from optimum_ext.backends.cuda.forms import VERIFIED
from optimum_ext.backends.cuda.kernels import kernel
from optimum_ext.backends.cuda.runner import CudaRecorder, CudaRunner
from optimum_ext.backends.cuda.warm_up import run_warm_up
from tests.adapters import SLOTS, assert_each_row_has_its_adapter, build_adapters, with_adapters
from tests.checkpoints import assert_each_row_as_if_alone, build, prompt
from tests.draft_heads import assert_drafts_as_reference, build_eagle
from tests.encoders import assert_same_outputs, batch, build_for, class_for
from tests.families import VARIED, build_family
from tests.quantization.stored import MIXED, export, in_transformers
from tests.runner.test_images import assert_answers_as_transformers
from tests.vision import build_with_vision, chat_of, picture

pytestmark = pytest.mark.filterwarnings("error:The CUDA kernel", "error:A step can't be recorded")


class InterpretedRunner(CudaRunner):
    def bind(self, graph, weights):
        if self._compiled:
            return super().bind(graph, weights)
        return partial(inductor.with_kernels(graph, torch.float32), weights)

    def make_recorder(self):
        return lambda function: function


def load(device, monkeypatch, folder, is_compiled=False, cls=NeuronModelForCausalLM, **settings):
    class Interpreted(Backend):
        name, targets = "cuda", ("cpu",)

        def compile(self, plan, defer_compile=False):
            graphs = plan.graphs() if is_compiled else []
            self._compiled = {
                repr(graph): inductor.compile_graph(graph, torch.float32, self.device) for graph in graphs
            }

        def make_runner(self, setup):
            return InterpretedRunner(self.device, setup, self._compiled, is_strict=False)

    if device == "cpu":
        monkeypatch.setattr(registry, "BACKENDS", [Interpreted, *registry.BACKENDS])
    return cls.from_pretrained(folder, target=device, **{"batch_size": 2, "sequence_length": 64} | settings)


def on_gpu(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, target="cuda", require_compiled=True, **settings)


@pytest.mark.full
def test_the_warm_up_checks_every_kernel_that_requests_need(device, monkeypatch, llama):
    model = load(device, monkeypatch, llama, quantization="int8")
    for verified in VERIFIED.values():
        monkeypatch.setattr(verified, "_verdicts", {})
    core = model.engine.core
    run_warm_up(core.executor, model.plan.config, core.limits, is_serving=True)
    for verified in VERIFIED.values():
        monkeypatch.setattr(verified, "_problem", mock.Mock(side_effect=AssertionError(f"{verified.name} was missed")))
    outputs = model.engine.generate([[5] * 3, [6] * 41], SamplingParams(max_tokens=2, ignore_eos=True))
    assert [len(output.token_ids) for output in outputs] == [2, 2]


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_dense_model_matches_transformers(device, monkeypatch, llama, reference, is_compiled):
    model = load(device, monkeypatch, llama, is_compiled)
    assert model.backend == "cuda"
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(20)], count=3)


@pytest.mark.full
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_quantized_mixture_matches_transformers(device, monkeypatch, tmp_path, is_compiled):
    build_family(tmp_path / "in", "qwen3_moe")
    artifact = export(tmp_path / "in", tmp_path / "out", **MIXED)
    model = load(device, monkeypatch, artifact, is_compiled, enforce_eager=False)
    assert_each_row_as_if_alone(model, in_transformers(artifact), [prompt(9)], count=2)


@pytest.mark.full
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("model_type", ["mpnet", "modernbert"])
def test_an_encoder_matches_transformers(device, monkeypatch, tmp_path, model_type, is_compiled):
    reference = build_for(tmp_path, model_type, "text-classification")
    model = load(device, monkeypatch, tmp_path, is_compiled, class_for("text-classification"))
    assert_same_outputs(model, reference, batch(reference, (20, 1, 9)))


@pytest.mark.full
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_an_image_is_read_as_in_transformers(device, monkeypatch, tmp_path, family, is_compiled):
    others = build_with_vision(tmp_path, family)
    model = load(device, monkeypatch, tmp_path, is_compiled, NeuronModelForImageTextToText)
    assert_answers_as_transformers(model, *others, [chat_of(picture(2, 17, 17), "And?")])


@pytest.mark.cuda
def test_generating_replays_and_copies_no_pool(llama):
    model = on_gpu(llama, batch_size=2, pa_num_blocks=50_000)
    run = lambda: model.engine.generate([[5, 6, 7]], SamplingParams(max_tokens=9, ignore_eos=True))  # noqa: E731
    run()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        run()
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 8
    assert (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        < model.engine.core.executor.graph_runner.cache["cache.0.keys"].nbytes / 10
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings",
    [
        {"torch_dtype": "bfloat16"},
        {"torch_dtype": "float16", "quantization": "int4", "kv_cache_dtype": "int8"},
        {"torch_dtype": "bfloat16", "quantization": "fp8", "on_device_sampling": True},
    ],
    ids=str,
)
def test_a_model_in_16_bits_passes_verify(tmp_path, settings):
    build(tmp_path, hidden_size=128, intermediate_size=256, num_attention_heads=4, initializer_range=0.02)
    assert on_gpu(tmp_path, batch_size=2, **settings).verify().passed


@pytest.mark.cuda
@pytest.mark.parametrize("family", [*VARIED, "mpt", "qwen3_moe"])
def test_a_family_matches_transformers(tmp_path, family):
    reference = build_family(tmp_path, family)
    model = on_gpu(tmp_path, batch_size=2, sequence_length=64)
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(20)], count=6)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("family", "quantization", "kernels"),
    [
        ("llama", None, set()),
        ("llama", "int8", {"_multiply"}),
        ("llama", "int4", {"_multiply"}),
        ("llama", "fp8", {"_multiply"}),
        ("qwen3_moe", None, {"_multiply", "_sort"}),
    ],
    ids=["plain", "int8", "int4", "fp8", "experts"],
)
def test_a_model_in_bfloat16_runs_its_kernels_and_no_portable_form(
    tmp_path, monkeypatch, family, quantization, kernels
):
    build_family(tmp_path, family, hidden_size=128, intermediate_size=256, num_attention_heads=4)
    settings = {"torch_dtype": "bfloat16", "quantization": quantization, "batch_size": 2, "sequence_length": 256}
    model = on_gpu(tmp_path, **settings)
    monkeypatch.setattr(kernel, "launch", launch := mock.Mock(wraps=kernel.launch))
    monkeypatch.setattr(torch, "_scaled_mm", fp8_product := mock.Mock(wraps=torch._scaled_mm))
    monkeypatch.setattr(CudaRecorder, "__call__", mock.Mock(side_effect=AssertionError("The warm-up missed a shape")))
    for verified in VERIFIED.values():  # a kernel's check calls it too, so the warm-up must have done them all
        monkeypatch.setattr(verified, "portable", mock.Mock(side_effect=AssertionError(f"Portable {verified.name}")))
    for length in (100, 5):
        model.engine.generate([prompt(length)[0].tolist()], SamplingParams(max_tokens=4, ignore_eos=True))
    in_bfloat16 = {call.args[0].__name__ for call in launch.call_args_list if call.args[2].dtype == torch.bfloat16}
    assert in_bfloat16 >= {"_write", "_attend"} | (kernels - {"_sort"})
    assert {call.args[0].__name__ for call in launch.call_args_list} >= {"_sample", *kernels}
    assert fp8_product.called == (quantization == "fp8" and torch.cuda.get_device_capability() >= (8, 9))


@pytest.mark.cuda
def test_a_kernel_that_fails_stops_a_load_under_require_compiled(llama, monkeypatch):
    attention = VERIFIED[ops.paged_attention]
    for name, value in (("_verdicts", {}), ("_reported", set()), ("fault", None), ("_problem", lambda *_: "failed")):
        monkeypatch.setattr(attention, name, value)
    with pytest.raises(errors.CompilationError, match="paged_attention failed"), pytest.warns(match="CUDA kernel"):
        on_gpu(llama)


@pytest.mark.cuda
def test_a_capture_works_after_one_that_the_driver_refused(python):
    script = """
import pytest, torch
from optimum_ext.backends.cuda.runner import CudaRecorder
x = torch.ones(4, device="cuda")
(x * 2).sum().item()
with pytest.raises(RuntimeError):
    CudaRecorder(x.device)(lambda: {"y": x.sum().item()})
replay = CudaRecorder(x.device)(lambda: {"y": x * 2})
x.fill_(3)
torch.cuda.empty_cache()
assert replay()["y"].tolist() == [6] * 4
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.full
@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_row_has_its_adapter(device, monkeypatch, tmp_path, is_compiled):
    references = build_adapters(tmp_path)
    model = load(device, monkeypatch, tmp_path / "base", is_compiled, **SLOTS)
    assert_each_row_has_its_adapter(with_adapters(model, tmp_path), references, count=2)


@pytest.mark.full
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_draft_head_drafts(device, monkeypatch, tmp_path, is_compiled):
    reference = build(tmp_path / "model", num_hidden_layers=3)
    predict = build_eagle(tmp_path / "head", reference)
    model = load(device, monkeypatch, tmp_path / "model", is_compiled, draft_model=tmp_path / "head")
    assert_drafts_as_reference(model, reference, predict, [prompt(2), prompt(5)], count=7)
