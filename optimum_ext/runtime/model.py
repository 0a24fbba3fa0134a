"""NeuronModelForCausalLM."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast
from typing_extensions import Self

from ..artifact.manifest import Validation
from ..backends.memory import give_back_freed
from ..configs.bound import Bound
from ..configs.functions import Function
from ..configs.loading import split_keywords
from ..configs.neuron_config import NeuronConfig
from ..configs.validated import require
from ..engine.core import closed
from ..engine.engine import Engine
from ..errors import DeviceError, InputError, UnsupportedSettingError
from ..export.carried import graphs_to_carry
from ..export.compilation import compile_plan
from ..export.kv_budget import expected_pages, fit_length
from ..export.plan import Plan, make_plan
from ..export.ranks import warn_if_alone
from ..export.runnable import check_runnable
from ..export.sizing import check_neuron_fit
from ..export.tensors import CheckedTensors
from ..export.writing import Contents, Output, write_artifact
from ..validation.comparison import Report
from ..validation.finding import reference_for_export
from ..validation.origin import Whereabouts
from .companions import Companions
from .drafting import Draft, Drafting, plan_draft
from .exporting import check_export
from .forward import Slots, score
from .generation import Hooks, generate, new_seed
from .generation_options import engine_defaults, merge_options
from .inputs import PaddedBatch
from .loaded import Loaded
from .prefixes import PrefixFiles
from .ranks.joining import excusing
from .ranks.spread import Loading
from .verification import Verifier
from .weights import check_fit

ModelName = str | os.PathLike[str]


class NeuronModelForCausalLM:
    """A causal language model on compiled graphs. Get one from `from_pretrained` or `export`."""

    input_modalities = output_modalities = ("text",)  # transformers' pipeline reads these

    def __init__(
        self,
        plan: Plan,
        draft_model: "ModelName | NeuronModelForCausalLM | None" = None,
        *,
        must_run: bool = True,
        defer_compile: bool = False,
        checks_programs: bool = True,
    ) -> None:
        with excusing():
            check_runnable(plan, must_run=must_run, defer_compile=defer_compile)
            check_neuron_fit(plan)
            loading = Loading(plan, defer_compile)
            check_fit(loading.plan)
        with loading:
            self._load(plan, loading, draft_model, defer_compile, checks_programs)

    def _load(self, plan: Plan, loading: Loading, draft_model: Any, defer_compile: bool, checks_programs: bool) -> None:
        self._plan, config = plan, plan.config
        self._companions = companions = Companions(plan.source, config.torch_dtype)
        self._drafting = drafting = Drafting(plan, companions)
        if draft_model is not None:
            length = drafting.length_for("draft_model")
            if isinstance(draft_model, NeuronModelForCausalLM):
                drafting.adopt(_lent(draft_model, "draft_model"), length)
            else:
                named = NeuronModelForCausalLM(plan_draft(draft_model, plan))
                drafting.adopt(Draft(named._open(), named._companions), length)
        tensors = CheckedTensors(loading.plan, only_own=True)
        backend = compile_plan(plan, defer_compile)
        loaded = loading.place(backend, tensors).fit_to_memory(drafting.room)
        if not config._is_neuron:
            self._plan = loaded.plan  # whose sequence_length may be shorter
        if checks_programs:
            Verifier(loaded).check_programs()
        self._loaded: Loaded | None = loaded
        self._is_validated, self._kept_logits = False, plan.kept_reference()
        self._validation: Validation | None = None
        self._backend_name, self._device = backend.name, backend.device
        self._core = loaded.new_core()
        if config._is_neuron and not loaded.is_on_neuron:
            self._core.close(partial(_only_for_saving, str(config.target)))
        self._slots = Slots(self._core, config.output_logits)
        self._prefix_files = PrefixFiles(plan, loaded.weights.digest)
        self.engine = Engine(
            self._core,
            lambda: companions.tokenizer,
            lambda: engine_defaults(companions.generation_config),
            new_seed,
            self._prefix_files,
            drafting.own,
        )

    @classmethod
    def from_pretrained(
        cls,
        model_id: ModelName,
        *,
        neuron_config: NeuronConfig | None = None,
        export: bool | None = None,
        config: Any = None,
        disable_validation: bool = False,
        draft_model: "ModelName | NeuronModelForCausalLM | None" = None,
        defer_compile: bool = False,
        **settings: Any,
    ) -> Self:
        """Load an artifact, or a checkpoint, which is compiled on the way. `export=True` validates it too.

        `settings` are fields of NeuronConfig and options of loading. They override `neuron_config`, which overrides an
        artifact's own; whatever is left unset is chosen to suit the checkpoint and the machine.
        """
        if export or defer_compile:
            settings |= {"disable_validation": disable_validation, "defer_compile": defer_compile}
            return cls.export(model_id, neuron_config, config=config, draft_model=draft_model, **settings)
        plan = _plan(model_id, neuron_config, config, settings)
        return cls(plan, draft_model, checks_programs=not disable_validation)

    @classmethod
    def export(
        cls,
        model_id: ModelName,
        neuron_config: NeuronConfig | None = None,
        *,
        config: Any = None,
        disable_validation: bool = False,
        draft_model: "ModelName | NeuronModelForCausalLM | None" = None,
        defer_compile: bool = False,
        atol: float | None = None,
        **settings: Any,
    ) -> Self:
        """Compile a checkpoint, load it and check its logits. `save_pretrained` then writes the artifact.

        For a Neuron target this needs no device, and with `defer_compile` no SDK. The model can then only be saved.
        """
        atol, plan = Bound.of(atol, disable_validation), _plan(model_id, neuron_config, config, settings)
        model = cls(plan, draft_model, must_run=False, defer_compile=defer_compile, checks_programs=False)
        try:
            if not disable_validation:
                model._validate(atol)
        except BaseException:
            model.close()
            raise
        return model

    @classmethod
    def get_neuron_config(cls, model_name_or_path: ModelName, *, config: Any = None, **settings: Any) -> NeuronConfig:
        """The config that `from_pretrained` would use with these settings."""
        plan = _plan(model_name_or_path, None, config, settings)
        return fit_length(plan, expected_pages(plan)).config

    @property
    def neuron_config(self) -> NeuronConfig:
        return self._plan.config

    @property
    def config(self) -> Any:
        """The checkpoint's transformers config."""
        return self._companions.config

    @property
    def generation_config(self) -> GenerationConfig:
        return self._companions.generation_config

    @generation_config.setter
    def generation_config(self, config: GenerationConfig) -> None:
        self._companions.generation_config = config

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, or None if it has none."""
        return self._companions.tokenizer

    @property
    def backend(self) -> str:
        """What runs the graphs: "cpu", "cuda", "eager" or "neuron"."""
        return self._backend_name

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        return self.neuron_config.torch_dtype

    def can_generate(self) -> bool:
        return True

    def eval(self) -> Self:
        """For code written for transformers: there is no other mode."""
        return self

    def to(self, device: str | torch.device) -> Self:
        """For code written for transformers: a model stays where it was loaded."""
        wanted = torch.device(device) if isinstance(device, str | torch.device) else None
        if wanted is None or wanted.type != self.device.type or wanted.index not in (None, self.device.index or 0):
            raise UnsupportedSettingError(
                f"This model is on the {self.device.type} and can't be moved to {device}. "
                "Load it again with another target or torch_dtype."
            )
        return self

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        streamer: Any = None,
        tokenizer: Any = None,
        assistant_model: "NeuronModelForCausalLM | None" = None,
        **options: Any,
    ) -> Any:
        """As transformers' `generate`: the input, padding and all, with the new tokens after it.

        Any number of rows runs, padded on either side, each as if it were alone.
        """
        try:
            if inputs is not None and input_ids is not None:
                raise InputError("The prompt is given twice, as inputs and as input_ids. Give it once.")
            merged = merge_options(self.generation_config, generation_config, options, self._core.limits.max_topk)
            padding = None if merged.pad_token_id in merged.eos_token_id else merged.pad_token_id
            batch = PaddedBatch.read(input_ids if inputs is None else inputs, attention_mask, padding)
            if tokenizer is None and merged.stop_strings:
                tokenizer = self.tokenizer
            hooks = Hooks(
                LogitsProcessorList(logits_processor or ()), StoppingCriteriaList(stopping_criteria or ()), streamer
            )
            assistant = None if assistant_model is None else _lent(assistant_model, "assistant_model")
            drafter, config = self._drafting.choose(merged, assistant), self.neuron_config
            has_logits = config.output_logits or not config.on_device_sampling
            return generate(self._core, batch, merged, hooks, tokenizer, drafter, has_logits)
        finally:
            if streamer is not None:
                streamer.end()  # also on an error, or a thread that reads the stream would wait for ever

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        seq_ids: Tensor | None = None,
        sampling_params: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """Logits for every token, [batch, length, vocabulary] in float32, with zeros at padding. Keeps no state.

        With `seq_ids` it is one step of the sequences in those slots, as in optimum-neuron. That gives the last logits,
        [batch, 1, vocabulary], or with on-device sampling the tokens, [batch], or with `output_logits` too the pair.
        """
        others.pop("token_type_ids", None)  # some tokenizers add them, and no architecture here reads them
        idle = {"return_dict": True, "use_cache": False, "output_attentions": False, "output_hidden_states": False}
        for name, value in others.items():
            if value is not None and value is not idle.get(name):
                raise UnsupportedSettingError(f"forward doesn't support {name}. It takes input_ids and attention_mask.")
        batch = PaddedBatch.read(input_ids, attention_mask)
        if seq_ids is not None:
            return self._slots.step(batch, position_ids, seq_ids, sampling_params)
        if sampling_params is not None:
            raise InputError("sampling_params are for a stateful step, which needs seq_ids and position_ids too.")
        if position_ids is not None:
            batch.check_positions(position_ids)
        logits: Any = score(self._core, batch)
        return CausalLMOutputWithPast(logits=logits)

    __call__ = forward

    def reset(self) -> None:
        """Empty the slots of the stateful `forward`, and give their pages back."""
        self._slots.reset()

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
        _ = self._core.executor  # raises unless the model can run
        given = Whereabouts(checkpoint, weight_file, base_model)
        return Verifier(self._open(), Bound.of(atol)).verify(self._companions.working_tokenizer(), given, max_length)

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
        loaded, plan, keys = self._open(), self._plan, self._plan.source.options
        if key_file is not None or encrypt is not None:
            keys = split_keywords({"key_file": key_file, "encrypt": encrypt})[0]
        output = Output.checked(plan, save_directory, overwrite, no_weights, keys)
        if not disable_validation:
            self._validate()
        files, (graphs, _) = self._companions.small_files(), graphs_to_carry(plan, loaded.backend)
        write_artifact(plan, Contents(loaded.weights.read, files, graphs, self._kept_logits, self._validation), output)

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
        token = self._plan.source.options.token if token is None else token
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

    def _validate(self, atol: float | None = None) -> None:
        if not self._is_validated:
            reference, kept = reference_for_export(self._plan, self._companions.working_tokenizer())
            if reference:
                self._validation = check_export(self._open(), reference, atol)[1]
            self._is_validated, self._kept_logits = True, kept

    def _open(self) -> Loaded:
        if self._loaded is None:
            raise closed()
        return self._loaded

    def close(self) -> None:
        """Give the weights' and the KV's memory back, and end the other ranks."""
        if self._loaded is None:
            return
        self._loaded.close()  # first, so that a step in another thread ends
        self._core.close()
        self._drafting.close()
        self._loaded = None
        self._companions.release()
        give_back_freed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._plan.source.label!r} on the {self.backend} back end>"


def _lent(model: Any, option: str) -> Draft:
    """One that the caller has loaded."""
    if not isinstance(model, NeuronModelForCausalLM):
        raise InputError(
            f"{option} must be a NeuronModelForCausalLM, not a {type(model).__name__}. Load it with "
            "NeuronModelForCausalLM.from_pretrained."
        )
    if model.neuron_config._is_neuron:
        raise UnsupportedSettingError(
            f"{option} is loaded on Neuron, where its one KV pool is its own engine's. Give its name as draft_model "
            "when loading this model, or load it with target='cpu'."
        )
    return Draft(model._open(), model._companions)


def _only_for_saving(target: str) -> DeviceError:
    return DeviceError(
        f"This model was exported for {target}, but isn't on such a device, so it can only be saved. Call "
        "save_pretrained and load that folder, which runs on whatever the machine has."
    )


def _plan(model: ModelName, base: NeuronConfig | None, config: Any, settings: dict[str, Any]) -> Plan:
    with excusing():
        plan = make_plan(model, settings, base)
        warn_if_alone(plan.config)
    if config is not None:  # optimum-neuron's callers pass the checkpoint's own
        Companions(plan.source, plan.config.torch_dtype).check_is_own(config)
    return plan
