"""Other packages' layers on the cpu back end, where they may do what no kernel or no one program can."""

import ctypes
import json
from dataclasses import dataclass

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, errors, modeling, register_architecture
from optimum_ext.modeling import registry
from tests.checkpoints import TOLERANCE, prompt


def with_torchs_ops(x):
    return x + x.cumsum(1) / 50


def with_a_constant(x):
    return x.view(x.shape[0], -1) * torch.tensor([1.0, 0.5] * (x.shape[-1] // 2))


def with_a_division(x):
    return x * (x.shape[1:].numel() // (x != 0).sum(1, keepdim=True))


def by_the_number_of_tokens(x):
    return x * 2 if x.shape[0] > 20 else x


def by_length(x):
    return x * 2 if len(x) > 20 else x


def by_the_size_of_its_shape(x):
    return x * 2 if x.shape.numel() > 1000 else x


def by_a_slice(x):
    return x + x[:-25].sum(0) / 9


def by_every_other_token(x):
    return x + x[::2].mean(0)


def by_its_memory(x):
    ctypes.memmove((y := torch.empty_like(x)).data_ptr(), x.data_ptr(), x.nbytes)
    return 2 * y


def by_a_value(x):
    return x * 2 if x.abs().amax() > 0 else x


def by_a_list(x):
    return x * (1 + (x.tolist()[0][0] != 0))


def by_a_mask(x):
    return x * (1 + (len(x[x != 0]) > 0))


def broken(x):
    return x.missing()


@pytest.fixture
def load_with(llama, monkeypatch):
    """Llama with a function after its final norm, and in each block too if `everywhere`."""
    monkeypatch.setattr(registry, "_REGISTERED", {})

    def load(function, everywhere=False):
        @dataclass(frozen=True)
        class Norm(modeling.RMSNorm):
            name: str = function.__name__

            def __call__(self, weights, x):
                return function(super().__call__(weights, x))

        @register_architecture("llama")
        def build(config):
            norm = Norm(config.integer("hidden_size"), config.number("rms_norm_eps"))
            return modeling.stack(
                config, modeling.read_blocks(config, **{"norm": norm} if everywhere else {}), final_norm=norm
            )

        return NeuronModelForCausalLM.from_pretrained(llama, target="cpu", require_compiled=True)

    return load


def logits_with(function, reference, ids, everywhere):
    norms = [each for name, each in reference.named_modules() if name.endswith("norm" if everywhere else "model.norm")]
    hooks = [norm.register_forward_hook(lambda _, __, out: function(out[0])[None]) for norm in norms]
    try:
        return reference(ids).logits
    finally:
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize(
    ("function", "named"),
    [
        (with_torchs_ops, "aten.cumsum.default"),
        (with_a_constant, None),
        (with_a_division, "aten.sum.dim_IntList"),
        (by_the_number_of_tokens, "the whole head, since its Python computes with the number of tokens"),
        (by_length, "the whole head, since its Python computes with the number of tokens"),
        (by_the_size_of_its_shape, "the whole head, since its Python computes with the number of tokens"),
        (by_a_slice, "the whole head, since its Python computes with the number of tokens"),
        (by_every_other_token, "the whole head, since what it does changes with the number of tokens"),
        (by_its_memory, "the whole head, since its Python reads a tensor's values"),
        (by_a_value, "the whole head, since aten._local_scalar_dense.default depends on a tensor's values"),
        (by_a_list, "the whole head, since its Python reads a tensor's values"),
        (by_a_mask, "the whole head, since aten.index.Tensor depends on a tensor's values"),
    ],
)
def test_it_gives_transformers_logits_and_inspect_names_what_torch_runs(
    function, named, everywhere, load_with, reference, cli, tmp_path
):
    for _ in range(2):  # the second time its programs are in the cache
        model = load_with(function, everywhere)
        for ids in (prompt(4), prompt(30)):
            expected = logits_with(function, reference, ids, everywhere)
            torch.testing.assert_close(model(ids).logits, expected, atol=TOLERANCE, rtol=0)
    model.save_pretrained(tmp_path / "saved", disable_validation=True)
    (record,) = json.loads(cli("inspect", "-m", tmp_path / "saved", "--json")[1])["graphs"].values()
    assert named in record["ops left to torch"] if named else "ops left to torch" not in record
    assert named is None or named in cli("inspect", "-m", tmp_path / "saved")[1]


def test_a_layer_that_raises_is_quoted(load_with):
    with pytest.raises(errors.CompilationError, match=r"Tracing the head graph failed.*missing"):
        load_with(broken)
