"""The names of the files that checkpoints and artifacts share."""

from fnmatch import fnmatchcase

from ..artifact.manifest import MANIFEST_NAME
from ..configs.files import CONFIG_NAME

MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME = "config.json", "generation_config.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG_NAME, ADAPTER_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
BARE_TOKENIZER_CONFIG = b'{"tokenizer_class": "PreTrainedTokenizerFast"}\n'  # for a tokenizer.json on its own
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    TOKENIZER_CONFIG_NAME,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "tokenization_*.py",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
SMALL_FILES = (MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME, *TOKENIZER_FILES)
FIRST_FILES = (*SMALL_FILES, "model.safetensors.index.json", ADAPTER_CONFIG_NAME, MANIFEST_NAME, CONFIG_NAME)  # fetched


def is_small_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)


def is_tokenizer_file(name: str) -> bool:
    return is_small_file(name) and name not in (MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME)
