"""An engine in one of its settings: preparing its model, and running one round."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.formats import OURS
from benchmarks.ggml import GGML_ENGINES
from benchmarks.job import Job, Outcome, Setting, Workloads, submit
from benchmarks.models import Model
from benchmarks.peers import AVX2_VARIABLES, Peers
from benchmarks.processes import ROOT
from benchmarks.quality import Quality, Reference


def threads() -> int:
    """The threads for every engine: one for each physical core, which is torch's and OpenVINO's default."""
    return torch.get_num_threads()


@dataclass(frozen=True)
class Entry:
    engine: str
    setting: Setting
    model: Model
    cache: Path
    module: str
    source: str
    python: Path = Path(sys.executable)
    sources: Path = ROOT  # the folder that holds optimum_ext
    avx2: bool = False

    def visit(self, workloads: Workloads, reference: Reference | None = None) -> tuple[Outcome, Quality | None]:
        """Time one round in a new process. With a reference, also score the logits against it."""
        with tempfile.TemporaryDirectory() as folder:
            pieces, file = reference.pieces if reference else None, Path(folder) / "logits.f32"
            tokens = self.model.ordinary_tokens
            job = Job(
                self.engine,
                self.source,
                tokens,
                self.setting,
                self.cache,
                threads(),
                workloads,
                pieces,
                file,
                self.avx2,
            )
            variables = AVX2_VARIABLES if self.avx2 else {}
            outcome = submit(job, self.python, f"benchmarks.engines.{self.module}", self.sources, variables)
            return outcome, reference.score(file) if reference else None


def prepare(engine: str, setting: Setting, model: Model, cache: Path) -> Entry:
    peers, common = Peers(cache), (engine, setting, model, cache)
    if engine == "openvino":
        folder = peers.openvino_model(model, setting["weights"])
        return Entry(*common, "run_openvino", str(folder), peers.openvino_python())
    if engine in GGML_ENGINES:
        return Entry(*common, "run_llama_cpp", str(peers.gguf_model(model, setting["weights"])))
    checkpoint = peers.checkpoint(model)
    source = str(checkpoint) if model.random_config else model.id
    return Entry(*common, "run_optimum_ext" if engine == OURS else "run_transformers", source)
