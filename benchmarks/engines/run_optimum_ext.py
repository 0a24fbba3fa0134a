"""optimum-ext, through its public API alone."""

from importlib.metadata import version

from benchmarks.engines.generate_api import measure_model
from benchmarks.job import Job, Outcome, serve
from benchmarks.method import BATCH_SIZE, LONG_SEQUENCE_LENGTH, SEQUENCE_LENGTH
from optimum_ext import NeuronModelForCausalLM


def measure(job: Job) -> Outcome:
    rows, length = (1, LONG_SEQUENCE_LENGTH) if job.workloads == "long" else (BATCH_SIZE, SEQUENCE_LENGTH)
    model = NeuronModelForCausalLM.from_pretrained(job.model, batch_size=rows, sequence_length=length, **job.setting)
    return Outcome(measure_model(model, job), f"{version('optimum-ext')} on torch {version('torch')}")


if __name__ == "__main__":
    serve(measure)
