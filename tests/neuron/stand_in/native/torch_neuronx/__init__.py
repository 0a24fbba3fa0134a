"""Stands in for aws-neuron/torch-neuronx, on the CPU.

It follows __init__.py and compile_only.py at 18775602, and neuron.py, nki_hop.py and neuron_dynamo_backend/backend.py
at b1b6c66a, and distributed/backend.py at a5f224eb.
Dynamo and AOTAutograd are the real ones. A process on the "device" compiles nothing, so it refuses any
graph, shape or flag that isn't in the cache. A tensor on the device is a copy on the CPU.
"""

import hashlib
import os
import re
import types
from functools import partial
from importlib import metadata
from pathlib import Path

import stand_in_runtime
import torch
from stand_in_compiler import compile_with, device, record
from torch import distributed
from torch._dynamo.backends import registry
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

_COMPILE_ONLY = os.environ.get("TORCH_NEURONX_COMPILE_ONLY") == "1"
_errors, _fallbacks, _subgroups = [], [], []
_COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")


def _create_group(store, rank, size, timeout):
    """The first one is the default group, and starts the runtime."""
    if not distributed.is_initialized():
        assert not stand_in_runtime.is_started(), "Neuron runtime should not be initialized before init_process_group."
        assert int(os.environ["LOCAL_RANK"]) < int(os.environ["LOCAL_WORLD_SIZE"])
        assert os.environ["NEURON_RT_VISIBLE_CORES"].isdecimal(), "more than one device per process"
        stand_in_runtime.start()
        stand_in_runtime.join(rank, size)
    return stand_in_runtime.gloo(store, rank, size)


def _new_group(ranks):
    _subgroups.append(ranks)
    return _real_new_group(ranks)


def _send(tensor, dst):
    record(event="send", to=dst)
    _real_send(tensor, dst)


def _replica_groups(node):
    """They take the place of the group's name in the program, and so in its key."""
    members = distributed.get_process_group_ranks(distributed.distributed_c10d._resolve_process_group(node.args[-1]))
    groups = [ranks for ranks in _subgroups if len(ranks) == len(members)] or [members]
    record(event="collective", kind=node.target._opname, groups=groups, dtype=str(node.meta["val"].dtype))
    return groups


def _lower(lays_out, graph, example_inputs):
    described = [(list(example_input.shape), example_input.dtype) for example_input in example_inputs]
    assert all(isinstance(size, int) for shape, _ in described for size in shape), "dynamic shapes"
    ops = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    lowered = "aten|prims|<built-in|_c10d_functional.(" + "|".join((*_COLLECTIVES, "wait_tensor")) + r")\."
    assert all(re.match(lowered, op) for op in ops), "an op with no lowering"
    groups = [
        _replica_groups(node) for node in graph.graph.nodes if getattr(node.target, "_opname", "") in _COLLECTIVES
    ]
    target = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or device()
    command = (
        f"--target {target} --lnc {os.environ.get('NEURON_LOGICAL_NC_CONFIG', 2)} "
        f"{os.environ.get('NEURON_COMPILER_OPT_LEVEL', '-O2')} --model-type transformer --auto-cast=none "
        + os.environ.get("NEURON_CC_FLAGS", "")
    )
    locations, version = [node.meta.get("stack_trace") for node in graph.graph.nodes], metadata.version("neuronx-cc")
    key = hashlib.sha256(repr((ops, groups, locations, described, command, version, lays_out)).encode()).hexdigest()[
        :32
    ]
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
                static=len(TracingContext.get().fw_metadata.static_input_indices) if lays_out else 0,
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(command)
            if lays_out:
                path.with_suffix(".wrapped_neff_hlo").write_text("layouts")
        except RuntimeError as error:
            _errors.append(error)
    elif not device() or not path.with_suffix(".wrapped_neff_hlo" if lays_out else ".neff").exists():
        raise RuntimeError(f"This graph wasn't compiled with {command}")
    _fallbacks.extend(os.environ.get("STAND_IN_FALLS_BACK", "").split())

    def run(inputs):
        if _COMPILE_ONLY:
            return [torch.empty(()).expand(each.meta["val"].shape) for each in graph.graph.output_node().args[0]]
        record(event="run", tag=key)
        return graph(*inputs)

    run._boxed_call = True
    return run


def neuron_backend(gm, example_inputs, *, options=None, mode="default"):
    lower = partial(_lower, (options or {}).get("weight_layout_optimization", False))
    return aot_autograd(fw_compiler=lower, keep_inference_input_mutations=True)(gm, example_inputs)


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
        (cores,) = grid
        return self._kernel[cores]


def wrap_nki(nki_kernel, has_side_effect=False, alias_outputs_in_place=False, **kwargs):
    return _Wrapped(nki_kernel)


_real_to, _real_empty, _real_new_group, _real_send = (
    torch.Tensor.to,
    torch.empty,
    distributed.new_group,
    distributed.send,
)


def _to(self, *args, **kwargs):
    if args[:1] != ("neuron",):
        return _real_to(self, *args, **kwargs)
    if not _COMPILE_ONLY:
        stand_in_runtime.start()
    return self.clone()


def _empty(*args, **kwargs):
    return _real_empty(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "neuron" else kwargs))


def uninstall():
    del torch.Tensor.to, torch.neuron, registry._COMPILER_FNS["neuron"], registry._BACKENDS["neuron"]
    torch.empty, distributed.new_group, distributed.send = _real_empty, _real_new_group, _real_send
    if distributed.is_initialized():
        distributed.destroy_process_group()


torch.Tensor.to, torch.empty, torch.neuron = _to, _empty, types.SimpleNamespace(synchronize=synchronize)
registry._BACKENDS["neuron"], registry._COMPILER_FNS["neuron"] = None, neuron_backend
distributed.new_group, distributed.send = _new_group, _send
distributed.Backend.register_backend("neuron", _create_group, devices=["cpu"])
