"""Stands in for aws-neuron/torch-neuronx, on the CPU.

It follows __init__.py and compile_only.py at 18775602, and neuron.py, nki_hop.py and neuron_dynamo_backend/backend.py
at b1b6c66a. Dynamo and AOTAutograd are the real ones. A process on the "device" compiles nothing, so it refuses any
graph, shape or flag that isn't in the cache. A tensor on the device is a copy on the CPU.
"""

import hashlib
import os
import re
import types
from importlib import metadata
from pathlib import Path

import torch
from stand_in_compiler import compile_with, device, record
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd

_COMPILE_ONLY = os.environ.get("TORCH_NEURONX_COMPILE_ONLY") == "1"
_errors, _fallbacks = [], []


def _lower(graph, example_inputs):
    described = [(list(own.shape), own.dtype) for own in example_inputs]
    assert all(isinstance(size, int) for shape, _ in described for size in shape), "dynamic shapes"
    ops = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    assert not any(re.match(r"(?!aten|prims|<built-in)", op) for op in ops), "an op with no lowering"
    target = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or device()
    command = (
        f"--target {target} --lnc {os.environ.get('NEURON_LOGICAL_NC_CONFIG', 2)} "
        f"{os.environ.get('NEURON_COMPILER_OPT_LEVEL', '-O2')} --model-type transformer --auto-cast=none "
        + os.environ.get("NEURON_CC_FLAGS", "")
    )
    locations, version = [node.meta.get("stack_trace") for node in graph.graph.nodes], metadata.version("neuronx-cc")
    key = hashlib.sha256(repr((ops, locations, described, command, version)).encode()).hexdigest()[:32]
    path = Path(os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"], key[:2], key[2:4], f"{key}.neff")
    if "STAND_IN_CANT_LOWER" in os.environ:
        raise NotImplementedError("no lowering for aten.tril")
    if _COMPILE_ONLY or ("STAND_IN_COMPILES" in os.environ and not path.exists()):
        assert device() or os.environ["NEURON_RT_FAKE_INSTANCE_TYPE"].startswith(target)
        try:
            aliased = ops.count("aten.copy_.default")
            compile_with(
                command,
                Path(os.environ.get("TORCH_NEURONX_DEBUG_DIR", path.parent), "neuronx-cc", key),
                aliased=aliased,
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(command)
        except RuntimeError as error:
            _errors.append(error)
    elif not device() or not path.exists():
        raise RuntimeError(f"This graph wasn't compiled with {command}")
    _fallbacks.extend(os.environ.get("STAND_IN_FALLS_BACK", "").split())

    def run(inputs):
        if _COMPILE_ONLY:
            return [torch.empty(()).expand(own.meta["val"].shape) for own in graph.graph.output_node().args[0]]
        record(event="run", tag=key)
        return graph(*inputs)

    run._boxed_call = True
    return run


def neuron_backend(gm, example_inputs, *, options=None, mode="default"):
    return aot_autograd(fw_compiler=_lower, keep_inference_input_mutations=True)(gm, example_inputs)


def synchronize(device=None):
    if _errors:
        raise _errors[0]


def get_fallback_ops():
    return list(_fallbacks)


def clear_op_tracking():
    _fallbacks.clear()


class _Wrapped:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        record(event="kernel", grid=grid)
        return self._kernel.function


def wrap_nki(nki_kernel, has_side_effect=False, alias_outputs_in_place=False, **kwargs):
    return _Wrapped(nki_kernel)


_real_to, _real_empty = torch.Tensor.to, torch.empty


def _to(self, *args, **kwargs):
    return self.clone() if args[:1] == ("neuron",) else _real_to(self, *args, **kwargs)


def _empty(*args, **kwargs):
    return _real_empty(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "neuron" else kwargs))


def uninstall():
    del torch.Tensor.to, torch.neuron, registry._COMPILER_FNS["neuron"], registry._BACKENDS["neuron"]
    torch.empty = _real_empty


torch.Tensor.to, torch.empty, torch.neuron = _to, _empty, types.SimpleNamespace(synchronize=synchronize)
registry._BACKENDS["neuron"], registry._COMPILER_FNS["neuron"] = None, neuron_backend
