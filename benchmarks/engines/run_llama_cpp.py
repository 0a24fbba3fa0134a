"""llama.cpp, timed by its own `llama-batched-bench`, which makes fresh random prompts and leaves out sampling."""

import json
from itertools import product
from pathlib import Path

from benchmarks import method
from benchmarks.job import Job, Outcome, serve
from benchmarks.peers import LLAMA_CPP_PYTHON, Peers
from benchmarks.processes import compile_native, run


def batched_bench(
    folder: Path, job: Job, length: int, prompts: list[int], steps: list[int], batches: list[int]
) -> list[dict[str, float]]:
    """A record for each prompt length, count of steps and batch size, nested in that order, from one loaded model."""
    output = run(
        folder / "build" / "bin" / "llama-batched-bench",
        *("--model", job.model, "--flash-attn", job.setting["flash"], "--threads", job.threads),
        *("--ctx-size", max(batches) * length, "--output-format", "jsonl"),
        *("-npp", ",".join(map(str, prompts)), "-ntg", ",".join(map(str, steps)), "-npl", ",".join(map(str, batches))),
    )
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    # The tool passes over a run that doesn't fit, and a warm-up would be taken for it.
    if [(each["pp"], each["tg"], each["pl"]) for each in records] != list(product(prompts, steps, batches)):
        raise RuntimeError(f"llama-batched-bench did not make the runs that were asked for:\n{output}")
    return records


def time_workloads(folder: Path, job: Job) -> method.Seconds:
    # The tool crosses every prompt length with every batch size, so the long prompt gets a run of its own.
    _, prefill = batched_bench(folder, job, method.SEQUENCE_LENGTH, [method.PREFILL_TOKENS] * 2, [1], [1])
    steps, batches = [method.WARM_UP_TOKENS, method.DECODE_STEPS], [1, method.BATCH_SIZE]
    *_, one, sixteen = batched_bench(folder, job, method.SEQUENCE_LENGTH, [method.PROMPT_TOKENS], steps, batches)
    return method.Seconds(prefill["t_pp"], 0, one["t_tg"], 0, sixteen["t_tg"])  # t_tg leaves the prompt out


def time_decode(folder: Path, job: Job) -> tuple[float, float]:
    steps = [method.WARM_UP_TOKENS, method.DECODE_STEPS]
    _, record = batched_bench(folder, job, method.SEQUENCE_LENGTH, [method.PROMPT_TOKENS], steps, [1])
    return 0, record["t_tg"]


def time_long_context(folder: Path, job: Job) -> method.LongSeconds:
    prompts = [method.LONG_WARM_UP_TOKENS, method.LONG_PROMPT_TOKENS]
    _, record = batched_bench(folder, job, method.LONG_SEQUENCE_LENGTH, prompts, [method.DECODE_STEPS], [1])
    return method.LongSeconds(record["t_pp"], record["t_tg"])


def write_forced_logits(folder: Path, job: Job, pieces: method.Rows) -> None:
    sources, libraries = folder / "vendor" / "llama.cpp", folder / "build" / "bin"
    program = job.logits_file.with_name("llama_logits")
    compile_native(
        Path(__file__).with_name("llama_logits.cpp"),
        program,
        *(f"-I{sources / 'include'}", f"-I{sources / 'ggml' / 'include'}"),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"),
    )
    tokens = (token for piece in pieces for token in piece)
    settings = (job.model, job.setting["flash"], job.threads)
    run(program, *settings, job.logits_file, len(pieces), method.SCORED_TOKENS, *tokens)


def measure(job: Job) -> Outcome:
    folder = Peers(job.cache).llama_cpp()
    seconds: tuple[float, ...] = ()
    if job.workloads == "short":
        seconds = time_workloads(folder, job)
    elif job.workloads == "decode":
        seconds = time_decode(folder, job)
    elif job.workloads == "long":
        seconds = time_long_context(folder, job)
    if job.pieces:
        write_forced_logits(folder, job, job.pieces)
    return Outcome(seconds, f"from llama-cpp-python {LLAMA_CPP_PYTHON}")


if __name__ == "__main__":
    serve(measure)
