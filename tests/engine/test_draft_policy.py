"""The number of draft tokens, against steps whose times are simulated."""

import random
from types import SimpleNamespace

import pytest

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.engine.draft_policy import DraftPolicy
from tests.checkpoints import build, prompt, reference_steps

pytestmark = pytest.mark.usefixtures("with_draft_policy")
MOST, STEPS = 4, 1500


class Sequence:
    drafter = SimpleNamespace()


def speed(choose, record, rows, acceptance, drafter_share, stall_at=None):
    """Tokens a unit of time. A step takes 1 to read the weights, or an eighth for each token if that is more."""
    chance, requests, tokens, total = random.Random(0), [Sequence() for _ in range(rows)], 0, 0.0
    for step in range(STEPS):
        counts = dict.fromkeys(requests, 0) | choose(dict.fromkeys(requests, MOST), rows)
        proposing = drafter_share * max(counts.values())
        seconds = (proposing + max(1, (rows + sum(counts.values())) / 8)) * chance.uniform(0.95, 1.05)
        record.record_step(counts.values(), True, proposing, seconds + 100 * (step == stall_at))
        total, tokens = total + seconds, tokens + rows
        for request, count in counts.items():
            for _ in range(count):
                record.record_draft(request, is_accepted := chance.random() < acceptance(step))
                tokens += is_accepted
                if not is_accepted:
                    break
    return tokens / total


def speeds(*case):
    """With the policy, and with each fixed number of draft tokens from none up."""
    policy, fixed = DraftPolicy(), range(MOST + 1)
    always = [speed(lambda most, _, count=count: dict.fromkeys(most, count), DraftPolicy(), *case) for count in fixed]
    return speed(policy.choose, policy, *case), always


@pytest.mark.parametrize("drafter_share", [0, 0.1, 0.4])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_drafts_never_cost_and_gain_most_of_what_they_could(rows, acceptance, drafter_share):
    ours, always = speeds(rows, lambda step: acceptance, drafter_share)
    assert ours > 0.95 * always[0]
    assert ours > 0.85 * max(always)


def test_drafting_starts_again_when_drafts_become_right():
    ours, always = speeds(1, lambda step: 0.9 * (step > STEPS // 2), 0.1)
    assert ours > 1.7 * always[0]


@pytest.mark.parametrize("step", range(10))
def test_one_step_that_stalls_is_no_lasting_price(step):
    ours, always = speeds(1, lambda step: 0.9, 0.05, step)
    assert ours > 0.85 * max(always)


def test_the_engine_stops_asking_a_drafter_that_is_never_right(llama, reference, tmp_path):
    build(tmp_path, seed=1)
    model = NeuronModelForCausalLM.from_pretrained(llama, draft_model=tmp_path, sequence_length=256)
    output = model.generate(prompt(5), max_new_tokens=120, eos_token_id=None)
    assert output[0, 5:].tolist() == reference_steps(reference, prompt(5), 120)[0]
    assert 0 < model.engine.stats.draft_tokens < 120  # of 480, had it always drafted
