"""LoRA adapters that each row chooses, against PEFT."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.engine.adapters import TURN_STEPS
from tests.adapters import NAMES, PROMPTS, SLOTS, assert_each_row_has_its_adapter, build_adapters, with_adapters
from tests.checkpoint.test_adapters import adapt
from tests.checkpoints import TOLERANCE, build, pad, prompt, reference_steps
from tests.families import FAMILIES, every_family
from tests.quantization.stored import export, in_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FULL = pytest.mark.full
EVERY_SPLIT = {"vocab_parallel": True, "sequence_parallel_enabled": True}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return folder, build_adapters(folder)


def compiled(folder, **settings):
    settings = {"target": "cpu", "batch_size": 5, "sequence_length": 128} | SLOTS | settings
    return with_adapters(NeuronModelForCausalLM.from_pretrained(folder / "base", **settings), folder)


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


@pytest.mark.parametrize(
    "family", every_family("llama", "gpt2", "qwen3_next", among=sorted(FAMILIES.keys() - {"mpt", "phimoe"}))
)
def test_each_row_of_a_mixed_batch_has_pefts_logits(family, load, tmp_path):
    references = build_adapters(tmp_path, family)
    model = with_adapters(load(tmp_path / "base", batch_size=5, **SLOTS), tmp_path)
    assert_each_row_has_its_adapter(model, references)
    inputs = pad(PROMPTS, "right")
    for name, ids, logits in zip(NAMES, PROMPTS, model(**inputs, adapter_names=NAMES).logits, strict=True):
        expected = references[name](ids, use_cache=False).logits[0]
        torch.testing.assert_close(logits[: len(expected)].cpu(), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_loras": 1, "prefill_chunk_size": 4, "speculation_length": 2},
        {"max_loras": 2, "async_mode": True, "pa_block_size": 4, "pa_num_blocks": 7},
        {"tp_degree": 2, "pp_degree": 2, "max_loras": 2, **EVERY_SPLIT},
        pytest.param({"tp_degree": 4, "flash_decoding_enabled": True}, marks=FULL),
        pytest.param({"tp_degree": 5}, marks=FULL),
    ],
    ids="+".join,
)
def test_adapters_work_with_the_engines_features_and_on_several_ranks(tuned, settings):
    with compiled(tuned[0], **settings) as model:
        assert_each_row_has_its_adapter(model, tuned[1])


@FULL
@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "gemma4_text", "nemotron_h", "gpt_neox"])
def test_other_layers_adapters_are_split_among_ranks(family, tmp_path):
    references = build_adapters(tmp_path, family)
    ranks = {"tp_degree": 2} if family == "gpt_neox" else {"ep_degree": 2}
    with compiled(tmp_path, **ranks, **EVERY_SPLIT) as model:
        assert_each_row_has_its_adapter(model, references)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantized_base_takes_adapters(llama, tmp_path, quantization):
    export(llama, tmp_path / "base", quantization=quantization)
    references = build_adapters(tmp_path, base=in_transformers(tmp_path / "base"))
    assert_each_row_has_its_adapter(compiled(tmp_path, enforce_eager=True), references)


def test_more_adapters_than_slots_take_turns(tuned):
    folder, references = tuned
    engine, ids, first_at, ended = compiled(folder, max_loras=1).engine, prompt(4), {}, {}
    names = {engine.add_request(ids[0].tolist(), greedy(70), adapter=name): name for name in references}
    for step in range(400):
        for output in engine.step():
            first_at.setdefault(names[output.request_id], step)
            ended[names[output.request_id]] = output.token_ids
    assert max(first_at.values()) <= 2 * TURN_STEPS + 1
    assert ended == {name: reference_steps(model, ids, 70)[0] for name, model in references.items()}


def test_requests_that_wait_for_a_slot_leave_their_rows_to_others(tuned):
    engine = compiled(tuned[0], max_loras=1, batch_size=3, continuous_batching=True).engine
    ids = [engine.add_request([5, 6], greedy(50), adapter=name) for name in ("wide", "narrow", "uneven", None)]
    assert ids[-1] in [output.request_id for _ in range(3) for output in engine.step()]


def test_pages_are_shared_by_an_adapters_content_and_not_by_its_name(tuned):
    folder, references = tuned
    model, ids = compiled(folder, is_prefix_caching=True, pa_block_size=4), prompt(13)

    def cached(name, reference):
        (output,) = model.engine.generate([ids[0].tolist()], greedy(2), adapter=name)
        assert output.token_ids == reference_steps(references[reference], ids, 2)[0]
        return output.cached_tokens

    assert [cached(name, name) for name in ("__base__", "wide", "narrow", "wide")] == [0, 0, 0, 12]
    model.delete_adapter("wide")
    model.load_adapter(folder / "wide", "twin")
    model.load_adapter(folder / "uneven", "wide")
    assert [cached("twin", "wide"), cached("wide", "uneven")] == [12, 0]


def test_a_saved_prefix_serves_only_its_adapter(tuned, tmp_path):
    (folder, references), ids = tuned, prompt(13)
    compiled(folder, pa_block_size=4).engine.save_prefix(ids[0, :9].tolist(), tmp_path / "prefix", adapter="wide")
    engine = compiled(folder, pa_block_size=4).engine
    engine.load_prefix(tmp_path / "prefix")
    outputs = engine.generate([ids[0].tolist()] * 4, greedy(3), adapter=list(references))
    assert [output.cached_tokens for output in outputs] == [8 * (name == "wide") for name in references]
    assert [output.token_ids for output in outputs] == [
        reference_steps(each, ids, 3)[0] for each in references.values()
    ]


def test_a_request_outlives_its_deleted_adapter(tuned):
    model, ids = compiled(tuned[0]), prompt(6)
    model.engine.add_request(ids[0].tolist(), greedy(3), adapter="wide")
    model.delete_adapter("wide")
    (output,) = [model.engine.step() for _ in range(3)][-1]
    assert output.token_ids == reference_steps(tuned[1]["wide"], ids, 3)[0]
    with pytest.raises(errors.InputError, match=r"No adapter named 'wide' is loaded. These are: narrow, uneven"):
        model.generate(ids, adapter_names=["wide"])


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ({"hidden_size": 48}, {}, "q_proj.*another base"),
        ({"num_hidden_layers": 3}, {}, r"layers\.2.*another base"),
        ({"num_hidden_layers": 1}, {}, r"nothing for model\.layers\.1.*another base"),
        ({}, {"config": peft.LoraConfig(r=9)}, "rank 9, but max_lora_rank=8"),
        ({}, {"use_dora": True}, "use_dora.*merged"),
        ({}, {"target_modules": ["lm_head"]}, "lm_head.*merged"),
        ({}, {"modules_to_save": ["norm"]}, "norm.*merged"),
        ({}, {"lora_bias": True}, "bias.*merged"),
        ({}, {"init_lora_weights": "pissa"}, "merged"),
    ],
)
def test_an_adapter_that_cant_run_unmerged_is_refused_and_the_others_go_on(tuned, tmp_path, base, options, message):
    adapt(tmp_path, build(tmp_path / "base", **base), **options)
    model = compiled(tuned[0])
    with pytest.raises(errors.OptimumExtError, match=message):
        model.load_adapter(tmp_path / "adapter", "bad")
    assert list(model.engine.adapters) == ["wide", "narrow", "uneven"]


def test_an_adapter_with_nan_is_refused(tuned, tmp_path):
    path = shutil.copytree(tuned[0] / "narrow", tmp_path / "bad") / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(path).items()}, path)
    with pytest.raises(errors.CheckpointError, match="aren't finite"):
        compiled(tuned[0]).load_adapter(tmp_path / "bad", "bad")


def test_an_artifact_keeps_its_slots(tuned, model, tmp_path):
    folder, references = tuned
    compiled(folder).save_pretrained(tmp_path / "artifact")
    loaded = NeuronModelForCausalLM.from_pretrained(tmp_path / "artifact")
    assert_each_row_has_its_adapter(with_adapters(loaded, folder), references)
    with pytest.raises(errors.ConfigError, match="max_loras=0"):
        model.load_adapter(folder / "wide")
