"""Stands in for aws-neuron/neuronx-distributed at fbac349, on the CPU.

The signatures, and what is refused, follow trace/model_builder_v2.py, trace/functions.py, trace/parallel_context.py and
trace/nxd_model/nxd_model.py there. A saved model holds traced graphs and no weights, and runs only the traced shapes.
"""

import inspect
import os
import pickle

import stand_in_runtime
import torch
import torch._higher_order_ops.triton_kernel_wrap  # unpickling a graph needs it, and doesn't import it
from stand_in_compiler import compile_with, device, record
from torch.fx.experimental.proxy_tensor import make_fx

from .trace import model_builder_v2

_parallel_states = []


def _platform():
    if not (target := os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or device()):
        raise RuntimeError("Unsupported Platform. Set NEURON_PLATFORM_TARGET_OVERRIDE")
    return target


if "NEURON_LOGICAL_NC_CONFIG" not in os.environ:  # as modules/moe/model_utils.py does at import
    _platform()


def traced_world_size():
    """What NxDParallelState has torch.distributed and torch-xla say. It isn't the SDK's."""
    return _parallel_states[-1].world_size


def _describe(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


class NxDParallelState:
    def __init__(
        self,
        world_size=1,
        rank=0,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        context_parallel_size=1,
        expert_model_parallel_size=1,
        lnc_size=None,
    ):
        assert world_size == tensor_model_parallel_size * pipeline_model_parallel_size
        assert not torch.distributed.is_initialized(), "the real group would be used, whatever world_size says"
        self.world_size = world_size
        self.lnc_size = lnc_size or 1 + (_platform() in ("trn2", "trn3"))

    def __enter__(self):
        os.environ.setdefault("NEURON_RT_ROOT_COMM_ID", "localhost:62182")  # as torch-xla's Neuron plug-in may
        _parallel_states.append(self)
        return self

    def __exit__(self, exc_type, exc_val, exc_tb):
        _parallel_states.pop()


class ModelBuilder:
    def __init__(self, model, weights_to_skip_layout_optimization=None):
        assert _parallel_states
        self._model, self._skipped = model, weights_to_skip_layout_optimization or set()
        self.world_size, self.trace_artifacts_collection = traced_world_size(), {}

    def trace(self, args=None, kwargs=None, tag=None, spmd=True):
        model, parameters = self._model, inspect.signature(self._model.forward).parameters.values()
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
            raise NotImplementedError("Methods with *args or **kwargs are not supported.")
        if not isinstance(args, tuple) or not all(isinstance(arg, torch.Tensor) for arg in args):
            raise ValueError("args must be either None, a single tensor, or a tuple of tensors")
        weights, buffers = dict(model.named_parameters()), dict(model.named_buffers())

        def run(own_weights, own_buffers, *inputs):
            model._parameters.update(own_weights)
            model._buffers.update(own_buffers)
            results = model(*inputs)
            return results, {name: new for name, new in model._buffers.items() if new is not own_buffers[name]}

        try:
            graph = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(weights, buffers, *args)
        finally:
            model._parameters.update(weights)
            model._buffers.update(buffers)
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.topk.default:
                raise RuntimeError("torch-xla lowers topk to a sort")
            if getattr(getattr(node.target, "_schema", None), "is_mutable", False) and node.args[0].op == "placeholder":
                raise RuntimeError("In-place updates of a buffer, a parameter or an input are not supported")
        graph.graph.set_codegen(torch.fx.graph.CodeGen())
        graph.recompile()
        self.trace_artifacts_collection[tag] = graph, *map(_describe, (dict(enumerate(args)), weights, buffers))
        return self

    def compile(self, priority_model_key=None, compiler_workdir=None, compiler_args=None, max_workers=None):
        if priority_model_key and priority_model_key not in self.trace_artifacts_collection:
            raise ValueError(f"Invalid priority_model_key: {priority_model_key}")
        results = {}
        record(event="build", max_workers=max_workers)
        try:
            if not self._skipped <= dict(self._model.named_parameters()).keys():
                raise ValueError("Invalid weights in skip set")
            if priority_model_key:
                layout = model_builder_v2.compile_layout_transformer(self._skipped, compiler_workdir)
                results["layout_transformer"] = layout
            for tag in self.trace_artifacts_collection:
                results[tag] = compile_with(compiler_args[tag], os.path.join(compiler_workdir, tag), tag=tag)
                results[tag].is_laid_out = bool(priority_model_key)
        except Exception as error:
            raise RuntimeError("Compilation process failed") from error
        return self._build_nxd_model(compilation_results=results)

    def _build_nxd_model(self, compilation_results):
        model = NxDModel(self.world_size, layout_transformer=compilation_results.get("layout_transformer"))
        for key, traced in self.trace_artifacts_collection.items():
            model.add(key, traced, compilation_results[key])
        return model


class _OnDevice:
    def __init__(self, tensor):
        self._tensor = tensor

    def cpu(self):
        record(event="download", shape=list(self._tensor.shape))
        return self._tensor.clone()


class NxDModel(torch.nn.Module):
    def __init__(
        self, world_size, start_rank=None, local_ranks_size=None, state_initializer=None, layout_transformer=None
    ):
        super().__init__()
        assert local_ranks_size in (None, world_size) if start_rank is None else local_ranks_size is not None
        self.world_size, self.start_rank = world_size, start_rank or 0
        self.local_ranks_size, self.layout_transformer = local_ranks_size or world_size, layout_transformer
        self.loaded_on_neuron, self._traces = False, {}

    def add(self, key, trace_artifacts, compilation_artifacts):
        """Each program keeps the local_ranks_size of this moment, whatever `load` is told."""
        assert compilation_artifacts.is_laid_out == (self.layout_transformer is not None)
        assert not self.layout_transformer or self.layout_transformer.lnc == compilation_artifacts.lnc
        self._traces[key] = trace_artifacts[:2]
        self._saved = self._traces, *trace_artifacts[2:], compilation_artifacts, self.local_ranks_size
        return self

    def save(self, path_to_save, save_weights=False):
        with open(path_to_save, "wb") as file:
            pickle.dump((self.world_size, self._saved), file)

    @classmethod
    def load(cls, path_to_model, start_rank=None, local_ranks_size=None):
        with open(path_to_model, "rb") as file:
            world_size, saved = pickle.load(file)
        model = cls(world_size, start_rank, local_ranks_size)
        model._saved = saved
        return model

    def set_weights(self, sharded_checkpoint):
        if not len(sharded_checkpoint) == self.local_ranks_size == self._saved[-1]:
            raise RuntimeError(f"The programs were built for {self._saved[-1]} local ranks")
        stand_in_runtime.start()
        (weights,) = sharded_checkpoint
        if _describe(weights) != self._saved[1]:
            raise RuntimeError("The weights aren't those that were traced")
        self.weights = [{name: weights[name].clone() for name in self._saved[1]}]
        if name := os.environ.get("STAND_IN_SPOILS"):
            self.weights[0][name] *= 1.2

    def to_neuron(self):
        *_, buffers, options, _ = self._saved
        cores = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 1 + (device() in ("trn2", "trn3"))))
        if (options.target, options.lnc) != (device(), cores):
            raise RuntimeError("The PyTorch Neuron Runtime could not be initialized for this NEFF")
        self.states = [{name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in buffers.items()}]
        if self.world_size > 1:
            stand_in_runtime.join(self.start_rank, self.world_size)
        self.loaded_on_neuron = True

    def read_from_neuron_buffer(self, buffer_key, rank):
        record(event="read", key=buffer_key)
        return self.states[rank][buffer_key].clone()

    def write_to_neuron_buffer(self, tensor, buffer_key, rank):
        if tensor.shape != self.states[rank][buffer_key].shape:
            raise KeyError(f"Cannot write tensor of shape {tensor.shape}")
        self.states[rank][buffer_key].copy_(tensor)

    def forward(self, *args, model_name=None, forward_mode="default", **kwargs):
        if not self.loaded_on_neuron:
            raise RuntimeError("Model not initialized. Call set_weights() followed by to_neuron()")
        assert forward_mode in ("ranked", "async"), "only these modes are stood in for"
        inputs, (graph, traced) = [by_rank[0] for by_rank in args], self._saved[0][model_name]
        if _describe(dict(enumerate(inputs))) != traced:
            raise KeyError(f"No route for {[list(each.shape) for each in inputs]}")
        record(event="run", tag=model_name, mode=forward_mode)
        states = self.states[0]
        results = graph(*self.weights[0].values(), *states.values(), *inputs)
        count = len(results) - len(states)
        for state, result in zip(states.values(), results[count:], strict=True):
            state.data.copy_(result)
        if os.environ.get("NEURON_FAIL_ON_NAN") and results[0].isnan().any():
            raise RuntimeError("Failed to execute the model status=1003 message=Numerical Error")
        return [[_OnDevice(result)] for result in results[:count]]
