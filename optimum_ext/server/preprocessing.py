"""Turning a request's body into jobs, and refusing what could never run. It is too slow for the event loop."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..chat.grammars import Answer, Grammar, read_answer
from ..chat.images import ImageExpander
from ..engine.admission import TOO_LONG, check_first_token_only, check_params, check_prompt, check_tokens, under_grammar
from ..engine.detokenizer import decode
from ..engine.executor import Limits
from ..engine.sampling_params import SamplingParams
from ..engine.text import tokenize
from . import bodies
from .bodies import MAX_SCORES, MAX_SEQUENCES, MAX_TEXT_LENGTH, SamplingBody
from .errors import ApiError, as_api_error
from .protocol import Job
from .templates import ChatRenderer
from .truncation import newest_that_fit
from .vocabulary import Vocabulary

_DEFAULT_MAX_TOKENS = 16  # of a completion, as OpenAI's
_CHARACTERS_PER_TOKEN = 6  # more than in most text
_TOO_LONG = "context_length_exceeded"


class Preprocessor:
    def __init__(
        self, vocabulary: Vocabulary, limits: Limits, system: list[Any], images: ImageExpander | None = None
    ) -> None:
        self.vocabulary, self.limits = vocabulary, limits
        self._renderer = ChatRenderer(vocabulary.tokenizer, system, vocabulary.guidance.special, images)

    def completion(self, body: bodies.Completion, salt: str) -> list[Job]:
        if body.best_of not in (None, body.n):
            raise ApiError("This server doesn't rank choices, so it must equal n.", "best_of")
        if len(prompts := prompts_of(body)) * body.n > MAX_SEQUENCES:
            raise ApiError(f"{len(prompts)} prompts with n={body.n} are above the limit of {MAX_SEQUENCES}.", "n")
        max_tokens = _max_tokens(body)
        if max_tokens is None:
            max_tokens = 1 if self.limits.prefill_only else max(_DEFAULT_MAX_TOKENS, body.min_tokens or 0)
        if not max_tokens and body.min_tokens:
            raise ApiError(f"min_tokens={body.min_tokens} is above max_tokens=0.", "min_tokens")
        grammar, scores = answer.grammar if (answer := _answer(body)) else None, body.echo and body.logprobs is not None
        params = self._params(body, max_tokens or 1, body.logprobs, grammar, salt)
        truncate_to = self._truncation_length(body, max_tokens)
        tokenized = [self._prompt(prompt, body.add_special_tokens, max_tokens, truncate_to) for prompt in prompts]
        if scores and (count := sum(map(len, tokenized)) * body.n * (1 + (body.logprobs or 0))) > MAX_SCORES:
            raise ApiError(f"It asks for {count:,} log-probabilities, and the limit is {MAX_SCORES:,}.", "echo")
        choices = body.n if max_tokens else 0
        return [Job(tokens, params, choices, scores, grammar, priority=body.priority) for tokens in tokenized]

    def chat(self, body: bodies.Chat, salt: str) -> list[Job]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("It needs logprobs to be true.", "top_logprobs")
        truncate_to = self._truncation_length(body, max_tokens := _max_tokens(body))
        check_text = partial(self._check_text, field="messages", is_truncated=truncate_to is not None)
        tokens, reply, grammar, images = self._renderer.render(body, _answer(body), check_text)
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        if images and truncate_to and len(tokens) > truncate_to:
            raise ApiError(
                "It would cut a prompt that has images. Leave out some messages instead.", "truncate_prompt_tokens"
            )
        params, tokens = self._params(body, max_tokens, logprobs, grammar, salt), tokens[-(truncate_to or 0) :]
        self._check_prompt(tokens, "messages", params.max_tokens)
        return [Job(tokens, params, body.n, grammar=grammar, reply=reply, priority=body.priority, images=images)]

    def truncated_chat(self, body: bodies.Chat, salt: str) -> list[Job]:
        """As `chat`, without the oldest messages if they leave no room for the answer."""
        room, answer = self._room(body.max_tokens or self.limits.sequence_length // 4), _answer(body)
        check_text = partial(self._check_text, field="messages", is_truncated=False)

        def with_only(messages: list[bodies.Message]) -> bodies.Chat:
            return body.model_copy(update={"messages": messages})

        def fits(messages: list[bodies.Message]) -> bool:
            try:
                return len(self._renderer.render(with_only(messages), answer, check_text).tokens) <= room
            except ApiError as error:
                if error.code != _TOO_LONG:
                    raise
                return False

        return self.chat(with_only(newest_that_fit(body.messages, fits)), salt)

    def prefill(self, body: bodies.Prefill, salt: str) -> list[Job]:
        tokens = self._prompt(body.prompt, body.add_special_tokens, 1)
        return [Job(tokens, self._params(body, 1, None, None, salt), is_prefill=True, priority=body.priority)]

    def tokenize(self, body: bodies.Tokenize) -> list[int]:
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("Give either prompt or messages.", "prompt")
        inapplicable = {"add_special_tokens"} if body.messages else {*bodies.TemplateBody.model_fields}
        if names := body.model_fields_set & inapplicable:
            raise ApiError(f"It doesn't apply to {'messages' if body.messages else 'a prompt'}.", min(names))
        if body.messages is None:
            _check_length(body.prompt or "", MAX_TEXT_LENGTH, "prompt")
            return self._encode(body.prompt or "", body.add_special_tokens)
        return self.tokenize_chat(body)

    def tokenize_chat(self, body: bodies.Chat | bodies.Tokenize) -> list[int]:
        answer = _answer(body) if isinstance(body, bodies.Chat) else None
        return self._renderer.render(
            body, answer, partial(_check_length, longest=MAX_TEXT_LENGTH, field="messages")
        ).tokens

    def detokenize(self, body: bodies.Detokenize) -> str:
        with as_api_error("tokens"):
            check_tokens(body.tokens, "tokens", self.limits)
        return decode(self.vocabulary.tokenizer, body.tokens, skip_special_tokens=False)

    def _truncation_length(self, body: bodies.GenerationBody, max_tokens: int | None) -> int | None:
        """How many of a prompt's last tokens are kept, or None for all."""
        if (count := body.truncate_prompt_tokens) == 0:
            raise ApiError("It is a number of tokens above 0, or -1.", "truncate_prompt_tokens")
        return self._room(1 if max_tokens is None else max_tokens) if count == -1 else count

    def _room(self, max_tokens: int) -> int:
        """The longest prompt that leaves room for this answer, which gets at most half the context."""
        length = self.limits.sequence_length
        return min(self.limits.max_context_length, length - min(max_tokens, length // 2))

    def _check_text(self, text: str, field: str, is_truncated: bool) -> None:
        """Refuse a text by its length or by its beginning, since megabytes of it take seconds to tokenize."""
        if is_truncated:
            _check_length(text, MAX_TEXT_LENGTH, field)
            return
        room, longest_token = self.limits.max_context_length, self.vocabulary.longest_token
        _check_length(text, room * longest_token, field)
        if len(text) > 2 * (enough := room * _CHARACTERS_PER_TOKEN):
            count = len(self._encode(text[:enough], False))
            if count > room + longest_token:  # the cut may have split the last token
                message = f"{TOO_LONG}: its first {enough:,} characters have {count:,} tokens, but only {room:,} fit."
                raise ApiError(message, field, code=_TOO_LONG)

    def _prompt(
        self, prompt: str | list[int], add_special_tokens: bool, max_tokens: int, truncate_to: int | None = None
    ) -> list[int]:
        if isinstance(prompt, str):
            self._check_text(prompt, "prompt", is_truncated=truncate_to is not None)
            prompt = self._encode(prompt, add_special_tokens)
        prompt = prompt[-(truncate_to or 0) :]
        self._check_prompt(prompt, "prompt", max_tokens)
        return prompt

    def _check_prompt(self, tokens: list[int], field: str, max_tokens: int | None) -> None:
        generates = max_tokens != 0
        is_long = len(tokens) > min(self.limits.max_context_length, self.limits.sequence_length - generates)
        with as_api_error(field, _TOO_LONG if is_long else None):
            check_prompt(tokens, generates, self.limits, max_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        with as_api_error("prompt"):
            return tokenize(text, self.vocabulary.tokenizer, add_special_tokens)[0]

    def _params(
        self, body: SamplingBody, max_tokens: int | None, logprobs: int | None, grammar: Grammar | None, salt: str
    ) -> SamplingParams:
        names = SamplingBody.model_fields.keys() & SamplingParams.model_fields.keys()
        values = body.model_dump(include=names, exclude_none=True)
        values["cache_salt"] = salt
        if "stop" in values:  # some clients send an empty one for none
            values["stop"] = list(filter(None, [body.stop] if isinstance(body.stop, str) else values["stop"]))
        with as_api_error():
            params = SamplingParams(**values, max_tokens=max_tokens, logprobs=logprobs)
            params = under_grammar(params, grammar.field) if grammar else params
            params = check_first_token_only(params) if self.limits.prefill_only else params
            return check_params(params.with_defaults(self.vocabulary.defaults, self.limits.max_topk), self.limits)


def _check_length(text: str, longest: int, field: str) -> None:
    if len(text) > longest:
        message = f"{TOO_LONG}: it has {len(text):,} characters, but at most {longest:,} fit."
        raise ApiError(message, field, code=_TOO_LONG)


def _answer(body: bodies.GenerationBody) -> Answer | None:
    given = body.model_dump(include={"response_format", "structured_outputs"}, exclude_none=True, by_alias=True)
    if (wanted := body.response_format) and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError("It goes with the type json_schema, and only with that.", "response_format.json_schema")
    with as_api_error():
        return read_answer(given.get("response_format"), given.get("structured_outputs"))


def _max_tokens(body: bodies.Completion | bodies.Chat) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise ApiError("max_tokens and max_completion_tokens disagree. Give one.", "max_tokens")
    return next(iter(given), None)


def prompts_of(body: bodies.Completion) -> Sequence[str | list[int]]:
    prompt: Any = body.prompt
    return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
