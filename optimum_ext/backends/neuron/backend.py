"""Getting a model's programs compiled, and onto the device."""

import importlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ..._files import is_disk_full, write_synced, writing
from ...artifact.cache import cache_folder
from ...artifact.stores import Stores
from ...errors import CompilationError, DeviceError, OptimumExtError
from ..builds import Builds, short_digest, traced_digest
from ..eager import EagerBackend
from ..environment import environment
from .cores import CoreAssignment, core_variables_preserved
from .flags import CompilerFlags
from .host import Sdk
from .session import Session
from .steps import Steps

_CORES_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
_ANOTHER_WORKDIR = "choose another compiler_workdir"


class NeuronBackend(EagerBackend):
    """On the host it is the eager back end, which is how an export is checked where there is no device."""

    name = "neuron"

    def __init__(self, stages: Mapping[int, Steps], own: int, flags: CompilerFlags, has_device: bool) -> None:
        """`stages` are the pipeline's that this process gets the programs of, and `own` is the one that it runs."""
        super().__init__("cpu")
        self.steps, self._stages, self._own = stages[own], stages, own
        self._flags, self._has_device = flags, has_device
        self._compiled: tuple[str, dict[int, Path]] | None = None  # by which route, and each stage's file

    @property
    def can_start(self) -> bool:
        return self._compiled is not None and self._has_device

    def check_programs(self) -> None:
        for steps in self._stages.values():
            steps.check()

    def keys(self, route: str, stores: Stores) -> tuple[Builds, dict[int, str]]:
        """With each pipeline stage's."""
        versions = dict(Sdk.find().versions)
        compiler = versions.get("neuronx-cc")
        if route == "xla":  # the native route finds its programs by the compiler's version, so there it is in the key
            versions.pop("neuronx-cc", None)
        toolchain = {"target": self._flags.target, "neuron_route": route, "torch": str(torch.__version__), **versions}
        toolchain["optimum-ext source"] = traced_digest(self.name)
        keys = {stage: f"{route}-{short_digest(toolchain, self._flags, own)}" for stage, own in self._stages.items()}
        return Builds(f"{self.name}/{self._flags.target}", toolchain, compiler, stores), keys

    def compile_programs(self, route: str, stores: Stores, workdir: Path | None) -> None:
        (builds, keys), paths = self.keys(route, stores), {}
        for stage, steps in self._stages.items():
            key, what, kept = keys[stage], f"{len(steps.programs)} programs for {self._flags.target}", workdir
            if len(self._stages) > 1 or stage:
                what, kept = f"pipeline stage {stage}'s {what}", workdir and workdir / f"stage{stage}"
            if (path := builds.obtain(key, what, partial(self._build, route, steps, what, kept))) is None:
                why = f" They can't be had otherwise: {reason}." if (reason := builds.why_not_found(key)) else ""
                raise DeviceError(f"Compiling {what} needs the Neuron compiler. {Sdk.find().advice()}{why}")
            paths[stage] = path
        self.builds, self.built = builds, builds.built
        self._compiled = route, paths

    def start(self, weights: Sequence[Tensor], assignment: CoreAssignment) -> Session:
        """All of a stage's ranks call this together."""
        assert self._compiled is not None
        route, paths = self._compiled
        os.environ.setdefault(_CORES_VARIABLE, str(self._flags.cores))  # the runtime reads it when it starts
        module, files = self._import(route), list(dict.fromkeys((paths[self._own], *paths.values())))
        opening, advice = "The Neuron runtime couldn't load the model", "`neuron-ls` shows who holds the cores"
        # Pools that were made in inference mode could be written only in that mode.
        with _explained(DeviceError, opening, advice), torch.inference_mode(False), assignment.taken():
            return module.OnDevice(self.steps, self._flags, files, weights, assignment.world)

    def has_passed(self, weights_digest: str) -> bool:
        """Whether these programs have given the right logits with these weights on this machine."""
        return self._record(weights_digest).exists()

    def record_pass(self, weights_digest: str) -> None:
        with writing(cache_folder(), "set OPTIMUM_EXT_CACHE to another folder"):
            write_synced(self._record(weights_digest), b"")

    def _record(self, weights_digest: str) -> Path:
        assert self.builds is not None
        return cache_folder() / self.name / "passed" / short_digest(sorted(self.builds.files), weights_digest)

    def _import(self, route: str) -> ModuleType:
        """With no device, importing neuronx-distributed fails unless it is told the platform."""
        opening = f"The Neuron SDK's {route} route can't be imported"
        advice = "`doctor` shows what is installed"
        with _explained(DeviceError, opening, advice), environment(self._flags.platform), core_variables_preserved():
            return importlib.import_module(f"{__package__}.{route}")

    def _build(self, route: str, steps: Steps, what: str, kept: Path | None, folder: Path) -> Path:
        module, graphs = self._import(route), steps.graphs()
        logs = kept and _new_log_folder(kept)
        advice = f"The compiler's logs are in {logs}" if logs else "compiler_workdir keeps the compiler's logs"
        # The SDK may record where it worked in what it compiles, so it is never told a folder of the user's.
        with tempfile.TemporaryDirectory(prefix="optimum-ext-") as scratch:
            (workdir := Path(scratch, "work")).mkdir()
            try:
                with _explained(CompilationError, f"Compiling {what} failed", advice), core_variables_preserved():
                    built = module.build(steps, graphs, self._flags, workdir, Path(scratch))
                return Path(shutil.move(built, folder))
            finally:
                if logs:
                    with writing(logs, _ANOTHER_WORKDIR):
                        for path in workdir.iterdir():
                            shutil.move(path, logs)


def _new_log_folder(workdir: Path) -> Path:
    """A new folder for one compilation's logs, so that they replace nothing that is in compiler_workdir."""
    with writing(workdir, _ANOTHER_WORKDIR):
        workdir.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M%S-"), dir=workdir))


def check_cores(cores: int) -> None:
    if (given := os.environ.get(_CORES_VARIABLE, str(cores))) != str(cores):
        raise DeviceError(
            f"logical_nc_config={cores}, but this process has {_CORES_VARIABLE}={given}, which the Neuron runtime "
            f"follows. Start it with {_CORES_VARIABLE}={cores}, or change the setting."
        )


@contextmanager
def _explained(kind: type[OptimumExtError], opening: str, advice: str) -> Iterator[None]:
    """The SDK wraps an error in others that say less, so the first one is quoted."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OptimumExtError) or is_disk_full(error):
            raise
        first: BaseException = error
        while first.__cause__ is not None:
            first = first.__cause__
        reason = " ".join(str(first).split()).rstrip(".") or repr(first)
        raise kind(f"{opening}: {reason[:600]}. {advice}.") from error
