"""What a model is read from: a checkpoint, an adapter, an export of optimum-neuron's, or an artifact."""

import copy
import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from .._files import check_not_lfs_pointer, dump_json, parse_json
from ..checkpoint.adapter import Adapter
from ..checkpoint.draft_head import MTP, DraftConfig, WithDraftHead, parse_draft_config, read_eagle
from ..checkpoint.files import (
    WeightFiles,
    find_tokenizer,
    find_variant,
    find_weights,
    read_optimum_neuron_export,
    variant_names,
)
from ..checkpoint.location import Location
from ..checkpoint.names import (
    ADAPTER_CONFIG_NAME,
    DRAFT_CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    MODEL_CONFIG_NAME,
    SENTENCE_MODULES_NAME,
    VOCABULARY_FILES,
    WEIGHT_FILES,
    check_file_format,
    check_not_mlx,
    is_tokenizer_file,
)
from ..checkpoint.published import PublishedTensors, QuantizationConfig, read_quantization_config
from ..checkpoint.sentence_modules import folders_with_weights
from ..checkpoint.tensors import SourceTensors, TensorFiles
from ..configs.files import CONFIG_NAME
from ..configs.loading import LoadOptions
from ..configs.overrides import ROPE_KEYS, TOKEN_KEYS, apply_overrides, with_text_config
from ..configs.validated import require
from ..errors import ArtifactError, CheckpointError, IncompatibleConfigError
from .folder import FIRST_FILES, ModelFolder, holds_artifact
from .learned import LearnedWeights
from .manifest import KV_SCALES_NAME, MANIFEST_NAME, REFERENCE_NAME, CipherName, Provenance
from .respelling import respelling
from .stores import Stores


def names_artifact(name: str | os.PathLike[str], options: LoadOptions) -> bool:
    return holds_artifact(Location(name, options, FIRST_FILES).folder)


class Source:
    """A model's files. Opening it reads the configs, the tokenizer and any adapter; `open_tensors` gets the weights."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        options: LoadOptions,
        base_revision: str | None = None,
        checkpoint: tuple[str | None, str | None] = (None, None),
        variant: str | None = None,
    ) -> None:
        """An export of optimum-neuron's is read as its checkpoint, whose id and revision `checkpoint` may replace.

        `variant` is transformers' way to name a weight_file. For an adapter, that is one of its base's.
        """
        if options.weight_file is not None:
            check_file_format(options.weight_file)
        named = Location(name, options, FIRST_FILES)
        export = read_optimum_neuron_export(named, options, *checkpoint)
        self.location, self.options = (export.checkpoint, export.options) if export else (named, options)
        require(None in (variant, options.weight_file), "variant and weight_file both name the weights. Give only one.")
        self.label, folder = named.label, self.location.folder
        self._folder = ModelFolder(self.location, self.label)
        self.manifest, self.error = self._folder.manifest, self._folder.error
        self._base: Source | None = None  # if this is an adapter
        self.learned: LearnedWeights | None = None  # if it is quantized with a calibration_file
        self._eagle: TensorFiles | None = None  # if draft_model names such a head
        self.draft_files: TensorFiles | None = None  # the same, in the head's own source
        with self._folder.reading():
            self.small_files = self._folder.read_small_files(folder)
            if not self.manifest and (folder / ADAPTER_CONFIG_NAME).exists() and not self._names_whole_weights():
                self._open_adapter(base_revision, variant)
            else:
                if variant is not None:
                    self.options = self.options.with_changes(weight_file=find_variant(self.location, variant))
                self._folder.fetch(MODEL_CONFIG_NAME)
            self.saved_config = self._folder.read_saved_config() if self.manifest else export and export.config
            if export:  # its user may have changed the tokenizer or the generation config
                exported = self._folder.read_small_files(named.folder)
                self._overlay({name: data for name, data in exported.items() if name != MODEL_CONFIG_NAME})
            self.edited = self._folder.check_edits(self.small_files)
            has_logits = self.manifest is not None and REFERENCE_NAME in self.manifest.files
            self._reference_logits = self._folder.fetch_verified(REFERENCE_NAME).read_bytes() if has_logits else None
            self._respelling = self._respell()
            self._apply_options()
        self._open_draft_head()

    @property
    def holds_weights(self) -> bool:
        """Whether this is an artifact that stores its weights, and doesn't take them from a checkpoint."""
        return self.manifest is not None and self.manifest.checkpoint is None

    @property
    def is_local(self) -> bool:
        """Whether nothing of it comes from the Hub, not even an adapter's base."""
        return self.location.commit is None and (self._base is None or self._base.is_local)

    @property
    def encryption(self) -> CipherName | None:
        return self.manifest.encryption.scheme if self.manifest and self.manifest.encryption else None

    @property
    def calibration_tokens(self) -> int:
        """How many tokens of text its 4-bit matrices were quantized with, here or in an export."""
        return self.learned.tokens if self.learned else self.manifest.calibration_tokens if self.manifest else 0

    @cached_property
    def stores(self) -> Stores:
        return Stores(self.options, (self.location, self.manifest) if self.manifest else None)

    @property
    def provenance(self) -> Provenance:
        options, overrides = self.options, [self.options.config_overrides] if self.options.config_overrides else []
        if self.manifest:
            earlier = self.manifest.provenance
            respelt = [self._respelling] if self._respelling else []  # so that verify reads the checkpoint alike
            return earlier.model_copy(update={"config_overrides": earlier.config_overrides + respelt + overrides})
        path = Path(options.weight_file or "").expanduser()
        return Provenance(
            subfolder=options.subfolder,
            weight_file=str(path.absolute()) if path.is_file() else options.weight_file,
            base_model=self._base.location.id if self._base else None,
            base_revision=self._base.location.commit if self._base else None,
            config_overrides=overrides,
        )

    @property
    def draft_head(self) -> DraftConfig | None:
        """The head that draft_model names, or else the one that an artifact holds."""
        has_one = DRAFT_CONFIG_NAME in self.small_files
        return parse_draft_config(self.json(DRAFT_CONFIG_NAME), self.label) if has_one else None

    def for_draft_head(self) -> "Source":
        """This source, with the head's tensors among its own."""
        joined = copy.copy(self)
        joined.draft_files, joined.learned = self._eagle, None
        return joined

    def adapter_base(self) -> "Source | None":
        """The checkpoint that an adapter is merged into, or was when this artifact was exported."""
        if self._base:
            return self._base
        name, revision = self.provenance.base_model, self.provenance.base_revision
        return Source(name, self.options.elsewhere(revision)) if name else None

    def change_config(self, overrides: dict[str, Any]) -> None:
        """Change the config.json that is held in memory, without recording the change in `options`."""
        if overrides:
            self.small_files[MODEL_CONFIG_NAME] = dump_json(apply_overrides(self.json(MODEL_CONFIG_NAME), overrides))
        tokens = {key: overrides[key] for key in TOKEN_KEYS if key in overrides}
        if tokens and GENERATION_CONFIG_NAME in self.small_files:  # which would overrule them
            self.small_files[GENERATION_CONFIG_NAME] = dump_json(self.json(GENERATION_CONFIG_NAME) | tokens)

    def override_config(self, overrides: dict[str, Any]) -> None:
        """Change config.json as if `config_overrides` had asked, so that workers and an artifact's record follow."""
        merged = (self.options.config_overrides or {}) | overrides
        self.options = self.options.with_changes(config_overrides=merged)
        self.change_config(overrides)

    def json(self, name: str) -> dict[str, Any]:
        return parse_json(self.small_files[name], f"{name} of {self.label}", self.error)

    def check_json(self) -> None:
        """Parse the tokenizer's files too, which opening leaves out for speed."""
        for name, data in self.small_files.items():
            check_not_lfs_pointer(data, f"{name} of {self.label}", self.error)
            if name.endswith(".json") and name != SENTENCE_MODULES_NAME:
                self.json(name)

    def may_hold(self, name: str) -> bool:
        """Whether a checkpoint may have a tensor whose name ends in this. Of shards, only the index is fetched."""
        return self._base.may_hold(name) if self._base else self._weight_files().may_hold(name)

    def open_tensors(self, modules: Collection[str] | None = None) -> SourceTensors:
        """Fetch and open the weights. Of an artifact, only these modules' files are fetched and verified."""
        tensors = self._open_model_tensors(modules)
        return WithDraftHead(tensors, self.draft_files) if self.draft_files else tensors

    def _open_model_tensors(self, modules: Collection[str] | None) -> SourceTensors:
        if self._base:
            return self._adapter.merge(self._base.open_tensors(), self._base.json(MODEL_CONFIG_NAME))
        if self.holds_weights:
            return self._folder.open_weights(modules, self.options)
        if self.manifest:
            return self._pinned.open_tensors()
        label = f"{self.label} with {self.options.weight_file}" if self.options.weight_file else self.label
        files = TensorFiles(self._weight_files().fetch_all(), label, self.error, self._sentence_weights())
        if quantization := self.declaration():
            return PublishedTensors(files, quantization)
        if packed := next((name for name in files.headers if name.endswith(".qweight")), None):
            raise self.error(
                f"{packed} of {label} is packed by GPTQ or AWQ, but config.json has no quantization_config. Copy "
                "it there from quantize_config.json or quant_config.json, with its quant_method."
            )
        return files

    def check_files(self) -> list[str]:
        """Fetch all of an artifact's files, and hold them to their digests. Returns their names."""
        assert self.manifest is not None
        texts = {MANIFEST_NAME, CONFIG_NAME, *self.small_files}
        others = [name for name in self.manifest.files if name not in texts]
        return sorted({*texts, *self._folder.fetch_all_verified(others)})

    def declaration(self) -> QuantizationConfig | None:
        """The format that the checkpoint was published quantized in, if it was."""
        check_not_mlx(self.label, self.json(MODEL_CONFIG_NAME))
        return read_quantization_config(with_text_config(self.json(MODEL_CONFIG_NAME)), self.label)

    def bundled_kv_scales(self) -> str:
        """The folder of the KV scales that an artifact was exported with."""
        if self.manifest is None or KV_SCALES_NAME not in self.manifest.files:
            raise ArtifactError(f"{CONFIG_NAME} of {self.label} has a kv_scale_dir, but it was made without KV scales.")
        return str(self._folder.fetch_verified(KV_SCALES_NAME).parent)

    def reference_logits(self) -> bytes | None:
        """The reference logits of an artifact that has some, unless overrides have made it another model."""
        return None if self.options.config_overrides else self._reference_logits

    @cached_property
    def _pinned(self) -> "Source":
        """The checkpoint that an artifact without weights takes them from."""
        assert self.manifest is not None
        assert self.manifest.checkpoint is not None
        pin, provenance = self.manifest.checkpoint, self.manifest.provenance
        options = self.options.elsewhere(
            pin.commit, **provenance.model_dump(exclude={"config_overrides", "base_revision"})
        )
        try:
            source = Source(pin.id, options, provenance.base_revision)
            if source.location.commit != pin.commit or source.manifest:
                raise CheckpointError(f"{source.location.folder} has that name, but isn't that checkpoint.")
        except CheckpointError as cause:
            raise CheckpointError(f"{self.label} takes its weights from {pin.id} at {pin.commit}: {cause}") from cause
        return source

    def _respell(self) -> dict[str, Any]:
        """Migrate an old config.json whose arithmetic was validated or overridden. Returns the keys that change."""
        if self.manifest is None:
            return {}
        was_asked = any(overrides.keys() & set(ROPE_KEYS) for overrides in self.manifest.provenance.config_overrides)
        if not (self.manifest.validation or self._reference_logits or was_asked):
            return {}
        values = self.json(MODEL_CONFIG_NAME)
        if changes := respelling(values, self.manifest.written_by):
            self.small_files[MODEL_CONFIG_NAME] = dump_json(values | changes)
        return changes

    def _weight_files(self) -> WeightFiles:
        declared = self.json(MODEL_CONFIG_NAME).get("transformers_weights")
        return find_weights(self.location, self.options.weight_file, declared)

    def _sentence_weights(self) -> dict[str, Path]:
        """The files of a sentence-transformers checkpoint's own layers, by the prefix that their tensors get."""
        found = {
            f"{folder}.": self.location.fetch_first([f"{folder}/{name}" for name in WEIGHT_FILES[::2]])
            for folder in folders_with_weights(self.small_files)
        }
        return {prefix: path for prefix, path in found.items() if path}

    def _names_whole_weights(self) -> bool:
        """Whether weight_file names whole weights beside the adapter, which are then read without it.

        A name that is neither a local file nor in the adapter's folder is one of the base's files.
        """
        if (name := self.options.weight_file) is None:
            return False
        if (path := Path(name).expanduser()).is_file() and not path.parent.samefile(self.location.folder):
            raise IncompatibleConfigError(
                f"weight_file={name!r} would leave out the adapter in {self.label}. Put that file in a folder with "
                "its config.json, and name the folder with base_model."
            )
        return path.is_file() or self.location.has_any([name])

    def _open_adapter(self, revision: str | None, variant: str | None) -> None:
        """Open the adapter and its base, and lay the adapter's small files over the base's."""
        adapter, options, folder = Adapter(self.location), self.options, self.location.folder
        if variant is not None and self.location.has_any(variant_names(variant)):
            raise CheckpointError(
                f"{self.label} holds an adapter and whole weights of variant={variant!r}, which may or may not have it "
                "merged in. Move them to the base's folder, or use them as they are by naming them with weight_file."
            )
        if not options.base_model and self.location.has_any(WEIGHT_FILES):
            raise CheckpointError(
                f"{self.label} holds an adapter and whole weights, which may or may not have it merged in. Name the "
                "adapter's base with base_model, or use the weights as they are by naming them with weight_file."
            )
        name = options.base_model or adapter.options.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise CheckpointError(f"The adapter {self.label} doesn't say what its base is. Name it with base_model.")
        revision = revision if options.base_model else adapter.options.get("revision")
        try:
            location = Location(name, options.elsewhere(revision), FIRST_FILES)
            whole = location.fetch_first(WEIGHT_FILES) if location.folder.resolve() == folder.resolve() else None
            if not whole and (location.folder / ADAPTER_CONFIG_NAME).exists():
                raise CheckpointError(f"{name} is an adapter too.")
            weight_file = options.weight_file or (whole and str(whole))
            base = Source(name, options.elsewhere(revision, weight_file=weight_file), variant=variant)
            if base.manifest:
                raise CheckpointError(f"{name} is an artifact, not a checkpoint.")
        except CheckpointError as cause:
            raise CheckpointError(
                f"The base of the adapter {self.label} can't be read: {cause} Name another with base_model."
            ) from cause
        if variant is not None:
            self.options = options.with_changes(weight_file=base.options.weight_file)
        self._base, self._adapter = base, adapter
        adapter_files, self.small_files = self.small_files, dict(base.small_files)
        self._overlay(adapter_files)
        self.change_config(adapter.config_changes(base.json(MODEL_CONFIG_NAME)))

    def _apply_options(self) -> None:
        options = self.options
        for name, is_unused, reason in (
            ("weight_file", self.manifest is not None, "is an artifact, which has its own weights"),
            ("decrypt", self.encryption != "custom", "isn't encrypted with a function"),
            ("base_model", self._base is None, "is not being read as an adapter"),
        ):
            if is_unused and (value := getattr(options, name)) is not None:
                raise IncompatibleConfigError(f"{name}={value!r} is given, but {self.label} {reason}. Leave it out.")
        if options.tokenizer is not None:
            self._overlay(find_tokenizer(options.tokenizer, options, self._folder.read_small_file))
        self.change_config(options.config_overrides or {})

    def _open_draft_head(self) -> None:
        name, config = self.options.draft_model, None
        if name is None and self.manifest:
            return
        if name == MTP:
            config = DraftConfig(kind="mtp")
            require(
                not self.holds_weights or self.draft_head == config,
                f"draft_model='mtp', but {self.label} was exported without that layer. Export its checkpoint with "
                "--draft_model mtp.",
            )
        elif name is not None and (eagle := read_eagle(Location(name, self.options.elsewhere(), [MODEL_CONFIG_NAME]))):
            config, self._eagle = eagle
        self.small_files.pop(DRAFT_CONFIG_NAME, None)
        if config:
            self.small_files[DRAFT_CONFIG_NAME] = config.model_dump_json(exclude_defaults=True).encode()

    def _overlay(self, files: dict[str, bytes]) -> None:
        """Replace small files with these. A new vocabulary drops all of the old tokenizer's files."""
        if any(name in files for name in VOCABULARY_FILES):
            self.small_files = {name: data for name, data in self.small_files.items() if not is_tokenizer_file(name)}
        self.small_files |= files
