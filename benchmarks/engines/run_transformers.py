"""transformers as it comes: eager, with its default attention and cache."""

from importlib.metadata import version

import torch
from transformers import AutoModelForCausalLM

from benchmarks.engines.generate_api import measure_model
from benchmarks.job import Job, Outcome, serve


@torch.inference_mode()
def measure(job: Job) -> Outcome:
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.setting["dtype"])
    return Outcome(measure_model(model, job), f"{version('transformers')} on torch {version('torch')}")


if __name__ == "__main__":
    serve(measure)
