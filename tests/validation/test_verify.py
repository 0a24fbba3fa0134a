"""`verify` passes what is right, and fails on faults that are planted in our code, never in the reference."""

import dataclasses
import json
import shutil
import warnings
from itertools import product

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.cli.main import main
from optimum_ext.export import pipeline as exporting
from optimum_ext.modeling.layers.positions import Rope
from optimum_ext.ops.sampling import sample_rows
from optimum_ext.runner import model_runner, weights
from optimum_ext.validation import transformers_model
from tests.checkpoints import IS_TRANSFORMERS_4, build, edit_json, edit_tensors, prompt
from tests.families import FAMILIES, VARIED, build_family, every_family

BUCKETS = {"target": "cpu", "batch_size": 2, "sequence_length": 64, "context_encoding_buckets": [16, 48]}


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, enforce_eager=True, **(BUCKETS | settings))


def plant_in_weight(monkeypatch, name, change):
    """As it is read for the graphs."""
    place = weights.PlacedWeights.__init__

    def place_wrongly(self, plan, backend, tensors, links):
        read = tensors.read
        monkeypatch.setattr(tensors, "read", lambda part: change(read(part)) if part.name == name else read(part))
        place(self, plan, backend, tensors, links)

    monkeypatch.setattr(weights.PlacedWeights, "__init__", place_wrongly)


def transposed_weight(monkeypatch):
    plant_in_weight(monkeypatch, "model.layers.1.self_attn.o_proj.weight", lambda weight: weight.T.contiguous())
    return "layer 1", "context encoding"


def wrong_rope_base(monkeypatch):
    table = Rope.table

    def with_the_base_squared(rope, *inputs):
        return table(dataclasses.replace(rope, frequencies=rope.frequencies**2), *inputs)

    monkeypatch.setattr(Rope, "table", with_the_base_squared)
    return "layer 0", "context encoding"


def plant_in_positions(monkeypatch, is_hit):
    lay_out_rows = model_runner.lay_out_rows

    def shifted(rows, *arguments):
        layout = lay_out_rows(rows, *arguments)
        for row, span in zip(rows, layout.token_ranges, strict=True):
            layout.arrays["positions"][span.start] += is_hit(row)
        return layout

    monkeypatch.setattr(model_runner, "lay_out_rows", shifted)


def position_off_by_one(monkeypatch):
    plant_in_positions(monkeypatch, lambda row: row.start > 0)
    return "layer 0", "token generation"


FAULTS = [transposed_weight, wrong_rope_base, position_off_by_one]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("model_type", every_family(*VARIED))
def test_every_family_passes(model_type, dtype, tmp_path):
    build_family(tmp_path, model_type)
    report = eager(tmp_path, torch_dtype=dtype).verify()
    assert (report.passed, report.longest, report.first_difference) == (True, 64, None)
    assert (report.worst_error < 2e-3) == (dtype == "float32")


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "dtype", "is_eager"),
    [
        *product(FAMILIES, ["float32", "bfloat16", "float16"], [True]),
        *product(FAMILIES, ["float32"], [False]),
        *product(["mixtral", "granitemoe", "phimoe"], ["bfloat16"], [False]),
    ],
)
def test_no_seed_raises_a_false_alarm(model_type, dtype, is_eager, tmp_path):
    settings = {"torch_dtype": dtype, "enforce_eager": is_eager, "batch_size": 4, "sequence_length": 160}
    for seed in range(1, 5):
        build_family(tmp_path / str(seed), model_type, seed=seed)
        assert NeuronModelForCausalLM.from_pretrained(tmp_path / str(seed), target="cpu", **settings).verify().passed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_fails_at_its_layer(plant, dtype, load, llama, monkeypatch):
    layer, phase = plant(monkeypatch)
    with pytest.raises(errors.ValidationError, match=f"first to differ is {layer}, in {phase}") as caught:
        load(llama, torch_dtype=dtype, batch_size=2, sequence_length=64).verify()
    assert (caught.value.report.passed, caught.value.report.first_difference) == (False, layer)


@pytest.mark.parametrize(("name", "stage"), [("model.embed_tokens.weight", "embedding"), ("lm_head.weight", "head")])
def test_a_fault_at_either_end_is_named(name, stage, llama, monkeypatch):
    plant_in_weight(monkeypatch, name, lambda weight: weight.roll(1, 0))
    with pytest.raises(errors.ValidationError, match=f"first to differ is the {stage}"):
        eager(llama).verify()


def test_a_fault_just_past_a_buckets_edge_is_found(llama, monkeypatch):
    plant_in_positions(monkeypatch, lambda row: row.start == 48)
    with pytest.raises(errors.ValidationError, match="token generation"):
        eager(llama).verify()
    assert eager(llama).verify(max_length=48).passed


def test_edges_beyond_the_longest_prompt_are_reached(load, tmp_path, monkeypatch):
    build_family(tmp_path, "phi3")
    model = load(tmp_path, max_context_length=16, token_generation_buckets=[64], sequence_length=100)
    assert model.verify().longest == 100
    plant_in_positions(monkeypatch, lambda row: row.start == 64 and len(row.tokens) == 1)
    with pytest.raises(errors.ValidationError, match="layer 0"):
        model.verify()


@pytest.mark.parametrize("expert", range(0, 64, 8))
def test_one_wrong_expert_among_many_fails_an_export_whichever_tokens_it_gets(expert, tmp_path, monkeypatch):
    build_family(tmp_path, "qwen3_moe", num_experts=64, mlp_only_layers=[1])

    def route_alike_in_any_transformers(tensors):  # whose order of parameters decides their random values
        tensors["model.layers.0.mlp.gate.weight"].normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
        tensors["model.layers.0.post_attention_layernorm.weight"].fill_(1)

    edit_tensors(tmp_path, route_alike_in_any_transformers)
    plant_in_weight(monkeypatch, f"model.layers.0.mlp.experts.{expert}.down_proj.weight", lambda weight: -weight)
    with pytest.raises(errors.ValidationError, match="layer 0"):
        NeuronModelForCausalLM.export(tmp_path, enforce_eager=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_wrong_expert_is_not_taken_for_a_routing_tie(dtype, tmp_path, monkeypatch):
    build_family(tmp_path, "mixtral")
    plant_in_weight(monkeypatch, "model.layers.0.mlp.experts.3.down_proj.weight", lambda weight: weight.flip(0))
    with pytest.raises(errors.ValidationError, match="layer 0"):
        eager(tmp_path, torch_dtype=dtype).verify()


def test_a_tie_between_experts_may_go_either_way(load, tmp_path, monkeypatch):
    reference = build_family(tmp_path, "mixtral")
    router = next(weight for name, weight in reference.named_parameters() if name.endswith(".gate.weight"))
    router[1] = router[0] * (1 + 1e-6)
    reference.save_pretrained(tmp_path)
    plant_in_weight(monkeypatch, "model.layers.0.mlp.gate.weight", lambda weight: weight[[1, 0, 2, 3, 4]])
    model = load(tmp_path, sequence_length=64)
    assert (model(prompt(40)).logits - reference(prompt(40)).logits).abs().max() > 0.1
    assert model.verify().routing_ties > 0


def test_a_capacity_factor_is_no_failure_and_its_drops_are_reported(load, tmp_path):
    build_family(tmp_path, "mixtral")
    report = load(tmp_path, sequence_length=64, capacity_factor=0.5).verify()
    assert 1 - 5 * 13 / (64 * 2) <= report.dropped_share < 0.6  # five experts with room for 13 tokens each
    assert f"dropped {report.dropped_share:.1%}" in str(report)


@pytest.mark.parametrize("model_type", every_family(*VARIED))
def test_a_reference_that_does_not_fit_runs_a_layer_at_a_time(model_type, tmp_path, monkeypatch, caplog):
    build_family(tmp_path, model_type)
    model = eager(tmp_path, torch_dtype="bfloat16")
    whole = model.verify()
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(transformers_model, "available_memory", lambda: 1.5 * size)
    with caplog.at_level("INFO", "optimum_ext"):
        assert model.verify() == whole
    assert "a layer at a time" in caplog.text


def test_a_reference_that_cannot_fit_says_so(model, monkeypatch):
    monkeypatch.setattr(transformers_model, "available_memory", lambda: 1000)
    with pytest.raises(errors.CheckpointError, match=r"even a layer at a time.*max_length"):
        model.verify()


@pytest.mark.filterwarnings("ignore:Using the logits")
def test_a_model_too_large_to_check_is_exported_with_logits_for_later(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exporting, "available_memory", lambda: 1000)
    assert main(["export", "-m", str(checkpoint), str(tmp_path / "out")]) == 0
    assert "not validated" in capsys.readouterr().err
    shutil.rmtree(checkpoint)
    assert NeuronModelForCausalLM.from_pretrained(tmp_path / "out").verify().passed


def test_llama4s_first_spelling_of_its_tuning_has_a_reference(tmp_path):
    build_family(tmp_path, "llama4_text")
    edit_json(tmp_path / "config.json", attn_temperature_tuning=4)
    assert eager(tmp_path).verify().passed


def test_verifying_leaves_a_running_request_alone(model, reference):
    model.engine.add_request(prompt(5)[0].tolist(), SamplingParams(max_tokens=2))
    model.engine.step()
    model.verify()
    assert list(model.engine.step()[0].token_ids) == reference.generate(prompt(5), max_new_tokens=2)[0, 5:].tolist()


def test_a_named_checkpoint_must_be_the_same_model(model, tmp_path):
    build(tmp_path / "tuned", seed=1)
    with pytest.raises(errors.ValidationError, match="embedding"):
        model.verify(tmp_path / "tuned")
    build(tmp_path / "wider", intermediate_size=50)
    with pytest.raises(errors.CheckpointError, match=r"another model.*down_proj"):
        model.verify(tmp_path / "wider")
    with pytest.raises(errors.CheckpointError, match="absent"):
        model.verify(tmp_path / "absent")


@pytest.mark.parametrize("plant", FAULTS)
def test_export_writes_nothing_that_fails_unless_told_to(plant, llama, tmp_path, monkeypatch, capsys):
    plant(monkeypatch)
    command = ["export", "-m", str(llama), str(tmp_path / "out")]
    assert main(command) == 8
    assert "first to differ is layer" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    with pytest.raises(errors.ValidationError):
        NeuronModelForCausalLM.from_pretrained(llama, export=True)
    with pytest.raises(errors.ValidationError):
        NeuronModelForCausalLM.from_pretrained(llama).save_pretrained(tmp_path / "out")
    assert main([*command, "--disable-validation"]) == 0


def test_the_command_exits_0_or_8_with_its_report(artifact, monkeypatch, capsys):
    assert main(["verify", "-m", str(artifact)]) == 0
    assert capsys.readouterr().out.startswith("The logits match transformers")
    transposed_weight(monkeypatch)
    assert main(["verify", "-m", str(artifact), "--json"]) == 8
    assert json.loads(capsys.readouterr().out)["first_difference"] == "layer 1"


@pytest.fixture(params=["llama", "mixtral"])
def orphan(request, tmp_path):
    """An artifact whose checkpoint is gone."""
    build_family(tmp_path / "checkpoint", request.param)
    eager(tmp_path / "checkpoint").save_pretrained(tmp_path / "artifact")
    shutil.rmtree(tmp_path / "checkpoint")
    return tmp_path / "artifact"


@pytest.mark.parametrize("settings", [{}, {"torch_dtype": "bfloat16"}, {"batch_size": 1, "sequence_length": 128}])
def test_without_the_checkpoint_the_reference_logits_serve(settings, orphan):
    with pytest.warns(UserWarning, match="checkpoint can't be had"):
        assert "the artifact keeps" in eager(orphan, **settings).verify().reference


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Using the logits")
@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_seed_raises_a_false_alarm_against_the_reference_logits(model_type, tmp_path):
    for seed in range(1, 5):
        build_family(tmp_path / "checkpoint", model_type, seed=seed)
        for dtype in ("float32", "bfloat16"):
            eager(tmp_path / "checkpoint", torch_dtype=dtype).save_pretrained(tmp_path / dtype, overwrite=True)
        shutil.rmtree(tmp_path / "checkpoint")
        for saved, dtype in (("float32", "float16"), ("float32", "bfloat16"), ("bfloat16", "bfloat16")):
            assert eager(tmp_path / saved, torch_dtype=dtype).verify().passed


@pytest.mark.filterwarnings("ignore:Using the logits")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("plant", FAULTS)
def test_the_reference_logits_catch_a_fault(plant, dtype, orphan, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(errors.ValidationError, match="first at position"):
        eager(orphan, torch_dtype=dtype).verify()


@pytest.mark.filterwarnings("ignore:Using the logits")
def test_the_reference_logits_catch_a_fault_that_spares_the_short_text(orphan, monkeypatch):
    table = Rope.table
    monkeypatch.setattr(Rope, "table", lambda rope, positions, regimes: table(rope, positions % 16, regimes))
    with pytest.raises(errors.ValidationError, match="first at position"):
        eager(orphan, torch_dtype="bfloat16").verify()


def test_the_reference_logits_never_stand_in_for_a_checkpoint_that_was_named(artifact, checkpoint):
    edit_json(checkpoint / "config.json", partial_rotary_factor=0.5)
    why = "transformers can't run it" if IS_TRANSFORMERS_4 else "partial_rotary_factor"
    with pytest.raises(errors.CheckpointError, match=f"can't be verified.*{why}"):
        NeuronModelForCausalLM.from_pretrained(artifact).verify(checkpoint)


@pytest.mark.filterwarnings("ignore:Using the logits")
def test_the_reference_logits_go_on_to_the_next_artifact(orphan, tmp_path):
    eager(orphan, batch_size=3).save_pretrained(tmp_path / "again")
    assert eager(tmp_path / "again").verify().passed


def test_with_neither_it_is_an_error_not_a_pass(checkpoint, tmp_path):
    eager(checkpoint).save_pretrained(tmp_path / "artifact", disable_validation=True)
    shutil.rmtree(checkpoint)
    with pytest.raises(errors.CheckpointError, match="can't be verified"):
        eager(tmp_path / "artifact").verify()


def test_export_says_when_there_is_no_reference(tmp_path):
    build_family(tmp_path / "checkpoint", "mpt")
    options = json.loads((tmp_path / "checkpoint/config.json").read_text())["attn_config"]
    edit_json(tmp_path / "checkpoint/config.json", attn_config=options | {"alibi_bias_max": 16})
    with pytest.warns(UserWarning, match="not validated.*no reference.*alibi_bias_max"):
        eager(tmp_path / "checkpoint").save_pretrained(tmp_path / "artifact")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert eager(tmp_path / "artifact").generate(prompt(3), max_new_tokens=1).shape == (1, 4)


def test_a_checkpoint_that_gives_nan_is_not_exported(checkpoint):
    edit_tensors(checkpoint, lambda all_: all_["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(errors.ValidationError, match="aren't finite in transformers too"):
        NeuronModelForCausalLM.export(checkpoint)


def test_every_engine_feature_may_be_on_and_a_wrong_sampling_head_is_caught(load, llama, monkeypatch):
    features = {"async_mode": True, "is_prefix_caching": True, "prefill_chunk_size": 20, "max_batch_size": 3}
    model = load(llama, batch_size=2, sequence_length=64, **features)
    assert model.verify().passed

    def with_other_noise(logits, places, arrays, most):
        return sample_rows(logits, places, [*arrays[:-1], 1 / arrays[-1]], most)

    monkeypatch.setattr("optimum_ext.ops.sampling.sample_rows", with_other_noise)
    with pytest.raises(errors.ValidationError, match="On-device sampling gives"):
        model.verify()
