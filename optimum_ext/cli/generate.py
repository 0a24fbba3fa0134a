"""Stream a model's continuation of a prompt, or answer a file of prompts."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from .._files import check_distinct
from .._gc import gc_paused_for_imports
from .._progress import logger
from ..engine.sampling_params import SamplingParams
from ..engine.text import tokenize
from ..errors import InputError
from .answering import add_answer_flags, sampling_params, stream, write
from .flags import add_model_flags, model_keywords, spellings
from .tracing import check_trace_file, tracing

USAGE = "-m MODEL (--prompt TEXT | --input_file FILE --output_file FILE) [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="The text to continue.")
    source.add_argument(
        *spellings("input_file"),
        type=Path,
        metavar="FILE",
        help="JSON Lines, a JSON array, CSV or TSV with a prompt column, or a prompt a line.",
    )
    parser.add_argument(
        *spellings("output_file"), type=Path, metavar="FILE", help="Its results, as JSON Lines. A job resumes from it."
    )
    parser.add_argument(
        "--chat", action="store_true", help="Send the prompt as a user's message, in the chat template."
    )
    parser.add_argument(
        *spellings("add_special_tokens"),
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Let the tokenizer add BOS to a plain prompt.",
    )
    parser.add_argument(*spellings("verbose_prompt"), action="store_true", help="List the prompt's tokens on stderr.")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="Write each step's timing, in Chrome's format.")
    add_answer_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    is_batch = arguments.input_file is not None
    if is_batch != (arguments.output_file is not None):
        raise InputError("--input_file and --output_file go together.")
    if is_batch and arguments.verbose_prompt:
        raise InputError("--verbose_prompt lists one --prompt's tokens, and not an --input_file's.")
    params, keywords = sampling_params(arguments, arguments.json or is_batch), model_keywords(arguments)
    check_distinct({f"--{name}": getattr(arguments, name) for name in ("input_file", "output_file", "trace")})
    if arguments.trace:
        check_trace_file(arguments.trace)

    from .batch import run_batch

    (run_batch if is_batch else _answer_one)(arguments, params, keywords)


def _answer_one(arguments: argparse.Namespace, params: SamplingParams, keywords: dict[str, Any]) -> None:
    if arguments.chat and not arguments.prompt:
        raise InputError("The prompt is empty: it has 0 tokens, but needs at least 1.")

    with gc_paused_for_imports(freeze=True):
        from ..api.model import NeuronModelForCausalLM

    with NeuronModelForCausalLM.from_pretrained(
        arguments.model, draft_model=arguments.draft_model, **keywords
    ) as model:
        prompt = [{"role": "user", "content": arguments.prompt}] if arguments.chat else arguments.prompt
        tokens, _ = tokenize(prompt, model.tokenizer, arguments.add_special_tokens)
        if arguments.verbose_prompt:
            _list_tokens(tokens, model.tokenizer)
        model.engine.add_request(prompt, params, add_special_tokens=arguments.add_special_tokens)
        with tracing(model.engine.core.timeline, arguments.trace):
            started, first = time.perf_counter(), None
            for output in stream(model.engine, shows=not arguments.json):  # noqa: B007  (the last one is used)
                first = first or time.perf_counter()
            ended = time.perf_counter()

    new_tokens, stats, wait = len(output.token_ids), model.engine.stats, (first or ended) - started
    dropped = stats.dropped_share if stats.expert_assignments else None
    speed = (new_tokens - 1) / (ended - started - wait) if new_tokens > 1 else None
    if arguments.json:
        report = {"prompt": arguments.prompt, "text": output.text, "finish_reason": output.finish_reason}
        counts = {"prompt_tokens": len(tokens), "token_ids": output.token_ids, "logprobs": output.logprobs}
        counts |= {
            "dropped_share": dropped,
            "draft_tokens": stats.draft_tokens,
            "accepted_tokens": stats.accepted_tokens,
        }
        print(json.dumps(report | counts | {"seconds_to_first_token": wait, "tokens_per_second": speed}))
    else:
        write("\n")
    if output.finish_reason == "length" and new_tokens != params.max_tokens and model.neuron_config.role != "prefill":
        logger.warning(
            "warning: the output stopped at %d tokens in all, which is as many as the model holds.",
            len(tokens) + new_tokens,
        )
    if dropped is not None:
        logger.info("The capacity factor dropped %.1f%% of the prompt's assignments to experts.", 100 * dropped)
    if stats.draft_tokens:
        logger.info("%d of %d draft tokens were right.", stats.accepted_tokens, stats.draft_tokens)
    rate = f", then {speed:,.1f} tokens/s" if speed else ""
    logger.info("%d tokens in, %d out. First token in %.2f s%s.", len(tokens), new_tokens, wait, rate)


def _list_tokens(tokens: list[int], tokenizer: Any) -> None:
    logger.info("The prompt has %d tokens:", len(tokens))
    for token in tokens:
        text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
        logger.info("%7d  %r", token, tokenizer.convert_ids_to_tokens(token) if "\ufffd" in text else text)
