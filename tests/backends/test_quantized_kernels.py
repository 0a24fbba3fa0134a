"""The kernels for quantized weights against their portable forms, and those against the formats' definition."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from optimum_ext import errors
from optimum_ext.backends.cpu.packing import Packing
from optimum_ext.modeling.layers.linear import routed_experts
from optimum_ext.ops.quantized import embed_codes, flatten, linear_codes, routed_codes, swiglu_codes
from optimum_ext.quantization.matrix import Quantized, from_codes
from optimum_ext.quantization.scheme import Scheme
from tests.backends.kernels import SWIGLU, experts_by_definition, ints, random

KINDS = ["int8", "int4", "fp8", "mxfp4"]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
GROUPS = st.sampled_from([32, 32, 64, 128, 96, 1000, 1, 7, 16, 50])


def any_codes(scheme, *shape):
    """A matrix or a stack with codes from the whole range, and its values by the definition."""
    generator, scheme = torch.Generator().manual_seed(sum(shape)), scheme.within(shape[-1])
    groups = (*shape[:-1], -(-shape[-1] // scheme.group))
    codes, zeros = (
        torch.randint(2**scheme.bits, each, generator=generator, dtype=torch.uint8) for each in (shape, groups)
    )
    scales = (0.5 + torch.rand(groups, generator=generator)) * (-1.0) ** zeros / 2**scheme.bits
    scales, zeros = scales if scheme.wide_scales else scales.bfloat16(), zeros if scheme.has_zeros else None
    group_of = torch.arange(shape[-1]) // scheme.group
    if scheme.kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
        values = codes.view(torch.float8_e4m3fn).float()
    elif scheme.kind == "mxfp4":
        values = 2 * torch.tensor([sign * size for sign in (1, -1) for size in E2M1])[codes.long()]
    else:
        values = codes.float() - (2**scheme.bits / 2 if zeros is None else zeros[..., group_of].float())
    return from_codes(scheme, codes, scales, zeros), values * scales[..., group_of].float()


def packed(kernels, matrix):
    if matrix.codes.dim() == 3:
        each = [packed(kernels, matrix.map(lambda part, at=at: part[at])) for at in range(len(matrix.codes))]
        return replace(each[0], codes=torch.stack([item.codes for item in each]))
    packing = Packing(matrix.scheme, len(matrix.codes), matrix.depth, kernels.lanes)
    packing.pack(matrix, codes := torch.empty(packing.shape, dtype=torch.uint8))
    torch.testing.assert_close(packing.unpack(codes).parts, matrix.parts, atol=0, rtol=0)
    return Quantized(matrix.scheme, matrix.depth, codes, dtype=matrix.dtype)


def whole_numbers(rows, depth):
    """Activations that rounding to int8 leaves as they are, also in pairs, with another scale for each 64."""
    x = (30 * random(rows, depth)).round().clamp(-63, 63)
    x[:, ::32], x[:, 1::32], x[:, 2::32] = 127 * (-1.0) ** torch.arange(rows)[:, None], 0, 0
    return x * 2.0 ** (-6 - (torch.arange(rows)[:, None] + torch.arange(depth) // 64) % 3)


def assert_near(actual, expected, share, least=0.0):
    torch.testing.assert_close(actual, expected, atol=max(share * expected.abs().max().item(), least), rtol=0)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(
    rows=st.integers(1, 13) | st.integers(1, 130),
    columns=st.integers(1, 100),
    depth=st.integers(1, 300),
    group=GROUPS,
    has_zeros=st.booleans(),
    wide=st.booleans(),
)
@example(rows=3, columns=20, depth=576, group=128, has_zeros=True, wide=False)
@example(rows=300, columns=1024, depth=70, group=64, has_zeros=True, wide=False)
@example(rows=400, columns=20, depth=1500, group=64, has_zeros=False, wide=False)
def test_linear_layers_follow_the_definition(kernels, kind, rows, columns, depth, group, has_zeros, wide):
    both, (gate_values, up_values) = any_codes(
        Scheme(kind, group, has_zeros and "fp" not in kind, wide), 2, columns, depth
    )
    gate, up = (both.map(lambda part, at=at: part[at]) for at in range(2))
    x, own_gate, own_up = whole_numbers(rows, depth), packed(kernels, gate), packed(kernels, up)
    product, tokens = x @ gate_values.T, ints([columns - 1, 0, columns // 2])
    last_bit = 2**-24 * (x.abs() @ gate_values.abs().T).max().item()  # of a sum whose terms may all but cancel
    for op, expected, portable, tuned in (
        (linear_codes, product, (x, gate, columns), (x, own_gate, columns)),
        (swiglu_codes, silu(product) * (x @ up_values.T), (x, gate, up, columns), (x, own_gate, own_up, columns)),
        (embed_codes, gate_values[tokens], (tokens, gate, columns, depth), (tokens, own_gate, columns, depth)),
    ):
        assert_near(op(*flatten(*portable)), expected, 2e-5)
        assert_near(kernels.call(op, *flatten(*tuned)), expected, 2e-5, last_bit * (op is linear_codes))
    narrow = flatten(x, replace(own_gate, dtype=torch.bfloat16), columns)  # a weight may then be rounded to that
    moved = (2**-8 * gate_values.abs()).maximum(largest_of_each_64(gate_values) / 128 * (kind == "fp8"))  # or to int8
    assert (
        (kernels.call(linear_codes, *narrow) - product).abs() <= x.abs() @ moved.T + 2e-5 * product.abs().max()
    ).all()


def largest_of_each_64(values):
    return torch.cat([block.abs().amax(1, keepdim=True).expand_as(block) for block in values.split(64, 1)], 1)


@pytest.mark.parametrize("top_code", [126, 71, 63, 9, 3], ids="codes up to {}".format)
@pytest.mark.parametrize("group", [64, 128, 200])
def test_fp8_in_a_16_bit_model_is_rounded_to_int8_by_a_power_of_two(kernels, top_code, group):
    codes = torch.randint(top_code + 1, (37, 200), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    codes |= 128 * (random(37, 200) < 0).to(torch.uint8)
    values, scales = codes.view(torch.float8_e4m3fn).float(), random(37, -(-200 // group))
    steps = 2 ** (largest_of_each_64(values).log2().floor().clamp(min=-7) - 6)
    rounded = (values / steps).round() * steps * scales[:, torch.arange(200) // group]
    matrix = packed(kernels, from_codes(Scheme("fp8", group, wide_scales=True), codes, scales))
    x = whole_numbers(17, 200)
    assert_near(kernels.call(linear_codes, *flatten(x, replace(matrix, dtype=torch.bfloat16), 37)), x @ rounded.T, 2e-5)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_rows_result_is_the_same_alone_and_in_a_batch(kernels, kind):
    matrix, x = packed(kernels, any_codes(Scheme.ours(kind, None, 300), 50, 300)[0]), random(37, 300)
    alone = [kernels.call(linear_codes, *flatten(row, matrix, 50)) for row in x.split(1)]
    assert torch.equal(kernels.call(linear_codes, *flatten(x, matrix, 50)), torch.cat(alone))


@pytest.mark.parametrize("scheme", [Scheme("int8", 64), Scheme("int8", 32), Scheme("int4", 64, True)], ids=repr)
@pytest.mark.parametrize("rows", [2, 6])
def test_the_largest_codes_and_activations_overflow_nothing(kernels, scheme, rows):
    top, ones = 2**scheme.bits - 1, torch.tensor([[1.0], [-1.0]]).repeat(rows // 2, 128)
    codes, groups = torch.tensor([[top], [0]], dtype=torch.uint8).repeat(1, 128), 128 // scheme.group
    zeros = top - codes[:, :groups] if scheme.has_zeros else None
    matrix = packed(kernels, from_codes(scheme, codes, torch.ones(2, groups).bfloat16(), zeros))
    values = torch.tensor([15.0, -15.0] if scheme.has_zeros else [127.0, -128.0])
    one_of_each_pair = ones * torch.tensor([1, 0, 0, 1]).repeat(32)
    for x, share in ((one_of_each_pair, 1e-6), (ones, 1 / 126)):  # where a pair shares 127 steps, each gets 64
        assert_near(kernels.call(linear_codes, *flatten(x, matrix, 2)), x.sum(1, keepdim=True) * values, share)


@pytest.mark.parametrize("kind", KINDS)
def test_an_outlier_coarsens_only_its_own_block_and_nan_reaches_the_result(kernels, kind):
    (matrix, values), x = any_codes(Scheme.ours(kind, None, 256), 30, 256), random(4, 256)
    x[0, 5], x[1], x[2, 200], x[3, 9] = 1000, 0, torch.nan, torch.inf
    steps = x[0].abs().view(-1, 64).amax(1).repeat_interleave(64) / 127
    result = kernels.call(linear_codes, *flatten(x, packed(kernels, matrix), 30))
    assert ((result[0] - values @ x[0]).abs() <= values.abs() @ steps / 2).all()
    assert (result[1].count_nonzero(), result[2:].isfinite().any()) == (0, False)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(
    tokens=st.sampled_from([1, 1, 2, 13, 70]),
    count=st.integers(1, 6),
    hidden=st.integers(8, 150),
    width=st.integers(8, 100),
    groups=st.tuples(GROUPS, GROUPS),
    scales_input=st.integers(0, 1),
)
@example(tokens=500, count=2, hidden=1500, width=40, groups=(32, 32), scales_input=0)
def test_experts_follow_their_definition(kernels, kind, tokens, count, hidden, width, groups, scales_input):
    first, second = (Scheme(kind, group, kind == "int4") for group in groups)
    (both, values), (down, down_values) = (
        any_codes(first, 2, count, width, hidden),
        any_codes(second, count, hidden, width),
    )
    stacks = [both.map(lambda part: part[0]), both.map(lambda part: part[1]), down]
    x, gates = whole_numbers(tokens, hidden), (random(tokens, count) + 0.2).clamp(min=0)
    rest = (width, max(1, int((gates != 0).sum(1).max())), scales_input, None, 1.0, *SWIGLU)
    expected = experts_by_definition(x, gates, *values, down_values, scales_input)
    assert_near(routed_experts(x, gates, *stacks, *rest), expected, 2e-5)
    tuned = kernels.call(routed_codes, *flatten(x, gates, *(packed(kernels, stack) for stack in stacks), *rest))
    # Rounding to int8 moves each inner activation by at most half a step, and a pair's sizes may share the 127 steps.
    inner = silu(x @ values[0].mT * (gates.T[:, :, None] if scales_input else 1)) * (x @ values[1].mT)
    moved = (inner.abs().topk(2).values.sum(2) * gates.T).T @ down_values.abs().sum(2) / 254
    assert ((tuned - expected).abs() <= moved * (kind != "fp8") + 2e-5 * expected.abs().max()).all()


def test_a_matrix_of_another_size_or_form_is_an_error_not_a_crash(kernels):
    x, codes, _, _, form = flatten(random(2, 64), packed(kernels, any_codes(Scheme("int4", 32), 20, 64)[0]))
    for call, message in (
        ((linear_codes, x, codes, None, None, form, 200), "weight has the wrong shape"),
        ((linear_codes, x, codes, None, None, form ^ 1, 20), "weight has the wrong shape"),
        ((linear_codes, x, codes, None, None, form % 256, 20), "form is not valid"),
        ((linear_codes, x, codes.float(), None, None, form, 20), "weight has the wrong dtype"),
        ((swiglu_codes, x, codes, None, None, form, codes, None, None, form ^ 1, 20), "up has another form"),
        ((embed_codes, ints([20]), codes, None, None, form, 20, 64), "a token is out of range"),
    ):
        with pytest.raises(errors.StepError, match=message):
            kernels.call(*call)
