"""Encoders, and decoders as embedders and classifiers, against transformers."""

import pytest
import torch
import transformers

from optimum_ext import NeuronModelForCausalLM, NeuronModelForEmbedding, NeuronModelForFeatureExtraction
from optimum_ext.errors import CheckpointError, ConfigError, InputError, UnsupportedArchitectureError, ValidationError
from tests.checkpoints import edit_json, edit_tensors, prompt
from tests.encoders import AUTO_CLASSES, ENCODERS, PAD, assert_same_outputs, batch, build_for, class_for
from tests.families import FAMILIES

EAGER = {"target": "cpu", "enforce_eager": True}


@pytest.fixture(params=["eager", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def how(request):
    return EAGER if request.param == "eager" else {"target": request.param, "require_compiled": True}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, build_for(folder, task="text-classification")


@pytest.mark.parametrize("task", AUTO_CLASSES)
@pytest.mark.parametrize("model_type", ENCODERS)
def test_each_head_gives_what_transformers_does(tmp_path, how, model_type, task):
    reference = build_for(tmp_path, model_type, task)
    assert_same_outputs(class_for(task).from_pretrained(tmp_path, **how), reference)


def test_modernbert_takes_its_biases_and_pools_its_first_token(tmp_path, how):
    biases = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
    reference = build_for(tmp_path, "modernbert", "text-classification", classifier_pooling="cls", **biases)
    assert_same_outputs(class_for("text-classification").from_pretrained(tmp_path, **how), reference)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_an_untied_head_is_read(tmp_path, model_type):
    reference = build_for(tmp_path, model_type, "fill-mask", tie_word_embeddings=False)
    assert_same_outputs(class_for("fill-mask").from_pretrained(tmp_path), reference)


def test_names_from_tensorflow_and_another_tasks_head_are_taken_in_silence(tmp_path, recwarn):
    reference = build_for(tmp_path, task="fill-mask")

    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(512)[None]

    edit_tensors(tmp_path, rename)
    assert_same_outputs(NeuronModelForFeatureExtraction.from_pretrained(tmp_path), reference.bert)
    assert not recwarn.list


@pytest.mark.parametrize("task", ["feature-extraction", "text-classification", "token-classification"])
@pytest.mark.parametrize("model_type", ["qwen3", "gpt2", "mixtral"])
def test_a_decoder_embeds_and_classifies(tmp_path, how, model_type, task):
    reference = build_for(tmp_path, model_type, task, **FAMILIES.get(model_type, {}))
    model = class_for(task).from_pretrained(tmp_path, prefill_chunk_size=64, **how)
    inputs = batch(reference)
    inputs["input_ids"][2, 36] = PAD  # which a classifier passes over, though the mask has it
    assert_same_outputs(model, reference, inputs, atol=2e-3)


def test_a_hybrid_language_model_is_an_embedder_too(tmp_path):
    reference = build_for(tmp_path, "lfm2", **FAMILIES["lfm2"])
    assert_same_outputs(NeuronModelForEmbedding.from_pretrained(tmp_path), reference, atol=2e-3)


def test_gemma_3_is_an_encoder_if_its_config_says_so(tmp_path, how):
    build_for(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])
    edit_json(tmp_path / "config.json", use_bidirectional_attention=True)
    reference = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    assert_same_outputs(NeuronModelForFeatureExtraction.from_pretrained(tmp_path, **how), reference, atol=2e-3)


def test_padding_on_the_left_changes_nothing(bert):
    model, ids = class_for("text-classification").from_pretrained(bert[0]), prompt(9)
    padded = torch.nn.functional.pad(ids, (4, 0), value=PAD)
    torch.testing.assert_close(model(padded, padded != PAD).logits, bert[1](ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{"tp_degree": 2, "sequence_parallel_enabled": True}, pytest.param({"pp_degree": 2}, marks=pytest.mark.full)],
    ids=str,
)
def test_ranks_share_an_encoder(tmp_path, settings):
    reference = build_for(tmp_path, "mpnet", "text-classification")
    with class_for("text-classification").from_pretrained(tmp_path, target="cpu", **settings) as model:
        assert_same_outputs(model, reference)


def test_the_embedding_can_stay_on_disk(bert):
    assert_same_outputs(class_for("text-classification").from_pretrained(bert[0], embedding_on_disk=True), bert[1])


@pytest.mark.parametrize(
    ("model_type", "task", "settings"),
    [
        ("bert", "feature-extraction", {"quantization": "int8"}),
        ("roberta", "fill-mask", {"quantization": "int4"}),
        ("distilbert", "question-answering", {"torch_dtype": "bfloat16"}),
        ("modernbert", "token-classification", {}),
        ("mpnet", "text-classification", {"torch_dtype": "float16"}),
        ("mixtral", "text-classification", {}),
    ],
)
def test_an_export_takes_the_checkpoints_task_and_is_verified(tmp_path, cli, model_type, task, settings):
    build_for(tmp_path / "checkpoint", model_type, task, **FAMILIES.get(model_type, {}))
    flags = [f"--{name}={value}" for name, value in settings.items()]
    status, out, err = cli("export", "-m", tmp_path / "checkpoint", *flags, tmp_path / "artifact")
    assert (status, "match transformers" in out, task in out) == (0, True, True), err
    direct, exported = (
        class_for(task).from_pretrained(tmp_path / each, **settings) for each in ("checkpoint", "artifact")
    )
    assert torch.equal(direct(prompt(20))[0], exported(prompt(20))[0])
    assert exported.verify().longest == exported.neuron_config.sequence_length
    (tmp_path / "checkpoint").rename(tmp_path / "gone")
    with pytest.warns(UserWarning, match="Using the logits that"):
        assert exported.verify().passed
    with pytest.raises(ConfigError, match=f"was exported for {task}"):
        NeuronModelForCausalLM.from_pretrained(tmp_path / "artifact")


@pytest.mark.parametrize(
    ("tensor", "culprit"),
    [
        ("bert.embeddings.token_type_embeddings.weight", "embedding"),
        ("bert.encoder.layer.1.output.dense.bias", "layer 1"),
        ("classifier.bias", "head"),
    ],
)
def test_verify_finds_the_part_that_differs(tmp_path, bert, tensor, culprit):
    build_for(tmp_path, task="text-classification")
    edit_tensors(tmp_path, lambda tensors: tensors[tensor][-1].add_(torch.rand_like(tensors[tensor][-1]) + 0.5))
    with pytest.raises(ValidationError) as caught:
        class_for("text-classification").from_pretrained(tmp_path).verify(bert[0])
    assert caught.value.report.first_difference == culprit


def test_a_loaded_model_is_saved_whole_after_its_checkpoint_is_gone(tmp_path):
    reference = build_for(tmp_path / "checkpoint", task="text-classification")
    model = class_for("text-classification").export(tmp_path / "checkpoint")
    (tmp_path / "checkpoint" / "model.safetensors").unlink()
    model.save_pretrained(tmp_path / "artifact")
    assert_same_outputs(class_for("text-classification").from_pretrained(tmp_path / "artifact"), reference)


@pytest.mark.parametrize(
    "settings",
    [{"is_prefix_caching": True}, {"prefill_chunk_size": 64}, {"kv_cache_dtype": "int8"}, {"async_mode": True},
     {"speculation_length": 2}, {"task": "fill-mask"}, {"draft_model": "mtp"}],
    ids=str,
)  # fmt: skip
def test_a_setting_that_doesnt_apply_is_refused_by_name(bert, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        class_for("text-classification").from_pretrained(bert[0], **settings)


def test_a_task_that_the_checkpoint_cant_do_is_refused(bert, llama):
    with pytest.raises(UnsupportedArchitectureError, match=r"can't do text-generation\. Its tasks are feature-extr"):
        NeuronModelForCausalLM.from_pretrained(bert[0])
    with pytest.raises(UnsupportedArchitectureError, match="can't do fill-mask"):
        class_for("fill-mask").from_pretrained(llama)
    with pytest.raises(CheckpointError, match="lacks qa_outputs"):
        class_for("question-answering").from_pretrained(bert[0])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": prompt(513)}, "has 513 tokens.*made for 512"),
        ({"input_ids": prompt(3), "token_type_ids": [[0, 2, 0]]}, "token_type_ids has 2"),
        ({"input_ids": prompt(3), "position_ids": [[4, 5, 6]]}, "position_ids must count"),
        ({"input_ids": prompt(3), "attention_mask": [[0, 0, 0]]}, "empty"),
    ],
)
def test_bad_input_is_refused(bert, inputs, message):
    with pytest.raises(InputError, match=message):
        class_for("text-classification").from_pretrained(bert[0])(**inputs)
