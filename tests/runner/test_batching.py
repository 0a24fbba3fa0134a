"""Whatever the batch, the padding, the bucket or the pool, a row's result is its own."""

import pytest
import torch

from optimum_ext.backends.buckets import Buckets
from optimum_ext.engine.executor import Row, Want
from optimum_ext.plan.resolve import make_plan
from optimum_ext.runner.batches import lay_out_rows
from optimum_ext.runner.model_runner import limits_of
from tests.checkpoints import TOLERANCE, assert_each_row_as_if_alone, pad, prompt


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_with_eos_on_either_side_has_no_effect(side, load, llama, reference):
    assert_each_row_as_if_alone(load(llama, batch_size=2), reference, [prompt(3), prompt(17)], side=side)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 4, 5])
def test_any_number_of_rows_runs_on_a_batch_of_four(rows, continuous, load, llama, reference):
    model = load(llama, batch_size=4, continuous_batching=continuous)
    assert_each_row_as_if_alone(model, reference, [prompt(1 + 4 * row) for row in range(rows)])


@pytest.mark.parametrize("buckets", [[128, 256], None])
@pytest.mark.parametrize("length", [125, 127, 128, 129])
def test_the_edge_of_a_bucket_changes_nothing(length, buckets, load, llama, reference):
    settings = {"context_encoding_buckets": buckets, "token_generation_buckets": buckets}
    model = load(llama, sequence_length=256, enable_bucketing=bool(buckets), **settings)
    assert_each_row_as_if_alone(model, reference, [prompt(length)])


def test_prompts_too_long_to_share_one_call_all_run(load, llama, reference):
    assert_each_row_as_if_alone(load(llama, batch_size=3), reference, [prompt(500, seed) for seed in range(3)], count=2)


def test_a_small_pool_with_stale_nan_preempts_and_changes_nothing(load, llama, reference):
    model = load(llama, batch_size=3, pa_block_size=4, pa_num_blocks=7, sequence_length=32, max_context_length=10)
    for pool in model.engine.core.executor.graph_runner.cache.values():
        pool.fill_(torch.nan)
    with pytest.warns(UserWarning, match="rows advance together.*pa_num_blocks"):
        assert_each_row_as_if_alone(model, reference, [prompt(length) for length in (9, 7, 8)], count=12)
    assert model.engine.stats.preemptions > 0


@pytest.mark.parametrize("side", ["left", "right"])
def test_forward_gives_every_tokens_logits_and_keeps_no_state(side, load, llama, reference):
    model, prompts = load(llama, batch_size=2, sequence_length=40), [prompt(40), prompt(1), prompt(17)]
    inputs = pad(prompts, side)
    logits = model(**inputs).logits
    assert logits.shape == (3, 40, 259)
    for row, ids in enumerate(prompts):
        unpadded = logits[row, inputs["attention_mask"][row].bool()]
        torch.testing.assert_close(unpadded, reference(ids).logits[0], atol=TOLERANCE, rtol=0)
    assert torch.equal(model(**inputs).logits, logits)
    assert model.engine.stats.free_pages == model.engine.stats.total_pages


def test_static_calls_take_the_smallest_bucket_and_pad_to_the_scratch_page(llama):
    plan = make_plan(llama, {"batch_size": 3, "sequence_length": 300, "context_encoding_buckets": [4, 128]})
    rows = [
        Row([9] * size, start, start + size, [[5] * 10], Want.TOKEN, None)
        for start, size in [(128, 1), (0, 3), (0, 129)]
    ]
    calls = list(Buckets.dense(plan.config).divide(rows))
    assert calls == [([1], (1, 4, 4)), ([2], (1, 300, 300)), ([0], (3, 1, 300))]
    arrays = lay_out_rows(rows[1:2], calls[0][1], limits_of(plan)).arrays
    assert (arrays["tokens"].tolist(), arrays["slots.0"].tolist()) == ([9, 9, 9, 0], [160, 161, 162, 0])
