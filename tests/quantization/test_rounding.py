import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optimum_ext.modeling.weights import ShardedWeight, Slice, StoredTensor
from optimum_ext.plan.sharding import slice_quantized
from optimum_ext.quantization.matrix import dequantize, quantize
from optimum_ext.quantization.scheme import Scheme
from tests.backends.kernels import random

KINDS = st.sampled_from(["int8", "int4", "fp8"])


@given(kind=KINDS, depth=st.integers(1, 200), group=st.integers(1, 250), size=st.sampled_from([1e-20, 1e-3, 1e30]))
def test_each_weight_is_within_half_a_step_of_its_groups_range(kind, depth, group, size):
    weight = random(4, depth) * size
    weight[0], weight[1] = 0, weight[1].abs()
    values = dequantize(quantize(weight, Scheme.ours(kind, group, depth)))
    for part, rounded in zip(weight.double().split(group, 1), values.split(group, 1), strict=True):
        low, high = part.amin(1, keepdim=True).clamp(max=0), part.amax(1, keepdim=True).clamp(min=0)
        largest = high.maximum(-low)
        steps = {
            "int8": largest / 127,
            "int4": (high - low) / 15,
            "fp8": (part.abs() / 8).maximum(largest / 448 / 512),
        }
        assert ((rounded - part).abs() <= steps[kind] * 0.505).all()  # a scale is rounded up to bfloat16


@given(kind=KINDS, depth=st.integers(1, 300), group=st.sampled_from([1, 7, 32, 48, 128, 999]), ranks=st.integers(2, 5))
def test_the_ranks_slices_hold_the_very_same_values_and_zeros_beyond(kind, depth, group, ranks):
    part = StoredTensor("weight", (5, depth), ("hidden", "mlp"), scheme=Scheme.ours(kind, group, depth))
    whole, schemes = quantize(random(5, depth), part.scheme), set()
    for rank in range(ranks):
        rows, columns = takes = Slice.share(5, ranks, rank), Slice.share(depth, ranks, rank)
        schemes.add(scheme := ShardedWeight((part,), False, (takes,)).scheme)
        expected = torch.zeros(rows.size, columns.size)
        expected[: len(rows), : len(columns)] = dequantize(whole)[rows.start : rows.stop, columns.start : columns.stop]
        assert torch.equal(dequantize(slice_quantized(whole, takes, scheme)), expected)
    assert len(schemes) == 1


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_a_matrix_too_large_to_round_at_once_is_rounded_as_its_rows_are(kind):
    weight, scheme = random(700, 1000), Scheme.ours(kind, None, 1000)
    rows = [dequantize(quantize(row[None], scheme)) for row in weight]
    assert torch.equal(dequantize(quantize(weight, scheme)), torch.cat(rows))
