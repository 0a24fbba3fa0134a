"""Logits against transformers, however a model is split."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.modeling import registry
from optimum_ext.plan.memory import pipeline_stages
from optimum_ext.plan.resolve import make_plan
from tests.checkpoints import SMOL, TOLERANCE, assert_each_row_as_if_alone, build, edit_tensors, prompt
from tests.families import build_family, every_family
from tests.modeling.test_capacity import capped_mixtral

PROMPTS = [prompt(3), prompt(41), prompt(1)]
EVERY_SPLIT = {"vocab_parallel": True, "sequence_parallel_enabled": True}
FULL, FULL_IF_EAGER = pytest.mark.full, pytest.mark.full_if_eager


def names(value):
    return value if isinstance(value, str) else "+".join(f"{key}={each}" for key, each in value.items())


@pytest.mark.parametrize("family", every_family("llama", "mixtral"))
def test_every_family_matches_transformers_at_tp_2(family, load, tmp_path):
    reference = build_family(tmp_path, family)
    assert_each_row_as_if_alone(load(tmp_path, tp_degree=2), reference, PROMPTS, count=3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("phimoe", {"tp_degree": 4, "pp_degree": 2}, marks=FULL),
        ("phimoe", {"tp_degree": 2, "pp_degree": 2, "ep_degree": 2, **EVERY_SPLIT}),
        ("ernie4_5_moe", {"ep_degree": 3, **EVERY_SPLIT}),
        ("mpt", {"tp_degree": 4, "flash_decoding_enabled": True, **EVERY_SPLIT}),
        pytest.param("llama4_text", {"ep_degree": 2, "tp_degree": 2, "flash_decoding_enabled": True}, marks=FULL),
        pytest.param("gemma3_text", {"tp_degree": 6, "flash_decoding_enabled": True, **EVERY_SPLIT}, marks=FULL),
        pytest.param("gpt2", {"tp_degree": 4, **EVERY_SPLIT}, marks=FULL),  # one rank has no head
        pytest.param("mixtral", {"ep_degree": 4}, marks=FULL),  # and here no expert
        pytest.param("mpt", {"tp_degree": 5}, marks=FULL),
        *(
            pytest.param(
                name,
                {"tp_degree": 2, "ep_degree": 2, "flash_decoding_enabled": name != "gemma4_text", "pa_block_size": 8}
                | EVERY_SPLIT,
                marks=FULL,
            )
            for name in ("gpt_oss", "deepseek_v3", "gemma4_text", "qwen3_next", "nemotron_h", "minimax_m2")
        ),
        *(pytest.param(name, {"pp_degree": 2}, marks=FULL) for name in ("qwen3_5_text", "lfm2", "nemotron_h")),
    ],
    ids=names,
)
def test_the_degrees_together_match_transformers(family, settings, load, tmp_path):
    reference = build_family(tmp_path, family)
    assert_each_row_as_if_alone(load(tmp_path, **settings), reference, PROMPTS, count=3)


@pytest.mark.parametrize("degree", [2, pytest.param(4, marks=FULL_IF_EAGER)])
def test_9_heads_3_kv_heads_and_101_tokens_give_no_padded_token(degree, load, tmp_path):
    sizes = {"vocab_size": 101, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    reference, model = build(tmp_path, **sizes), load(tmp_path, tp_degree=degree, vocab_parallel=True)
    prompts = [3 + ids % 98 for ids in PROMPTS]
    assert_each_row_as_if_alone(model, reference, prompts, count=3)
    torch.testing.assert_close(model(prompts[1]).logits, reference(prompts[1]).logits, atol=TOLERANCE, rtol=0)
    # Padding has a logit of 0, and every real token is pushed far below that.
    params = SamplingParams(max_tokens=20, temperature=5, seed=0, logit_bias=dict.fromkeys(range(101), -1e4))
    assert max(model.engine.generate([[5]], params)[0].token_ids) < 101


@pytest.mark.parametrize(
    ("vocabulary", "stages", "expected"),
    [(8, 2, [4, 4]), (8, 3, [3, 3, 2]), (4 * 448, 2, [6, 2]), (4 * 448, 3, [4, 3, 1]), (99 * 448, 4, [2, 3, 2, 1])],
)
def test_stages_are_balanced_by_bytes_with_the_head_counted(tmp_path, vocabulary, stages, expected):
    """A block has as many weights as 448 rows of the head."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": vocabulary, **sizes}))
    plan = make_plan(tmp_path, {"pp_degree": stages, "torch_dtype": "bfloat16"}, reads_weights=False)
    layers = [stage.layers for stage in pipeline_stages(plan)]
    assert ([len(each) for each in layers], [index for each in layers for index in each]) == (expected, [*range(8)])


@pytest.mark.full
def test_uneven_stages_hold_only_their_own_layers_as_plan_says(eager, cli, tmp_path):
    reference = build(tmp_path, num_hidden_layers=5)
    model = eager(tmp_path, pp_degree=3, sequence_parallel_enabled=True, tp_degree=2)
    assert_each_row_as_if_alone(model, reference, PROMPTS, count=3)
    layer, table = 72 * (12 * (3 + 1 + 1 + 3) + 3 * 50 + 2), 259 * 72
    held = [4 * count for count in (table + 2 * layer, 2 * layer, layer + 72 + table) for _ in range(2)]
    assert model.loaded_model().bytes_by_rank == held
    flags = ("--enforce_eager", "--target=cpu", "--pp_degree=3", "--tp_degree=2", "--json")
    assert json.loads(cli("plan", "-m", tmp_path, *flags)[1])["weight_bytes_per_rank"] == max(held)


@pytest.mark.full
def test_a_plugin_whose_norms_span_all_heads_is_imported_by_the_workers(eager, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "modeling")
    monkeypatch.delitem(sys.modules, "optimum_ext_olmo2", raising=False)
    plugin, reference = __import__("optimum_ext_olmo2"), build(tmp_path, "olmo2")
    assert_each_row_as_if_alone(eager(tmp_path, tp_degree=3, **EVERY_SPLIT), reference, PROMPTS, count=2)
    monkeypatch.setattr(plugin.build, "__module__", "__main__")
    with pytest.raises(errors.IncompatibleConfigError, match=r"'olmo2' is registered in the script.*into a module"):
        eager(tmp_path, tp_degree=2)


def test_a_capacity_factor_drops_the_same_assignments_on_any_ranks(load, tmp_path):
    prompts = [prompt(41)]
    reference = capped_mixtral(tmp_path, 0.8, prompts)
    model = load(tmp_path, ep_degree=2, pp_degree=2, capacity_factor=0.8, sequence_parallel_enabled=True)
    assert_each_row_as_if_alone(model, reference, prompts, count=2)
    assert model.engine.stats.dropped_share == reference.dropped / reference.assignments > 0


def test_a_stage_with_no_experts_passes_on_the_count_of_dropped_assignments(load, tmp_path):
    build_family(tmp_path, "qwen3_moe")  # its first layer is dense
    alone, staged = (load(tmp_path, capacity_factor=0.5, pp_degree=degree) for degree in (1, 2))
    torch.testing.assert_close(staged(prompt(41)).logits, alone(prompt(41)).logits, atol=TOLERANCE, rtol=0)
    assert staged.engine.stats.dropped_share == alone.engine.stats.dropped_share > 0


def test_the_sum_is_rounded_to_rpl_reduce_dtype(load, llama, reference, monkeypatch):
    """The reference is transformers, with each of those layers' products taken in two halves."""
    plain = reference(PROMPTS[1]).logits
    for name, module in reference.named_modules():
        if name.endswith(("o_proj", "down_proj")):

            def in_halves(x, weight=module.weight):
                halves = zip(x.chunk(2, -1), weight.chunk(2, -1), strict=True)
                return sum((each @ matrix.T).bfloat16() for each, matrix in halves).float()

            monkeypatch.setattr(module, "forward", in_halves)
    logits = load(llama, tp_degree=2, rpl_reduce_dtype="bfloat16")(PROMPTS[1]).logits
    assert (logits - reference(PROMPTS[1]).logits).abs().median() < (logits - plain).abs().median() / 10


@pytest.mark.full
def test_one_artifact_serves_any_degrees_and_a_stage_reads_only_its_files(eager, llama, reference, tmp_path):
    folder = tmp_path / "artifact"
    eager(llama, tp_degree=2, pp_degree=2, **EVERY_SPLIT).save_pretrained(folder)  # which validates on those ranks
    alone = NeuronModelForCausalLM.from_pretrained(folder, tp_degree=1, pp_degree=1)
    assert_each_row_as_if_alone(alone, reference, PROMPTS, count=2)
    (folder / "weights/head.0.safetensors").unlink()
    with pytest.raises(errors.ArtifactError, match=r"Rank 1 failed: .* has no weights/head\.0\.safetensors"):
        eager(folder, tp_degree=1)


@pytest.mark.full
def test_verify_names_a_wrong_layer_on_a_later_stage(eager, llama, checkpoint):
    edit_tensors(checkpoint, lambda all_: all_["model.layers.1.mlp.down_proj.weight"].mul_(-1))
    model = eager(checkpoint, pp_degree=2, tp_degree=2)
    shutil.copy(llama / "model.safetensors", checkpoint)
    with pytest.raises(errors.ValidationError, match="layer 1"):
        model.verify()


@FULL
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", {"ep_degree": 2}),
        (SMOL, {"tp_degree": 4, **EVERY_SPLIT}),
    ],
    ids=names,
)
def test_a_published_checkpoint_matches_transformers(name, settings, load):
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    model = load(name, torch_dtype="float32", context_encoding_buckets=[32], **settings)
    prompts = [model.tokenizer(text, return_tensors="pt").input_ids for text in ("The sky is blue because", "def f(")]
    assert_each_row_as_if_alone(model, reference, prompts, count=4)
    even = 4 * reference.num_parameters() / math.prod(each for key, each in settings.items() if "degree" in key)
    assert max(model.loaded_model().bytes_by_rank) < 1.15 * even
