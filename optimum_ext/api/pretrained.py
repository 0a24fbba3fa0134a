"""`NeuronPreTrainedModel`: what every task's class has, which is loading, verifying and saving."""

import copy
import os
import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from transformers import GenerationConfig
from typing_extensions import Self

from ..backends.backend import Backend
from ..backends.memory import release_freed_memory
from ..configs.loading import Bound, Function, split_keywords
from ..configs.neuron_config import NeuronConfig
from ..configs.validated import require
from ..distributed.launch import reporting_to_rank_0
from ..distributed.model import ModelLoader
from ..engine.core import EngineCore, closed
from ..errors import DeviceError, UnsupportedSettingError
from ..export.calibration import learn_quantization, read_calibration_text
from ..export.pipeline import Check, check_logits, check_plan, export_artifact
from ..export.writing import Output
from ..plan.compilation import compile_draft_head, compile_plan
from ..plan.memory import expected_pages, fit_length
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from ..runner.assets import ModelAssets
from ..runner.forking import guard_against_forks
from ..runner.loading import LoadedModel
from ..validation.comparison import Report
from ..validation.sources import CheckpointLocation
from ..validation.verifier import check_programs, verify
from .loading_keywords import plan_from_keywords, pop_generation_values
from .model_mixin import TransformersModelMixin

ModelName = str | os.PathLike[str]


class NeuronPreTrainedModel(TransformersModelMixin):
    """A model on compiled graphs. Get one from a task's class, with `from_pretrained` or `export`."""

    CHECKPOINT_DIR = "checkpoint"  # where optimum-neuron's exports keep their checkpoint
    tasks: ClassVar[tuple[str, ...]]  # that the class can load. A checkpoint is loaded for the first

    backend: str
    """What runs the graphs: "cpu", "cuda", "eager" or "neuron"."""

    def __init__(
        self,
        plan: Plan,
        draft_model: "ModelName | NeuronPreTrainedModel | None" = None,
        *,
        must_run: bool = True,
        defer_compile: bool = False,
        checks_programs: bool = True,
        load_weights: bool = True,
        atol: float | None = None,
        is_serving: bool = False,
        assets: ModelAssets | None = None,
    ) -> None:
        if draft_model is None and plan.source.draft_head is None:
            draft_model = plan.source.options.draft_model
        self.plan, self.assets = plan, assets or ModelAssets(plan.source, plan.config.torch_dtype)
        self._defer_compile, self._atol = defer_compile, atol
        self._must_run, self._is_serving = must_run, is_serving
        self._loaded: LoadedModel | None = None
        self._core: EngineCore | None = None  # it outlives `close`, and then refuses to run
        self._check: Check | None = None  # once the loaded model's logits have been checked for an export
        self._load_lock = threading.Lock()
        self._deferred_load = None if load_weights else partial(self._load, draft_model, checks_programs)

        check_plan(plan, must_run=must_run, defer_compile=defer_compile)
        read_calibration_text(plan, self.assets)
        backend = self._load(draft_model, checks_programs) if load_weights else self._compile_only(draft_model)
        self.backend, self.device = backend.name, backend.device

    def _load(self, draft_model: Any, checks_programs: bool) -> Backend:
        """Start the ranks, load the draft model, compile, place the weights and start the engine."""
        plan = self.plan
        with reporting_to_rank_0():
            loader = ModelLoader(plan, self._defer_compile)
            plan.backend_class.check_weights_fit(loader.plan)
        with loader:
            room = None if draft_model is None else self._adopt_draft(draft_model, loads=True)
            tensors = CheckedTensors(loader.plan, only_this_stage=True)
            head = compile_draft_head(plan, self._defer_compile) if draft_model is None else None
            backend = compile_plan(plan, self._defer_compile)
            learn_quantization(plan)
            loaded = loader.place(backend, tensors)
            if head:
                loaded = loaded.with_draft_head(*head)
            loaded = loaded.fit_to_memory(room)
            if checks_programs:
                check_programs(loaded)
            self._start(loaded)
        if not backend.fixed_shapes:
            self.plan = loaded.plan  # whose sequence_length may be shorter
        return backend

    def _start(self, loaded: LoadedModel) -> None:
        core = loaded.new_core()
        if not loaded.backend.can_run:
            core.close(partial(_only_for_saving, str(self.plan.config.target)))
        elif self._must_run:
            loaded.backend.warm_up(core.executor, loaded.plan.config, core.limits, self._is_serving)
        guard_against_forks(core, loaded)
        self._on_loaded(core, loaded)
        self._core, self._loaded = core, loaded

    def _on_loaded(self, core: EngineCore, loaded: LoadedModel) -> None:
        """Set up what a task's class runs on the engine's core."""

    def _adopt_draft(self, draft_model: Any, loads: bool) -> int | None:
        """Check a draft model, and load it if `loads`. Returns the pages that it leaves room for, if it limits them."""
        raise UnsupportedSettingError(f"draft_model is for generating, but the task is {self.plan.config.task}.")

    def _compile_only(self, draft_model: Any) -> Backend:
        """Compile, and refuse now what loading would refuse later, such as a checkpoint that lacks a weight."""
        CheckedTensors(self.plan)
        if draft_model is not None:
            self._adopt_draft(draft_model, loads=False)
        compile_draft_head(self.plan, self._defer_compile)
        backend = compile_plan(self.plan, self._defer_compile)
        self.plan = fit_length(self.plan, expected_pages(self.plan))
        return backend

    @classmethod
    def from_pretrained(
        cls,
        model_id: ModelName,
        *,
        neuron_config: NeuronConfig | None = None,
        export: bool | None = None,
        config: Any = None,
        disable_validation: bool = False,
        draft_model: "ModelName | NeuronPreTrainedModel | None" = None,
        defer_compile: bool = False,
        **settings: Any,
    ) -> Self:
        """Load an artifact, or a checkpoint, which is compiled on the way. `export=True` validates it too.

        `settings` are fields of NeuronConfig, options of loading, and the keywords of transformers' `from_pretrained`.
        They override `neuron_config`, which overrides an artifact's config; whatever is left unset is chosen to suit
        the checkpoint and the machine.
        """
        if export or defer_compile:
            settings |= {"disable_validation": disable_validation, "defer_compile": defer_compile}
            return cls.export(model_id, neuron_config, config=config, draft_model=draft_model, **settings)
        generation = pop_generation_values(settings)
        draft_model = _unless_named(draft_model, settings)
        plan = plan_from_keywords(model_id, neuron_config, config, settings, cls.tasks)
        model = cls(plan, draft_model, checks_programs=not disable_validation)
        model._update_generation_config(*generation)
        return model

    @classmethod
    def export(
        cls,
        model_id: ModelName,
        neuron_config: NeuronConfig | None = None,
        *,
        config: Any = None,
        disable_validation: bool = False,
        draft_model: "ModelName | NeuronPreTrainedModel | None" = None,
        defer_compile: bool = False,
        atol: float | None = None,
        load_weights: bool = True,
        **settings: Any,
    ) -> Self:
        """Compile a checkpoint, load it and check its logits. `save_pretrained` then writes the artifact.

        For a Neuron target this needs no device, and with `defer_compile` no SDK. The model can then only be saved.

        With `load_weights=False` it only compiles, as in optimum-neuron. `save_pretrained` then checks the logits and
        copies the weights from the checkpoint, and the model loads them only if it is asked to run.
        """
        generation = pop_generation_values(settings)
        atol, draft_model = Bound.of(atol, disable_validation), _unless_named(draft_model, settings)
        plan = plan_from_keywords(model_id, neuron_config, config, settings, cls.tasks)
        options: dict[str, Any] = {"defer_compile": defer_compile, "load_weights": load_weights, "atol": atol}
        model = cls(plan, draft_model, must_run=False, checks_programs=False, **options)
        model._update_generation_config(*generation)
        try:
            if load_weights and not disable_validation:
                model._check = check_logits(model.plan, model.assets, model.loaded_model, atol)
        except BaseException:
            model.close()
            raise
        return model

    @classmethod
    def get_neuron_config(cls, model_name_or_path: ModelName, *, config: Any = None, **settings: Any) -> NeuronConfig:
        """The config that `from_pretrained` would use with these settings."""
        pop_generation_values(settings)
        plan = plan_from_keywords(model_name_or_path, None, config, settings, cls.tasks, only_config=True)
        return fit_length(plan, expected_pages(plan)).config.neuron_config

    @property
    def neuron_config(self) -> NeuronConfig:
        return self.plan.config.neuron_config

    @property
    def config(self) -> Any:
        """The checkpoint's transformers config."""
        return self.assets.config

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, or None if it has none."""
        return self.assets.tokenizer

    def verify(
        self,
        checkpoint: ModelName | None = None,
        *,
        max_length: int = 8200,
        weight_file: ModelName | None = None,
        base_model: ModelName | None = None,
        atol: float | None = None,
    ) -> Report:
        """Compare the graphs' logits, around every bucket's edge, with the checkpoint's in transformers.

        Raises ValidationError, which names the first layer that differs and holds the report, if they don't match.
        """
        self._running_core()
        given = CheckpointLocation(checkpoint, weight_file, base_model)
        return verify(self.loaded_model(), self.assets.working_tokenizer(), given, max_length, Bound.of(atol))

    def save_pretrained(
        self,
        save_directory: ModelName,
        *,
        overwrite: bool = False,
        disable_validation: bool = False,
        no_weights: bool = False,
        key_file: ModelName | None = None,
        encrypt: Function | None = None,
    ) -> None:
        """Write an artifact, after the check that `export` runs if that hasn't run yet.

        A folder that holds anything is replaced only with `overwrite`, and only if it is an artifact. `key_file` or
        `encrypt` take the place of those that the model was loaded with.
        """
        loaded = None if self._deferred_load else self.loaded_model()
        keys = self.plan.source.options
        if key_file is not None or encrypt is not None:
            keys = split_keywords({"key_file": key_file, "encrypt": encrypt})[0]
        output = Output.checked(self.plan, save_directory, overwrite, no_weights, keys)
        done = export_artifact(
            self.plan,
            lambda: output,
            not disable_validation,
            self._defer_compile,
            self._atol,
            assets=self.assets,
            loaded=loaded,
            check=self._check,
        )
        if loaded and not disable_validation:
            self._check = done.check

    def push_to_hub(
        self,
        save_directory: ModelName | None = None,
        repository_id: str | None = None,
        private: bool | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        endpoint: str | None = None,
        *,
        repo_id: str | None = None,
        subfolder: str | None = None,
        commit_message: str | None = None,
        no_weights: bool = False,
        key_file: ModelName | None = None,
        encrypt: Function | None = None,
        disable_validation: bool = False,
    ) -> Any:
        """Publish in one commit, with a model card. Returns the Hub client's CommitInfo.

        `push_to_hub(repo_id)` saves the model on the way, with the last four options, which are `save_pretrained`'s.
        `push_to_hub(save_directory, repository_id)` publishes the artifact that was saved there.
        """
        from ..artifact.publishing import Repository

        if repository_id is None and repo_id is None:
            save_directory, repo_id = None, os.fspath(save_directory or "")
        require(repository_id is None or repo_id is None, "repository_id and repo_id are one thing. Give one.")
        token = self.plan.source.options.token if token is None else token
        repository = Repository(repository_id or repo_id or "", private, revision, subfolder, token, endpoint)
        saving: dict[str, Any] = {"no_weights": no_weights, "key_file": key_file, "encrypt": encrypt}
        saving["disable_validation"] = disable_validation
        if save_directory is not None:
            for name, value in saving.items():
                require(not value, f"{name} is for saving, but {save_directory} is pushed as it is. Leave one out.")
            return repository.push(Path(save_directory).expanduser(), commit_message)
        repository.prepare()
        with tempfile.TemporaryDirectory(prefix="optimum-ext-") as scratch:
            self.save_pretrained(Path(scratch, "artifact"), **saving)
            return repository.push(Path(scratch, "artifact"), commit_message)

    def _update_generation_config(self, config: GenerationConfig | None, values: dict[str, Any]) -> None:
        if config is not None:
            self.assets.generation_config = copy.deepcopy(config)
        vars(self.assets.generation_config).update(values)

    def _running_core(self) -> EngineCore:
        """The engine's core, or an error if the model is closed or can't run in this process."""
        _ = self.core.executor
        return self.core

    @property
    def core(self) -> EngineCore:
        """The engine's core. A model exported with load_weights=False loads its weights at this point."""
        if self._deferred_load:
            with self._load_lock:
                if self._deferred_load:
                    self._deferred_load()
                    self._deferred_load = None
        if self._core is None:  # it was closed before its weights were loaded
            raise closed()
        return self._core

    def loaded_model(self) -> LoadedModel:
        _ = self.core  # which loads any deferred weights
        if self._loaded is None:
            raise closed()
        return self._loaded

    def close(self) -> None:
        """Give the weights' and the KV's memory back, and end the other ranks."""
        self._deferred_load = None
        if self._loaded is None:
            return
        self._loaded.close()  # first, so that a step in another thread ends
        self.core.close()
        self._loaded = None
        self.assets.release()
        release_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.plan.source.label!r} on the {self.backend} back end>"


def _unless_named(draft_model: Any, settings: dict[str, Any]) -> Any:
    """A name becomes an option of loading, since it may be a draft head's, which is part of the plan."""
    if not isinstance(draft_model, str | os.PathLike):
        return draft_model
    settings["draft_model"] = draft_model
    return None


def _only_for_saving(target: str) -> DeviceError:
    return DeviceError(
        f"This model was exported for {target}, but isn't on such a device, so it can only be saved. Call "
        "save_pretrained and load that folder, which runs on whatever the machine has."
    )
