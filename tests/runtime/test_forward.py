"""optimum-neuron's stateful `forward`."""

import pytest
import torch

from optimum_ext import errors
from tests.checkpoints import TOLERANCE, pad, prompt, reference_steps

GREEDY = torch.tensor([[1, 1.0, 1.0]])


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
    for own in (slice(0, 9), slice(9, 19), slice(19, 20)):
        logits = model(ids[:, own], positions[:, own], torch.tensor([0]))
        torch.testing.assert_close(logits[0, 0], reference(ids).logits[0, own.stop - 1], atol=TOLERANCE, rtol=0)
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
        ({"seq_ids": torch.tensor([0, 0])}, "a slot of its own"),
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
