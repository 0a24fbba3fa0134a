"""A draft head's description, and reading an EAGLE-3 head in any of its published formats."""

import re
from typing import Any, Literal

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from .._files import parse_json
from ..errors import CheckpointError, UnsupportedArchitectureError
from ..quantization.matrix import Quantized
from .files import find_weights
from .location import Location
from .names import DRAFT_PREFIX, MODEL_CONFIG_NAME
from .tensors import SourceTensors, TensorFiles

MTP = "mtp"  # as draft_model: the checkpoint's own multi-token-prediction layer

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


class DraftConfig(BaseModel):
    """What an artifact's draft_config.json holds. All but `kind` is for EAGLE-3."""

    kind: Literal["mtp", "eagle3"]
    layer: dict[str, Any] = {}  # a config.json for its blocks
    taps: list[NonNegativeInt] | None = None  # the model's hidden states that it reads, of which the embedding is 0
    target_hidden_size: PositiveInt | None = None
    has_embedding: bool = False  # or else it uses the model's
    has_output: bool = True  # or else it uses the model's lm_head
    tokens: list[NonNegativeInt] | None = None  # what each of its logits is for, if it has fewer than the model
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


def parse_draft_config(values: dict[str, Any], label: str) -> DraftConfig:
    try:
        return DraftConfig.model_validate(values)
    except ValidationError as cause:
        problem = cause.errors()[0]
        raise CheckpointError(f"The draft head of {label} has a bad {problem['loc'][0]}: {problem['msg']}.") from None


def read_eagle(location: Location) -> tuple[DraftConfig, TensorFiles] | None:
    """An EAGLE-3 head as its authors, SpecForge, NVIDIA or speculators save it. None for an ordinary model."""
    if not (path := location.folder / MODEL_CONFIG_NAME).is_file():
        return None
    label = location.label
    values = parse_json(path.read_bytes(), f"{MODEL_CONFIG_NAME} of {label}", CheckpointError)
    kind, nested = values.get("speculators_model_type"), values.get("eagle_config")
    if kind is None and {"draft_vocab_size", "eagle_config"} & values.keys():
        kind = "eagle3"
    if kind is None and "eagle" not in (kind := str(values.get("architectures")).lower()):
        return None
    if "eagle3" not in str(kind) or "quantization_config" in values:
        what = "is quantized" if "quantization_config" in values else f"is of the kind {kind!r:.80}"
        raise UnsupportedArchitectureError(f"The draft head {label} {what}. Only unquantized EAGLE-3 heads are read.")
    nested = nested if isinstance(nested, dict) else {}
    if nested.get("use_aux_hidden_state") is False:
        raise UnsupportedArchitectureError(f"The draft head {label} has use_aux_hidden_state=false, so isn't EAGLE-3.")
    taps = values.get(_TAPS_KEY) or None
    if isinstance(after := nested.get(_TAPS_KEY), list) and after and not taps:  # these count blocks' outputs from 0
        taps = [layer + 1 if isinstance(layer, int) else layer for layer in after]
    if isinstance(layer := values.get("transformer_layer_config", values), dict):
        layer = {key: value for key, value in layer.items() if not key.startswith("_")}  # which may be local paths
    files = TensorFiles(find_weights(location, None).fetch_all(), label, CheckpointError)
    config = {key: values[key] for key in (*_SWITCHES, "target_hidden_size") if values.get(key) is not None}
    config |= {"kind": "eagle3", "layer": layer, "taps": taps, "has_embedding": "embed_tokens.weight" in files.headers}
    config["has_output"] = "lm_head.weight" in files.headers or "d2t" in files.headers
    if "d2t" in files.headers:  # each token's distance from its place among the head's
        offsets = files.read("d2t").flatten()
        config["tokens"] = (offsets + torch.arange(len(offsets), device="cpu")).tolist()
    return parse_draft_config(config, label), files


class WithDraftHead(SourceTensors):
    """A model's tensors, and an EAGLE-3 head's under our names, in place of any head that the model has."""

    def __init__(self, model: SourceTensors, head: TensorFiles) -> None:
        self.label, self.error, self._model, self._head = head.label, head.error, model, head
        self._names = {DRAFT_PREFIX + re.sub(r"^midlayer\.", "layers.0.", name): name for name in head.headers}
        self.headers = {name: header for name, header in model.headers.items() if not name.startswith(DRAFT_PREFIX)}
        self.schemes = {name: scheme for name, scheme in model.schemes.items() if name in self.headers}
        self.dequantized = model.dequantized
        self.headers |= {ours: head.headers[name] for ours, name in self._names.items()}

    def read(self, name: str) -> Tensor:
        return self._head.read(self._names[name]) if name in self._names else self._model.read(name)

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        return self._model.read_quantized(name)
