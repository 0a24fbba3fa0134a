"""Multi-token-prediction layers and EAGLE-3 heads as drafters."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from tests.checkpoints import TOLERANCE, build, edit_json, edit_tensors, prompt, reference_steps
from tests.draft_heads import PREDICTING, assert_drafts_as_reference, build_eagle, build_with_mtp, recording
from tests.families import build_family, every_family

FULL = pytest.mark.full
EVERY_SPLIT = {"vocab_parallel": True, "sequence_parallel_enabled": True}
SPECULATORS = Path(__file__).parents[2] / ".venv-speculators/bin/python"


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    """A model's folder and its head's, transformers' model, and what the head predicts."""
    folder = tmp_path_factory.mktemp("eagle")
    model = build(folder / "model", num_hidden_layers=7, tokenizer=True)
    return folder / "model", folder / "head", model, build_eagle(folder / "head", model)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    return folder, "mtp", *build_with_mtp(folder, "qwen3_next")


@pytest.fixture(params=["eagle", "hybrid"])
def headed(request):
    return request.getfixturevalue(request.param)


def compiled(folder, head=None, **settings):
    settings = {"target": "cpu", "batch_size": 3, "sequence_length": 128} | settings
    return NeuronModelForCausalLM.from_pretrained(folder, draft_model=head, **settings)


def first_drafts(model, ids, forced):
    """The logits of the drafts after a prompt's first token, if those are `forced`."""
    with recording(lambda tokens: forced[min(len(tokens) - ids.shape[1] - 1, len(forced) - 1)]) as seen:
        model.generate(ids, max_new_tokens=6, eos_token_id=None)
    return torch.stack([logits for _, _, logits in seen[: len(forced)]])


@pytest.mark.parametrize("family", every_family("deepseek_v3", "ernie4_5_moe", "nemotron_h", among=PREDICTING))
def test_each_familys_prediction_layer_drafts(family, load, tmp_path):
    references = build_with_mtp(tmp_path, family)
    assert_drafts_as_reference(load(tmp_path, draft_model="mtp", batch_size=3), *references)


@pytest.mark.skipif(not hasattr(transformers.modeling_layers, "MtpModel"), reason="this transformers has no MtpModel")
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "ernie4_5_moe"])
def test_the_logits_are_those_of_transformers_mtp_model(family, tmp_path):
    build_with_mtp(tmp_path, family, use_bias=False)  # MtpModel takes no head with a bias
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    if family != "ernie4_5_moe":  # it knows the layer by its number in the published checkpoint
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    theirs, ids = transformers.modeling_layers.MtpModel.from_pretrained(model), prompt(11)
    following = torch.tensor([ids[0, 1:].tolist() + reference_steps(model, ids, 1)[0]])
    states, positions = model.model(ids).last_hidden_state, torch.arange(1, 12)[None]
    expected = theirs(following, states, None, positions, None)[1][0]
    torch.testing.assert_close(first_drafts(compiled(tmp_path, "mtp"), ids, [5]), expected, atol=TOLERANCE, rtol=0)


@FULL
def test_the_logits_are_those_of_speculators(eagle, tmp_path):
    """speculators saves a head of each of its kinds, with its logits for three steps."""
    folder, _, model, _ = eagle
    ids, forced = prompt(11), [7, 9, 11]
    following = [*ids[0, 1:].tolist(), *reference_steps(model, ids, 1)[0], *forced[:2]]
    states = torch.cat(model(ids, output_hidden_states=True).hidden_states)
    save_file({"states": states, "tokens": torch.tensor([following])}, tmp_path / "inputs")
    subprocess.run([SPECULATORS, Path(__file__).with_name("speculators_heads.py"), folder, tmp_path], check=True)
    expected = load_file(tmp_path / "logits")
    assert len(expected) == 5
    for name, logits in expected.items():
        ours = first_drafts(compiled(folder, tmp_path / name), ids, forced)
        torch.testing.assert_close(ours, logits, atol=TOLERANCE, rtol=0, msg=lambda text, name=name: f"{name}: {text}")


def test_an_eagle_head_drafts(eagle, load):
    assert_drafts_as_reference(load(eagle[0], draft_model=eagle[1], batch_size=3), *eagle[2:])


@pytest.mark.parametrize("family", every_family("lfm2", among=["lfm2", "gpt_oss", "qwen3_5_text", "llama4_text"]))
def test_a_head_names_the_layers_that_it_reads(family, tmp_path):
    model = build_family(tmp_path / "model", family)
    predict = build_eagle(tmp_path / "head", model, [1, 1], eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 0]})
    assert_drafts_as_reference(compiled(tmp_path / "model", tmp_path / "head"), model, predict)


@pytest.mark.parametrize(
    "settings",
    [
        {"prefill_chunk_size": 5, "pa_block_size": 4, "pa_num_blocks": 9},
        pytest.param({"tp_degree": 2, **EVERY_SPLIT}, marks=FULL),
        pytest.param({"pp_degree": 2, "prefill_chunk_size": 8}, marks=FULL),
        pytest.param({"max_loras": 1, "embedding_on_disk": True, "speculation_length": 5}, marks=FULL),
    ],
    ids="+".join,
)
def test_a_head_works_with_chunks_preemption_and_ranks(headed, settings):
    with compiled(*headed[:2], **settings) as model:
        assert_drafts_as_reference(model, *headed[2:])
        assert model.engine.stats.preemptions or "pa_num_blocks" not in settings


def test_taps_pass_through_pipeline_stages(eagle):
    with compiled(*eagle[:2], pp_degree=3, tp_degree=2, **EVERY_SPLIT) as model:
        assert_drafts_as_reference(model, *eagle[2:])


def test_cached_pages_bring_the_heads_kv(headed):
    model, ids = compiled(*headed[:2], is_prefix_caching=True, pa_block_size=4), prompt(50)
    model.engine.generate([ids[0].tolist()], SamplingParams(max_tokens=1))
    assert assert_drafts_as_reference(model, *headed[2:], [ids])[0].cached_tokens == 48


def test_pinned_pages_bring_the_heads_kv(eagle):
    model, ids = compiled(*eagle[:2], pa_block_size=4), prompt(50)
    model.engine.pin_prefix(model.engine.compute_prefix(ids[0, :41].tolist()))
    assert assert_drafts_as_reference(model, *eagle[2:], [ids])[0].cached_tokens == 40


def test_a_saved_prefix_serves_the_model_with_its_head_and_without(eagle, tmp_path):
    models, ids = [compiled(*eagle[:2], pa_block_size=4), compiled(eagle[0], pa_block_size=4)], prompt(20)
    for saving, loading in (models, models[::-1]):
        saving.engine.save_prefix(ids[0, :9].tolist(), tmp_path / "prefix")
        loading.engine.load_prefix(tmp_path / "prefix")
        (output,) = loading.engine.generate([ids[0].tolist()], SamplingParams(temperature=0, max_tokens=6))
        assert (output.cached_tokens, output.token_ids) == (8, reference_steps(eagle[2], ids, 6)[0])


def test_a_head_catches_up_after_steps_without_drafts(eagle, monkeypatch):
    def choose(self, most, rows):
        return {request: count for request, count in most.items() if len(request.new_tokens) > 45}

    monkeypatch.setattr("optimum_ext.engine.draft_policy.DraftPolicy.choose", choose)
    assert_drafts_as_reference(compiled(*eagle[:2]), *eagle[2:], count=54)


def test_the_output_is_the_same_with_and_without_drafts(headed):
    with_head, without = compiled(*headed[:2]), compiled(headed[0])
    prompts = [prompt(length)[0].tolist() for length in (4, 9, 17)]
    for options in ({"temperature": 0}, {"temperature": 30, "seed": 1, "repetition_penalty": 1.2}):
        params = SamplingParams(max_tokens=24, ignore_eos=True, **options)
        ours, plain = (
            [each.token_ids for each in model.engine.generate(prompts, params)] for model in (with_head, without)
        )
        assert ours == plain
    assert with_head.engine.stats.accepted_tokens > 8  # at that temperature the noise decides, and they share it
    in_step = with_head.generate(
        prompt(4), max_new_tokens=8, eos_token_id=None, return_dict_in_generate=True, output_logits=True
    )
    assert in_step.sequences[0, 4:].tolist() == reference_steps(headed[2], prompt(4), 8)[0]


def test_a_head_without_an_output_layer_uses_the_models(eagle, tmp_path):
    separate, shared = (shutil.copytree(eagle[1], tmp_path / name) for name in ("own", "shared"))
    for folder in (separate, shared):
        edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in ("d2t", "t2d", "lm_head.weight")])
    edit_tensors(separate, lambda tensors: tensors.update({"lm_head.weight": eagle[2].lm_head.weight.data}))
    assert torch.equal(*(first_drafts(compiled(eagle[0], head), prompt(5), [4, 5]) for head in (separate, shared)))


def test_num_assistant_tokens_shortens_a_heads_drafts(eagle):
    model = compiled(*eagle[:2])
    model.generate(prompt(5), max_new_tokens=12, eos_token_id=None, num_assistant_tokens=1)
    assert 5 <= model.engine.stats.draft_tokens <= 10


def test_an_artifact_holds_its_head(headed, tmp_path, cli):
    folder, head = (
        shutil.copytree(each, tmp_path / name) if each != "mtp" else each
        for each, name in zip(headed, "ab", strict=False)
    )
    status, _, error = cli("export", "-m", folder, "--draft_model", head, "--batch_size", 3, tmp_path / "artifact")
    assert (status, "warning" in error) == (0, False), error
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "b", ignore_errors=True)
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "artifact")
    assert_drafts_as_reference(model, *headed[2:])
    model.save_pretrained(tmp_path / "again")
    assert_drafts_as_reference(NeuronModelForCausalLM.from_pretrained(tmp_path / "again"), *headed[2:])
    plain = NeuronModelForCausalLM.from_pretrained(tmp_path / "again", speculation_length=0)
    plain.generate(prompt(3), max_new_tokens=4)
    assert plain.engine.stats.draft_tokens == 0


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_head_is_quantized_with_its_model_and_shares_its_tables(headed, tmp_path, quantization):
    compiled(*headed[:2], quantization=quantization).save_pretrained(tmp_path / "artifact", disable_validation=True)
    stored = [
        name
        for entry in json.loads((tmp_path / "artifact/manifest.json").read_text())["quantized"]
        for name in entry["tensors"]
    ]
    assert "draft.layers.0.self_attn.o_proj.weight" in stored
    assert "draft.embed_tokens.weight" not in stored
    models = compiled(*headed[:2], quantization=quantization), compiled(tmp_path / "artifact")
    assert torch.equal(*(first_drafts(model, prompt(5), [4, 5]) for model in models))
    loaded = models[1].loaded_model()
    assert any(weight is loaded.weights.loaded[0] for weight in loaded.draft.weights.loaded)


def test_an_artifact_takes_a_head_when_it_is_loaded(eagle, tmp_path):
    compiled(eagle[0]).save_pretrained(tmp_path / "artifact")
    assert_drafts_as_reference(compiled(tmp_path / "artifact", eagle[1]), *eagle[2:])
    with pytest.raises(errors.ConfigError, match="exported without that layer"):
        compiled(tmp_path / "artifact", "mtp")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 48}, "hidden size of 48.*another model"),
        ({"vocab_size": 300}, "300 tokens.*another model"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, r"\[2, 16, 29\], but the model has 7"),
        ({"eagle_aux_hidden_state_layer_ids": "all"}, "bad taps"),
        ({"speculators_model_type": "medusa"}, "of the kind 'medusa'"),
        ({"num_hidden_layers": 2}, r"lacks layers\.1\..*which the draft head needs"),
    ],
)
def test_a_head_that_doesnt_suit_the_model_is_refused(eagle, tmp_path, changes, message):
    edit_json(shutil.copytree(eagle[1], tmp_path / "head") / "config.json", **changes)
    with pytest.raises(errors.CheckpointError, match=message):
        compiled(eagle[0], tmp_path / "head")


def test_mtp_is_refused_without_such_a_layer(llama, tmp_path, cli):
    with pytest.raises(errors.UnsupportedArchitectureError, match="family doesn't have"):
        compiled(llama, "mtp")
    build_family(tmp_path / "bare", "deepseek_v3")
    with pytest.raises(errors.CheckpointError, match=r"lacks model\.layers\.2\..*which the draft head needs"):
        compiled(tmp_path / "bare", "mtp")
    assert "only a draft head is exported" in cli("export", "-m", llama, "--draft_model", llama, tmp_path / "out")[2]


def test_a_head_that_gives_nan_only_stops_drafting(eagle, tmp_path):
    edit_tensors(shutil.copytree(eagle[1], tmp_path / "head"), lambda tensors: tensors["fc.weight"].fill_(torch.nan))
    output = compiled(eagle[0], tmp_path / "head").generate(prompt(5), max_new_tokens=5, eos_token_id=None)
    assert output[0, 5:].tolist() == reference_steps(eagle[2], prompt(5), 5)[0]
