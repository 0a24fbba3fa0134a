"""Traced functions against torch itself, at sizes other than those that they were traced on."""

from fractions import Fraction
from itertools import combinations_with_replacement

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from optimum_ext import errors
from optimum_ext.backends.cpu.tracing import EXAMPLES, trace
from optimum_ext.modeling.layers.mlp import ACTIVATIONS
from optimum_ext.ops.graph import Operand
from tests.backends.kernels import compiled, ints

WIDTH = 42
X, IDS = Operand(("tokens", WIDTH), torch.float32), Operand(("tokens",), torch.int32)
GAIN = torch.linspace(-2, 2, WIDTH).bfloat16()


def in_place(x, ids):
    y = x.clone()
    y[:, 1:] += y[:, :-1].clone()
    y[:, 0] = 3
    return y.mul_(2).sigmoid_()


WITH_KERNELS = {
    "arithmetic": lambda x, ids: (
        (1 - x) * (x + 2) / (x.abs() + 1) - torch.add(-x, x, alpha=3) + x.reciprocal().clamp(-9, 9)
    ),
    "powers": lambda x, ids: x**2 + x**3 + x.abs() ** 0.5 + (1 + x * x) ** -0.5 + x.abs().sqrt() * (x * x + 1).rsqrt(),
    "functions": lambda x, ids: x.exp().log() + x.abs().log1p() + x.cos() * (x * 1000).sin() + x.erf() + x.tanh(),
    "dtypes": lambda x, ids: x.bfloat16().float() * GAIN + x.half().float() + x.int() + (x.bfloat16() * GAIN).float(),
    "integers": lambda x, ids: ((ids - 5) // 3 + (ids - 5) % 4 + (ids - 5).div(-3, rounding_mode="trunc") * ids) / 2,
    "masks": lambda x, ids: torch.where(((x > 0) & (x <= 1)) | ~(ids[:, None] != 2), x, -1.0).masked_fill(x >= 2, 7),
    "large integers": lambda x, ids: ((ids.long() + 2**40).masked_fill(ids > 9, 0.0) % 7).float(),
    "broadcasts": lambda x, ids: x.unflatten(1, (7, 6)) * ids[:, None, None] + x[:, None, :6].maximum(x[:, 6:13, None]),
    "strides": lambda x, ids: torch.cat((x[:, 1::2], x[:, ::2], x[:, WIDTH:]), 1).unflatten(1, (6, 7)).mT,
    "stack and pad": lambda x, ids: functional.pad(torch.stack((x, -x)), (1, 2, 0, 0, 1, 0), value=4.0),
    "reductions": lambda x, ids: x.sum(1) + x.mean(-1) + x.amax(1) * x.amin(1) + x.unflatten(1, (6, 7)).sum(1).amax(1),
    "across tokens": lambda x, ids: (x + 1) - (x + 1).mean(0, keepdim=True) + (x * 2).softmax(0),
    "softmax": lambda x, ids: (x * 30).softmax(1),
    "top-k": lambda x, ids: x.topk(5).values + x.topk(5).indices + x.gather(1, x.topk(5).indices),
    "rows by index": lambda x, ids: (x * 2).index_select(0, ids.clamp(0, x.shape[0] - 1)) + x * 2,
    "columns by index": lambda x, ids: x.index_select(1, ids[:1] % WIDTH),
    "scatter": lambda x, ids: torch.zeros_like(x).scatter_add(1, (x.abs() * 4).long().clamp(max=WIDTH - 1), x),
    "ranges": lambda x, ids: torch.arange(x.shape[0])[:, None] + torch.arange(3, 3 + WIDTH) + x.new_full((1,), 0.5),
    "triangle": lambda x, ids: x @ x.new_ones(WIDTH, WIDTH).triu(1),
    "a square of the tokens": lambda x, ids: (x[:, :1] * x[:, 1]).sum(1),
    "literals": lambda x, ids: x[:, :3] * torch.tensor([1.0, 2.0, 3.0]).add_(1) + torch.tensor(2.0),
    "in place": in_place,
    "an input as it is": lambda x, ids: x,
}
WITHOUT_KERNELS = {
    "aten.cumsum.default": lambda x, ids: (x * 2).cumsum(0) + 1,
    "aten.sort.default": lambda x, ids: sum(x.sort(1)),
    "aten.sum.default": lambda x, ids: x * x.sum() / 100,
    "aten.repeat.default": lambda x, ids: x[:1].repeat(x.shape[0], 2),
    "aten.index.Tensor": lambda x, ids: x[:, ids[:1].long()],
    "aten.cumsum_.default": lambda x, ids: (x + 1).cumsum_(1),
    "aten._to_copy.default": lambda x, ids: x.double().float(),
}


def inputs(tokens):
    generator = torch.Generator().manual_seed(tokens)
    return 2 * torch.randn(tokens, WIDTH, generator=generator), torch.randint(12, (tokens,), generator=generator).int()


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("name", WITH_KERNELS | WITHOUT_KERNELS)
def test_a_program_computes_what_torch_does(kernels, name):
    function = (WITH_KERNELS | WITHOUT_KERNELS)[name]
    assert trace(function, [X, IDS]).program.callbacks == (name,) * (name in WITHOUT_KERNELS)
    run = compiled(kernels, function, X, IDS)
    for tokens in (1, 2, 16, 301, 1):
        torch.testing.assert_close(run(*inputs(tokens)), [function(*inputs(tokens))], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_has_a_kernel_that_is_accurate_and_keeps_nan(kernels, name):
    line = Operand(("tokens",), torch.float32)
    x = torch.cat((torch.linspace(-30, 30, 6001), torch.logspace(-20, 4, 99), -torch.logspace(-20, 4, 99)))
    x = torch.cat((x, torch.tensor([torch.nan])))
    assert not trace(ACTIVATIONS[name], [line]).program.callbacks
    (result,) = compiled(kernels, ACTIVATIONS[name], line)(x)
    torch.testing.assert_close(result, ACTIVATIONS[name](x.double()).float(), atol=1e-6, rtol=2e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_16_bits_is_torchs_at_every_value_and_tie(kernels, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = (every[1:].double() / 2 + every[:-1].double() / 2).float()
    x = torch.cat((every, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([65520.0, 1e38])))
    (result,) = compiled(kernels, lambda x: x.to(dtype).float(), Operand(("tokens",), torch.float32))(x)
    torch.testing.assert_close(result, x.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a - b.mean(1, keepdim=True),
    lambda a, b: a - b.mean(0, keepdim=True),
    lambda a, b: a + b[:1],
    lambda a, b: torch.cat((a[:, 20:], b[:, :20]), 1),
    lambda a, b: a.index_select(0, (b[:, 0] > 100).int()),
    lambda a, b: a.unflatten(1, (6, 7)).mT.flatten(1) + b,
    lambda a, b: (a + 0).add_(b),
    lambda a, b: a * GAIN.float(),
]


@pytest.mark.usefixtures("threads")
@settings(max_examples=40)
@given(
    plan=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=12)
)
def test_fusing_loops_and_sharing_memory_change_no_result(kernels, plan):
    def function(x, ids):
        values = [x]
        for step, first, second in plan:
            values.append(step(values[-1 - first % len(values)], values[second % len(values)]))
        return [values[-1], values[len(values) // 2]]

    torch.testing.assert_close(
        compiled(kernels, function, X, IDS)(*inputs(200)), function(*inputs(200)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, ids: x.index_select(0, ids), "take: an index is out of range"),
        (lambda x, ids: x.gather(1, ids[:, None].long()), "gather: an index is out of range"),
        (lambda x, ids: x.scatter_add(1, ids[:, None].long(), x[:, :1]), "scatter_add: an index is out of range"),
        (lambda x, ids: x[:, 0] + 1 // (ids + 1), "div_floor: the divisor is zero"),
    ],
)
def test_a_bad_value_on_any_thread_is_an_error_and_the_next_call_works(kernels, function, message):
    run, (x, _) = compiled(kernels, function, X, IDS), inputs(500)
    with pytest.raises(errors.StepError, match=message):
        run(x, ints([0] * 499 + [-1]))
    torch.testing.assert_close(run(x, ints([1] * 500)), [function(x, ints([1] * 500))])


def test_an_error_of_torchs_in_a_callback_reaches_the_caller(kernels):
    run = compiled(kernels, lambda x, ids: x[:, ids[:1].long()], X, IDS)
    with pytest.raises(IndexError, match="index 99 is out of bounds"):
        run(inputs(1)[0], ints([99]))


def test_the_example_sizes_tell_every_name_and_product_of_two_apart():
    products = [[a * b for a, b in zip(*pair, strict=True)] for pair in combinations_with_replacement(EXAMPLES, 2)]
    slopes = [Fraction(c - a, b - a) for a, b, c in (*EXAMPLES, *products)]
    assert len(set(slopes)) == len(slopes)
