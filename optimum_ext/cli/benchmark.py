"""Measure a model's latency, throughput and memory on random prompts."""

import argparse
import dataclasses
import importlib.util
import io
import json
import random
import resource
import sys
import time
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from .._files import check_replaceable, replace_file
from .._progress import track
from ..configs.validated import Positive, Validated
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from .flags import add_flags, add_model_flags, given, model_keywords

if TYPE_CHECKING:
    from ..api.model import NeuronModelForCausalLM

USAGE = "-m MODEL [flags]"
_PROMPT_TOKENS, _NEW_TOKENS = 128, 64
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_PLOT_CREATOR = "optimum-ext benchmark --plot, which may replace this file"  # all three formats store it as plain text


class Workload(Validated):
    prompt_length: Positive | None = None
    """Tokens in each prompt. By default 128, or fewer if the model holds fewer."""
    max_new_tokens: Positive | None = None
    """Tokens generated for each prompt, at least 2. By default 64, or fewer if the model holds fewer."""
    runs: Positive = 3
    """Timed runs at each batch, after one that warms up."""

    def lengths(self, sequence_length: int, max_context_length: int) -> tuple[int, int]:
        """The prompt's tokens and the new tokens: those asked for, or the defaults as far as the model holds them."""
        reserved = self.max_new_tokens or min(_NEW_TOKENS, sequence_length // 2)
        prompt = self.prompt_length or max(1, min(_PROMPT_TOKENS, max_context_length, sequence_length - reserved))
        new = self.max_new_tokens or max(2, min(_NEW_TOKENS, sequence_length - prompt))
        if new < 2:
            raise InputError("max_new_tokens=1 leaves no time between tokens to measure. Use 2 or more.")
        if prompt + new > sequence_length:
            raise InputError(
                f"{prompt} tokens in and {new} out are {prompt + new}, but sequence_length={sequence_length}. "
                f"Ask for fewer, or use sequence_length={prompt + new}."
            )
        return prompt, new


@dataclasses.dataclass(frozen=True)
class Timing:
    batch: int
    seconds_to_first_token: float  # until every row has one
    seconds_between_tokens: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help="Draw the results into a .png, .svg or .pdf file.")
    add_flags(parser, "workload", Workload)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    workload, keywords = Workload(**given(arguments, Workload)), model_keywords(arguments)
    if arguments.plot:
        _check_plot_file(arguments.plot)

    from ..api.model import NeuronModelForCausalLM

    with NeuronModelForCausalLM.from_pretrained(arguments.model, **keywords) as model:
        config = model.plan.config
        prompt, new = workload.lengths(config.sequence_length, config.max_context_length)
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
        print(f"Peak memory{' of rank 0' if config.world_size > 1 else ''}: {peak / 1e6:,.0f} MB")
    if arguments.plot:
        _plot(timings, title, arguments.plot)


def time_batch(model: "NeuronModelForCausalLM", batch: int, prompt: int, new: int, runs: int) -> Timing:
    """Time `runs` batches of fresh random prompts after one that warms up, and take the medians."""
    engine, vocabulary = model.engine, range(model.config.vocab_size)
    params = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)

    def step(counts: dict[int, int]) -> None:
        for output in engine.step():
            if output.error:
                raise output.error
            counts[output.request_id] = len(output.token_ids)

    firsts, gaps = [], []
    for _ in range(1 + runs):
        counts = {engine.add_request(random.choices(vocabulary, k=prompt), params): 0 for _ in range(batch)}
        started = time.perf_counter()
        while not all(counts.values()):
            step(counts)
        answered, before = time.perf_counter(), sum(counts.values())
        while engine.has_unfinished():
            step(counts)
        firsts.append(answered - started)
        gaps.append((time.perf_counter() - answered) * batch / (batch * new - before))
    first, gap = median(firsts[1:]), median(gaps[1:])
    return Timing(batch, first, gap, batch * prompt / first, batch / gap)


def _check_plot_file(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise InputError(f"--plot writes {', '.join(_PLOT_FORMATS)}, but the file is named {path.name!r}.")
    signature = _PLOT_CREATOR.encode()
    check_replaceable(path.expanduser(), "a chart that --plot drew", lambda file: signature in file.read_bytes())
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib. Install it with `pip install matplotlib`.")


def _plot(timings: list[Timing], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "Time to first token, ms": [timing.seconds_to_first_token * 1e3 for timing in timings],
        "Time between tokens, ms": [timing.seconds_between_tokens * 1e3 for timing in timings],
        "Decode, tokens/s": [timing.decode_tokens_per_second for timing in timings],
    }
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for index, (name, values) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, title=name, xlabel="batch")
        bars = axes.bar([str(timing.batch) for timing in timings], values)
        axes.bar_label(bars, fmt=lambda value: f"{value:,.{0 if value >= 100 else 1}f}")
        axes.margins(y=0.12)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), metadata={"Creator": _PLOT_CREATOR})
    _check_plot_file(path)  # again, since measuring takes a while
    replace_file(path.expanduser(), image.getvalue())
