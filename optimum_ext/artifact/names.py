"""The names of the files that checkpoints and artifacts share."""

from fnmatch import fnmatchcase

MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME = "config.json", "generation_config.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenization_*.py",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
SMALL_FILES = (MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME, *_TOKENIZER_FILES)


def is_small_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)
