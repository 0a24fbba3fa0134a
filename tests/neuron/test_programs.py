"""The engine's features on a fixed set of programs, through the stand-in, which refuses any other shape."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optimum_ext import NeuronConfig, NeuronModelForCausalLM, NxDNeuronConfig, SamplingParams, errors
from optimum_ext.backends.neuron.programs import programs_of
from optimum_ext.configs.resolved import ResolvedConfig
from tests.checkpoints import TOLERANCE, VOCABULARY, assert_each_row_as_if_alone, edit_tensors, prompt, reference_steps
from tests.families import build_family

load = NeuronModelForCausalLM.from_pretrained
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def device(machine):
    return machine.install("xla").plug_in("trn2")


def tags(machine):
    return [call["tag"] for call in machine.take("run")]


def test_each_call_takes_the_smallest_program_and_kv_stays_on_the_device(device, llama, reference):
    model = load(llama, sequence_length=32, context_encoding_buckets=[8, 32], token_generation_buckets=[8, 32])
    ids = prompt(7)
    assert model.generate(ids, max_new_tokens=3)[0, 7:].tolist() == reference_steps(reference, ids, 3)[0]
    assert tags(device) == [
        "context_encoding_1x8_over_8",
        "token_generation_1x1_over_8",
        "token_generation_1x1_over_32",
    ]
    assert device.take("read") == []


def test_on_device_sampling_draws_as_the_host_does_and_leaves_the_logits_there(device, llama):
    model = NeuronModelForCausalLM.export(llama, sequence_length=24, batch_size=2, on_device_sampling=True)
    on_host = load(llama, target="cpu", enforce_eager=True)
    options = {"max_tokens": 8, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3}
    params = [SamplingParams(seed=seed, logit_bias={5: 2.0}, **options) for seed in range(3)]
    prompts = [prompt(length)[0].tolist() for length in (1, 6, 11)]
    device.take("download")
    drawn, expected = (each.engine.generate(prompts, params) for each in (model, on_host))
    assert [each.token_ids for each in drawn] == [each.token_ids for each in expected]
    assert VOCABULARY not in {call["shape"][1] for call in device.take("download")}


def test_a_step_pays_only_for_its_rows_and_for_the_sampler_only_if_a_row_needs_it(device, llama, reference):
    model, ids = load(llama, sequence_length=16, batch_size=2, on_device_sampling=True), prompt(4)
    params = [SamplingParams(max_tokens=4, **GREEDY), SamplingParams(max_tokens=2, logprobs=1, **GREEDY)]
    outputs = model.engine.generate([ids[0].tolist()] * 2, params)
    assert outputs[0].token_ids == reference_steps(reference, ids, 4)[0]
    assert [tag for tag in tags(device) if "generation" in tag] == [
        "token_generation_2x1_over_16",
        *["greedy_token_generation_1x1_over_16"] * 2,
    ]


def test_in_async_mode_a_step_starts_before_the_last_is_read_and_takes_its_tokens_on_the_device(device, tmp_path):
    build_family(tmp_path, "llama", vocab_size=700)
    settings = {"sequence_length": 24, "batch_size": 2, "max_batch_size": 3, "prefill_chunk_size": 8}
    model, on_host = load(tmp_path, async_mode=True, **settings), load(tmp_path, target="cpu", enforce_eager=True)
    prompts = [prompt(length)[0].tolist() for length in (3, 12, 6, 2, 5)]
    many = dict.fromkeys(range(600), -100.0)  # these are sampled on the host
    options = [{}, {"repetition_penalty": 5.0}, {"logit_bias": many}, {"frequency_penalty": -2.0}, {"temperature": 1}]
    params = [SamplingParams(max_tokens=9 - at, seed=1, top_k=9, **GREEDY | each) for at, each in enumerate(options)]
    found, expected = (each.engine.generate(prompts, params) for each in (model, on_host))
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    model.loaded_model().weights.loaded.read_pool(0)  # which waits for every step
    device.take("run", "download")
    model.engine.generate(prompts[:1], SamplingParams(max_tokens=2, **GREEDY))
    assert [each.get("mode", "read") for each in device.take("run", "download")] == ["async", "async", "read", "read"]


def test_an_interrupted_launch_leaves_the_kept_tokens_as_they_were(device, tmp_path, monkeypatch):
    reference, ids = build_family(tmp_path, "llama", num_hidden_layers=1), prompt(4)
    model = load(tmp_path, sequence_length=12, async_mode=True)
    session, engine = model.loaded_model().weights.loaded, model.engine
    engine.add_request(ids[0].tolist(), SamplingParams(max_tokens=8, **GREEDY))
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(session, "run", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    while engine.has_unfinished():
        outputs = engine.step()
    assert outputs[0].token_ids == reference_steps(reference, ids, 8)[0]


@pytest.mark.full
def test_a_runtime_that_fails_a_step_for_nan_is_explained(device, checkpoint, monkeypatch):
    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    model = load(checkpoint, sequence_length=4)
    assert device.take("start")[0]["variables"]["NEURON_RT_NUMERICAL_ERRORS_VERBOSITY"] == "none"
    monkeypatch.setenv("NEURON_FAIL_ON_NAN", "1")
    with pytest.raises(errors.StepError, match=r"stopped a step that gave NaN.*NEURON_FAIL_ON_NAN"):
        model.generate(prompt(2), max_new_tokens=1)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"quantization": "int4", "kv_cache_dtype": "int8"}),
        pytest.param("gpt_oss", {"quantization": "fp8"}, marks=pytest.mark.full),
    ],
)
def test_a_quantized_model_gives_the_logits_of_the_portable_ops(device, tmp_path, family, settings):
    build_family(tmp_path, family)
    settings |= {"sequence_length": 48, "prefill_chunk_size": 40, "torch_dtype": "float32"}
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    found, expected = (
        torch.stack(load(tmp_path, **settings, **where).generate(prompt(43), **options).logits)
        for where in ({}, {"target": "cpu", "enforce_eager": True})
    )
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


def test_more_biases_than_a_program_has_room_for_are_drawn_on_the_host(device, tmp_path):
    reference = build_family(tmp_path, "llama", vocab_size=700)
    model, ids = load(tmp_path, sequence_length=8, on_device_sampling=True), prompt(5)
    params = SamplingParams(max_tokens=1, logit_bias=dict.fromkeys(range(600), -100.0), **GREEDY)
    (output,) = model.engine.generate([ids[0].tolist()], params)
    assert output.token_ids == [600 + int(reference(ids).logits[0, -1, 600:].argmax())]


@pytest.mark.full
def test_a_draft_model_runs_on_the_device_too(device, llama, draft, reference):
    model, ids = load(llama, sequence_length=32, speculation_length=3, draft_model=draft), prompt(6)
    (output,) = model.engine.generate([ids[0].tolist()], SamplingParams(max_tokens=20, **GREEDY))
    assert output.token_ids == reference_steps(reference, ids, 20)[0]
    assert 0 < model.engine.stats.accepted_tokens < model.engine.stats.draft_tokens
    assert {"speculation_1x4_over_32", "speculation_1x2_over_32"} <= set(tags(device))
    with pytest.raises(errors.IncompatibleConfigError, match="Load the model with speculation_length=5"):
        model.generate(ids, prompt_lookup_num_tokens=5)
    with pytest.raises(errors.UnsupportedSettingError, match="assistant_model is loaded on Neuron"):
        model.generate(ids, assistant_model=model)


@pytest.mark.full
def test_a_hybrid_draft_model_has_the_states_for_every_draft_token(device, tmp_path):
    reference, ids = build_family(tmp_path, "lfm2"), prompt(6)
    model = load(tmp_path, sequence_length=32, speculation_length=7, draft_model=tmp_path)
    (output,) = model.engine.generate([ids[0].tolist()], SamplingParams(max_tokens=17, **GREEDY))
    assert output.token_ids == reference_steps(reference, ids, 17)[0]
    assert model.engine.stats.accepted_tokens == 14


@pytest.mark.full
def test_a_capacity_factor_drops_what_it_does_on_a_cpu_through_preemption_too(device, tmp_path):
    build_family(tmp_path, "mixtral", num_hidden_layers=1)
    settings = {"sequence_length": 32, "max_context_length": 12, "batch_size": 2, "capacity_factor": 1.0}
    model = NeuronModelForCausalLM.export(tmp_path, pa_block_size=4, pa_num_blocks=7, **settings)
    on_host = load(tmp_path, target="cpu", enforce_eager=True, **settings)
    prompts, params = [prompt(12)[0].tolist(), prompt(7)[0].tolist()], SamplingParams(max_tokens=16, **GREEDY)
    ours, expected = (each.engine.generate(prompts, params) for each in (model, on_host))
    assert [each.token_ids for each in ours] == [each.token_ids for each in expected]
    assert (model.engine.stats.preemptions > 0, model.engine.stats.dropped_assignments > 0) == (True, True)
    torch.testing.assert_close(model(prompt(12)).logits, on_host(prompt(12)).logits, atol=TOLERANCE, rtol=0)


def test_a_sequence_that_outgrows_its_short_rope_is_encoded_again(device, tmp_path):
    reference = build_family(tmp_path, "phi3")
    model = load(tmp_path, sequence_length=40, batch_size=2, continuous_batching=False)
    assert_each_row_as_if_alone(model, reference, [prompt(30), prompt(33), prompt(4)], count=5)


@pytest.mark.full
def test_a_mixture_in_16_bits_is_checked_by_its_logits_alone(device, tmp_path):
    build_family(tmp_path, "granitemoe")
    assert load(tmp_path, sequence_length=32, torch_dtype="bfloat16").verify().passed


@given(st.data())
def test_some_program_has_room_for_any_row(data):
    length = data.draw(st.integers(2, 3000))
    within, buckets = st.integers(1, length), st.none() | st.lists(st.integers(1, length), min_size=1, max_size=3)
    config = NxDNeuronConfig(
        target="trn2",
        sequence_length=length,
        max_context_length=data.draw(within),
        prefill_chunk_size=data.draw(st.just(0) | within),
        context_encoding_buckets=data.draw(buckets),
        token_generation_buckets=data.draw(buckets),
    )
    longest = min(config.max_context_length, config.prefill_chunk_size or length)
    programs = programs_of(ResolvedConfig.of(config), None)[:-1]
    assert any(
        program.stride >= longest and program.positions == length and not program.is_fresh for program in programs
    )
    assert len({program.name for program in programs}) == len(programs)


def test_the_default_config_has_one_length_and_buckets_over_the_batch():
    assert [each.name for each in programs_of(ResolvedConfig.of(NeuronConfig(target="trn2", batch_size=20)), None)] == [
        "context_encoding_20x128_over_128",
        "chunk_20x128_over_128",
        "token_generation_1x1_over_128",
        "token_generation_4x1_over_128",
        "token_generation_20x1_over_128",
        "scoring_1x128_over_128",
    ]


def test_a_prefill_node_has_no_token_generation_program(device, llama, reference):
    settings = {"sequence_length": 16, "batch_size": 2, "prefill_chunk_size": 4}
    model = NeuronModelForCausalLM.export(llama, role="prefill", **settings)
    assert {program.kind for program in model.loaded_model().backend.steps.programs} == {
        "context_encoding",
        "chunk",
        "scoring",
    }
    prompts = [prompt(5, seed) for seed in range(2)]  # whose last chunks are one token
    outputs = model.engine.generate([prompt[0].tolist() for prompt in prompts])
    assert [output.token_ids for output in outputs] == [reference_steps(reference, prompt, 1)[0] for prompt in prompts]
    with pytest.raises(errors.InputError, match="role='prefill' gives only a prompt's first token"):
        model.generate(prompts[0], max_new_tokens=2)
