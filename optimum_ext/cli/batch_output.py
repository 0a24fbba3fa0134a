"""A batch job's output file, with a line for each row in the input's order, from which an interrupted job resumes."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from xxhash import xxh32_hexdigest

from .._files import check_writable, decode, replace_file, writing
from ..api.model import NeuronModelForCausalLM
from ..artifact.local_paths import without_local_paths
from ..checkpoint.names import MODEL_CONFIG_NAME, TOKENIZER_CONFIG_NAME, is_tokenizer_file
from ..configs.overrides import DTYPE_KEYS
from ..engine.admission import check_params
from ..engine.sampling_params import SamplingParams
from ..engine.text import is_messages
from ..errors import DestinationError
from ..runner.assets import non_default_values
from .batch_input import OPTIONS, Row

Result = dict[str, Any]

# The keys, with their types, that tell a result from a line of another program's JSON.
_ANSWER: dict[str, type] = {"finish_reason": str, "token_ids": list, "prompt_tokens": int, "fingerprint": str}
_FAILURE: dict[str, type] = {"finish_reason": str, "text": type(None), "error": str, "line": int}
_RESULT_KEYS = {"index", "logprobs", *_ANSWER, *_FAILURE}
_REWRITE_SECONDS = 30.0  # between rewrites of the whole file, while failed rows in the middle of it run again

# A fingerprint has one digest for each of these, so that a refusal can name what has changed.
_FINGERPRINT_PARTS = (
    "other weights, or another torch_dtype, quantization, adapter or KV scales",
    "another kv_cache_dtype, rpl_reduce_dtype or capacity_factor, or under that another chunk of the prompt",
    "another config.json or config_overrides",
    "another tokenizer",
    "another prompt, chat template, --chat or --add_special_tokens",
    "other sampling parameters or another generation config",
)
_WITHOUT_EFFECT = {"transformers_version", "use_cache", "cache_salt", *DTYPE_KEYS}
_ONLY_FOR_SAMPLING = {"top_k", "top_p", "min_p", "seed"}


class OutputFile:
    """The results of earlier runs and of this one. Failed rows are run again, so a corrected input completes it."""

    def __init__(self, path: Path, rows: Sequence[Row]) -> None:
        self._path, self._rows = path, rows
        with writing(path):
            data = path.read_bytes() if path.exists() else b""
        self._stored = stored = self._parse(data)
        self._dirty, self._rewritten_at = _serialize(stored) != data, time.monotonic()
        self.to_do = [index for index in range(len(rows)) if index >= len(stored) or "error" in stored[index]]
        self.buffered: dict[int, Result] = {}  # results that wait for an earlier row's
        self._done = 0  # of `to_do`

    def check_stored(self, mismatch: Callable[[int, Result], str | None]) -> None:
        """Refuse to resume if `mismatch` gives a reason why this run would answer a finished row differently."""
        for index, result in enumerate(self._stored):
            if "error" not in result and (reason := mismatch(index, result)):
                raise self._refusal(f"row {index + 1} {reason}")

    def put(self, index: int, result: Result) -> None:
        """Buffer a row's result, and write all those whose earlier rows are done."""
        self.buffered[index] = {"index": index, **echo(self._rows[index]), **result}
        to_append = []
        while self._done < len(self.to_do) and (index := self.to_do[self._done]) in self.buffered:
            self._done += 1
            if index < len(self._stored):
                self._stored[index], self._dirty = self.buffered.pop(index), True
            else:
                to_append.append(self.buffered.pop(index))
        if to_append or time.monotonic() > self._rewritten_at + _REWRITE_SECONDS:
            self.flush()
        if to_append:
            with writing(self._path), self._path.open("ab") as file:
                file.write(_serialize(to_append))
                file.flush()
                os.fsync(file.fileno())

    def flush(self) -> None:
        """Rewrite the file if any of the lines that it had has changed."""
        if self._dirty:
            replace_file(self._path, _serialize(self._stored))
            self._dirty, self._rewritten_at = False, time.monotonic()

    def _parse(self, data: bytes) -> list[Result]:
        complete, _, tail = data.rpartition(b"\n")
        if json.detect_encoding(data).startswith("utf-8") and self._is_partial_result(tail, complete):
            data = complete + b"\n"
        try:
            results = [json.loads(line) for line in decode(data).split("\n") if line.strip()]
        except (ValueError, RecursionError) as cause:
            raise self._refusal("it isn't JSON Lines") from cause
        if len(results) > len(self._rows):
            raise self._refusal(f"it has {len(results)} rows, and the input {len(self._rows)}")
        for index, (result, row) in enumerate(zip(results, self._rows, strict=False)):
            if not _is_result_of(result, index, row):
                raise self._refusal(f"row {index + 1} doesn't answer line {row.line} of the input")
        return results

    def _is_partial_result(self, tail: bytes, complete: bytes) -> bool:
        """Whether the bytes after the complete lines are the next row's result, cut short by a kill or a crash."""
        written = tail.rstrip(b"\0")  # a crash can leave zeros where the data was to go
        index = sum(bool(line.strip()) for line in complete.split(b"\n"))
        if index >= len(self._rows) or not (written or index):
            return False
        try:
            json.loads(written)
        except (ValueError, RecursionError):
            expected = _serialize([{"index": index, **echo(self._rows[index]), "text": None}]).removesuffix(b"null}\n")
            return expected.startswith(written[: len(expected)])
        return False

    def _refusal(self, reason: str) -> DestinationError:
        return DestinationError(
            f"{self._path} exists, and this job can't resume from it: {reason}. Delete it or name another file."
        )


@contextmanager
def open_output(path: Path, rows: Sequence[Row]) -> Iterator[OutputFile]:
    """Lock the output against other jobs, and read what it already holds."""
    check_writable(path)
    path = Path(os.path.realpath(path))
    lock = FileLock(path.with_name(f".{path.name}.optimum-ext-lock"), timeout=0)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as cause:
            raise DestinationError(f"Another job is writing {path}. Wait for it, or name another file.") from cause
    try:
        yield OutputFile(path, rows)
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def echo(row: Row) -> dict[str, Any]:
    """The keys that a row's result repeats: all but the options, renamed where a result has the same key."""
    kept = {}
    for name, value in row.value.items():
        if name not in OPTIONS:
            key = name
            while key in _RESULT_KEYS or (key != name and key in row.value):
                key = f"input_{key}"
            kept[key] = value
    return kept


def _is_result_of(value: Any, index: int, row: Row) -> bool:
    if not isinstance(value, dict) or value.get("index") != index:
        return False
    types, echoed = (_FAILURE, {}) if "error" in value else (_ANSWER, echo(row))  # a failed row may have been corrected
    has_keys = all(name in value and isinstance(value[name], kind) for name, kind in types.items())
    return has_keys and echoed.items() <= value.items()


def _serialize(results: Sequence[Result]) -> bytes:
    """JSON Lines, with escapes for lone surrogates and for the characters that some readers take for a line's end."""
    text = "".join(json.dumps(result, ensure_ascii=False) + "\n" for result in results)
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}).encode(errors="backslashreplace")


class Fingerprints:
    """Digests of all that an answer depends on. Output files store them, so what is hashed must not change.

    Settings that change at most the rounding, such as the batch size, the target and the ranks, aren't hashed. Nor are
    the length limits: they change only the answers that reach them, which `mismatch` finds by their token counts.
    """

    def __init__(self, model: NeuronModelForCausalLM, add_special_tokens: bool) -> None:
        self._core, self._config, self._add_special_tokens = model.engine.core, model.plan.config, add_special_tokens
        self._find_adapter = model.engine.find_adapter
        self._generation = non_default_values(model.generation_config)
        self._weights = _digest(model.loaded_model().weights.digest, str(model.dtype))
        self._model_config = _digest(_portable(model.plan.source.json(MODEL_CONFIG_NAME)))
        self._tokenizer = _digest(_tokenizer_files(model))
        self._template = _digest(getattr(model.tokenizer, "chat_template", None))

    def of(self, prompt: Any, params: SamplingParams, adapter: str | None, prompt_tokens: int) -> str:
        config = self._config
        capacity = config.capacity_factor and (config.capacity_factor, min(config.chunk_size, prompt_tokens))
        reduction = str(config.rpl_reduce_dtype) if config.world_size > 1 else str(config.torch_dtype)
        framing = self._template if is_messages(prompt) else isinstance(prompt, str) and self._add_special_tokens
        arithmetic = _digest(config.kv_cache_dtype, reduction, capacity)
        request = _digest(prompt, framing), _digest(self._sampling(params))
        loaded = self._find_adapter(adapter)
        weights = _digest(self._weights, loaded.digest.hex()) if loaded else self._weights
        return "-".join((weights, arithmetic, self._model_config, self._tokenizer, *request))

    def mismatch(self, prompt: Any, params: SamplingParams, adapter: str | None, result: Result) -> str | None:
        """Why this run would not give a stored result, as the end of a sentence about its row. None if it would.

        Raises InputError if this run would refuse the row.
        """
        stored = result["fingerprint"].split("-")
        current = self.of(prompt, params, adapter, result["prompt_tokens"]).split("-")
        if len(stored) != len(current):
            return "was made by another version of optimum-ext"
        for what, before, now in zip(_FINGERPRINT_PARTS, stored, current, strict=True):
            if before != now:
                return f"was made with {what}"
        length = result["prompt_tokens"] + len(result["token_ids"])
        request = self._core.create([0] * result["prompt_tokens"], params)
        self._core.fit([request])
        if length > request.max_length or (length < request.max_length and result["finish_reason"] == "length"):
            return (
                f"ended at {length} tokens in all, but this run's limit for it is {request.max_length}. The job goes "
                "on under the sequence_length, pa_num_blocks and role that it began with"
            )
        return None

    def _sampling(self, params: SamplingParams) -> list[dict[str, Any]]:
        """The sampling parameters in force, wherever each came from, and the rest of the generation config."""
        limits = self._core.limits
        params = check_params(params.with_defaults(self._generation, limits.max_topk), limits)
        unused = _ONLY_FOR_SAMPLING if params.temperature == 0 else set()
        rest = {name: value for name, value in self._generation.items() if name not in SamplingParams.model_fields}
        return [params.model_dump(exclude=_WITHOUT_EFFECT | unused, exclude_defaults=True), _portable(rest)]


def _tokenizer_files(model: NeuronModelForCausalLM) -> dict[str, Any]:
    """The tokenizer's files, less the chat template, which only rows with messages depend on."""
    source, files = model.plan.source, dict[str, Any]()
    for name, data in source.small_files.items():
        if name == TOKENIZER_CONFIG_NAME:
            files[name] = _portable(source.json(name)) | {"chat_template": None}
        elif is_tokenizer_file(name) and "chat_template" not in name:
            files[name] = xxh32_hexdigest(data)
    return files


def _portable(values: dict[str, Any]) -> dict[str, Any]:
    """A config without the values that differ between two copies of one model."""
    return without_local_paths({name: value for name, value in values.items() if name not in _WITHOUT_EFFECT})


def _digest(*values: Any) -> str:
    return xxh32_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
