"""The batch job of `generate --input_file`: feeding a file's rows to the engine, and their results to the output."""

import argparse
import json
import time
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_hexdigest

from .._progress import logger, track_long_job
from ..api.model import NeuronModelForCausalLM
from ..configs.validated import require
from ..distributed.launch import reporting_to_rank_0
from ..engine.request import RequestOutput
from ..engine.sampling_params import SamplingParams
from ..errors import InputError, StepError
from ..plan.serving import plan_for_serving
from .batch_input import Row
from .batch_output import Fingerprints, OutputFile, Result, open_output
from .lora_modules import load_lora_modules, read_lora_modules
from .reporting import needs_chat_flag, tracing

_MAX_BUFFERED = 1024  # results that wait for an earlier row's, and that an interruption would lose


def run_batch(arguments: argparse.Namespace, rows: list[Row], params: SamplingParams, keywords: dict[str, Any]) -> None:
    with open_output(arguments.output_file.expanduser(), rows) as output, load_model(arguments, keywords) as model:
        job = _Job(arguments, model, rows, params)
        output.check_stored(job.mismatch)
        if resumed := len(rows) - len(output.to_do):
            logger.info("%s already holds %d of the %d rows.", arguments.output_file, resumed, len(rows))
        started = time.perf_counter()
        with tracing(model.engine.core.timeline, arguments.trace):
            try:
                for index, result in track_long_job(job.run(output), len(output.to_do), "Rows"):
                    output.put(index, result)
            finally:
                output.flush()
    seconds, failed = time.perf_counter() - started, len(job.errors)
    report = {"rows": len(rows), "resumed": resumed, "failed": failed, "new_tokens": job.new_tokens, "seconds": seconds}
    if arguments.json:
        print(json.dumps(report))
    logger.info("%d rows and %d new tokens in %.1f s.", len(output.to_do) - failed, job.new_tokens, seconds)
    if empty := job.empty_continuations:
        logger.info("%d prompts got no text. This is a chat model: to ask it questions, add --chat.", empty)
    if failed:
        raise (StepError if any(isinstance(error, StepError) for error in job.errors) else InputError)(
            f"{failed} of the {len(rows)} rows failed. The rest are in {arguments.output_file}, and the same command "
            "runs only those again."
        )


def load_model(arguments: argparse.Namespace, keywords: dict[str, Any]) -> NeuronModelForCausalLM:
    with reporting_to_rank_0():
        plan = plan_for_serving(arguments.model, keywords, adapters=len(read_lora_modules(arguments)))
    require(plan.config.generates, f"generate needs a model that generates, but the task is {plan.config.task}.")
    return NeuronModelForCausalLM(plan)


class _Job:
    def __init__(
        self, arguments: argparse.Namespace, model: NeuronModelForCausalLM, rows: list[Row], params: SamplingParams
    ) -> None:
        self._arguments, self._model, self._rows, self._params = arguments, model, rows, params
        self._fingerprints = Fingerprints(model, arguments.add_special_tokens)
        self._weights_digest = model.loaded_model().weights.digest
        self._refusals = load_lora_modules(model, read_lora_modules(arguments))
        self.errors: list[Exception] = []
        self.new_tokens = self.empty_continuations = 0

    def mismatch(self, index: int, result: Result) -> str | None:
        """Why this run would not give a row's stored result. None if it would."""
        if result["fingerprint"] == self._fingerprint_of_0_1(index):
            warnings.warn("Results from optimum-ext 0.1 are checked only for their weights and flags.", stacklevel=1)
            return None
        try:
            return self._fingerprints.mismatch(*self._request(index), self._adapter(index), result)
        except InputError as error:
            return f"would now be refused ({str(error).rstrip('.')})"

    def _fingerprint_of_0_1(self, index: int) -> str:
        flags = self._params.model_dump(exclude_defaults=True), self._arguments.chat, self._arguments.add_special_tokens
        values = [self._weights_digest, *flags, self._rows[index].value]
        return xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())

    def run(self, output_file: OutputFile) -> Iterator[tuple[int, Result]]:
        """Yield each row's index and result as it finishes."""
        engine, add_special_tokens = self._model.engine, self._arguments.add_special_tokens
        waiting, running = deque(output_file.to_do), dict[int, int]()  # rows' indices, the running ones by request id
        while waiting or running:
            while waiting and len(running) < 2 * self._model.plan.config.max_batch_size:
                if running and len(output_file.buffered) >= _MAX_BUFFERED:
                    break
                index = waiting.popleft()
                try:
                    options: dict[str, Any] = {
                        "add_special_tokens": add_special_tokens,
                        "adapter": self._adapter(index),
                    }
                    running[engine.add_request(*self._request(index), **options)] = index
                except InputError as error:
                    yield index, self._failure(index, error)
            outputs = engine.step()
            if failure := self._model.loaded_model().failure():  # a rank has died, which is no row's fault
                raise failure
            for output in outputs:
                if output.finish_reason:
                    index = running.pop(output.request_id)
                    yield index, self._failure(index, output.error) if output.error else self._answer(index, output)

    def _request(self, index: int) -> tuple[Any, SamplingParams]:
        return self._rows[index].request(self._params, self._arguments.chat)

    def _adapter(self, index: int) -> str | None:
        """The adapter that a row's model names. Without --lora_modules, that key is only passed through."""
        name = self._rows[index].value.get("model")
        if not self._refusals or not name or str(name).rstrip("/") == self._arguments.model.rstrip("/"):
            return None
        if reason := self._refusals.get(str(name)):
            raise InputError(reason)
        return str(name)

    def _answer(self, index: int, output: RequestOutput) -> Result:
        self.new_tokens += len(output.token_ids)
        result = {"text": output.text, "finish_reason": output.finish_reason, "token_ids": output.token_ids}
        logprobs = {} if output.logprobs is None else {"logprobs": output.logprobs}
        prompt_tokens = len(output.prompt_token_ids)
        prompt, params = self._request(index)
        self.empty_continuations += needs_chat_flag(prompt, output, self._model.tokenizer)
        fingerprint = self._fingerprints.of(prompt, params, self._adapter(index), prompt_tokens)
        return {**result, **logprobs, "prompt_tokens": prompt_tokens, "fingerprint": fingerprint}

    def _failure(self, index: int, error: Exception) -> Result:
        line = self._rows[index].line
        logger.error("error: %s, line %d: %s", self._arguments.input_file, line, error)
        self.errors.append(error.with_traceback(None))
        return {"text": None, "finish_reason": "error", "error": str(error), "line": line}
