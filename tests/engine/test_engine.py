import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from tests.checkpoints import BOS, TOLERANCE, edit_json, prompt, reference_steps


def test_text_messages_and_ids_are_all_prompts(model, reference):
    tokenizer = model.tokenizer
    prompts = ["Hi", [{"role": "user", "content": "Hi"}], [7, 8, 9]]
    expected = [tokenizer("Hi").input_ids, tokenizer("[user] Hi\n[assistant]").input_ids, [7, 8, 9]]
    outputs = model.engine.generate(prompts, [SamplingParams(max_tokens=count) for count in (3, 4, 5)])
    for output, ids, count in zip(outputs, expected, (3, 4, 5), strict=True):
        assert (output.prompt_token_ids, output.finish_reason) == (ids, "length")
        assert output.token_ids == reference_steps(reference, torch.tensor([ids]), count)[0]
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    bare = model.engine.generate("Hi", SamplingParams(max_tokens=1), add_special_tokens=False)
    assert BOS not in bare[0].prompt_token_ids


def test_steps_report_what_moved_and_abort_frees_pages(model, reference):
    engine, params = model.engine, SamplingParams(max_tokens=4)
    kept, dropped = (engine.add_request(prompt(40, seed)[0], params) for seed in (0, 1))
    assert [(output.request_id, len(output.token_ids)) for output in engine.step()] == [(kept, 1), (dropped, 1)]
    engine.abort(dropped)
    assert engine.stats.total_pages - engine.stats.free_pages == 2
    model.generate(prompt(3), max_new_tokens=10)  # its steps finish the other request too
    (output,) = engine.step()
    assert output.token_ids == reference_steps(reference, prompt(40), 4)[0]
    assert not engine.has_unfinished()
    assert engine.stats.free_pages == engine.stats.total_pages


def test_logprobs_are_the_models_own(model, reference):
    (output,) = model.engine.generate([prompt(5)[0].tolist()], SamplingParams(max_tokens=3, logprobs=2))
    for reported, logits in zip(output.logprobs, reference_steps(reference, prompt(5), 3)[1], strict=True):
        values, ids = logits.log_softmax(0).topk(2)
        assert reported == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=TOLERANCE)


def test_unset_parameters_come_from_the_checkpoint(checkpoint, reference):
    edit_json(checkpoint / "generation_config.json", repetition_penalty=3.0)
    engine = NeuronModelForCausalLM.from_pretrained(checkpoint, sequence_length=40).engine
    (output,) = engine.generate([prompt(5)[0].tolist()], SamplingParams(ignore_eos=True))
    expected = reference.generate(prompt(5), max_length=40, repetition_penalty=3.0, eos_token_id=None)
    assert output.token_ids == expected[0, 5:].tolist()


def test_a_stop_string_ends_a_request_and_is_left_out(model):
    letter = model.tokenizer.convert_tokens_to_ids("a")
    (output,) = model.engine.generate("x", SamplingParams(logit_bias={letter: 100}, stop="aaa"))
    assert (output.text, output.token_ids, output.finish_reason) == ("", [letter] * 3, "stop")


def test_one_prompt_may_be_a_tensor(model):
    (output,) = model.engine.generate(torch.tensor([5, 6, 7]), SamplingParams(max_tokens=1))
    assert output.prompt_token_ids == [5, 6, 7]


def test_token_ids_may_be_tensors_within_a_list(model):
    params = SamplingParams(stop_token_ids=[2, torch.tensor(30), torch.tensor([31])], max_tokens=1)
    (output,) = model.engine.generate([torch.tensor(5), 6], params)
    assert (output.prompt_token_ids, params.stop_token_ids) == ([5, 6], (2, 30, 31))


def test_the_checkpoints_stop_strings_apply_and_what_cannot_is_warned_of(checkpoint, model):
    edit_json(checkpoint / "generation_config.json", stop_strings=["aa"], num_beams=3)
    params = SamplingParams(logit_bias={model.tokenizer.convert_tokens_to_ids("a"): 100})
    with pytest.warns(UserWarning, match="num_beams"):
        (output,) = NeuronModelForCausalLM.from_pretrained(checkpoint).engine.generate("x", params)
    assert (len(output.token_ids), output.finish_reason) == (2, "stop")


@pytest.mark.parametrize("settings", [{}, {"speculation_length": 3}, {"async_mode": True}], ids=str)
def test_the_checkpoints_logits_processors_apply(settings, checkpoint, reference):
    plain = reference_steps(reference, prompt(5), 12)[0]
    options = {"suppress_tokens": [plain[1]], "no_repeat_ngram_size": 1}
    edit_json(checkpoint / "generation_config.json", **options)
    engine = NeuronModelForCausalLM.from_pretrained(checkpoint, enforce_eager=True, **settings).engine
    engine.add_request(prompt(5)[0], SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0))
    *_, output = (output for _ in iter(engine.has_unfinished, False) for output in engine.step())
    expected = reference.generate(prompt(5), max_new_tokens=12, eos_token_id=None, **options)[0, 5:].tolist()
    assert (output.token_ids, [next(iter(each)) for each in output.logprobs]) == (expected, expected)
    assert expected != plain


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([""], None, "empty"),
        (["fine", []], None, "empty"),
        (["fine", 3.5], None, "A prompt is text"),
        (["\udcff"], None, "not valid Unicode"),
        (["fine"], SamplingParams(logit_bias={9999: 1}), "logit_bias has the token id 9999"),
        (["fine"], SamplingParams(stop_token_ids=[9999]), "stop_token_ids has the token id 9999"),
        ([[7] * 200], SamplingParams(max_tokens=50), "prompt is too long.*sequence_length of 250 or more"),
        ([[7] * 200], None, "sequence_length of 512 or more, for an answer of up to 312 tokens"),
        ([[7] * 512], None, "the model was made for 512 tokens"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], None, "text only, but a message has an image"),
        ([[{"content": "Hi"}]], None, "with a role"),
        (["fine"], [SamplingParams()] * 2, "1 prompts and 2"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_none_behind(prompts, params, message, model):
    with pytest.raises(errors.InputError, match=message):
        model.engine.generate(prompts, params)
    model.engine.step()
    assert model.engine.stats.free_pages == model.engine.stats.total_pages
