"""The transformers objects that come with a model: its config, generation config and tokenizer."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Set, ValuesView
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PretrainedConfig, PreTrainedTokenizerFast

from .._files import dump_json, writing
from ..artifact.source import Source
from ..chat.constraints import Guidance
from ..chat.messages import ChatTemplate
from ..checkpoint.names import (
    BARE_TOKENIZER_CONFIG,
    GENERATION_CONFIG_NAME,
    MODEL_CONFIG_NAME,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE_NAME,
    TOKENIZER_CONFIG_NAME,
    VOCABULARY_FILES,
)
from ..configs.overrides import TOKEN_KEYS, with_text_config
from ..configs.precision import dtype_name
from ..engine.text import token_list
from ..errors import InputError, OptimumExtError
from .quiet import quiet_transformers


def plain(value: Any) -> Any:
    """The value as JSON would hold it: tensors and numpy's values become Python's, and other sequences lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping) and any(isinstance(key, tuple) for key in value):  # one form of sequence_bias
        return plain(list(value.items()))
    if isinstance(value, list | tuple | Set | range | ValuesView):
        return [plain(item) for item in value]
    return value


def non_default_values(config: GenerationConfig) -> dict[str, Any]:
    """A generation config's values that differ from a blank one's, which in transformers 4 holds every default."""
    blank, values = vars(GenerationConfig()), {name: plain(value) for name, value in vars(config).items()}
    return {name: value for name, value in values.items() if name[0] != "_" and value != blank.get(name)}


def read_model_config(source: Source, dtype: str | None = None, *, is_generic: bool = False) -> Any:
    """The source's config.json as a transformers config: its family's if there is one, unless `is_generic`."""
    values: dict[str, Any] = source.json(MODEL_CONFIG_NAME) | {"dtype": dtype, "name_or_path": source.label}
    values.pop("torch_dtype", None)
    if not is_generic:
        with suppress(Exception):  # transformers lacks the family, or rejects an option of ours with any kind of error
            return AutoConfig.for_model(**copy.deepcopy(values))
    config = PretrainedConfig()
    vars(config).update(values, _name_or_path=source.label)
    return config


class ModelAssets:
    """A model's config, generation config and tokenizer. They are built from memory, so the source may be gone."""

    def __init__(self, source: Source, dtype: object) -> None:
        self._source, self._dtype = source, dtype_name(dtype)
        self._guidance: Guidance | None = None
        self.generation_config = self._read_generation_config()
        self._generation_as_read = copy.deepcopy(non_default_values(self.generation_config))

    @cached_property
    def config(self) -> Any:
        return read_model_config(self._source, self._dtype)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the source has none."""
        source = self._source
        if not any(name in source.small_files for name in VOCABULARY_FILES):
            return None
        with self._as_folder() as folder:
            try:
                if source.small_files.get(TOKENIZER_CONFIG_NAME) == BARE_TOKENIZER_CONFIG:
                    return PreTrainedTokenizerFast.from_pretrained(folder)  # not the class of the model's family
                config, trust = self._config_for_tokenizer(), source.options.trust_remote_code
                tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust)
                if tokenizer.chat_template is None and PROCESSOR_TEMPLATE_NAME in source.small_files:
                    tokenizer.chat_template = source.json(PROCESSOR_TEMPLATE_NAME).get("chat_template")
                return tokenizer
            except Exception as cause:  # the tokenizers library raises the base class
                source.check_json()
                raise source.error(f"The tokenizer of {source.label} can't be loaded: {cause!r}") from cause

    @cached_property
    def image_processor(self) -> Any:
        return self._load_processor("AutoImageProcessor")

    @cached_property
    def processor(self) -> Any:
        return self._load_processor("AutoProcessor")

    def guidance(self, size: int) -> Guidance:
        """The tokenizer as grammars need it, for a model with so many logits. It takes up to a second to make."""
        if self._guidance is None:
            eos = [*token_list(self.generation_config.eos_token_id), *token_list(self.tokenizer.eos_token_id)]
            with suppress(InputError):  # it has no chat template
                eos += ChatTemplate(self.tokenizer).end_tokens()
            self._guidance = Guidance(self.tokenizer, size, eos)
        return self._guidance

    def working_tokenizer(self) -> Any:
        """The tokenizer, or None if it can't be loaded, for a caller that can do with token ids."""
        with suppress(OptimumExtError):
            return self.tokenizer

    def release(self) -> None:
        """Free the tokenizer's tens of megabytes. It is loaded again if it is asked for."""
        vars(self).pop("tokenizer", None)

    def small_files(self) -> dict[str, bytes]:
        """The source's files other than weights, with any changes to the generation config, for saving."""
        values = non_default_values(self.generation_config)
        if values == self._generation_as_read:
            return dict(self._source.small_files)
        values = {name: value.to_dict() if hasattr(value, "to_dict") else value for name, value in values.items()}
        return self._source.small_files | {GENERATION_CONFIG_NAME: dump_json(values)}

    @contextmanager
    def _as_folder(self) -> Iterator[str]:
        with writing(Path(tempfile.gettempdir()), "set TMPDIR"), tempfile.TemporaryDirectory() as folder:
            for name, data in self._source.small_files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(data)
            yield folder

    def _load_processor(self, auto_class: str) -> Any:
        source = self._source
        if source.small_files.keys().isdisjoint(PROCESSOR_FILES):
            raise source.error(f"{source.label} has no image processor: neither {' nor '.join(PROCESSOR_FILES)}.")
        with self._as_folder() as folder, quiet_transformers():
            try:
                return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=False)
            except Exception as cause:  # transformers reports a missing package with any kind of error
                reason = " ".join(str(cause).split())
                extra = "torchvision" if find_spec("PIL") else "images"
                advice = f" Install what it needs with: pip install 'optimum-ext[{extra}]'"
                advice *= not (find_spec("PIL") and find_spec("torchvision"))
                raise source.error(
                    f"The processor of {source.label} can't be loaded: {reason:.200}.{advice}"
                ) from cause

    def _config_for_tokenizer(self) -> Any:
        """A generic config where that will do, since importing a family's class may take as long as importing torch.

        AutoTokenizer looks at the config's class only if the tokenizer names no class, or has custom code.
        """
        source = self._source
        declared = source.json(TOKENIZER_CONFIG_NAME) if TOKENIZER_CONFIG_NAME in source.small_files else {}
        if declared.get("tokenizer_class") and "auto_map" not in declared:
            return read_model_config(source, self._dtype, is_generic=True)
        return self.config

    def _read_generation_config(self) -> GenerationConfig:
        source, config = self._source, GenerationConfig()
        model = with_text_config(source.json(MODEL_CONFIG_NAME))
        if GENERATION_CONFIG_NAME in source.small_files:
            ids = {name: model.get(name) for name in TOKEN_KEYS}
            values = ids | {name: v for name, v in source.json(GENERATION_CONFIG_NAME).items() if v is not None}
        else:
            values = {name: value for name, value in model.items() if name in vars(config)}
        # Set one by one: the constructor warns of harmless combinations that many checkpoints have.
        vars(config).update({name: value for name, value in values.items() if value is not None})
        return config
