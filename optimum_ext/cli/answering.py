"""What `generate` and `chat` share: the flags that say how to answer, and streaming an answer."""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..engine.request import RequestOutput
from ..engine.sampling_params import SamplingParams
from ..errors import ConfigError
from .flags import add_flags, given, spellings

if TYPE_CHECKING:
    from ..engine.engine import Engine


def add_answer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        *spellings("max_new_tokens", "max_tokens"),
        dest="max_tokens",
        metavar="N",
        help="The most new tokens. By default the rest of the context.",
    )
    parser.add_argument("--stop", action="append", metavar="TEXT", help="End the output before this. May be repeated.")
    parser.add_argument(
        *spellings("logit_bias"), action="append", metavar="ID=BIAS", help="Add to a token's logit. May be repeated."
    )
    add_draft_flag(parser)
    aliases = {"min_new_tokens": "min_tokens"}
    add_flags(parser, "sampling", SamplingParams, aliases, skip=("max_tokens", "stop", "logit_bias"))


def add_draft_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        *spellings("draft_model"),
        metavar="MODEL",
        help="A smaller model whose guesses are checked several at a time. Without one, --speculation_length guesses "
        "from the text so far.",
    )


def sampling_params(arguments: argparse.Namespace, writes_json: bool) -> SamplingParams:
    values = given(arguments, SamplingParams)
    if arguments.logit_bias:
        if wrong := [item for item in arguments.logit_bias if "=" not in item]:
            raise ConfigError(f"--logit_bias takes ID=BIAS, as in 42=-1.5, not {wrong[0]!r}.")
        values["logit_bias"] = dict(item.split("=", 1) for item in arguments.logit_bias)
    params = SamplingParams(**values)
    if params.logprobs is not None and not writes_json:
        raise ConfigError("--logprobs has nowhere to go in plain text. Add --json.")
    return params


def stream(engine: "Engine", shows: bool) -> Iterator[RequestOutput]:
    """The outputs of the engine's one request, whose text goes to stdout as it comes."""
    shown = 0
    while engine.has_unfinished():
        for output in engine.step():
            if shows:
                write((output.text or "")[shown:])
                shown = len(output.text or "")
            if output.error:
                raise output.error
            yield output


def write(text: str) -> None:
    """A character that the terminal's encoding lacks becomes a question mark, not an error."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
