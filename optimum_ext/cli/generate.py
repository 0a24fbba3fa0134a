"""Stream a model's continuation of a prompt, or answer a file of prompts."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from .._files import check_distinct
from .._gc import gc_paused_for_imports
from .._progress import logger
from ..chat.images import check_sizes, take_images
from ..configs.tasks import IMAGE_TEXT_TO_TEXT
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from ..plan.ranks import Torchrun
from .flags import add_model_flags, add_sampling_flags, model_keywords, sampling_params
from .lora_modules import add_lora_flag
from .reporting import check_trace_file, needs_chat_flag, stream, tracing

USAGE = "-m MODEL (--prompt TEXT | --input_file FILE --output_file FILE) [flags]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="The text to continue.")
    source.add_argument(
        "--input_file",
        type=Path,
        metavar="FILE",
        help="JSON Lines, a JSON array, CSV or TSV with a prompt column, or a prompt a line.",
    )
    parser.add_argument(
        "--output_file", type=Path, metavar="FILE", help="Its results, as JSON Lines. A job resumes from it."
    )
    parser.add_argument("--chat", action="store_true", help="Send the prompt as a user message, in the chat template.")
    parser.add_argument(
        "--image",
        type=Path,
        action="append",
        metavar="FILE",
        help="Show an image before the prompt, as a chat. May be repeated.",
    )
    parser.add_argument(
        "--add_special_tokens",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Let the tokenizer add BOS to a plain prompt.",
    )
    parser.add_argument("--verbose_prompt", action="store_true", help="List the prompt's tokens on stderr.")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="Write each step's timing, in Chrome's format.")
    add_lora_flag(parser)
    add_sampling_flags(parser)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    is_batch = arguments.input_file is not None
    if is_batch != (arguments.output_file is not None):
        raise InputError("--input_file and --output_file go together.")
    if is_batch and arguments.verbose_prompt:
        raise InputError("--verbose_prompt lists one --prompt's tokens, and not an --input_file's.")
    if is_batch and arguments.image:
        raise InputError("--image goes with one --prompt. In an --input_file, a row's messages can have image parts.")
    if arguments.lora_modules and not is_batch:
        raise InputError("--lora_modules is for an --input_file. For one --prompt, name the adapter itself with -m.")
    params, keywords = sampling_params(arguments, arguments.json or is_batch), model_keywords(arguments)
    check_distinct({f"--{name}": getattr(arguments, name) for name in ("input_file", "output_file", "trace")})
    if arguments.trace:
        check_trace_file(arguments.trace)
    (_answer_file if is_batch else _answer_prompt)(arguments, params, keywords)


def _answer_file(arguments: argparse.Namespace, params: SamplingParams, keywords: dict[str, Any]) -> None:
    from .batch_input import read_rows

    is_follower = (torchrun := Torchrun.find()) and torchrun.rank  # the files are rank 0's
    rows = [] if is_follower else read_rows(arguments.input_file.expanduser())

    with gc_paused_for_imports(freeze=True):  # before the output is locked: a signal during it exits at once
        from .batch import load_model, run_batch

    if is_follower:
        load_model(arguments, keywords)  # serves rank 0, and never returns
    run_batch(arguments, rows, params, keywords)


def _answer_prompt(arguments: argparse.Namespace, params: SamplingParams, keywords: dict[str, Any]) -> None:
    if arguments.chat and not arguments.prompt:
        raise InputError("The prompt is empty: it has 0 tokens, but needs at least 1.")

    content = arguments.prompt
    if arguments.image:
        content = [*({"type": "image", "image": path} for path in arguments.image), {"type": "text", "text": content}]
        check_sizes(take_images([{"content": content}])[1])  # before the model is loaded
        keywords = {"task": IMAGE_TEXT_TO_TEXT} | keywords

    with gc_paused_for_imports(freeze=True):
        from ..api.model import NeuronModelForCausalLM

    model = NeuronModelForCausalLM.from_pretrained(arguments.model, **keywords)
    with model:
        prompt = [{"role": "user", "content": content}] if arguments.chat or arguments.image else arguments.prompt
        engine = model.engine
        tokens = (encoded := engine.encode(prompt, params, arguments.add_special_tokens)).tokens
        if arguments.verbose_prompt:
            _list_tokens(tokens, model.tokenizer)
        request = engine.create_request(encoded, params)
        with engine.core.owning([request]), tracing(engine.core.timeline, arguments.trace):
            started = time.perf_counter()
            times = stream(engine, request, echo=not arguments.json)

    output, stats, wait = request.output(), engine.stats, times[0] - started
    new_tokens, dropped = len(output.token_ids), stats.dropped_share if stats.expert_assignments else None
    speed = (new_tokens - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    if arguments.json:
        report = {"prompt": arguments.prompt, "text": output.text, "finish_reason": output.finish_reason}
        report |= {"prompt_tokens": len(tokens), "token_ids": output.token_ids, "logprobs": output.logprobs}
        drafts = {"draft_tokens": stats.draft_tokens, "accepted_tokens": stats.accepted_tokens}
        timing = {"seconds_to_first_token": wait, "tokens_per_second": speed}
        print(json.dumps(report | {"dropped_share": dropped} | drafts | timing))
    else:
        print(flush=True)
    if output.finish_reason == "length" and new_tokens != params.max_tokens and model.plan.config.role != "prefill":
        total = len(tokens) + new_tokens
        logger.warning("warning: the output stopped at %d tokens in all, which is as many as the model holds.", total)
    if needs_chat_flag(prompt, output, model.tokenizer):
        logger.info("The model added no text. It is a chat model: to ask it a question, add --chat.")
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
