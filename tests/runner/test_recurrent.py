"""Hybrids, whose state can't be cut back, and the other new kinds of cache, through the engine's features."""

from itertools import pairwise

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from tests.checkpoints import TOLERANCE, prompt, reference_steps
from tests.families import HYBRIDS, build_family

SHAPES = {"batch_size": 2, "sequence_length": 128, "pa_block_size": 4}
# As Qwen3.5's: the prompt opens the reasoning, and an earlier answer has lost its own.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, target="cpu", enforce_eager=True, **SHAPES | settings)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, build_family(folder, "qwen3_5_text", tokenizer=True, max_position_embeddings=4096)


def answer(model, reference, ids, count=4):
    """Generate, check each token's log-probability, and return the output."""
    (output,) = model.engine.generate([ids], SamplingParams(max_tokens=count, ignore_eos=True, logprobs=0))
    tokens, logits = reference_steps(reference, torch.tensor([output.prompt_token_ids]), count)
    assert output.token_ids == tokens
    actual = [logprobs[token] for logprobs, token in zip(output.logprobs, tokens, strict=True)]
    assert actual == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=TOLERANCE)
    return output


def test_many_more_chats_than_a_batch_holds_each_keep_a_snapshot(hybrid):
    engine, params = eager(hybrid[0], is_prefix_caching=True, sequence_length=1024).engine, SamplingParams(max_tokens=1)
    chats = [prompt(41, seed)[0].tolist() for seed in range(12)]
    engine.generate(chats, params)
    assert [output.cached_tokens for output in engine.generate([[*ids, 5, 6] for ids in chats], params)] == [40] * 12


@pytest.mark.parametrize("padding", range(4))
def test_a_chats_second_turn_reuses_the_first_though_the_template_drops_its_reasoning(hybrid, padding):
    model = eager(hybrid[0], is_prefix_caching=True)
    model.tokenizer.chat_template = TEMPLATE
    chat = [{"role": "user", "content": "Why is the sky blue" + "?" * padding}]
    first = answer(model, hybrid[1], chat)
    chat += [{"role": "assistant", "content": "Hm.</think>Scattering."}, {"role": "user", "content": "And sunsets?"}]
    common = len(first.prompt_token_ids) - len("<think>")
    assert common - 2 * 4 < answer(model, hybrid[1], chat).cached_tokens <= common


def test_a_prompt_that_continues_an_answer_reuses_that_too(hybrid, load):
    model = load(hybrid[0], is_prefix_caching=True, **SHAPES)
    first = answer(model, hybrid[1], prompt(9)[0].tolist(), count=14)
    assert answer(model, hybrid[1], [*first.prompt_token_ids, *first.token_ids, 5, 6]).cached_tokens == 20


def test_prompts_that_share_a_stem_reuse_it_once_a_second_has_shown_where_it_ends(hybrid):
    model, stem = eager(hybrid[0], is_prefix_caching=True), prompt(18)[0].tolist()
    outputs = [answer(model, hybrid[1], stem + prompt(30, seed)[0].tolist()) for seed in range(3)]
    assert [output.cached_tokens for output in outputs] == [0, 0, 16]


def test_a_long_prompt_leaves_snapshots_along_its_way(hybrid):
    model = NeuronModelForCausalLM.from_pretrained(hybrid[0], target="cpu", is_prefix_caching=True)
    ids = prompt(1200)[0].tolist()
    answer(model, hybrid[1], ids, count=1)
    assert answer(model, hybrid[1], [*ids[:1100], 5], count=2).cached_tokens == 1024


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pa_block_size": 5},
        pytest.param({"tp_degree": 4, "pp_degree": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_saved_prefix_holds_the_state_under_any_pages_and_degrees(hybrid, settings, tmp_path):
    ids = prompt(30)[0].tolist()
    eager(hybrid[0]).engine.save_prefix(ids[:18], tmp_path / "prefix")
    with eager(hybrid[0], **settings) as model:
        pinned = model.engine.load_prefix(tmp_path / "prefix")
        assert answer(model, hybrid[1], ids).cached_tokens == pinned == (15 if "pa_block_size" in settings else 16)
        assert answer(model, hybrid[1], [*ids[:10], 5]).cached_tokens == 0


def test_a_hybrid_draft_model_takes_back_rejected_tokens_without_starting_again(hybrid, tmp_path, monkeypatch):
    build_family(tmp_path, "qwen3_5_text", seed=1)
    model = eager(hybrid[0], draft_model=tmp_path, speculation_length=3, is_prefix_caching=True)
    executor, starts = model.engine._drafter.core.executor, []
    launch = executor.launch
    monkeypatch.setattr(executor, "launch", lambda rows, after: starts.append(rows[0].start) or launch(rows, after))
    answer(model, hybrid[1], prompt(9)[0].tolist(), count=20)
    assert model.engine.stats.draft_tokens > 40
    assert all(later >= earlier - 2 for earlier, later in pairwise(starts))


def test_more_paused_rows_than_the_batch_keep_their_states(hybrid):
    model, ids = eager(hybrid[0]), torch.cat([prompt(5, seed) for seed in range(9)])
    options = {"max_new_tokens": 3, "logits_processor": [lambda _, scores: scores], "eos_token_id": None}
    assert torch.equal(model.generate(ids, **options), hybrid[1].generate(ids, **options, use_cache=False))
    assert model.engine.stats.preemptions == 0


def test_a_failed_step_is_run_again_from_the_state_before_it(hybrid, monkeypatch):
    model, steps = eager(hybrid[0]), []
    launch = model.engine.core.executor.launch

    def fails_once_after_running(rows, after):
        steps.append(launch(rows, after))
        if len(steps) == 3:
            raise RuntimeError("the device hiccuped")
        return steps[-1]

    monkeypatch.setattr(model.engine.core.executor, "launch", fails_once_after_running)
    with pytest.warns(UserWarning, match="hiccuped"):
        answer(model, hybrid[1], prompt(9)[0].tolist(), count=6)


def cache_bytes(folder, length, layer):
    tensors = eager(folder, sequence_length=length).engine.core.executor.graph_runner.cache
    return sum(tensor.nbytes for name, tensor in tensors.items() if name.startswith(f"cache.{layer}."))


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_recurrent_layers_memory_is_flat_in_the_length(family, tmp_path):
    build_family(tmp_path, family)
    assert cache_bytes(tmp_path, 32, layer=0) == cache_bytes(tmp_path, 512, layer=0) > 0


def test_a_latent_cache_takes_the_latents_bytes(tmp_path):
    config = build_family(tmp_path, "deepseek_v3").config
    per_token = (cache_bytes(tmp_path, 512, layer=0) - cache_bytes(tmp_path, 32, layer=0)) / (2 * (512 - 32))
    assert per_token == 4 * (config.kv_lora_rank + config.qk_rope_head_dim)


def test_layers_that_share_kv_hold_none_and_stay_in_their_sources_stage(tmp_path):
    kinds = ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"]
    reference = build_family(tmp_path, "gemma4_text", num_hidden_layers=5, layer_types=kinds)
    assert cache_bytes(tmp_path, 32, layer=3) == 0 < cache_bytes(tmp_path, 32, layer=1)
    with eager(tmp_path, pp_degree=2) as model:
        answer(model, reference, prompt(20)[0].tolist())
    with pytest.raises(errors.IncompatibleConfigError, match=r"pp_degree=3 .* share KV"):
        eager(tmp_path, pp_degree=3)


def test_int8_kv_is_refused_for_a_model_without_attention(tmp_path):
    build_family(tmp_path, "lfm2", layer_types=["conv"] * 2)
    with pytest.raises(errors.IncompatibleConfigError, match=r"kv_cache_dtype.*no attention"):
        eager(tmp_path, kv_cache_dtype="int8")
