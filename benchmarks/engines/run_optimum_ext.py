"""optimum-ext, through its documented names alone, since --against runs this file on older revisions."""

from importlib.metadata import version
from pathlib import Path

import optimum_ext
from benchmarks.engines.generate_api import measure_model
from benchmarks.job import Job, Outcome, Setting, serve
from benchmarks.method import BATCH_SIZE, LONG_SEQUENCE_LENGTH, SEQUENCE_LENGTH


def measure(job: Job) -> Outcome:
    if Path(optimum_ext.__file__).parent.parent != Path.cwd():
        raise RuntimeError(f"The package in {Path.cwd()} was to be measured, but {optimum_ext.__file__} was imported.")
    rows, length = (1, LONG_SEQUENCE_LENGTH) if job.workloads == "long" else (BATCH_SIZE, SEQUENCE_LENGTH)
    setting: Setting = {"sequence_length": length} | job.setting
    model = optimum_ext.NeuronModelForCausalLM.from_pretrained(
        job.model, batch_size=rows, require_compiled=True, **setting
    )
    return Outcome(measure_model(model, job), f"{optimum_ext.__version__} on torch {version('torch')}")


if __name__ == "__main__":
    serve(measure)
