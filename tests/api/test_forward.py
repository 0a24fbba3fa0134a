"""`forward`, as transformers calls it and as optimum-neuron's stateful step."""

import copy
from functools import partial

import pytest
import torch
from transformers import DynamicCache

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import TOLERANCE, pad, prompt, reference_steps

GREEDY = torch.tensor([[1, 1.0, 1.0]])
assert_close = partial(torch.testing.assert_close, atol=TOLERANCE, rtol=0)


def test_labels_give_transformers_loss(model, reference):
    ids = torch.cat((prompt(9), prompt(9, seed=1)))
    labels = ids.masked_fill(torch.arange(9) < 3, -100)
    assert_close(model(ids, labels=labels).loss, reference(ids, labels=labels).loss)
    options = {"labels": labels, "return_dict": False, "use_cache": False}
    assert_close(model(ids, **options), reference(ids, **options))


@pytest.mark.parametrize("count", [5, torch.tensor(20)])
def test_num_items_in_batch_divides_the_summed_loss(count, model, reference):
    options = {"labels": prompt(9), "num_items_in_batch": count}
    assert_close(model(prompt(9), **options).loss, reference(prompt(9), **options).loss)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_an_empty_cache_of_transformers_is_filled_in_place(model, reference):
    def feed(each):
        cache = DynamicCache()
        first = each(prompt(5), past_key_values=cache).logits
        branch = copy.deepcopy(cache)
        later = [each(prompt(2), past_key_values=past).logits for past in (cache, branch)]
        return first, later, cache.get_seq_length()

    assert_close(feed(model), feed(reference))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_count_in_the_loss(side, model, reference):
    prompts = [prompt(4), prompt(9)]
    inputs = pad(prompts, side)
    short, long = (reference(ids, labels=ids).loss for ids in prompts)
    assert_close(model(**inputs, labels=inputs["input_ids"]).loss, (3 * short + 8 * long) / 11)


@pytest.mark.parametrize("kept", [0, 1, 3, 20, torch.tensor([4, 0]), torch.tensor([-1]), torch.arange(7).flip(0)])
def test_logits_to_keep_selects_what_it_does_in_transformers(kept, model, reference):
    ids = torch.cat((prompt(7), prompt(7, seed=1)))
    assert_close(model(ids, logits_to_keep=kept).logits, reference(ids, logits_to_keep=kept).logits)


def test_packed_sequences_do_not_see_each_other(model, reference):
    prompts = [prompt(3), prompt(5)]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    packed = model(torch.cat(prompts, dim=1), position_ids=positions, use_cache=False).logits
    assert_close(packed, torch.cat([reference(ids).logits for ids in prompts], dim=1))


@pytest.mark.parametrize("settings", [{}, {"async_mode": True}])
def test_a_loop_over_past_key_values_computes_each_token_once(settings, llama, reference, monkeypatch):
    model = NeuronModelForCausalLM.from_pretrained(
        llama, enforce_eager=True, batch_size=2, sequence_length=32, **settings
    )
    prompts = [prompt(3), prompt(6)]
    tokens, logits = zip(*(reference_steps(reference, ids, 5) for ids in prompts), strict=True)
    output, fed, launch = model(**pad(prompts, "left")), [], model.engine.core.executor.launch

    def counting(rows, after):
        fed.extend(len(row.tokens) for row in rows)
        return launch(rows, after)

    monkeypatch.setattr(model.engine.core.executor, "launch", counting)
    for step in range(4):
        output = model(torch.tensor(tokens)[:, step, None], past_key_values=output.past_key_values, use_cache=True)
        assert_close(output.logits[:, 0], torch.stack(logits)[:, step + 1])
    assert sum(fed) == 3 + 6 + 2 * 4
    model.reset()
    assert model.engine.stats.free_pages == model.engine.stats.total_pages


def test_a_cache_may_be_copied_cropped_and_fed_several_tokens(model, reference):
    ids, expected = prompt(12), reference(prompt(12)).logits
    cache = model(ids[:, :5]).past_key_values
    branch = copy.deepcopy(cache)
    assert_close(model(ids[:, 5:11], past_key_values=cache).logits, expected[:, 5:11])
    assert_close(model(ids[:, 11:], past_key_values=cache).logits, expected[:, 11:])
    positions = {"position_ids": torch.tensor([[5]]), "cache_position": torch.tensor([5])}
    assert_close(model(ids[:, 5:6], past_key_values=branch, **positions).logits, expected[:, 5:6])
    cache.crop(2)
    assert_close(model(ids[:, 2:3], past_key_values=cache).logits, expected[:, 2:3])
    model.reset()


@pytest.mark.parametrize(
    "option",
    [
        {"labels": prompt(3)},
        {"labels": torch.full((1, 4), 259)},
        {"seq_ids": torch.zeros(1)},
        {"position_ids": prompt(4)},
        {"position_ids": prompt(4), "use_cache": False},
        {"cache_position": torch.arange(1, 5)},
        {"logits_to_keep": torch.tensor([4])},
        {"past_key_values": ((torch.ones(1), torch.ones(1)),)},
        {"num_items_in_batch": 0, "labels": prompt(4)},
        {"inputs_embeds": torch.ones(1, 4, 72)},
        {"output_hidden_states": True},
    ],
    ids="-".join,
)
def test_forward_refuses_by_name_what_it_cannot_honour(option, model):
    with pytest.raises(errors.InputError, match=next(iter(option))):
        model(prompt(4), **option)


def context(prompts, side="right", fill=1):
    inputs = pad(prompts, side)
    mask = inputs["attention_mask"]
    return inputs["input_ids"], (mask.cumsum(1) - 1).masked_fill(mask == 0, fill)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pa_block_size": 4, "pa_num_blocks": 6, "is_prefix_caching": True, "prefill_chunk_size": 5},
        {"on_device_sampling": True},
        {"async_mode": True, "output_logits": True},
    ],
)
def test_slots_keep_their_sequences_in_any_order_and_beside_other_calls(settings, load, llama, reference):
    model, prompts = load(llama, batch_size=2, max_batch_size=3, **settings), [prompt(11), prompt(4), prompt(7)]
    expected = [reference_steps(reference, ids, 6) for ids in prompts]
    done = [0, 0, 0]

    def step(slots, ids=None, positions=None):
        if ids is None:
            ids = torch.tensor([[expected[slot][0][done[slot] - 1]] for slot in slots])
            positions = torch.tensor([[prompts[slot].shape[1] + done[slot] - 1] for slot in slots])
        result = model(ids, positions, torch.tensor(slots), GREEDY.repeat(len(slots), 1))
        both = result if "output_logits" in settings else (result, None)
        tokens, logits = both if model.neuron_config.on_device_sampling else (None, result)
        assert tokens is None or tokens.tolist() == [expected[slot][0][done[slot]] for slot in slots]
        if logits is not None:
            wanted = torch.stack([expected[slot][1][done[slot], None] for slot in slots])
            torch.testing.assert_close(logits, wanted, atol=TOLERANCE, rtol=0)
        for slot in slots:
            done[slot] += 1

    step([0, 1], *context(prompts[:2]))
    step([1, 0])
    step([2], *context(prompts[2:]))
    model.generate(prompt(15), max_new_tokens=3)
    step([2, 0, 1])
    done[0] -= 2  # back to an earlier position
    step([0])
    done[1:] = 0, 0
    step([1, 2], *context(prompts[1:], "left", 0))
    step([0, 1, 2])
    assert (model.engine.stats.preemptions > 0) == ("pa_num_blocks" in settings)
    model.reset()
    assert model.engine.stats.free_pages == model.engine.stats.total_pages


def test_a_context_may_come_in_pieces_up_to_the_last_position(load, llama, reference):
    model, ids, positions = load(llama, sequence_length=20), prompt(20), torch.arange(20)[None]
    for span in (slice(0, 9), slice(9, 19), slice(19, 20)):
        logits = model(ids[:, span], positions[:, span], torch.tensor([0]))
        torch.testing.assert_close(logits[0, 0], reference(ids).logits[0, span.stop - 1], atol=TOLERANCE, rtol=0)
    with pytest.raises(errors.InputError, match="21 tokens, but sequence_length=20"):
        model(ids[:, :1], torch.tensor([[20]]), torch.tensor([0]))


@pytest.mark.parametrize(("length", "side"), [(1, "left"), (2, "left"), (2, "right")])
def test_a_prompt_that_ends_at_or_before_the_paddings_position(length, side, model, reference):
    logits = model(*context([prompt(length), prompt(5)], side), torch.arange(2))
    model.reset()
    torch.testing.assert_close(logits[0, 0], reference(prompt(length)).logits[0, -1], atol=TOLERANCE, rtol=0)


def test_each_row_is_sampled_by_its_own_parameters(load, llama, reference):
    model, best = load(llama, batch_size=2, on_device_sampling=True), reference(prompt(5)).logits[0, -1].topk(3).indices
    arguments = *context([prompt(5)] * 2), torch.arange(2), torch.tensor([[3, 1, 50.0], [3, 0.01, 1]])
    torch.manual_seed(0)
    drawn = torch.stack([model(*arguments) for _ in range(30)])
    assert (set(drawn[:, 0].tolist()), set(drawn[:, 1].tolist())) == (set(best.tolist()), {best[0].item()})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_ids": torch.tensor([0, 0])}, "a different slot"),
        ({"seq_ids": torch.tensor([0, 4])}, "from 0 to 3"),
        ({"position_ids": None}, "needs position_ids"),
        ({"position_ids": torch.tensor([[0, 1, 2], [5, 6, 7]])}, "Slot 1 holds 0 tokens"),
        ({"position_ids": torch.tensor([[0, 1, 2], [0, 2, 4]])}, "row 1 must count up"),
        ({"input_ids": torch.full((2, 2), 5), "position_ids": torch.tensor([[0, 1], [1, 0]])}, "Add attention_mask"),
        ({"position_ids": torch.tensor([[0, 1, 2]])}, "shape of input_ids"),
        ({"input_ids": torch.tensor([[5, 6, 7], [5, 6, 999]])}, "token id 999"),
        ({"sampling_params": torch.ones(2, 2)}, r"shape \[2, 3\]"),
        ({"sampling_params": torch.tensor([[1, 1, 1], [1, 7, 1.0]])}, "top_p"),
    ],
)
def test_a_bad_step_is_refused_and_changes_no_slot(changes, message, model):
    inputs = {
        "input_ids": prompt(3).repeat(2, 1),
        "position_ids": torch.arange(3).repeat(2, 1),
        "seq_ids": torch.arange(2),
    }
    with pytest.raises(errors.InputError, match=message):
        model(**inputs | changes)
    model.engine.step()
    assert model.engine.stats.free_pages == model.engine.stats.total_pages
