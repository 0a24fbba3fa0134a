"""OpenVINO GenAI. Runs in an environment of its own."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import openvino
import openvino_genai

from benchmarks.job import Job, Outcome, serve
from benchmarks.method import BATCH_SIZE, PREFILL_TOKENS, SCORED_TOKENS, Rows, Seconds, check_new_tokens, time_workloads


def attention_properties(attention: str) -> dict[str, object]:
    if attention == "sdpa":
        return {"ATTENTION_BACKEND": "SDPA"}
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_seqs = BATCH_SIZE
    # The default would cut the prompt into chunks.
    scheduler.max_num_batched_tokens = PREFILL_TOKENS
    return {"scheduler_config": scheduler}


def pipeline_seconds(job: Job) -> Seconds:
    pipeline = openvino_genai.LLMPipeline(job.model, "CPU", **attention_properties(job.setting["attention"]))

    def generate(prompts: Rows, new_tokens: int) -> None:
        ids = np.array(prompts, dtype=np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        output = pipeline.generate(inputs, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False)
        check_new_tokens(map(len, output.tokens), new_tokens)

    return time_workloads(generate, job.ordinary_tokens)


def forced_logits(model: Path, pieces: np.ndarray) -> np.ndarray:
    """Feeds `pieces`, `[pieces, tokens]`, a token at a time. Returns `[pieces, scored tokens, vocab]`."""
    request = openvino.compile_model(model / "openvino_model.xml", "CPU").create_infer_request()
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
    return np.concatenate(steps[-SCORED_TOKENS:], axis=1, dtype=np.float32)


def measure(job: Job) -> Outcome:
    seconds = pipeline_seconds(job)
    # GenAI gives no logits. The plain runtime does, but it runs only the SDPA form of the model.
    if job.pieces and job.setting["attention"] == "sdpa":
        forced_logits(Path(job.model), np.array(job.pieces, dtype=np.int64)).tofile(job.logits_file)
    return Outcome(seconds, f"GenAI {version('openvino-genai')}")


if __name__ == "__main__":
    serve(measure)
