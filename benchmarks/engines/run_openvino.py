"""OpenVINO GenAI. Runs in an environment of its own."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks import method
from benchmarks.job import Job, Outcome, serve


def attention_properties(attention: str, prompt_tokens: int) -> dict[str, object]:
    if attention == "sdpa":
        return {"ATTENTION_BACKEND": "SDPA"}
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_seqs = method.BATCH_SIZE
    # The default would cut the prompt into chunks.
    scheduler.max_num_batched_tokens = prompt_tokens
    return {"scheduler_config": scheduler}


def pipeline_seconds(job: Job) -> tuple[float, ...]:
    prompt_tokens = method.LONG_PROMPT_TOKENS if job.workloads == "long" else method.PREFILL_TOKENS
    properties = attention_properties(job.setting["attention"], prompt_tokens)
    if job.avx2:  # it would still choose bfloat16 for this CPU, and then find no kernel
        properties["INFERENCE_PRECISION_HINT"] = "f32"
    pipeline = openvino_genai.LLMPipeline(job.model, "CPU", **properties)

    def generate(prompts: method.Rows, new_tokens: int) -> Any:
        ids = np.array(prompts, dtype=np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        output = pipeline.generate(inputs, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False)
        method.check_new_tokens(map(len, output.tokens), new_tokens)
        return output

    def generate_timed(prompts: method.Rows, new_tokens: int) -> method.LongSeconds:
        metrics = generate(prompts, new_tokens).perf_metrics  # in milliseconds
        return method.LongSeconds(metrics.get_ttft().mean / 1e3, metrics.get_tpot().mean / 1e3 * (new_tokens - 1))

    if job.workloads == "long":
        return method.time_long_context(generate_timed, job.ordinary_tokens)
    if job.workloads == "decode":
        return method.time_decode(generate, job.ordinary_tokens)
    return method.time_workloads(generate, job.ordinary_tokens)


def forced_logits(model: Path, pieces: np.ndarray, avx2: bool) -> np.ndarray:
    """Feeds `pieces`, `[pieces, tokens]`, a token at a time. Returns `[pieces, scored tokens, vocab]`."""
    properties = {"INFERENCE_PRECISION_HINT": "f32"} if avx2 else {}
    request = openvino.compile_model(model / "openvino_model.xml", "CPU", properties).create_infer_request()
    rows, length = pieces.shape
    steps = []
    for position in range(length - 1):
        inputs = {
            "input_ids": pieces[:, position, None],
            "attention_mask": np.ones((rows, position + 1), dtype=np.int64),
            "position_ids": np.full((rows, 1), position, dtype=np.int64),
            "beam_idx": np.arange(rows, dtype=np.int32),
        }
        steps.append(request.infer(inputs)["logits"])
    return np.concatenate(steps[-method.SCORED_TOKENS :], axis=1, dtype=np.float32)


def measure(job: Job) -> Outcome:
    seconds = () if job.workloads == "none" else pipeline_seconds(job)
    # GenAI gives no logits. The plain runtime does, but it runs only the SDPA form of the model.
    if job.pieces and job.setting["attention"] == "sdpa":
        forced_logits(Path(job.model), np.array(job.pieces, dtype=np.int64), job.avx2).tofile(job.logits_file)
    return Outcome(seconds, f"GenAI {version('openvino-genai')}")


if __name__ == "__main__":
    serve(measure)
