"""Talk with a model in the terminal. Ctrl-C stops an answer, and Ctrl-D ends the conversation."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._files import decode, with_line_feeds
from .._gc import gc_paused_for_imports
from .._progress import logger
from ..chat.replies import Segment, text_of
from ..engine.sampling_params import SamplingParams
from ..engine.text import tokenize
from ..errors import InputError
from .answering import add_answer_flags, sampling_params, stream, write
from .flags import add_model_flags, model_keywords
from .system_prompt import SystemPrompt, add_system_prompt_flags

if TYPE_CHECKING:
    from ..engine.engine import Engine

USAGE = "-m MODEL [flags]"

_USUAL_ANSWER = 512  # tokens of room that are made for an answer of no stated length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_system_prompt_flags(parser)
    add_answer_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    params, keywords = sampling_params(arguments, arguments.json), model_keywords(arguments)
    system = SystemPrompt(arguments)

    with gc_paused_for_imports(freeze=True):
        from ..api.model import NeuronModelForCausalLM
        from ..plan.resolve import make_plan

    plan = make_plan(arguments.model, keywords)
    may_share = plan.config.capacity_factor is None
    if may_share and "is_prefix_caching" not in plan.config.model_fields_set:
        plan = dataclasses.replace(plan, config=plan.config.model_copy(update={"is_prefix_caching": True}))
    with NeuronModelForCausalLM(plan, arguments.draft_model) as model:
        if getattr(model.tokenizer, "chat_template", None) is None:
            raise InputError(f"{arguments.model} has no chat template. Use generate, or name another --tokenizer.")
        system.pin(model.engine, may_share)
        conversation = _Conversation(model.engine, system.messages, params, shows=not arguments.json)
        try:
            for message in _messages():
                conversation.answer(message)
        finally:
            if arguments.json:
                print(json.dumps({"turns": conversation.reports}))


def _messages() -> Iterator[str]:
    """A line each. From a pipe or a file they are read as any text file is, without a prompt."""
    if not sys.stdin.isatty():
        yield from filter(None, map(str.strip, _piped_lines()))
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing)
    logger.info("Ctrl-C stops an answer, and Ctrl-D ends the conversation.")
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if message := input("> " if sys.stdout.isatty() else "").strip():
                yield message
    print(file=sys.stderr)


def _piped_lines() -> Iterator[str]:
    try:
        for line in sys.stdin.buffer:
            if json.detect_encoding(line).startswith(("utf-16", "utf-32")):  # where a byte 10 needn't end a line
                line += sys.stdin.buffer.read()
            yield from with_line_feeds(decode(line)).split("\n")
    except UnicodeError as cause:
        raise InputError(f"The input is not text in UTF-8: {cause}.") from cause


def _as_message(reply: Sequence[Segment]) -> dict[str, str]:
    """With the reasoning apart, for the template to mark or leave out. Marks in the content would be plain text."""
    message = {"role": "assistant", "content": text_of(reply, "content")}
    return message | {"reasoning_content": reasoning} if (reasoning := text_of(reply, "reasoning")) else message


class _Conversation:
    def __init__(self, engine: "Engine", system: list[Any], params: SamplingParams, shows: bool) -> None:
        self._engine, self._system, self._params, self._shows = engine, system, params, shows
        self._turns: list[dict[str, str]] = []  # the user's and the model's, by turns
        self.reports: list[dict[str, Any]] = []

    def answer(self, message: str) -> None:
        """In a terminal, a message that can't be answered is no reason to lose the conversation."""
        asked = {"role": "user", "content": message}
        try:
            dropped, messages, tokens = self._fit(asked)
            request_id = self._engine.add_request(messages, self._params_after(tokens))
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            logger.error("error: %s", error)
            return
        if dropped:
            del self._turns[: 2 * dropped]
            which = f"{dropped} oldest turns were" if dropped > 1 else "oldest turn was"
            logger.warning("The context is full, so the %s dropped.", which)
        output, detokenizer = None, self._engine.request(request_id).detokenizer
        try:
            for output in stream(self._engine, self._shows):  # noqa: B007  (the last one is used)
                pass
        except KeyboardInterrupt:
            self._engine.abort(request_id)
            if not sys.stdin.isatty():
                raise
        if self._shows:
            write("\n")
        if output is None or detokenizer is None:
            return
        if output.finish_reason == "length" and len(output.token_ids) != self._params.max_tokens:
            logger.warning("warning: the answer stopped where the context ends.")
        self._turns += [asked, _as_message(detokenizer.segments)]
        report = {"prompt": message, "text": output.text, "finish_reason": output.finish_reason}
        counts = {"prompt_tokens": len(tokens), "cached_tokens": output.cached_tokens, "dropped_turns": dropped}
        self.reports.append(report | counts | {"token_ids": output.token_ids, "logprobs": output.logprobs})

    def _fit(self, asked: dict[str, str]) -> tuple[int, list[Any], list[int]]:
        """How many of the oldest turns must go to leave room for an answer, and the chat and tokens that remain."""
        core = self._engine.core
        for dropped in range(len(self._turns) // 2 + 1):
            messages = [*self._system, *self._turns[2 * dropped :], asked]
            tokens, _ = tokenize(messages, self._engine.tokenizer)
            length = core.longest(tokens)
            room = min(self._params.max_tokens or _USUAL_ANSWER, length // 4)
            if len(tokens) <= min(core.limits.max_context_length, length - max(room, 1)):
                break
        return dropped, messages, tokens

    def _params_after(self, prompt: list[int]) -> SamplingParams:
        """A stated length gives way to the end of the context."""
        if (self._params.max_tokens or 0) <= self._engine.core.longest(prompt) - len(prompt):
            return self._params
        return self._params.model_copy(update={"max_tokens": None})
