"""A model's tokenizer is the one that transformers' AutoTokenizer makes of its checkpoint."""

import pytest
from transformers import AutoConfig, AutoTokenizer

from optimum_ext.artifact.source import Source
from optimum_ext.configs.loading import LoadOptions
from optimum_ext.runner.assets import ModelAssets
from tests.checkpoints import SMOL, byte_tokenizer, edit_json

TEXT = " Hello,  it's 12345 naïve 世界!\n<s>"


def assert_as_auto_tokenizer(name):
    ours, theirs = ModelAssets(Source(name, LoadOptions()), "float32").tokenizer, AutoTokenizer.from_pretrained(name)
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()
    assert (ours(TEXT), ours.special_tokens_map) == (theirs(TEXT), theirs.special_tokens_map)


@pytest.mark.parametrize("declared", [None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "qwen3", "mistral", "phi3", "mpt"])
def test_the_class_is_chosen_from_the_family_and_the_tokenizers_config(model_type, declared, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
    assert_as_auto_tokenizer(tmp_path)


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_a_published_tokenizer_is_the_same(name):
    assert_as_auto_tokenizer(name)
