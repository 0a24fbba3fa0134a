"""From texts and pairs to tokens, as a checkpoint's settings for sentence-transformers say."""

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from ..chat.messages import check_unicode
from ..checkpoint.names import MODEL_CONFIG_NAME
from ..checkpoint.sentence_modules import (
    activation_named,
    read_sentence_config,
    read_sentence_modules,
    read_transformer_config,
)
from ..configs.tasks import FEATURE_EXTRACTION
from ..errors import InputError
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.layers.mlp import ACTIVATIONS
from ..modeling.tasks import count_labels
from ..plan.plan import Plan
from ..runner.assets import ModelAssets
from ..runner.readouts import Text

TEXTS_AT_ONCE = 2048  # bounds the memory of their tokens

_CHARACTERS_PER_TOKEN, _MARGIN = 6, 64  # more than in most text; tokens that a cut may have changed, at most
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def as_list(values: Any) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"Expected a list of texts or of pairs, not {values!r:.80}.")
    return values.tolist() if hasattr(values, "tolist") else list(values)


class TextTokenizer:
    """Any thread may use it. It needs no weights, so the server's front has one too."""

    def __init__(self, assets: ModelAssets, plan: Plan) -> None:
        files, self._config = plan.source.small_files, Hyperparameters(plan.source.json(MODEL_CONFIG_NAME))
        if assets.tokenizer is None:
            raise InputError(f"{plan.source.label} has no tokenizer. Name one with tokenizer.")
        self.settings, self._transformer = read_sentence_config(files), read_transformer_config(files)
        self._pools_prompt = plan.config.task != FEATURE_EXTRACTION or read_sentence_modules(files).pools_prompt
        self._tokenizer, self._lock = copy.deepcopy(assets.tokenizer), threading.Lock()  # a call changes its settings
        self._special = set(self._tokenizer.all_special_ids)
        self.most_tokens = plan.config.max_context_length
        self.least_tokens = 1 + self._tokenizer.num_special_tokens_to_add(pair=plan.config.task != FEATURE_EXTRACTION)
        self.max_length = min(self._transformer.max_seq_length or self._tokenizer.model_max_length, self.most_tokens)

    @cached_property
    def activation(self) -> Callable[[Tensor], Tensor]:
        """What a cross-encoder's logits go through."""
        saved, older = (
            self._config.section("sentence_transformers"),
            self._config.get("sbert_ce_default_activation_function"),
        )
        if path := self.settings.activation_fn or saved.get("activation_fn") or older:
            return ACTIVATIONS[activation_named(path, "The cross-encoder")]
        return ACTIVATIONS["sigmoid" if count_labels(self._config) == 1 else "linear"]

    def prompt_for(self, name: str | None = None, role: str | None = None) -> str:
        """The prompt of this name, or else that of a `role`, "query" or "document", or else the default one."""
        prompts = {"query": "", "document": ""} | self.settings.prompts
        if name is None and role:
            name = next((each for each in _PROMPT_NAMES[role] if prompts.get(each)), role)
        if (name := name or self.settings.default_prompt_name) and name not in prompts:
            raise InputError(f"This model has no prompt named {name!r:.80}. It has {', '.join(prompts)}.")
        return prompts[name] or "" if name else ""

    def limit_for(self, role: str | None) -> int:
        return min(getattr(self._transformer, f"{role}_length", None) or self.max_length, self.most_tokens)

    def enough_of(self, text: str, limit: int, side: str | None = None) -> str:
        """A long text's beginning, or its end, that has well over `limit` tokens: all of it may take seconds."""
        size, keeps_end = _CHARACTERS_PER_TOKEN * (limit + _MARGIN), (side or self._tokenizer.truncation_side) == "left"
        while 2 * size < len(text):
            part = text[-size:] if keeps_end else text[:size]
            if len(self._tokenize([[part]], None)[0].tokens) > limit + _MARGIN:
                return part
            size *= 4
        return text

    def cut(self, text: str, count: int) -> str:
        """The part of a text that its first `count` tokens stand for."""
        text = self.enough_of(text, count, "right")
        with self._lock:
            found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return text[: found["offset_mapping"][count - 1][1]] if len(found["input_ids"]) > count else text

    def truncate(self, tokens: list[int], limit: int | None, side: str | None, prompt_tokens: int = 0) -> list[int]:
        """Cut tokens to `limit`, keeping a prompt's and the special token at either end."""
        if not limit or len(tokens) <= limit:
            return tokens
        first, last = (token in self._special for token in (tokens[0], tokens[-1]))
        head = min(max(prompt_tokens, first) if side == "left" else limit, limit - last)
        return tokens[:head] + tokens[len(tokens) - limit + head :]

    def encode(
        self, texts: Sequence[str], prompt: str, limit: int | None, side: str | None = None, **options: Any
    ) -> list[Text]:
        """Tokenize texts after a prompt. With a `limit`, longer ones are truncated. `options` are the tokenizer's."""
        keeps_prompt = bool(prompt) and side == "left"
        column = [prompt + _checked(text) for text in texts]
        encoded = self._tokenize([column], None if keeps_prompt else limit, side, **options)
        if not prompt:
            return encoded
        ((tokens, *_),) = self._tokenize([[prompt]], limit, **options)
        count = len(tokens) - (tokens[-1] in self._special) if tokens else 0
        if keeps_prompt:
            encoded = [Text(self.truncate(text.tokens, limit, side, count)) for text in encoded]
        return encoded if self._pools_prompt else [text._replace(skipped=count) for text in encoded]

    def encode_pairs(self, pairs: Sequence[Sequence[str]], limit: int | None = -1, **options: Any) -> list[Text]:
        """As `encode`. The limit is by default the checkpoint's."""
        if others := [pair for pair in pairs if isinstance(pair, str) or len(as_list(pair)) != 2]:
            raise InputError(f"A pair is two texts, not {others[0]!r:.80}.")
        prompt = self.prompt_for()
        columns = [prompt + _checked(first) for first, _ in pairs], [_checked(second) for _, second in pairs]
        return self._tokenize(columns, self.max_length if limit == -1 else limit, **options)

    def _tokenize(
        self, columns: Sequence[list[str]], limit: int | None, side: str | None = None, **options: Any
    ) -> list[Text]:
        if self._transformer.do_lower_case:
            columns = [[text.lower() for text in column] for column in columns]
        tokenizer = self._tokenizer
        with self._lock:
            usual, tokenizer.truncation_side = tokenizer.truncation_side, side or tokenizer.truncation_side
            try:
                found = tokenizer(
                    *columns,
                    truncation=bool(limit),
                    max_length=limit,
                    return_attention_mask=False,
                    verbose=False,
                    **options,
                )
            finally:
                tokenizer.truncation_side = usual
        return list(map(Text, found["input_ids"], found.get("token_type_ids") or [()] * len(columns[0])))


def _checked(text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"Expected a text, not {text!r:.80}.")
    check_unicode(text)
    return text
