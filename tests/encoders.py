"""Tiny random encoders, and decoders with a task's head, built by transformers."""

import pytest
import torch
import transformers
from transformers import AutoConfig

import optimum_ext
from optimum_ext.configs.tasks import CLASS_NAMES
from tests.checkpoints import SIZES, byte_tokenizer, prompt, randomize

PAD = 2
_SIZES = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"} | {"pad_token_id": PAD}
_MODERN = {"num_hidden_layers": 3, "local_attention": 8, "global_attn_every_n_layers": 2, "local_rope_theta": 50.0}
ENCODERS = {
    "bert": {"hidden_act": "gelu_new"},
    "roberta": {"type_vocab_size": 1, "layer_norm_eps": 0.01},
    "xlm-roberta": {},
    "distilbert": {"hidden_dim": 100, "activation": "relu"},
    "mpnet": {},
    "modernbert": _MODERN | {"cls_token_id": 0, "sep_token_id": 1, "classifier_pooling": "mean"},
}
AUTO_CLASSES = {
    "feature-extraction": "AutoModel",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
}


def build_for(folder, model_type="bert", task="feature-extraction", **options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type} to compare with")
    labels = {"num_labels": 3} if task.endswith("classification") else {}
    sizes = _SIZES if model_type in ENCODERS else SIZES | {"pad_token_id": PAD}
    config = AutoConfig.for_model(model_type, **sizes | ENCODERS.get(model_type, {}) | labels | options)
    randomize(model := getattr(transformers, AUTO_CLASSES[task]).from_config(config).eval())
    for name, weight in model.named_parameters():
        if "LayerNorm.weight" in name:
            weight.data += 1
        if "relative_attention_bias" in name:
            weight.data *= 8
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.requires_grad_(False)


def build_sentences(folder, model_type="bert", pooling="mean", include_prompt=True, layers=(), **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    build_for(folder / "base", model_type)
    (folder / "base" / "chat_template.jinja").unlink()
    transformer = modules.Transformer(str(folder / "base"), max_seq_length=60)
    reference = SentenceTransformer(
        modules=[transformer, modules.Pooling(72, pooling, include_prompt), *layers], **settings
    )
    reference.save(str(folder / "model"), create_model_card=False)
    return folder / "model", reference


def class_for(task):
    return getattr(optimum_ext, CLASS_NAMES[task])


def batch(reference, lengths=(150, 1, 37, 8)):
    """Rows that are padded on the right, with token types if the model has two, and a padding token within a text."""
    ids = torch.nn.utils.rnn.pad_sequence([prompt(length)[0] for length in lengths], True, PAD)
    mask = (torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]).long()
    ids[0, 3], ids[0, 5] = PAD, 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    if getattr(reference.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = ids % 2
    return inputs


def assert_same_outputs(model, reference, inputs=None, atol=2e-4):
    inputs = inputs or batch(reference)
    ours, theirs, mask = model(**inputs), reference(**inputs), inputs["attention_mask"].bool()
    names = [name for name, value in theirs.items() if isinstance(value, torch.Tensor)]
    assert list(ours) == names
    for name in names:
        where = mask if theirs[name].shape[:2] == mask.shape else ...
        torch.testing.assert_close(ours[name][where].cpu(), theirs[name][where], atol=atol, rtol=0)
