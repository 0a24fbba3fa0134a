"""capacity_factor against transformers' own layers, with the experts run in a plain loop from its definition."""

import math
from fractions import Fraction
from functools import partial

import pytest
import torch
from torch.nn.functional import silu

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from tests.checkpoints import IS_TRANSFORMERS_4, TOLERANCE, assert_each_row_as_if_alone, prompt, reference_steps
from tests.families import LONGROPE, build_family


class Capped:
    """Called as a model of transformers. A sequence's prompt is the longest of `prompts` that it starts with."""

    chunk = 10**6

    def __init__(self, model, factor, prompts, renormalises):
        self.model, self.factor, self.prompts, self.renormalises = model, Fraction(str(factor)), prompts, renormalises
        for layer in model.model.layers:
            if hasattr(mlp := getattr(layer, "block_sparse_moe", None) or layer.mlp, "experts"):
                mlp.forward = partial(self.mixture, mlp)

    def __call__(self, ids, **options):
        self.length = max(prompt.shape[1] for prompt in self.prompts if torch.equal(prompt, ids[:, : prompt.shape[1]]))
        self.assignments = self.dropped = 0
        return self.model(ids, **options)

    def mixture(self, layer, hidden):
        count, top_k = len(layer.gate.weight), self.model.config.num_experts_per_tok
        result = torch.zeros_like(hidden)
        for position, x in enumerate(hidden[0]):
            if position % self.chunk == 0:
                size, taken = min(self.chunk, self.length - position), [0] * count
                capacity = min(size, math.ceil(size * top_k * self.factor / count))
            weights, experts = (layer.gate.weight @ x).softmax(0).topk(top_k)
            kept = dict(zip(experts.tolist(), weights, strict=True))
            for expert in experts.tolist() if position < self.length else ():
                self.assignments, taken[expert] = self.assignments + 1, taken[expert] + 1
                if taken[expert] > capacity:
                    self.dropped += 1
                    del kept[expert]
            for expert, weight in kept.items():
                share = weight / sum(kept.values()) if self.renormalises else weight
                result[0, position] += share * run_expert(layer.experts, expert, x)
        return (result, None) if IS_TRANSFORMERS_4 else result


def run_expert(experts, index, x):
    if IS_TRANSFORMERS_4:
        return experts[index](x)
    gate, up = (experts.gate_up_proj[index] @ x).chunk(2)
    return experts.down_proj[index] @ (silu(gate) * up)


def capped_mixtral(folder, factor, prompts, **changes):
    return Capped(build_family(folder, "mixtral", **changes), factor, prompts, renormalises=True)


def test_rows_keep_their_first_tokens_without_competing_and_generated_ones_are_never_dropped(load, tmp_path):
    prompts = [prompt(41), prompt(3), prompt(25)]
    reference = capped_mixtral(tmp_path, 0.8, prompts)
    model = load(tmp_path, batch_size=3, sequence_length=64, capacity_factor=0.8)
    assert_each_row_as_if_alone(model, reference, prompts)


@pytest.mark.parametrize("factor", [0.1, 1.1, 50])
def test_a_model_that_does_not_renormalise_loses_the_dropped_weight(factor, tmp_path):
    prompts = [prompt(10), prompt(50)]
    reference = Capped(build_family(tmp_path, "qwen3_moe"), factor, prompts, renormalises=False)
    model = NeuronModelForCausalLM.from_pretrained(tmp_path, enforce_eager=True, batch_size=2, capacity_factor=factor)
    assert_each_row_as_if_alone(model, reference, prompts, count=2)


def test_the_bucket_does_not_change_the_logits(load, tmp_path):
    ids = prompt(25)
    reference = capped_mixtral(tmp_path, 0.8, [ids])
    small, large = (
        load(tmp_path, context_encoding_buckets=[bucket], sequence_length=400, capacity_factor=0.8)(ids).logits
        for bucket in (32, 300)
    )
    torch.testing.assert_close(small, large, atol=1e-4, rtol=0)
    torch.testing.assert_close(small, reference(ids).logits, atol=TOLERANCE, rtol=0)
    assert (small - load(tmp_path)(ids).logits).abs().max() > 0.1


def test_the_share_that_was_dropped_is_reported(load, tmp_path):
    ids = prompt(41)
    (reference := capped_mixtral(tmp_path, 0.8, [ids]))(ids)
    engine = load(tmp_path, capacity_factor=0.8).engine
    engine.generate([ids[0].tolist()], SamplingParams(max_tokens=5))
    assert reference.dropped > 0
    assert (engine.stats.expert_assignments, engine.stats.dropped_assignments) == (41 * 2 * 2, reference.dropped)
    assert engine.stats.dropped_share == reference.dropped / reference.assignments


def test_a_preempted_request_is_capped_as_it_first_was(load, tmp_path):
    prompts = [prompt(20), prompt(19)]
    reference = capped_mixtral(tmp_path, 0.8, prompts)
    model = load(tmp_path, batch_size=2, sequence_length=40, pa_block_size=4, pa_num_blocks=12, capacity_factor=0.8)
    with pytest.warns(UserWarning, match="encoded again"):
        assert_each_row_as_if_alone(model, reference, prompts, count=12)
    assert model.engine.stats.preemptions > 0


@pytest.mark.parametrize("settings", [{}, {"speculation_length": 2}])
def test_a_preempted_request_that_has_outgrown_max_context_length(settings, load, tmp_path):
    prompts = [prompt(9), torch.full((1, 10), 9)]
    reference = capped_mixtral(tmp_path, 0.8, prompts)
    sizes = {"max_context_length": 10, "sequence_length": 40, "pa_block_size": 4, "pa_num_blocks": 11}
    engine = load(tmp_path, batch_size=2, capacity_factor=0.8, **sizes, **settings).engine
    outputs = engine.generate([ids[0] for ids in prompts], SamplingParams(max_tokens=24, ignore_eos=True))
    assert [output.token_ids for output in outputs] == [reference_steps(reference, ids, 24)[0] for ids in prompts]
    assert engine.stats.preemptions > 0


def test_each_chunk_has_its_own_capacity_wherever_its_steps_fall(load, tmp_path):
    prompts = [prompt(21), prompt(3), prompt(34)]
    reference = capped_mixtral(tmp_path, 0.8, prompts)
    reference.chunk = 10
    model = load(tmp_path, batch_size=3, sequence_length=64, capacity_factor=0.8, prefill_chunk_size=10)
    assert_each_row_as_if_alone(model, reference, prompts)
    assert model.verify().passed


def test_crossing_longropes_threshold_drops_no_generated_token(load, tmp_path):
    reference = capped_mixtral(tmp_path, 0.8, [prompt(20)], rope_scaling=LONGROPE, head_dim=12)
    assert_each_row_as_if_alone(load(tmp_path, sequence_length=64, capacity_factor=0.8), reference, [prompt(20)], 16)


def test_a_model_without_experts_refuses_it(llama):
    with pytest.raises(errors.IncompatibleConfigError, match=r"capacity_factor=1\.0.*has no experts"):
        NeuronModelForCausalLM.from_pretrained(llama, capacity_factor=1.0)
