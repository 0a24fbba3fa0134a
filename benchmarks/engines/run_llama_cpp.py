"""llama.cpp, timed by its own `llama-batched-bench`, which draws fresh random prompts and leaves out sampling."""

import json
from pathlib import Path

from benchmarks import method
from benchmarks.job import Job, Outcome, serve
from benchmarks.peers import LLAMA_CPP_PYTHON, Peers
from benchmarks.processes import compile_native, run


def batched_bench(folder: Path, job: Job, prompt_tokens: int, steps: int, batches: list[int]) -> list[dict[str, float]]:
    """A record for each batch size, from a run after one that warms up. The model is loaded once, for the largest."""
    output = run(
        folder / "build" / "bin" / "llama-batched-bench",
        *("--model", job.model, "--flash-attn", job.setting["flash"], "--threads", job.threads),
        *("--ctx-size", max(batches) * method.SEQUENCE_LENGTH, "--output-format", "jsonl"),
        *("-npp", prompt_tokens, "-ntg", steps),
        *("-npl", ",".join(str(batch) for batch in batches for _ in range(2))),
    )
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")][1::2]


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
    # The tool crosses every prompt length with every batch size, so the long prompt gets a run of its own.
    (prefill,) = batched_bench(folder, job, method.PREFILL_TOKENS, 1, [1])
    one, sixteen = batched_bench(folder, job, method.PROMPT_TOKENS, method.DECODE_STEPS, [1, method.BATCH_SIZE])
    seconds = method.Seconds(prefill["t_pp"], 0, one["t_tg"], 0, sixteen["t_tg"])  # t_tg leaves the prompt out
    if job.pieces:
        write_forced_logits(folder, job, job.pieces)
    return Outcome(seconds, f"from llama-cpp-python {LLAMA_CPP_PYTHON}")


if __name__ == "__main__":
    serve(measure)
