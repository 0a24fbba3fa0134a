"""`Tower`: a checkpoint's vision tower and projector, which are transformers' own modules."""

import json
import threading
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..artifact.source import Source
from ..checkpoint.names import MODEL_CONFIG_NAME, TOWERS
from ..checkpoint.tensors import Tensors
from ..errors import CheckpointError, UnsupportedArchitectureError
from .quiet import quiet_transformers

TOWER = "tower"  # among an artifact's weights

_LANGUAGE_MODELS = ("language_model", "text_model")
_NOT_FOR_IMAGES = ("lm_head", "audio_tower", "embed_audio")


def check_has_tower(source: Source) -> None:
    if (model_type := source.json(MODEL_CONFIG_NAME)["model_type"]) not in transformers.CONFIG_MAPPING:
        raise UnsupportedArchitectureError(
            f"The vision tower comes from transformers, and {transformers.__version__} has no {model_type}. Upgrade "
            "it, or use the task text-generation."
        )


def tower_names(files: Tensors) -> list[str]:
    names = [name for name in files.headers if "audio" not in name and any(fnmatchcase(name, glob) for glob in TOWERS)]
    if not names:
        raise files.error(f"{files.label} holds no vision tower. Use the task text-generation.")
    return names


def read_tower(source: Source) -> dict[str, Tensor]:
    """The tower's tensors as they are stored. An artifact has them under the checkpoint's names too."""
    files = source.open_tensors([TOWER])
    return {name: files.read(name) for name in tower_names(files)}


class Tower:
    """Turns the image processor's tensors into features. It loads its weights when they are first needed."""

    def __init__(self, source: Source, dtype: torch.dtype, device: torch.device) -> None:
        self._source, self.dtype, self.device = source, dtype, device
        self._model: Any = None
        self._tensors: dict[str, tuple[Tensor, torch.dtype]] = {}  # the modules' own, each with its stored dtype
        self._lock = threading.Lock()

    @property
    def model(self) -> Any:
        """transformers' multimodal model, without its language model."""
        with self._lock:
            if self._model is None:
                self._model = self._load()
        return self._model

    def stored(self) -> dict[str, Tensor]:
        """The tensors, for saving. Once they are loaded they come from memory, since the checkpoint may be gone."""
        if self._tensors:
            return {name: tensor.to("cpu", dtype) for name, (tensor, dtype) in self._tensors.items()}
        return read_tower(self._source)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return features_of(self.run(inputs))

    def run(self, inputs: Mapping[str, Tensor]) -> Any:
        """What transformers gives for one image's or one tile's inputs."""
        model = self.model
        with torch.inference_mode():
            moved = {
                name: value.to(self.device, self.dtype if value.is_floating_point() else None)
                for name, value in inputs.items()
            }
            return model.get_image_features(**moved)

    def _load(self) -> Any:
        source, stored = self._source, read_tower(self._source)
        self._tensors = {
            name: (tensor.to(self.device, self.dtype if tensor.is_floating_point() else None, copy=True), tensor.dtype)
            for name, tensor in stored.items()
        }
        values = json.loads(source.small_files[MODEL_CONFIG_NAME])
        values = {
            key: value for key, value in values.items() if key not in ("dtype", "torch_dtype", "quantization_config")
        }
        try:
            with quiet_transformers():
                config = transformers.AutoConfig.for_model(**values)
                model, info = _without_language_model(
                    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
                ).from_pretrained(
                    None,
                    config=config,
                    state_dict={name: tensor for name, (tensor, _) in self._tensors.items()},
                    dtype=self.dtype,
                    output_loading_info=True,
                )
        except Exception as cause:  # it rejects a config or a tensor with any kind of error
            raise CheckpointError(
                f"transformers can't load the vision tower of {source.label}: {cause!r:.300}"
            ) from cause
        if missing := info["missing_keys"]:
            raise source.error(f"{source.label} lacks {min(missing)}, which its vision tower needs.")
        return model.model.to(self.device).eval()


def features_of(output: Any) -> Tensor:
    """From what `Tower.run` gives to [depths, tokens, hidden], on the host."""
    if isinstance(output, Mapping):
        depths = [output["pooler_output"], *(output.get("deepstack_features") or ())]
    else:  # transformers 4
        depths = [output[0], *output[1]] if isinstance(output, tuple) else [output]
    wholes = (depth if isinstance(depth, Tensor) else torch.cat(depth) for depth in depths)
    return torch.stack([whole.flatten(0, -2) for whole in wholes]).cpu()


def _without_language_model(whole: Any) -> Any:
    def initialise(model: Any, *arguments: Any, **options: Any) -> None:
        whole.__init__(model, *arguments, **options)
        for parent in (model, model.model):
            for name in {*_LANGUAGE_MODELS, *_NOT_FOR_IMAGES} & dict(parent.named_children()).keys():
                setattr(parent, name, nn.Identity())
        model.all_tied_weights_keys = {}

    # Under the same name and module, by which transformers finds how to convert a checkpoint's tensors.
    members = {"__init__": initialise, "__module__": whole.__module__, "tie_weights": lambda *_, **__: None}
    return type(whole.__name__, (whole,), members)
