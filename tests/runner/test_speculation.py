from collections import Counter
from functools import partial

import pytest
import torch

from optimum_ext import IncompatibleConfigError, NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.backends.cpu.toolchain import runnable_instruction_sets
from tests.checkpoints import EOS, TOLERANCE, build, edit_tensors, pad, prompt, reference_steps
from tests.sampling import assert_follows

compiled = NeuronModelForCausalLM.from_pretrained


@pytest.mark.parametrize("way", ["lookup", "draft"])
def test_three_sampled_tokens_follow_the_targets_distribution(way, llama, draft, reference):
    """The second is the one that a draft stands in for, and the third comes from the logits after that draft."""
    allowed, ids, temperature = [10, 20, 30], [10, 20, 30, 20, 10, 10, 30, 30, 20], 2.0
    weights = {(): 1.0}
    for _ in range(3):
        logits = {new: reference(torch.tensor([[*ids, *new]])).logits[0, -1, allowed] for new in weights}
        chances = {new: (each / temperature).softmax(0).tolist() for new, each in logits.items()}
        weights = {
            (*new, token): weights[new] * chances[new][at] for new in weights for at, token in enumerate(allowed)
        }
    drafting = {"speculation_length": 2, "draft_model": draft if way == "draft" else None}
    engine = compiled(llama, target="cpu", batch_size=64, sequence_length=16, **drafting).engine
    options = {"max_tokens": 3, "temperature": temperature, "logit_bias": dict.fromkeys(allowed, 100)}
    outputs = engine.generate([ids] * 3000, [SamplingParams(seed=seed, **options) for seed in range(3000)])
    assert_follows(Counter(tuple(output.token_ids) for output in outputs), weights)
    assert 100 < engine.stats.accepted_tokens < engine.stats.draft_tokens - 100


@pytest.mark.parametrize("way", ["lookup", "assistant"])
def test_generate_drafts_for_a_batch_on_a_model_loaded_without_speculation(way, load, llama, draft, reference):
    model, prompts = load(llama, batch_size=2), [torch.full((1, 12), 9), prompt(5), prompt(20)]
    drafting = {"prompt_lookup_num_tokens": 4} if way == "lookup" else {"assistant_model": load(draft)}
    inputs = pad(prompts, "left") | drafting | {"max_new_tokens": 25, "eos_token_id": None, "pad_token_id": EOS}
    free = model.generate(**inputs)
    stats = model.engine.stats
    in_step = model.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    assert stats.draft_tokens > stats.accepted_tokens > 0
    assert model.engine.stats.accepted_tokens == 2 * stats.accepted_tokens
    for row, ids in enumerate(prompts):
        tokens, logits = reference_steps(reference, ids, 25)
        assert free[row, -25:].tolist() == in_step.sequences[row, -25:].tolist() == tokens
        torch.testing.assert_close(torch.stack(in_step.logits)[:, row], logits, atol=TOLERANCE, rtol=0)


def test_a_model_that_drafts_for_itself_is_always_right_also_when_it_samples(llama):
    model = compiled(llama)
    options = {"max_new_tokens": 25, "min_new_tokens": 25, "do_sample": True, "seed": 3, "repetition_penalty": 1.2}
    result = model.generate(prompt(6), assistant_model=model, num_assistant_tokens=5, **options)
    assert (model.engine.stats.draft_tokens, model.engine.stats.accepted_tokens) == (20, 20)
    assert torch.equal(result, model.generate(prompt(6), **options))


def test_generates_options_steer_a_drafter_that_came_with_the_model(llama):
    model = compiled(llama, draft_model=llama, speculation_length=1)
    model.generate(prompt(6), num_assistant_tokens=5, max_new_tokens=25, min_new_tokens=25)
    assert model.engine.stats.accepted_tokens == 20
    drafted = []
    for size in (1, 3):  # only the last token has come before, and a short match drafts only as many
        model = compiled(llama, speculation_length=4)
        hooks = {"logits_processor": [lambda ids, scores: scores.index_fill(1, torch.tensor([9]), 1e9)]}
        hooks["stopping_criteria"] = [lambda ids, scores: torch.tensor([ids.shape[1] == 8])]
        model.generate(torch.tensor([[9, 3, 4, 5, 6, 7]]), max_matching_ngram_size=size, **hooks)
        drafted.append(model.engine.stats.draft_tokens)
    assert drafted == [4, 1]


def test_a_draft_that_is_short_or_broken_only_stops_guessing(llama, checkpoint, reference):
    model, expected = compiled(llama), reference.generate(prompt(6), max_new_tokens=20)
    short = compiled(llama, sequence_length=10, on_device_sampling=True)
    assert torch.equal(model.generate(prompt(6), max_new_tokens=20, assistant_model=short), expected)
    assert model.engine.stats.accepted_tokens == 4
    edit_tensors(checkpoint, lambda all_: all_["model.norm.weight"].fill_(torch.nan))
    with pytest.warns(UserWarning, match="without its draft model"):
        assert torch.equal(model.generate(prompt(6), max_new_tokens=20, assistant_model=compiled(checkpoint)), expected)


@pytest.mark.parametrize("sizes", [(259, 300), (300, 259)])
def test_vocabularies_may_differ_by_their_padding_but_not_without_a_tokenizer_to_tell(sizes, tmp_path):
    reference, _ = (build(tmp_path / str(size), vocab_size=size, tokenizer=True) for size in sizes)
    model, draft = (compiled(tmp_path / str(size), enforce_eager=True, sequence_length=64) for size in sizes)
    options = {"max_new_tokens": 40, "eos_token_id": None}
    assert torch.equal(
        model.generate(prompt(6), assistant_model=draft, **options), reference.generate(prompt(6), **options)
    )
    build(tmp_path / "bare", vocab_size=sizes[1])
    with pytest.raises(IncompatibleConfigError, match="draft_model has another vocabulary"):
        compiled(tmp_path / str(sizes[0]), enforce_eager=True, draft_model=tmp_path / "bare")


def test_what_cannot_draft_is_refused_by_name(model, llama, reference):
    for options, message in [
        ({"assistant_model": reference}, "must be a NeuronModelForCausalLM"),
        ({"assistant_model": model, "prompt_lookup_num_tokens": 2}, "Give one"),
        ({"prompt_lookup_num_tokens": 128}, "n_active_tokens=128"),
    ]:
        with pytest.raises(errors.InputError, match=message):
            model.generate(prompt(4), **options)
    with pytest.raises(IncompatibleConfigError, match=r"prompt_lookup_num_tokens=2.*async_mode=True"):
        compiled(llama, async_mode=True).generate(prompt(4), prompt_lookup_num_tokens=2)
    with pytest.raises(IncompatibleConfigError, match=r"draft_model.*speculation_length=0"):
        compiled(llama, draft_model=llama, speculation_length=0)


@pytest.mark.parametrize("settings", [{"torch_dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_drafts_change_no_bit_in_narrow_formats(llama, settings):
    isa = [each for each in runnable_instruction_sets() if "amx" not in each][:1]  # whose tiles round otherwise
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=30, ignore_eos=True, logprobs=0)
    load = partial(
        NeuronModelForCausalLM.from_pretrained, llama, target="cpu", cpu_isa=isa, sequence_length=64, **settings
    )
    plain, drafting = load(), load(speculation_length=8, draft_model=load())
    ours, expected = (model.engine.generate([[5, 6, 7]], params)[0].logprobs for model in (drafting, plain))
    assert (ours, drafting.engine.stats.accepted_tokens > 16) == (expected, True)
