"""`generate` beside transformers' own."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import DynamicCache, GenerationConfig, StoppingCriteria, TextIteratorStreamer

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import TOLERANCE, pad, prompt

ROWS = torch.cat([prompt(6, seed) for seed in range(6)])  # more than the model's batch


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


class StopByRow(StoppingCriteria):
    def __call__(self, ids, scores, **_):
        return ids.shape[1] >= 8 + torch.arange(len(ids))


def favour_by_row(ids, scores):
    return scores + 5 * torch.nn.functional.one_hot(ids[:, -1] // 2 + torch.arange(len(ids)), scores.shape[1])


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_length": 11},
        {"max_new_tokens": 30, "repetition_penalty": 1.8},
        {"max_new_tokens": 12, "eos_token_id": list(range(50, 110)), "pad_token_id": 2},
        {"max_new_tokens": 12, "eos_token_id": list(range(50, 200)), "min_new_tokens": 4},
        {"max_new_tokens": 12, "eos_token_id": list(range(50, 200)), "min_length": 9},
        {"max_new_tokens": 12, "logits_processor": [favour_by_row]},
        {"max_new_tokens": 12, "stopping_criteria": [StopByRow()], "pad_token_id": 2},
        {"generation_config": GenerationConfig(max_new_tokens=9, repetition_penalty=1.5), "max_new_tokens": 7},
        {"max_new_tokens": 5, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"max_new_tokens": 3, "do_sample": True, "top_k": 1, "penalty_alpha": 0.6},
        {"max_new_tokens": 1, "position_ids": torch.arange(6).repeat(6, 1), "use_cache": False, "synced_gpus": False},
        {"max_new_tokens": 3, "output_attentions": False, "output_hidden_states": True, "logits_to_keep": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_give_what_transformers_gives(options, model, reference):
    inputs = {"input_ids": ROWS, "attention_mask": torch.ones_like(ROWS)}
    assert torch.equal(model.generate(**inputs, **options), reference.generate(**inputs, **options))


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, lambda value: np.array(value)[()]])
def test_options_may_be_tensors_or_numpy_values(wrap, model, reference):
    options = {"max_new_tokens": 12, "min_new_tokens": 2, "pad_token_id": 2, "repetition_penalty": 1.5}
    options |= {"eos_token_id": list(range(50, 110)), "suppress_tokens": [7, 8], "bad_words_ids": [[120], [121]]}
    expected = reference.generate(ROWS, **options)
    wrapped = {name: wrap(value) for name, value in options.items()}
    assert torch.equal(model.generate(ROWS, **wrapped), expected)
    config = GenerationConfig()
    vars(config).update(wrapped, eos_token_id=[50, *map(wrap, range(51, 110))], pad_token_id=wrap([2]))
    assert torch.equal(model.generate(ROWS, generation_config=config), expected)


def test_with_no_prompt_it_starts_from_the_bos_token(model, reference):
    assert torch.equal(model.generate(max_new_tokens=5), reference.generate(max_new_tokens=5))


def test_the_mask_may_come_second_as_in_optimum_neuron(model, reference):
    inputs, config = pad([prompt(3), prompt(6)], "left"), GenerationConfig(max_new_tokens=4)
    expected = reference.generate(**inputs, max_new_tokens=4)
    assert torch.equal(model.generate(inputs["input_ids"], inputs["attention_mask"], config), expected)


def test_output_router_logits_changes_no_token(model, reference):
    expected = reference.generate(prompt(4), max_new_tokens=3)
    assert torch.equal(model.generate(prompt(4), max_new_tokens=3, output_router_logits=False), expected)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_conversation_may_carry_its_cache_from_turn_to_turn(model, reference):
    def converse(each):
        options = {"max_new_tokens": 3, "return_dict_in_generate": True}
        first = each.generate(prompt(4), past_key_values=DynamicCache(), **options)
        longer = torch.cat((first.sequences, prompt(2)), dim=1)
        second = each.generate(longer, past_key_values=first.past_key_values, **options)
        return second.sequences, each(second.sequences[:, -1:], past_key_values=second.past_key_values).logits

    torch.testing.assert_close(converse(model), converse(reference), atol=TOLERANCE, rtol=0)
    model.reset()


def test_an_assistant_with_another_tokenizer_is_left_out_with_a_warning(model, reference):
    with pytest.warns(UserWarning, match="assistant_tokenizer"):
        output = model.generate(prompt(4), assistant_model=model, assistant_tokenizer=model.tokenizer)
    assert torch.equal(output, reference.generate(prompt(4), max_new_tokens=20))


@pytest.mark.parametrize("normalize_logits", [False, True])
def test_transition_scores_are_transformers(normalize_logits, model, reference):
    def transition_scores(each):
        output = each.generate(ROWS, max_new_tokens=4, return_dict_in_generate=True, output_scores=True)
        return each.compute_transition_scores(output.sequences, output.scores, normalize_logits=normalize_logits)

    torch.testing.assert_close(transition_scores(model), transition_scores(reference), atol=TOLERANCE, rtol=0)


def test_stop_strings_stop_where_transformers_does(model, reference):
    text = model.tokenizer.decode(reference.generate(ROWS[:1], max_new_tokens=30)[0, 12:])
    stop = next(text[i : i + 2] for i in range(len(text)) if text[i : i + 2].isascii())
    expected = reference.generate(ROWS[:1], max_new_tokens=40, stop_strings=stop, tokenizer=model.tokenizer)
    assert expected.shape[1] < 46
    assert torch.equal(model.generate(ROWS[:1], max_new_tokens=40, stop_strings=stop), expected)


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 7}, {"top_k": 0, "top_p": 0.8}, {"min_p": 0.1}, {"top_k": 20, "top_p": 0.9, "min_p": 0.05}],
)
def test_sampling_scores_are_transformers(filters, model, reference):
    options = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.3, "max_new_tokens": 1} | filters
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    ours, theirs = (each.generate(ROWS, attention_mask=torch.ones_like(ROWS), **options) for each in (model, reference))
    torch.testing.assert_close((ours.scores, ours.logits), (theirs.scores, theirs.logits), atol=TOLERANCE, rtol=0)


def test_a_streamer_gets_what_transformers_sends(model, reference):
    ours, theirs = Recorder(), Recorder()
    for each, streamer in ((model, ours), (reference, theirs)):
        each.generate(ROWS, attention_mask=torch.ones_like(ROWS), max_new_tokens=4, streamer=streamer)
    assert ours.seen == theirs.seen


def test_threads_may_stream_and_generate_at_once(model, reference):
    streamer = TextIteratorStreamer(model.tokenizer, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(model.generate, row[None], max_new_tokens=9) for row in ROWS]
        streamed = pool.submit(model.generate, ROWS[:1], max_new_tokens=9, streamer=streamer)
        assert "".join(streamer) == model.tokenizer.decode(streamed.result()[0, 6:])
    for row, call in zip(ROWS, calls, strict=True):
        assert torch.equal(call.result(), reference.generate(row[None], max_new_tokens=9))


def test_a_seed_or_torchs_own_makes_a_run_repeat(model):
    def draw(torch_seed, **options):
        torch.manual_seed(torch_seed)
        return model.generate(ROWS[:1], do_sample=True, num_return_sequences=2, max_new_tokens=8, **options).tolist()

    assert draw(0) == draw(0) != draw(1)
    assert draw(0, seed=5) == draw(1, seed=5) == draw(2, seed=5, streamer=Recorder()) != draw(0, seed=6)
    assert draw(0)[0] != draw(0)[1]


def test_output_stops_at_the_sequence_length_with_a_warning(load, llama, reference):
    model = load(llama, sequence_length=128)
    with pytest.warns(UserWarning, match=r"50 new tokens.*sequence_length=128 leaves room for 8"):
        output = model.generate(prompt(120), max_new_tokens=50)
    assert torch.equal(output, reference.generate(prompt(120), max_new_tokens=8))


def test_padding_does_not_count_against_the_sequence_length(model):
    inputs = {name: torch.nn.functional.pad(value, (200, 0)) for name, value in pad([prompt(5)], "left").items()}
    assert torch.equal(model.generate(**inputs)[:, 200:], model.generate(prompt(5)))


def test_without_a_mask_a_pad_token_that_is_not_eos_is_padding(model, reference):
    ids = torch.cat((torch.tensor([[2, 2]]), prompt(4)), dim=1)
    assert torch.equal(model.generate(ids, pad_token_id=2)[:, 2:], reference.generate(prompt(4), max_new_tokens=20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": prompt(0)}, "0 tokens.*127"),
        ({"attention_mask": torch.zeros(1, 4)}, "0 tokens.*127"),
        ({"input_ids": prompt(128)}, "128 tokens.*sequence_length=128"),
        ({"input_ids": None, "bos_token_id": None}, "no prompt"),
        ({"input_ids": torch.tensor([[259]])}, "token id 259.*258"),
        ({"input_ids": torch.tensor([[-1]])}, "token id -1"),
        ({"input_ids": torch.ones(1, 4)}, "whole numbers"),
        ({"input_ids": torch.tensor([4, 5])}, r"\[batch, length\]"),
        ({"input_ids": "text"}, "input_ids must be a tensor"),
        ({"attention_mask": torch.ones(1, 3)}, "attention_mask has the shape"),
        ({"max_length": 4}, "4 tokens.*max_length=4"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"top_p": 1.5}, "top_p=1.5"),
        ({"num_return_sequences": 2}, "do_sample"),
        ({"temprature": 2}, "'temprature'.*'temperature'"),
        ({"num_beams": 4}, "num_beams=4"),
        ({"generation_config": GenerationConfig(num_beams=2)}, "num_beams=2"),
        ({"penalty_alpha": 0.6, "top_k": 4}, "penalty_alpha=0.6"),
        ({"inputs_embeds": torch.ones(1, 4, 72)}, "inputs_embeds"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"position_ids": torch.arange(3, 7)[None]}, "position_ids must count"),
        ({"past_key_values": ((torch.ones(1), torch.ones(1)),)}, "past_key_values is a tuple"),
        ({"bad_words_ids": [5, 6]}, "bad_words_ids=5 is not valid"),
        ({"bad_words_ids": [[259]]}, "bad_words_ids has the token id 259"),
        ({"prefix_allowed_tokens_fn": lambda *_: []}, "allows no token after the 4 of prompt 0"),
        ({"watermarking_config": {"bais": 2}}, "watermarking_config.*bais"),
        ({"guidance_scale": 2, "negative_prompt_ids": ROWS}, "negative_prompt_ids has 6 rows"),
        ({"guidance_scale": 2, "negative_prompt_ids": prompt(120)}, "negative_prompt_ids has a row of 120"),
        ({"assistant_model": object()}, "assistant_model"),
        ({"prompt_lookup_num_tokens": -3}, "prompt_lookup_num_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(arguments, message, model):
    with pytest.raises(ValueError, match=message):
        model.generate(**({"input_ids": prompt(4)} | arguments))


def test_a_prompt_beyond_the_context_length_is_refused(llama):
    with pytest.raises(ValueError, match=r"17 tokens.*max_context_length=16"):
        NeuronModelForCausalLM.from_pretrained(llama, max_context_length=16).generate(prompt(17))


def test_sampling_options_without_sampling_draw_a_warning(model):
    with pytest.warns(UserWarning, match="temperature.*do_sample=True"):
        model.generate(prompt(4), temperature=0.7)


def test_an_interrupt_leaks_no_page_and_ends_the_stream(model):
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    streamer = Recorder()
    with pytest.raises(KeyboardInterrupt):
        model.generate(ROWS, logits_processor=[interrupt], streamer=streamer)
    assert (model.engine.stats.free_pages, streamer.seen[-1]) == (model.engine.stats.total_pages, "end")


def test_a_closed_model_says_so(llama, tmp_path):
    with NeuronModelForCausalLM.from_pretrained(llama) as model:
        pass
    for call in (lambda: model.generate(prompt(4)), lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(errors.InputError, match="closed"):
            call()
