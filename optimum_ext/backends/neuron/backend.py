"""`NeuronBackend`: compiling a model's programs through the cache, and loading them onto the device."""

import importlib
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._files import is_disk_full, write_synced, writing
from ..._progress import track
from ...artifact.cache import cache_folder
from ...artifact.stores import Stores
from ...configs.resolved import ResolvedConfig
from ...configs.target import CHIPS, NEURON_CHIPS
from ...errors import CompilationError, DeviceError, OptimumExtError
from ...quantization.matrix import Matrix
from ..backend import Backend, Diagnosis, ModelPlan, RankLinks
from ..builds import Builds, short_digest, traced_digest
from ..runner import GraphRunner, RunnerSetup
from .checks import check_neuron_host, check_neuron_settings, core_of, missing_device
from .cores import CoreAssignment, World, core_variables_preserved, join_world, world_size
from .costs import Costs, costs_of
from .flags import CompilerFlags
from .host import HEADROOM, PACKAGES, Sdk, environment, find_devices, rank_memory, usable_chip
from .kernel_choice import (
    asked_kernels,
    has_failed,
    possible_kernels,
    with_fewer_kernels,
    with_passing_kernels,
    with_used_kernels,
)
from .programs import programs_of
from .runner import NeuronRunner
from .session import Session
from .steps import StagePrograms

_SDK_VARIABLES = ("NEURON_", "TORCH_NEURONX_")
_ANOTHER_WORKDIR = "choose another compiler_workdir"

KeyOf = Callable[[StagePrograms], str]


class NeuronBackend(Backend):
    """Whole steps, each compiled ahead of time for one shape. Where there is no device, the portable ops check it."""

    name, targets = "neuron", NEURON_CHIPS
    device_noun = "Neuron core"
    uses_host_memory = False
    fixed_shapes = True
    memory_headroom = HEADROOM
    serving_batch_size = 8
    fork_obstacle = "its Neuron device belongs to the parent"

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        self._stage = plan.rank // plan.config.ranks_per_stage
        stages = [self._stage] if plan.rank else range(plan.config.pp_degree)  # rank 0 saves every stage's programs
        self._stages = {stage: StagePrograms.of(plan, stage, asked_kernels(plan.config)) for stage in stages}
        self._has_device = self.has_device(plan)
        self._compiled: tuple[CompilerFlags, dict[int, Path]] | None = None  # how, and each stage's file

    @property
    def steps(self) -> StagePrograms:
        return self._stages[self._stage]

    @classmethod
    def present_target(cls) -> str | None:
        return usable_chip()[0]

    @classmethod
    def unusable_device(cls) -> str | None:
        chip, reason = usable_chip()
        return reason if chip is None and find_devices() else None

    @classmethod
    def rank_capacity(cls) -> None:
        return None

    @classmethod
    def total_memory(cls, config: ResolvedConfig) -> int:
        return rank_memory(config)

    @classmethod
    def availability(cls, stores: Stores) -> tuple[bool, str]:
        if "neuronx-cc" not in Sdk.find().versions:
            return True, "Without neuronx-cc, only programs that are already compiled can run."
        return True, "neuronx-cc compiles its programs."

    @classmethod
    def diagnose(cls) -> Diagnosis:
        devices, sdk = find_devices(), Sdk.find()
        packages = {name: sdk.versions.get(name) for name in PACKAGES}
        variables = {name: value for name, value in os.environ.items() if name.startswith(_SDK_VARIABLES)}
        facts = {
            "family": devices and devices.family,
            "devices": devices.count if devices else 0,
            "packages": packages,
            "placeholders": sdk.placeholders,
            "route": sdk.route,
            "advice": sdk.advice(),
            "environment": variables,
        }
        rows = [
            ("Neuron", f"{devices.count} x {devices.family}" if devices else "no devices"),
            ("SDK", ", ".join(f"{name} {version or 'not installed'}" for name, version in packages.items())),
            ("", sdk.advice()),
            *(("", f"{name}={value!r}") for name, value in variables.items()),
        ]
        return Diagnosis({"neuron": facts}, rows, usable_chip()[1])

    @classmethod
    def check_settings(cls, plan: ModelPlan, defer_compile: bool) -> None:
        check_neuron_settings(plan, defer_compile)

    @classmethod
    def check_machine(cls, plan: ModelPlan, must_run: bool, defer_compile: bool) -> None:
        if plan.config.target in cls.targets and not defer_compile:
            check_neuron_host(plan, must_run)

    @classmethod
    def has_device(cls, plan: ModelPlan) -> bool:
        return missing_device(plan) is None

    @classmethod
    def describe_graphs(cls, plan: ModelPlan) -> list[dict[str, Any]]:
        return [
            {"name": program.label, "rows": program.rows, "tokens": program.stride, "positions": program.positions}
            for program in programs_of(plan.config, plan.expert_share)
        ]

    @classmethod
    def trace_graphs(cls, plan: ModelPlan) -> list[dict[str, Any]]:
        config, counted = plan.config, []
        chip, cores = CHIPS[config.target], config.logical_nc_config
        stages = [StagePrograms.of(plan, stage, asked_kernels(config)) for stage in range(config.pp_degree)]
        for program in track(stages[-1].programs, "Tracing"):
            each = [
                costs_of(
                    steps.graph(steps.like(program)), len(steps.weights) + len(steps.pools), chip.core_memory * cores
                )
                for steps in stages
            ]
            seconds = [costs.seconds(chip, cores) for costs in each]
            counted.append(Costs(*map(max, zip(*each, strict=True)))._asdict() | {"seconds": sum(seconds)})
        return counted

    @classmethod
    def cache_entries(cls, plan: ModelPlan) -> list[tuple[Builds, str, bool]]:
        if plan.config.target not in cls.targets:
            return []
        (builds, key_of), kernels = _builds(_flags(plan.config), plan.source.stores), possible_kernels(plan.config)
        stages = (StagePrograms.of(plan, stage) for stage in range(plan.config.pp_degree))
        return [(builds, key_of(with_used_kernels(steps, kernels)), False) for steps in stages]

    def compile(self, plan: ModelPlan, defer_compile: bool = False) -> None:
        if defer_compile:
            for steps in self._stages.values():
                steps.check()
            return
        named = plan.source.options.compiler_workdir
        workdir = Path(named).expanduser().absolute() if named else None
        flags = _flags(plan.config)
        builds, key_of = _builds(flags, plan.source.stores)
        paths = {stage: self._compile_stage(plan, stage, builds, key_of, workdir) for stage in self._stages}
        self.builds, self.built, self._compiled = builds, builds.built, (flags, paths)
        if workdir and not self.built and not plan.rank:
            warnings.warn(f"Nothing had to be compiled, so compiler_workdir, {workdir}, gets no files.", stacklevel=2)

    @property
    def can_run(self) -> bool:
        return self._compiled is not None and self._has_device

    @property
    def description(self) -> str:
        return super().description if self.can_run else "cpu, standing in for the device"

    def _compile_stage(self, plan: ModelPlan, stage: int, builds: Builds, key_of: KeyOf, workdir: Path | None) -> Path:
        """Choose a pipeline stage's kernels, and find or build its programs."""
        flags, asked = _flags(plan.config), asked_kernels(plan.config)
        steps = with_used_kernels(self._stages[stage], possible_kernels(plan.config))
        what = f"{len(steps.programs)} programs for {flags.target}"
        if plan.config.pp_degree > 1:
            what, workdir = f"pipeline stage {stage}'s {what}", workdir and workdir / f"stage{stage}"

        def obtain() -> Path | None:
            return builds.obtain(key_of(steps), what, partial(_build, flags, steps, what, workdir))

        def failure() -> str | None:
            try:
                obtain()
            except CompilationError as error:
                return str(error)
            return None

        if "neuronx-cc" in Sdk.find().versions:
            steps = with_passing_kernels(
                steps, asked, flags, CoreAssignment(core_of(plan)) if self._has_device else None
            )
            outcome = "The programs are compiled without the SDK's kernels"
            if set(steps.options.kernels) - set(asked) and has_failed(outcome, failure, key_of(steps)):
                steps = with_used_kernels(steps, asked)
        else:  # no trial can be compiled, so stored programs are taken as they are, and checked by their first load
            steps = next((each for each in with_fewer_kernels(steps, asked) if builds.find(key_of(each))), steps)
        if (path := obtain()) is None:
            why = f" They can't be had otherwise: {reason}." if (reason := builds.why_not_found(key_of(steps))) else ""
            raise DeviceError(f"Compiling {what} needs the Neuron compiler. {Sdk.find().advice()}{why}")
        self._stages[stage] = steps
        return path

    def load(self, plan: ModelPlan, weights: list[Matrix], links: RankLinks | None) -> Any:
        if not self.can_run:
            return weights
        size = world_size(plan.config, _flags(plan.config).route)
        world = join_world(plan, links, size) if links and size > 1 else None
        if world:
            self._check_same_kernels(world)
        with links.without_timeout() if links else nullcontext():
            return self._start(self.steps.arranged(tree_leaves(weights)), CoreAssignment(core_of(plan), world))

    def _check_same_kernels(self, world: World) -> None:
        """Hosts have their own trials, but a stage's ranks must run the same programs."""
        ours = ", ".join(self.steps.options.kernels) or "none"
        if (theirs := world.store.compare_set(f"kernels {self._stage}", "", ours).decode()) != ours:
            raise DeviceError(
                f"This rank's trials chose these of the SDK's kernels: {ours}. Another's chose these: {theirs}. Set "
                "the *_kernel_* settings of those that differ to False."
            )

    def make_runner(self, setup: RunnerSetup) -> GraphRunner:
        return NeuronRunner(setup) if self.can_run else super().make_runner(setup)

    def borrow_cache(self, weights: Any) -> AbstractContextManager[None]:
        return weights.borrowed() if self.can_run else nullcontext()

    def _start(self, weights: Sequence[Tensor], assignment: CoreAssignment) -> Session:
        assert self._compiled is not None
        flags, paths = self._compiled
        module, files = _import(flags), list(dict.fromkeys((paths[self._stage], *paths.values())))
        opening, advice = "The Neuron runtime couldn't load the model", "`neuron-ls` shows who holds the cores"
        # Pools that were made in inference mode could be written only in that mode.
        with _explained(DeviceError, opening, advice), torch.inference_mode(False), assignment.taken(flags):
            return module.DeviceSession(self.steps, flags, files, weights, assignment.world)

    def has_passed(self, weights_digest: str) -> bool:
        return not self.can_run or self._record(weights_digest).exists()

    def record_pass(self, weights_digest: str) -> None:
        if not self.can_run:
            return
        with writing(cache_folder(), "set OPTIMUM_EXT_CACHE to another folder"):
            write_synced(self._record(weights_digest), b"")

    def _record(self, weights_digest: str) -> Path:
        assert self.builds is not None
        return cache_folder() / self.name / "passed" / short_digest(sorted(self.builds.files), weights_digest)


def _flags(config: ResolvedConfig) -> CompilerFlags:
    return CompilerFlags.of(config, Sdk.find().route_for(config.target, config.neuron_route))


def _builds(flags: CompilerFlags, stores: Stores) -> tuple[Builds, KeyOf]:
    """The route's builds, and what gives the cache key of a pipeline stage's programs."""
    versions, route = dict(Sdk.find().versions), flags.route
    compiler = versions.get("neuronx-cc")
    if route == "xla":  # the native route finds its programs by the compiler's version, so there it is in the key
        versions.pop("neuronx-cc", None)
    toolchain = {"target": flags.target, "neuron_route": route, "torch": str(torch.__version__), **versions}
    toolchain["optimum-ext source"] = traced_digest("neuron")
    builds = Builds(f"neuron/{flags.target}", toolchain, compiler, stores)
    return builds, lambda steps: f"{route}-{short_digest(toolchain, flags, steps)}"


def _import(flags: CompilerFlags) -> ModuleType:
    """Import a route's module. With no device, neuronx-distributed must be told the platform first."""
    opening, advice = f"The Neuron SDK's {flags.route} route can't be imported", "`doctor` shows what is installed"
    with _explained(DeviceError, opening, advice), environment(flags.platform), core_variables_preserved():
        return importlib.import_module(f"{__package__}.{flags.route}")


def _build(flags: CompilerFlags, steps: StagePrograms, what: str, log_root: Path | None, folder: Path) -> Path:
    module = _import(flags)
    steps.check()
    graphs, logs = steps.graphs(), log_root and _new_log_folder(log_root)
    advice = f"The compiler's logs are in {logs}" if logs else "compiler_workdir keeps the compiler's logs"
    # The SDK may record where it worked in what it compiles, so it is never told a folder of the user's.
    with tempfile.TemporaryDirectory(prefix="optimum-ext-") as scratch:
        (workdir := Path(scratch, "work")).mkdir()
        try:
            with _explained(CompilationError, f"Compiling {what} failed", advice), core_variables_preserved():
                built = module.build(steps, graphs, flags, workdir, Path(scratch))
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


@contextmanager
def _explained(kind: type[OptimumExtError], opening: str, advice: str) -> Iterator[None]:
    """Raise the SDK's errors as `kind`, quoting the root cause, since the SDK wraps it in others that say less."""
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
