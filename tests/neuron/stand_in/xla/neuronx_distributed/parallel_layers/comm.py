"""As parallel_layers/comm.py at fbac349, which hands these to torch-xla. So does this, if a tensor is torch-xla's."""

from neuronx_distributed import traced_world_size
from stand_in_compiler import record
from stand_in_runtime import collective


def _xm():
    from torch_xla.core import xla_model

    return xla_model


def _trace(x, kind, groups):
    assert isinstance(groups, list), "only explicit replica groups are stood in for"
    record(event="collective", kind=kind, groups=groups, dtype=str(x.dtype))
    return collective(x, kind, [rank for group in groups for rank in group], len(groups[0]))


def all_reduce(op_type, tensor_bucket, groups, pin_layout=True):
    """In place. In a world of one, torch-xla does nothing."""
    if tensor_bucket[0].device.type == "xla":
        return _xm().all_reduce(op_type, tensor_bucket, groups=groups, pin_layout=pin_layout)
    assert op_type == "sum"
    return [x.copy_(_trace(x, "sum", groups)) if traced_world_size() > 1 else x for x in tensor_bucket]


def all_gather(input, dim=0, groups=None, output=None, pin_layout=True):
    if input.device.type == "xla":
        return _xm().all_gather(input, dim=dim, groups=groups, output=output, pin_layout=pin_layout)
    assert (dim, output) == (0, None)
    return _trace(input, "gather", groups)


def reduce_scatter(reduce_type, input, scale, scatter_dim, shard_count, groups=None, output=None, pin_layout=True):
    if input.device.type == "xla":
        return _xm().reduce_scatter(reduce_type, input, scale, scatter_dim, shard_count, groups, output, pin_layout)
    assert (reduce_type, scale, scatter_dim, shard_count, output) == ("sum", 1, 0, len(groups[0]), None)
    assert len(input) % shard_count == 0
    return _trace(input, "scatter", groups)
