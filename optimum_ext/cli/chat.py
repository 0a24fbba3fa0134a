"""Talk with a model in the terminal. Ctrl-C stops an answer, and Ctrl-D ends the conversation."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._files import decode, with_line_feeds
from .._gc import gc_paused_for_imports
from .._progress import logger
from ..configs.tasks import GENERATING_TASKS
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from .flags import add_model_flags, add_sampling_flags, model_keywords, sampling_params
from .reporting import stream
from .system_prompt import SystemPrompt, add_system_prompt_flags

if TYPE_CHECKING:
    from ..engine.engine import Engine

USAGE = "-m MODEL [flags]"
_RESERVED_TOKENS = 512  # of the context, for an answer with no max_tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_system_prompt_flags(parser)
    add_sampling_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    params, keywords = sampling_params(arguments, arguments.json), model_keywords(arguments)
    system = SystemPrompt(arguments)

    with gc_paused_for_imports(freeze=True):
        from ..api.model import NeuronModelForCausalLM
        from ..distributed.launch import reporting_to_rank_0
        from ..plan.resolve import make_plan

    with reporting_to_rank_0():
        plan = make_plan(arguments.model, keywords, tasks=GENERATING_TASKS)
    if plan.config.capacity_factor is None and "is_prefix_caching" not in plan.config.neuron_config.model_fields_set:
        plan = dataclasses.replace(plan, config=plan.config.with_changes(is_prefix_caching=True))
    with NeuronModelForCausalLM(plan) as model:
        if getattr(model.tokenizer, "chat_template", None) is None:
            raise InputError(f"{arguments.model} has no chat template. Use generate, or name another --tokenizer.")
        system.pin(model)
        conversation = _Conversation(model.engine, system.messages, params, echo=not arguments.json)
        try:
            for message in _messages():
                conversation.answer(message)
        finally:
            if arguments.json:
                print(json.dumps({"turns": conversation.reports}))


def _messages() -> Iterator[str]:
    """The user's messages, one a line. A pipe or a file is decoded as any text file is, and gets no prompt."""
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


class _Conversation:
    def __init__(self, engine: "Engine", system: list[Any], params: SamplingParams, echo: bool) -> None:
        self._engine, self._system, self._params, self._echo = engine, system, params, echo
        self._history: list[dict[str, str]] = []  # the user's and the assistant's messages, alternating
        self.reports: list[dict[str, Any]] = []

    def answer(self, text: str) -> None:
        """Run one turn. In a terminal, neither a refused message nor Ctrl-C ends the conversation."""
        question = {"role": "user", "content": text}
        try:
            request, dropped = self._request_that_fits(question)
            self._engine.core.add([request])
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            logger.error("error: %s", error)
            return
        if dropped:
            del self._history[: 2 * dropped]
            which = f"{dropped} oldest turns were" if dropped > 1 else "oldest turn was"
            logger.warning("The context is full, so the %s dropped.", which)
        try:
            stream(self._engine, request, self._echo)
        except KeyboardInterrupt:
            self._engine.core.remove(request)
            if not sys.stdin.isatty():
                raise
        if self._echo:
            print(flush=True)
        output = request.output()
        if not output.token_ids:
            return
        if output.finish_reason == "length" and len(output.token_ids) != self._params.max_tokens:
            logger.warning("warning: the answer stopped where the context ends.")
        answer = {"role": "assistant", "content": output.content or ""}
        if reasoning := output.reasoning:
            answer["reasoning_content"] = reasoning  # its markers would be plain text within the content
        self._history += [question, answer]
        report: dict[str, Any] = {"prompt": text, "text": output.text, "finish_reason": output.finish_reason}
        report |= {"prompt_tokens": request.prompt_length, "cached_tokens": output.cached_tokens}
        report |= {"dropped_turns": dropped, "token_ids": output.token_ids, "logprobs": output.logprobs}
        self.reports.append(report)

    def _request_that_fits(self, question: dict[str, str]) -> tuple[Request, int]:
        """The next turn's request, and how many of the oldest turns it leaves out to make room for the answer."""
        engine, params = self._engine, self._params
        for dropped in range(len(self._history) // 2 + 1):
            prompt = engine.encode([*self._system, *self._history[2 * dropped :], question], params)
            length = engine.core.longest(tokens := prompt.tokens)
            reserved = max(1, min(params.max_tokens or _RESERVED_TOKENS, length // 4))
            if len(tokens) <= min(engine.core.limits.max_context_length, length - reserved):
                break
        if len(tokens) + (params.max_tokens or 0) > length:  # the answer then ends with the context
            params = params.model_copy(update={"max_tokens": None})
        return engine.create_request(prompt, params), dropped
