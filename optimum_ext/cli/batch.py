"""`generate --input_file`: many prompts, offline."""

import argparse
import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from .._gc import gc_paused_for_imports
from .._progress import count_off, logger
from ..engine.request import RequestOutput
from ..engine.sampling_params import SamplingParams
from ..errors import InputError, StepError
from ..plan.torchrun import Torchrun
from .results import Results, open_results
from .rows import Row, read_rows
from .tracing import tracing

if TYPE_CHECKING:
    from ..api.model import NeuronModelForCausalLM

_MOST_UNWRITTEN = 1024  # rows that have ended and wait for an earlier one, and that an interruption would cost


def run_batch(arguments: argparse.Namespace, params: SamplingParams, keywords: dict[str, Any]) -> None:
    if (torchrun := Torchrun.find()) and torchrun.rank:  # the files are rank 0's, and loading never returns here
        _load(arguments, keywords)
    rows = read_rows(arguments.input_file.expanduser())
    import torch  # noqa: F401  (before the lock is taken, since a signal during this import ends the process at once)

    with open_results(arguments.output_file.expanduser(), rows) as results, _load(arguments, keywords) as model:
        job = _Job(arguments, model, rows, params)
        results.check_kept(job.difference)
        if kept := len(rows) - len(results.to_do):
            logger.info("%s already holds %d of the %d rows.", arguments.output_file, kept, len(rows))
        started = time.perf_counter()
        with tracing(model.engine.core.timeline, arguments.trace), ExitStack() as stack:
            stack.callback(results.settle)
            for index, result in count_off(job.run(results), len(results.to_do), "Rows"):
                results.put(index, result)
    seconds, bad = time.perf_counter() - started, len(job.errors)
    report = {"rows": len(rows), "resumed": kept, "failed": bad, "new_tokens": job.new_tokens, "seconds": seconds}
    if arguments.json:
        print(json.dumps(report))
    logger.info("%d rows and %d new tokens in %.1f s.", len(results.to_do) - bad, job.new_tokens, seconds)
    if bad:
        raise (StepError if any(isinstance(error, StepError) for error in job.errors) else InputError)(
            f"{bad} of the {len(rows)} rows failed. The rest are in {arguments.output_file}, and the same command "
            "runs only those again."
        )


def _load(arguments: argparse.Namespace, keywords: dict[str, Any]) -> "NeuronModelForCausalLM":
    with gc_paused_for_imports(freeze=True):
        from ..api.model import NeuronModelForCausalLM
        from ..plan.serving import plan_for_serving

    return NeuronModelForCausalLM(plan_for_serving(arguments.model, keywords), arguments.draft_model)


class _Job:
    def __init__(
        self,
        arguments: argparse.Namespace,
        model: "NeuronModelForCausalLM",
        rows: Sequence[Row],
        params: SamplingParams,
    ) -> None:
        from .fingerprints import Fingerprints  # which imports torch

        self._arguments, self._model, self._rows, self._params = arguments, model, rows, params
        self._fingerprints = Fingerprints(model, arguments.add_special_tokens)
        self.errors: list[Exception] = []
        self.new_tokens = 0

    def difference(self, index: int, result: dict[str, Any]) -> str | None:
        """Why this run would not give that result for the row. None if it would."""
        try:
            return self._fingerprints.difference(*self._request(index), result)
        except InputError as error:
            return f"would now be refused ({str(error).rstrip('.')})"

    def run(self, results: Results) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row's index and result, as it ends."""
        engine, waiting, running = self._model.engine, deque(results.to_do), dict[int, int]()
        while waiting or running:
            while waiting and len(running) < 2 * self._model.neuron_config.max_batch_size:
                if running and results.unwritten >= _MOST_UNWRITTEN:
                    break
                index = waiting.popleft()
                try:
                    prompt, params = self._request(index)
                    adds = self._arguments.add_special_tokens
                    running[engine.add_request(prompt, params, add_special_tokens=adds)] = index
                except InputError as error:
                    yield index, self._failure(index, error)
            outputs = engine.step()
            if failure := self._model.loaded_model().failure():  # no row's fault
                raise failure
            for output in outputs:
                if output.finish_reason:
                    yield (index := running.pop(output.request_id)), self._result(index, output)

    def _request(self, index: int) -> tuple[Any, SamplingParams]:
        return self._rows[index].request(self._params, self._arguments.chat)

    def _result(self, index: int, output: RequestOutput) -> dict[str, Any]:
        if output.error:
            return self._failure(index, output.error)
        self.new_tokens += len(output.token_ids)
        result = {"text": output.text, "finish_reason": output.finish_reason, "token_ids": output.token_ids}
        logprobs = {} if output.logprobs is None else {"logprobs": output.logprobs}
        prompt_tokens = len(output.prompt_token_ids)
        fingerprint = self._fingerprints.of(*self._request(index), prompt_tokens)
        return {**result, **logprobs, "prompt_tokens": prompt_tokens, "fingerprint": fingerprint}

    def _failure(self, index: int, error: Exception) -> dict[str, Any]:
        line = self._rows[index].line
        logger.error("error: %s, line %d: %s", self._arguments.input_file, line, error)
        self.errors.append(error.with_traceback(None))
        return {"text": None, "finish_reason": "error", "error": str(error), "line": line}
