"""From a request's body to jobs, refusing what could never run. It is slow enough to belong off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..engine.admission import check_first_token_only, check_params, check_prompt, check_tokens
from ..engine.executor import Limits
from ..engine.sampling_params import SamplingParams
from ..engine.text import tokenize
from . import bodies
from .bodies import LONGEST_TEXT, MOST_SCORES, MOST_SEQUENCES
from .grammars import chat_grammar, completion_grammar
from .jobs import Grammar, Job
from .refusals import Refusal, blaming
from .replies import Form
from .templates import render
from .vocabulary import Vocabulary

_COMPLETION_TOKENS = 16  # OpenAI's default
_TOO_LONG = "context_length_exceeded"


class ChatJob(NamedTuple):
    job: Job
    tools: list[str]  # that may be called
    is_thinking: bool
    form: Form | None  # of call, if a grammar binds it


@dataclass(frozen=True)
class Intake:
    vocabulary: Vocabulary
    limits: Limits
    system: list[Any]

    def completion(self, body: bodies.Completion) -> list[Job]:
        if body.best_of not in (None, body.n):
            raise Refusal("This server doesn't rank choices, so it must equal n.", "best_of")
        if len(prompts := prompts_of(body)) * body.n > MOST_SEQUENCES:
            raise Refusal(f"{len(prompts)} prompts with n={body.n} are above the limit of {MOST_SEQUENCES}.", "n")
        most = body.max_tokens
        if most is None:
            most = 1 if self.limits.prefill_only else max(_COMPLETION_TOKENS, body.min_tokens or 0)
        if not most and body.min_tokens:
            raise Refusal(f"min_tokens={body.min_tokens} is above max_tokens=0.", "min_tokens")
        grammar, scores = completion_grammar(body.response_format), body.echo and body.logprobs is not None
        params = self._params(body, most or 1, body.logprobs, grammar)
        each = [self._prompt(prompt, body.add_special_tokens, "prompt", most > 0) for prompt in prompts]
        if scores and (count := sum(map(len, each)) * body.n * (1 + (body.logprobs or 0))) > MOST_SCORES:
            raise Refusal(f"It asks for {count:,} log-probabilities, and the limit is {MOST_SCORES:,}.", "echo")
        return [Job(tokens, params, body.n if most else 0, scores, grammar) for tokens in each]

    def chat(self, body: bodies.Chat) -> ChatJob:
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise Refusal("max_tokens and max_completion_tokens disagree. Give one.", "max_tokens")
        if body.top_logprobs and not body.logprobs:
            raise Refusal("It needs logprobs to be true.", "top_logprobs")
        tools, shown = _callable_tools(body), [] if body.tool_choice == "none" else body.tools or []
        prompt = render(self.vocabulary.tokenizer, self.system, body.messages, body, shown)
        grammar = chat_grammar(body, tools, prompt, self.vocabulary)
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        params = self._params(body, body.max_tokens or body.max_completion_tokens, logprobs, grammar)
        tokens = self._prompt(prompt.text, False, "messages", True)  # the template writes BOS, if there is to be one
        job = Job(tokens, params, body.n, grammar=grammar, keeps_marks=True)
        return ChatJob(job, [tool.name for tool in tools], prompt.is_thinking, prompt.form if grammar else None)

    def prefill(self, body: bodies.Prefill) -> Job:
        tokens = self._prompt(body.prompt, body.add_special_tokens, "prompt", True)
        return Job(tokens, self._params(body, 1, None, None), hands_off=True)

    def tokenize(self, body: bodies.Tokenize) -> list[int]:
        if (body.prompt is None) == (body.messages is None):
            raise Refusal("Give either prompt or messages.", "prompt")
        for name in body.model_fields_set & (
            {"add_special_tokens"} if body.messages else {*bodies.Templated.model_fields}
        ):
            raise Refusal(f"It doesn't apply to {'messages' if body.messages else 'a prompt'}.", name)
        if body.messages is None:
            return self._encode(body.prompt or "", body.add_special_tokens, "prompt", LONGEST_TEXT)
        text = render(self.vocabulary.tokenizer, self.system, body.messages, body, body.tools or []).text
        return self._encode(text, False, "messages", LONGEST_TEXT)

    def detokenize(self, body: bodies.Detokenize) -> str:
        with blaming("tokens"):
            check_tokens(body.tokens, "tokens", self.limits)
        return self.vocabulary.tokenizer.decode(body.tokens, clean_up_tokenization_spaces=False)

    def _prompt(self, prompt: str | list[int], add_special_tokens: bool, field: str, generates: bool) -> list[int]:
        longest = self.limits.max_context_length
        if isinstance(prompt, str):
            prompt = self._encode(prompt, add_special_tokens, field, longest * self.vocabulary.longest_token)
        is_long = len(prompt) > min(longest, self.limits.sequence_length - generates)
        with blaming(field, _TOO_LONG if is_long else None):
            check_prompt(prompt, generates, self.limits)
        return prompt

    def _encode(self, text: str, add_special_tokens: bool, field: str, longest: int) -> list[int]:
        """Megabytes of text take seconds to tokenize, so they are refused by their length."""
        if len(text) > longest:
            raise Refusal(f"The text has {len(text):,} characters, but at most {longest:,} fit.", field, code=_TOO_LONG)
        with blaming(field):
            return tokenize(text, self.vocabulary.tokenizer, add_special_tokens)

    def _params(
        self, body: bodies.Sampling, most: int | None, logprobs: int | None, grammar: Grammar | None
    ) -> SamplingParams:
        values = body.model_dump(include={*bodies.Sampling.model_fields} - {"model"}, exclude_none=True)
        if "stop" in values:  # some clients send an empty one for none
            values["stop"] = list(filter(None, [body.stop] if isinstance(body.stop, str) else values["stop"]))
        if grammar:
            for name in filter(values.get, ("min_tokens", "ignore_eos")):
                raise Refusal(f"{grammar.field} decides where the reply ends, so leave this out.", name)
            values["min_tokens"] = 0
        with blaming():
            params = SamplingParams(**values, max_tokens=most, logprobs=logprobs)
            params = check_first_token_only(params) if self.limits.prefill_only else params
            return check_params(params._completed(self.vocabulary.defaults, self.limits.max_topk), self.limits)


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
    if not tools and choice not in ("auto", "none"):
        raise Refusal("It asks for a tool that isn't among the tools.", "tool_choice")
    return [] if choice == "none" else tools
