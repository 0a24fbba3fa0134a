"""llama.cpp and ik_llama.cpp, each timed by its own `llama-batched-bench`, which leaves out sampling."""

import json
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks import method
from benchmarks.ggml import GGML_ENGINES, IK_LLAMA_CPP, LLAMA_CPP
from benchmarks.job import Job, Outcome, serve
from benchmarks.peers import Peers
from benchmarks.processes import compile_native, run


class Record(NamedTuple):
    prompt_tokens: float
    steps: float
    batch: float
    prompt_seconds: float
    step_seconds: float  # of all the steps, without the prompt


def run_program(job: Job, program: Path, *arguments: object) -> str:
    kernels = Peers(job.cache).ggml_build(GGML_ENGINES[job.engine], job.avx2)
    folder = job.logits_file.parent  # a temporary one, since ik_llama.cpp leaves a log where it runs
    return run(program, *arguments, folder=folder, variables={"LD_LIBRARY_PATH": str(kernels)}, with_stderr=True)


def batched_bench(job: Job, length: int, prompts: list[int], steps: list[int], batches: list[int]) -> list[Record]:
    """A record for each prompt length, count of steps and batch size, nested in that order, from one loaded model."""
    engine, flash = GGML_ENGINES[job.engine], job.setting["flash"]
    if engine is IK_LLAMA_CPP:  # its flash attention aborts on a batch
        options = ["--run-time-repack", "--flash-attn", "off" if max(batches) > 1 else flash]
    else:
        options = ["--flash-attn", flash, "--output-format", "jsonl"]
    output = run_program(
        job,
        Peers(job.cache).ggml_build(engine) / "llama-batched-bench",
        *("--model", job.model, "--threads", job.threads, "--ctx-size", max(batches) * length, *options),
        *("-npp", ",".join(map(str, prompts)), "-ntg", ",".join(map(str, steps)), "-npl", ",".join(map(str, batches))),
    )
    records = read_table(output) if engine is IK_LLAMA_CPP else read_json_lines(output)
    # The tool passes over a run that doesn't fit, and a warm-up would be taken for it.
    if [record[:3] for record in records] != list(product(prompts, steps, batches)):
        raise RuntimeError(f"llama-batched-bench did not make the runs that were asked for:\n{output}")
    return records


def read_json_lines(output: str) -> list[Record]:
    lines = (json.loads(line) for line in output.splitlines() if line.startswith('{"'))
    return [Record(*(line[key] for key in ("pp", "tg", "pl", "t_pp", "t_tg"))) for line in lines]


def read_table(output: str) -> list[Record]:
    _header, _rule, *rows = (line.strip("|").split("|") for line in output.splitlines() if line.startswith("|"))
    return [Record(*(float(row[column]) for column in (0, 1, 2, 4, 6))) for row in rows]


def time_workloads(job: Job) -> method.Seconds:
    # The tool crosses every prompt length with every batch size, so each workload gets a run of its own.
    _, prefill = batched_bench(job, method.SEQUENCE_LENGTH, [method.PREFILL_TOKENS] * 2, [1], [1])
    return method.Seconds(prefill.prompt_seconds, *time_decode(job), *time_decode(job, method.BATCH_SIZE))


def time_decode(job: Job, batch: int = 1) -> tuple[float, float]:
    steps = [method.WARM_UP_TOKENS, method.DECODE_STEPS]
    _, record = batched_bench(job, method.SEQUENCE_LENGTH, [method.PROMPT_TOKENS], steps, [batch])
    return 0, record.step_seconds


def time_long_context(job: Job) -> method.LongSeconds:
    prompts = [method.LONG_WARM_UP_TOKENS, method.LONG_PROMPT_TOKENS]
    _, record = batched_bench(job, method.LONG_SEQUENCE_LENGTH, prompts, [method.DECODE_STEPS], [1])
    return method.LongSeconds(record.prompt_seconds, record.step_seconds)


def write_forced_logits(job: Job, pieces: method.Rows) -> None:
    sources, libraries = Peers(job.cache).ggml_sources(LLAMA_CPP), Peers(job.cache).ggml_build(LLAMA_CPP)
    program = job.logits_file.with_name("llama_logits")
    compile_native(
        Path(__file__).with_name("llama_logits.cpp"),
        program,
        *(f"-I{sources / 'include'}", f"-I{sources / 'ggml' / 'include'}"),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"),
    )
    tokens = (token for piece in pieces for token in piece)
    settings = (job.model, job.setting["flash"], job.threads)
    run_program(job, program, *settings, job.logits_file, len(pieces), method.SCORED_TOKENS, *tokens)


def measure(job: Job) -> Outcome:
    seconds: tuple[float, ...] = ()
    if job.workloads == "short":
        seconds = time_workloads(job)
    elif job.workloads == "decode":
        seconds = time_decode(job)
    elif job.workloads == "long":
        seconds = time_long_context(job)
    if job.pieces:
        write_forced_logits(job, job.pieces)
    engine = GGML_ENGINES[job.engine]
    return Outcome(seconds, f"from {engine.package} {engine.version}")


if __name__ == "__main__":
    serve(measure)
