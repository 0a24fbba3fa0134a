"""The pipelines of the tasks that generate nothing, against transformers' own."""

import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from optimum_ext import pipeline
from optimum_ext.errors import InputError
from tests.encoders import build_for

TEXTS = ["My name is Wolfgang and I live in Berlin.", "Good."]
CONTEXT = "Nothing much happened on that day. " * 70 + "The tower was built by Gustave Eiffel in 1889."


def assert_alike(ours, theirs):
    ours, theirs = (torch.utils._pytree.tree_leaves(each) for each in (ours, theirs))
    assert ours == pytest.approx(theirs, abs=2e-4)


@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("feature-extraction", "feature-extraction", {}),
        ("sentiment-analysis", "text-classification", {"top_k": None}),
        ("zero-shot-classification", "text-classification", {"candidate_labels": ["travel", "food"]}),
        ("ner", "token-classification", {"aggregation_strategy": "simple"}),
    ],
)
def test_a_pipeline_gives_what_transformers_does(tmp_path, name, task, options):
    build_for(tmp_path, task=task)
    assert_alike(
        pipeline(name, tmp_path)(TEXTS, **options), transformers.pipeline(name, str(tmp_path))(TEXTS, **options)
    )


def test_the_model_names_the_task_and_has_to_suit_a_given_one(tmp_path):
    build_for(tmp_path, task="token-classification")
    built = pipeline(model=tmp_path)
    assert built.task == "token-classification"
    with pytest.raises(InputError, match="needs a NeuronModelForMaskedLM"):
        pipeline("fill-mask", built.model)


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "name", "text"),
    [
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", TEXTS[1]),
        ("token-classification", "dslim/bert-base-NER", TEXTS[0]),
        ("fill-mask", "google-bert/bert-base-uncased", "Paris is the [MASK] of France."),
        ("fill-mask", "distilbert/distilbert-base-uncased", "Paris is the [MASK] of France."),
        ("fill-mask", "FacebookAI/roberta-base", "Paris is the <mask> of France."),
        ("fill-mask", "FacebookAI/xlm-roberta-base", "Paris ist die <mask> von Frankreich."),
    ],
)
def test_a_published_checkpoint_is_exported_for_its_task(task, name, text, tmp_path, cli):
    status, out, err = cli("export", "-m", name, tmp_path / "artifact")
    assert (status, "match transformers" in out, "warning" in err) == (0, True, False), err
    assert_alike(pipeline(model=tmp_path / "artifact")([text, text]), transformers.pipeline(task, name)([text, text]))


@pytest.mark.full
def test_a_published_checkpoint_answers_from_the_end_of_a_long_context():
    answerer = pipeline("question-answering", "distilbert/distilbert-base-cased-distilled-squad")
    who, when = answerer(question=["Who built the tower?", "When was the tower built?"], context=CONTEXT)
    assert (who["answer"], when["answer"], CONTEXT[when["start"] : when["end"]]) == ("Gustave Eiffel", "1889", "1889")


def test_an_answer_is_the_span_with_the_likeliest_ends(tmp_path):
    reference = build_for(tmp_path, task="question-answering")
    answerer = pipeline("question-answering", tmp_path)
    split = answerer.tokenizer.backend_tokenizer
    split.pre_tokenizer = pre_tokenizers.Split("", "isolated")  # a word a letter
    inputs = answerer.tokenizer("why", "abcdefghij", return_tensors="pt")
    output, first = reference(**inputs), inputs["input_ids"].shape[1] - 10
    spans = [(start, end) for start in range(10) for end in range(start, min(start + 3, 10))]
    start, end = max(spans, key=lambda at: output.start_logits[0, first + at[0]] + output.end_logits[0, first + at[1]])
    assert answerer("why", "abcdefghij", max_answer_len=3)["answer"] == "abcdefghij"[start : end + 1]
