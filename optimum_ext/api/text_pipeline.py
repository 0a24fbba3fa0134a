"""transformers' text-generation pipeline, around our model."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import StoppingCriteria, TextGenerationPipeline

from ..chat.messages import ChatTemplate
from ..chat.replies import ReplyFormat
from ..engine.detokenizer import Detokenizer, TokenDecoder
from ..engine.sampling_params import SamplingParams
from ..engine.text import token_list
from ..errors import UnsupportedSettingError
from ..runner.assets import non_default_values
from ..validation.transformers_model import IS_TRANSFORMERS_4


class TextPipeline(TextGenerationPipeline):
    """Encodes chats, ends replies and decodes text as the engine does, where the base class would differ."""

    def check_model_type(self, supported_models: Any) -> None:
        """The base class logs an error for any model class from outside transformers."""

    def preprocess(self, prompt_text: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        tokenizer = _Tokenizer(self.tokenizer)
        inputs = TextGenerationPipeline.preprocess(self._with(tokenizer), prompt_text, *arguments, **options)
        if tokenizer.reply:
            prompt_text.reply = tokenizer.reply  # the base class passes its chat object on to the next two stages
        return inputs

    def _forward(self, model_inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        """A chat also ends where its template ends a turn, unless the caller names the tokens that end it."""
        prompts = model_inputs["prompt_text"]
        prompts = prompts if isinstance(prompts, list) else [prompts]
        replies: list[Any] = [getattr(prompt, "reply", None) for prompt in prompts]
        if all(replies):
            config = options.get("generation_config") or getattr(self, "generation_config", None)
            given = (non_default_values(config) if config else {}) | options
            values = non_default_values(self.model.generation_config) | given
            options.setdefault("eos_token_id", [*token_list(values.get("eos_token_id")), *replies[0].end_tokens])
            if stop := values.get("stop_strings"):
                criterion = _ContentStops(self.tokenizer, SamplingParams(stop=stop), replies)
                options.update(stop_strings=None, stopping_criteria=[*values.get("stopping_criteria", ()), criterion])
        return super()._forward(model_inputs, **options)

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:  # type: ignore[override]
        options.setdefault("clean_up_tokenization_spaces", False)
        reply, ids = getattr(model_outputs["prompt_text"], "reply", None), model_outputs["input_ids"]
        tokenizer = _Tokenizer(self.tokenizer, [] if ids is None else ids[0].tolist(), reply)
        return TextGenerationPipeline.postprocess(self._with(tokenizer), model_outputs, **options)

    def _with(self, tokenizer: Any) -> "TextPipeline":
        pipeline = copy.copy(self)
        pipeline.tokenizer = tokenizer
        return pipeline


class _ContentStops(StoppingCriteria):
    """Stops each row of a batch of chats at a stop string in its content. It must see every step."""

    def __init__(self, tokenizer: Any, params: SamplingParams, replies: list[ReplyFormat]) -> None:
        self._tokenizer, self._params, self._replies = tokenizer, params, replies
        self._rows: list[tuple[Detokenizer, list[int]]] = []

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        if not self._rows:
            each = len(input_ids) // len(self._replies)  # num_return_sequences
            for index, prompt in enumerate(input_ids[:, :-1].tolist()):
                detokenizer = Detokenizer(self._tokenizer, prompt[:], self._params, self._replies[index // each])
                self._rows.append((detokenizer, prompt))
        for (detokenizer, tokens), token in zip(self._rows, input_ids[:, -1].tolist(), strict=True):
            tokens.append(token)
            detokenizer.read(tokens)
        return torch.tensor([detokenizer.stopped for detokenizer, _ in self._rows], device=input_ids.device)


class _Tokenizer:
    """The tokenizer that the base class sees for one prompt. It encodes and decodes as the engine does."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = (), reply: ReplyFormat | None = None) -> None:
        self._tokenizer, self._prompt, self.reply = tokenizer, prompt, reply

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._tokenizer(*arguments, **options)

    def apply_chat_template(
        self,
        messages: Any,
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        return_dict: bool,
        return_tensors: str,
        padding: bool | str = False,
        truncation: bool | str = False,
        max_length: int | None = None,
        chat_template: str | None = None,
        sanitize_control_tokens: bool = True,
        **variables: Any,
    ) -> Any:
        tokenizer = self._tokenizer
        if not sanitize_control_tokens:
            raise UnsupportedSettingError("Messages are always text. To write control tokens, give the prompt as text.")
        chat = ChatTemplate(tokenizer, variables.get("tools"), chat_template).encode(
            messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        self.reply = chat.reply
        tokens, longest = chat.tokens, max_length or tokenizer.model_max_length
        if truncation and truncation != "do_not_truncate":
            tokens = tokens[:longest] if tokenizer.truncation_side == "right" else tokens[-longest:]
        width = max_length if padding == "max_length" else None
        return tokenizer.pad({"input_ids": [tokens]}, padding, width, return_tensors=return_tensors, verbose=False)

    def decode(self, tokens: Any, skip_special_tokens: bool, clean_up_tokenization_spaces: bool) -> str:
        """The new text. transformers 5 asks for the new tokens', and 4 cuts the prompt's off the whole sequence's."""
        tokens = token_list(tokens)[len(self._prompt) if IS_TRANSFORMERS_4 else 0 :]
        context = self._prompt if self.reply is None or self.reply.continues_text else ()
        decoder = TokenDecoder(self._tokenizer, context, skip_special_tokens)
        text = "".join(decoder.add(token) for token in tokens if not decoder.skipped_text(token)) + decoder.flush()
        return self._tokenizer.clean_up_tokenization(text) if clean_up_tokenization_spaces else text
