"""Whole models on the cuda back end. Without a GPU its kernels are interpreted, and nothing is recorded."""

from functools import partial

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams
from optimum_ext.backends import registry
from optimum_ext.backends.backend import Backend
from optimum_ext.backends.cuda import inductor
from optimum_ext.backends.cuda.runner import CudaRunner
from tests.checkpoints import assert_each_row_as_if_alone, build, prompt
from tests.families import build_family
from tests.quantization.stored import MIXED, export, in_transformers

pytestmark = pytest.mark.filterwarnings("error:The CUDA kernel", "error:A step can't be recorded")


class InterpretedRunner(CudaRunner):
    def bind(self, graph, weights):
        if self._compiled:
            return super().bind(graph, weights)
        return partial(inductor.with_kernels(graph, torch.float32), weights)

    def make_recorder(self):
        return lambda function: function


def load(device, monkeypatch, folder, is_compiled=False, **settings):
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
    return NeuronModelForCausalLM.from_pretrained(folder, target=device, batch_size=2, sequence_length=64, **settings)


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


@pytest.mark.cuda
def test_generating_replays_and_copies_no_pool(llama):
    model = NeuronModelForCausalLM.from_pretrained(llama, target="cuda", batch_size=2, pa_num_blocks=50_000)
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
    model = NeuronModelForCausalLM.from_pretrained(tmp_path, target="cuda", batch_size=2, **settings)
    assert model.verify().passed
