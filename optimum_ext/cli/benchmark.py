"""Measure a model's latency, throughput and memory on random prompts."""

import argparse
import dataclasses
import json
import resource
import sys
from pathlib import Path

from .._progress import track
from ..configs.validated import Positive, Validated
from .flags import add_flags, add_model_flags, given, model_keywords
from .plot import check_plot_file, plot

USAGE = "-m MODEL [flags]"


class Workload(Validated):
    prompt_length: Positive | None = None
    """Tokens in each prompt. By default 128, or fewer if the model holds fewer."""
    max_new_tokens: Positive | None = None
    """Tokens generated for each prompt, at least 2. By default 64, or fewer if the model holds fewer."""
    runs: Positive = 3
    """Timed runs at each batch, after one that warms up."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Draw the results into a .png, .svg or .pdf file.")
    add_flags(parser, "workload", Workload, {})
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    workload, keywords = Workload(**given(arguments, Workload)), model_keywords(arguments)
    if arguments.plot:
        check_plot_file(arguments.plot)

    from ..api.model import NeuronModelForCausalLM
    from .timing import fit_lengths, time_batch

    with NeuronModelForCausalLM.from_pretrained(arguments.model, **keywords) as model:
        config = model.neuron_config
        prompt, new = fit_lengths(config, workload.prompt_length, workload.max_new_tokens)
        batches = sorted({*(2**power for power in range(config.batch_size.bit_length())), config.batch_size})
        timings = [time_batch(model, batch, prompt, new, workload.runs) for batch in track(batches, "Measuring")]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    title = f"{arguments.model} on the {model.backend} back end: {prompt} tokens in, {new} out"
    if arguments.json:
        report = {"model": arguments.model, "backend": model.backend, "prompt_length": prompt, "max_new_tokens": new}
        results = [dataclasses.asdict(timing) for timing in timings]
        print(json.dumps(report | {"runs": workload.runs, "results": results, "peak_memory_bytes": peak}, indent=2))
    else:
        print(f"{title}. Medians of {workload.runs} runs.")
        print("batch  first token, ms  between tokens, ms  prefill tokens/s  decode tokens/s")
        for t in timings:
            print(
                f"{t.batch:5}  {t.seconds_to_first_token * 1e3:15,.1f}  {t.seconds_between_tokens * 1e3:18,.1f}  "
                f"{t.prefill_tokens_per_second:16,.1f}  {t.decode_tokens_per_second:15,.1f}"
            )
        print(f"Peak memory{' of rank 0' * (config.world_size > 1)}: {peak / 1e6:,.0f} MB")
    if arguments.plot:
        plot(timings, title, arguments.plot)
