"""`encode`, `predict` and `rank` against sentence-transformers, on tiny checkpoints and on published ones."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from optimum_ext import (
    NeuronModelForFeatureExtraction,
    NeuronModelForSequenceClassification,
    NeuronSentenceTransformers,
)
from optimum_ext.errors import CheckpointError, ConfigError, InputError, UnsupportedArchitectureError
from tests.checkpoints import edit_json, prompt
from tests.encoders import build_for, build_sentences

TEXTS = [
    "A man is eating food.",
    "",
    "  Wie spät ist es? 今何時ですか <pad> [SEP] ",
    "The cat sat on the mat, and then it went out into the garden to look for birds. " * 40,
    "Paris is the capital of France.",
]
PAIRS = [("What is the capital of France?", text) for text in TEXTS]
POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def assert_close(ours, theirs, atol=1e-4):
    np.testing.assert_allclose(ours, theirs, atol=atol, rtol=0)


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    torch.manual_seed(0)
    layers = [
        modules.Dense(144, 40),
        modules.LayerNorm(40),
        modules.Dropout(),
        modules.Dense(40, 24, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": "find: ", "document": "text: ", "other": "x "}, "default_prompt_name": "other"}
    return build_sentences(tmp_path_factory.mktemp("layered"), pooling=("cls", "mean"), layers=layers, **prompts)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_each_pooling_is_the_checkpoints(tmp_path, pooling, include_prompt):
    folder, reference = build_sentences(tmp_path, "roberta", pooling, include_prompt)
    texts = list(filter(None, TEXTS))
    assert_close(
        NeuronSentenceTransformers.from_pretrained(folder).encode(texts, prompt="q: "),
        reference.encode(texts, prompt="q: "),
    )


def test_a_decoder_pools_its_last_token(tmp_path):
    folder, reference = build_sentences(tmp_path, "qwen3", "lasttoken", layers=[modules.Normalize()])
    model = NeuronSentenceTransformers.from_pretrained(folder, is_prefix_caching=True, pa_block_size=4)
    for _ in range(2):
        assert_close(model.encode(TEXTS), reference.encode(TEXTS))


def test_prompts_layers_and_options_work_as_in_sentence_transformers(layered):
    model, reference = NeuronSentenceTransformers.from_pretrained(layered[0]), layered[1]
    for name in ("encode", "encode_query", "encode_document"):
        assert_close(getattr(model, name)(TEXTS), getattr(reference, name)(TEXTS))
    for options in (
        {"prompt_name": "query"},
        {"prompt": ""},
        {"truncate_dim": 8, "normalize_embeddings": True},
        {"precision": "binary"},
    ):
        assert_close(model.encode(TEXTS[0], **options), reference.encode(TEXTS[0], **options))
    for ours, theirs in zip(
        *(each.encode(TEXTS, output_value="token_embeddings") for each in (model, reference)), strict=True
    ):
        assert_close(ours, theirs)
    ours = model.encode(np.array(TEXTS), convert_to_tensor=True)
    assert_close(model.similarity(ours[0], ours), reference.similarity(ours[0], ours))
    inputs = model.tokenizer(TEXTS[:1], return_tensors="pt")
    assert_close(model(**inputs).sentence_embedding, reference.encode(TEXTS[:1], prompt=""))
    assert (model.max_seq_length, model.get_sentence_embedding_dimension(), len(model.encode([]))) == (60, 24, 0)


def test_the_checkpoints_settings_can_be_changed(layered):
    settings = {"prompts": {"short": "say: "}, "default_prompt_name": "short", "truncate_dim": 8}
    model = NeuronSentenceTransformers.from_pretrained(layered[0], **settings)
    reference = SentenceTransformer(str(layered[0]), **settings)
    assert_close(vectors := model.encode(TEXTS), reference.encode(TEXTS))
    for name in ("cosine", "dot", "euclidean", "manhattan"):
        model.similarity_fn_name = reference.similarity_fn_name = name
        assert_close(*(each.similarity_pairwise(vectors[:2], vectors[1:3]) for each in (model, reference)))
    with pytest.raises(InputError, match="truncate_dim=0"):
        model.truncate_dim = 0


def test_an_artifact_holds_the_layers_among_its_encrypted_weights(layered, tmp_path, cli):
    (tmp_path / "key").write_bytes(bytes(range(32)))
    status, out, err = cli("export", "-m", layered[0], "--key_file", tmp_path / "key", tmp_path / "artifact")
    assert (status, "match transformers" in out, "warning" in err) == (0, True, False)
    assert "batch_size=32" in cli("inspect", "-m", tmp_path / "artifact")[1]
    assert [path.name for path in (tmp_path / "artifact").rglob("*.safetensors")] == ["logits.safetensors"]
    model = NeuronSentenceTransformers.from_pretrained(tmp_path / "artifact", key_file=tmp_path / "key")
    assert_close(model.encode_query(TEXTS), layered[1].encode_query(TEXTS))


def test_a_module_that_we_lack_is_refused_but_leaves_the_hidden_states(tmp_path):
    folder, _ = build_sentences(tmp_path)
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*listed, {"path": "", "type": "other_package.Normalize"}]))
    with pytest.raises(UnsupportedArchitectureError, match=r"other_package\.Normalize"):
        NeuronSentenceTransformers.from_pretrained(folder)
    assert NeuronModelForFeatureExtraction.from_pretrained(folder)(prompt(3)).last_hidden_state.shape == (1, 3, 72)
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode="median")
    with pytest.raises(CheckpointError, match=r"1_Pooling/config\.json is not valid at pooling_mode"):
        NeuronSentenceTransformers.from_pretrained(folder)


def test_bad_input_is_refused(layered):
    model = NeuronSentenceTransformers.from_pretrained(layered[0])
    for texts, options, message in [
        ([1], {}, "Expected a text"),
        ("a", {"prompt_name": "b"}, "no prompt named 'b'"),
        (["\ud800"], {}, "Unicode"),
    ]:
        with pytest.raises(InputError, match=message):
            model.encode(texts, **options)
    with pytest.raises(ConfigError, match="precision='int8'"):
        model.encode("a", precision="int8")


def test_a_cross_encoder_scores_and_ranks_pairs(tmp_path):
    build_for(tmp_path, task="text-classification", num_labels=1)
    (tmp_path / "chat_template.jinja").unlink()
    model, reference = NeuronModelForSequenceClassification.from_pretrained(tmp_path), CrossEncoder(str(tmp_path))
    assert_close(model.predict(PAIRS), reference.predict(PAIRS))
    assert_close(model.predict(PAIRS[0]), reference.predict(PAIRS[0]))
    ours, theirs = (each.rank(PAIRS[0][0], TEXTS, top_k=3, return_documents=True) for each in (model, reference))
    assert ours == [pytest.approx(each, abs=1e-4) for each in theirs]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.full),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.full),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.full),
    ],
)
def test_a_published_embedder_matches_in_float32_and_keeps_its_direction_in_int8(name):
    expected = SentenceTransformer(name, model_kwargs={"dtype": torch.float32}).encode(TEXTS)
    assert_close(NeuronSentenceTransformers.from_pretrained(name, torch_dtype="float32").encode(TEXTS), expected)
    quantized = NeuronSentenceTransformers.export(name, quantization="int8")
    assert quantized.similarity(quantized.encode(TEXTS), expected).diagonal().min() > 0.995


def test_the_published_cross_encoder_matches():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert_close(
        NeuronModelForSequenceClassification.export(name).predict(PAIRS), CrossEncoder(name).predict(PAIRS), 2e-3
    )
