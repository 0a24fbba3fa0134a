"""Stream a model's continuation of a prompt."""

import argparse
import json
import sys
import time

from .._progress import logger
from ..engine.sampling_params import SamplingParams
from ..errors import ConfigError, InputError
from .flags import add_flags, add_model_flags, given, model_keywords, spellings

USAGE = "-m MODEL --prompt TEXT [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="The text to continue.")
    parser.add_argument(
        "--chat", action="store_true", help="Send the prompt as a user's message, in the chat template."
    )
    parser.add_argument(
        *spellings("add_special_tokens"),
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Let the tokenizer add BOS to a plain prompt.",
    )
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
    aliases = {"min_new_tokens": "min_tokens"}
    add_flags(parser, "sampling", SamplingParams, aliases, skip=("max_tokens", "stop", "logit_bias"))
    add_model_flags(parser)


def _sampling_params(arguments: argparse.Namespace) -> SamplingParams:
    values = given(arguments, SamplingParams)
    if arguments.logit_bias:
        if wrong := [item for item in arguments.logit_bias if "=" not in item]:
            raise ConfigError(f"--logit_bias takes ID=BIAS, as in 42=-1.5, not {wrong[0]!r}.")
        values["logit_bias"] = dict(item.split("=", 1) for item in arguments.logit_bias)
    params = SamplingParams(**values)
    if params.logprobs is not None and not arguments.json:
        raise ConfigError("--logprobs has nowhere to go in plain text. Add --json.")
    return params


def run(arguments: argparse.Namespace) -> None:
    params, keywords = _sampling_params(arguments), model_keywords(arguments)
    if arguments.chat and not arguments.prompt:
        raise InputError("The prompt is empty: it has 0 tokens, but needs at least 1.")

    from ..runtime.model import NeuronModelForCausalLM

    with NeuronModelForCausalLM.from_pretrained(arguments.model, **keywords) as model:
        prompt = [{"role": "user", "content": arguments.prompt}] if arguments.chat else arguments.prompt
        model.engine.add_request(prompt, params, add_special_tokens=arguments.add_special_tokens)
        times, shown = [time.perf_counter()], 0
        while model.engine.has_unfinished():
            for output in model.engine.step():
                times.append(time.perf_counter())
                if not arguments.json:
                    _write((output.text or "")[shown:])
                    shown = len(output.text or "")

    prompt_tokens, new_tokens = len(output.prompt_token_ids), len(output.token_ids)
    stats = model.engine.stats
    dropped = stats.dropped_share if stats.expert_assignments else None
    speed = (new_tokens - 1) / (times[-1] - times[1]) if new_tokens > 1 else None
    if arguments.json:
        report = {"prompt": arguments.prompt, "text": output.text, "finish_reason": output.finish_reason}
        counts = {"prompt_tokens": prompt_tokens, "token_ids": output.token_ids, "logprobs": output.logprobs}
        counts["dropped_share"] = dropped
        print(json.dumps(report | counts | {"seconds_to_first_token": times[1] - times[0], "tokens_per_second": speed}))
    else:
        _write("\n")
    if output.finish_reason == "length" and new_tokens != params.max_tokens:
        logger.warning(
            "warning: the output stopped at %d tokens in all, which is as many as the model holds.",
            prompt_tokens + new_tokens,
        )
    if dropped is not None:
        logger.info("The capacity factor dropped %.1f%% of the prompt's assignments to experts.", 100 * dropped)
    rate = f", then {speed:,.1f} tokens/s" if speed else ""
    logger.info("%d tokens in, %d out. First token in %.2f s%s.", prompt_tokens, new_tokens, times[1] - times[0], rate)


def _write(text: str) -> None:
    """A character that the terminal's encoding lacks becomes a question mark, not an error."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
