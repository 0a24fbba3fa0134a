from functools import partial

import pytest

from optimum_ext import NeuronModelForCausalLM

SHAPES = {"batch_size": 2, "sequence_length": 64, "pa_block_size": 6}


@pytest.fixture
def _closing():
    models = []
    yield models
    for model in models:
        model.close()


def _load(models, backend, folder, **settings):
    how = {"enforce_eager": True} if backend == "eager" else {"require_compiled": True}
    if backend == "cuda":  # all on one GPU, so that any machine with one can run this
        ranks = settings.get("tp_degree", 1) * settings.get("pp_degree", 1) * settings.get("ep_degree", 1)
        how["device_ids"] = [0] * ranks
    target = "cuda" if backend == "cuda" else "cpu"
    models.append(NeuronModelForCausalLM.from_pretrained(folder, target=target, **how, **SHAPES | settings))
    return models[-1]


@pytest.fixture(params=["eager", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def load(request, _closing):
    """`from_pretrained` on each back end, for a model whose workers end with the test."""
    return partial(_load, _closing, request.param)


@pytest.fixture
def eager(_closing):
    return partial(_load, _closing, "eager")
