"""From a request's body to jobs, refusing what could never run. It is slow enough to belong off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..engine.admission import TOO_LONG, check_first_token_only, check_params, check_prompt, check_tokens
from ..engine.detokenizer import decode
from ..engine.executor import Limits
from ..engine.sampling_params import SamplingParams
from ..engine.text import tokenize
from . import bodies
from .bodies import LONGEST_TEXT, MOST_SCORES, MOST_SEQUENCES
from .grammars import chat_grammar, completion_grammar
from .jobs import Grammar, Job
from .refusals import Refusal, blaming
from .templates import render
from .vocabulary import Vocabulary

_COMPLETION_TOKENS = 16  # OpenAI's default
_CHARACTERS_A_TOKEN = 6  # more than in most text
_TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class Intake:
    vocabulary: Vocabulary
    limits: Limits
    system: list[Any]

    def completion(self, body: bodies.Completion, salt: str) -> list[Job]:
        if body.best_of not in (None, body.n):
            raise Refusal("This server doesn't rank choices, so it must equal n.", "best_of")
        if len(prompts := prompts_of(body)) * body.n > MOST_SEQUENCES:
            raise Refusal(f"{len(prompts)} prompts with n={body.n} are above the limit of {MOST_SEQUENCES}.", "n")
        most = _max_tokens(body)
        if most is None:
            most = 1 if self.limits.prefill_only else max(_COMPLETION_TOKENS, body.min_tokens or 0)
        if not most and body.min_tokens:
            raise Refusal(f"min_tokens={body.min_tokens} is above max_tokens=0.", "min_tokens")
        grammar, scores = completion_grammar(body.response_format), body.echo and body.logprobs is not None
        params = self._params(body, most or 1, body.logprobs, grammar, salt)
        each = [self._prompt(prompt, body.add_special_tokens, most) for prompt in prompts]
        if scores and (count := sum(map(len, each)) * body.n * (1 + (body.logprobs or 0))) > MOST_SCORES:
            raise Refusal(f"It asks for {count:,} log-probabilities, and the limit is {MOST_SCORES:,}.", "echo")
        return [Job(tokens, params, body.n if most else 0, scores, grammar) for tokens in each]

    def chat(self, body: bodies.Chat, salt: str) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise Refusal("It needs logprobs to be true.", "top_logprobs")
        tools, shown = _callable_tools(body), [] if body.tool_choice == "none" else body.tools or []
        check_text = partial(self._check_text, field="messages")
        prompt = render(self.vocabulary.tokenizer, self.system, body.messages, body, shown, check_text)
        grammar = chat_grammar(body, tools, prompt, self.vocabulary)
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        params = self._params(body, _max_tokens(body), logprobs, grammar, salt)
        self._check_prompt(prompt.chat.tokens, "messages", params.max_tokens)
        reply = prompt.chat.reply._replace(
            tools=tuple(tool.name for tool in tools),
            only_form=prompt.form if grammar else None,
            must_call=body.must_call,
        )
        return Job(prompt.chat.tokens, params, body.n, grammar=grammar, reply=reply)

    def prefill(self, body: bodies.Prefill, salt: str) -> Job:
        tokens = self._prompt(body.prompt, body.add_special_tokens, 1)
        return Job(tokens, self._params(body, 1, None, None, salt), hands_off=True)

    def tokenize(self, body: bodies.Tokenize) -> list[int]:
        if (body.prompt is None) == (body.messages is None):
            raise Refusal("Give either prompt or messages.", "prompt")
        for name in body.model_fields_set & (
            {"add_special_tokens"} if body.messages else {*bodies.Templated.model_fields}
        ):
            raise Refusal(f"It doesn't apply to {'messages' if body.messages else 'a prompt'}.", name)
        if body.messages is None:
            _check_length(body.prompt or "", LONGEST_TEXT, "prompt")
            return self._encode(body.prompt or "", body.add_special_tokens)
        check_text = partial(_check_length, longest=LONGEST_TEXT, field="messages")
        tokenizer = self.vocabulary.tokenizer
        return render(tokenizer, self.system, body.messages, body, body.tools or [], check_text).chat.tokens

    def detokenize(self, body: bodies.Detokenize) -> str:
        with blaming("tokens"):
            check_tokens(body.tokens, "tokens", self.limits)
        return decode(self.vocabulary.tokenizer, body.tokens, skip_special_tokens=False)

    def _check_text(self, text: str, field: str) -> None:
        """Megabytes of text take seconds to tokenize, so they are refused by their length or by their beginning."""
        most, longest_token = self.limits.max_context_length, self.vocabulary.longest_token
        _check_length(text, most * longest_token, field)
        if len(text) > 2 * (enough := most * _CHARACTERS_A_TOKEN):
            count = len(self._encode(text[:enough], False))
            if count > most + longest_token:  # the cut may have split the last token
                message = f"{TOO_LONG}: its first {enough:,} characters have {count:,} tokens, but only {most:,} fit."
                raise Refusal(message, field, code=_TOO_LONG)

    def _prompt(self, prompt: str | list[int], add_special_tokens: bool, max_tokens: int) -> list[int]:
        if isinstance(prompt, str):
            self._check_text(prompt, "prompt")
            prompt = self._encode(prompt, add_special_tokens)
        self._check_prompt(prompt, "prompt", max_tokens)
        return prompt

    def _check_prompt(self, tokens: list[int], field: str, max_tokens: int | None) -> None:
        generates = max_tokens != 0
        is_long = len(tokens) > min(self.limits.max_context_length, self.limits.sequence_length - generates)
        with blaming(field, _TOO_LONG if is_long else None):
            check_prompt(tokens, generates, self.limits, max_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        with blaming("prompt"):
            return tokenize(text, self.vocabulary.tokenizer, add_special_tokens)[0]

    def _params(
        self, body: bodies.Sampling, most: int | None, logprobs: int | None, grammar: Grammar | None, salt: str
    ) -> SamplingParams:
        names = bodies.Sampling.model_fields.keys() & SamplingParams.model_fields.keys()
        values = body.model_dump(include=names, exclude_none=True)
        values["cache_salt"] = salt
        if "stop" in values:  # some clients send an empty one for none
            values["stop"] = list(filter(None, [body.stop] if isinstance(body.stop, str) else values["stop"]))
        if grammar:
            for name in filter(values.get, ("min_tokens", "ignore_eos")):
                raise Refusal(f"{grammar.field} decides where the reply ends, so leave this out.", name)
            values["min_tokens"] = 0
        with blaming():
            params = SamplingParams(**values, max_tokens=most, logprobs=logprobs)
            params = check_first_token_only(params) if self.limits.prefill_only else params
            return check_params(params.with_defaults(self.vocabulary.defaults, self.limits.max_topk), self.limits)


def _check_length(text: str, longest: int, field: str) -> None:
    if len(text) > longest:
        message = f"{TOO_LONG}: it has {len(text):,} characters, but at most {longest:,} fit."
        raise Refusal(message, field, code=_TOO_LONG)


def _max_tokens(body: bodies.Completion | bodies.Chat) -> int | None:
    given = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(given) > 1:
        raise Refusal("max_tokens and max_completion_tokens disagree. Give one.", "max_tokens")
    return next(iter(given), None)


def prompts_of(body: bodies.Completion) -> Sequence[str | list[int]]:
    prompt: Any = body.prompt
    return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt


def _callable_tools(body: bodies.Chat) -> list[bodies.Function]:
    tools, choice = [tool.function for tool in body.tools or ()], body.tool_choice
    if len({tool.name for tool in tools}) < len(tools):
        raise Refusal("Two of them have one name.", "tools")
    for index, tool in enumerate(tools):
        if (tool.parameters or {}).get("type", "object") != "object":
            raise Refusal("It must describe an object.", f"tools[{index}].function.parameters")
    if isinstance(choice, bodies.ChosenTool):
        tools = [tool for tool in tools if tool.name == choice.function.name]
    if not tools and body.must_call:
        raise Refusal("It asks for a tool that isn't among the tools.", "tool_choice")
    return [] if choice == "none" else tools
