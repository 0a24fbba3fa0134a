"""The tensors of a base with an adapter merged in, and merging by PEFT, which takes the whole base in float32."""

import copy
import dataclasses
import importlib.util
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._progress import announce
from ...errors import CheckpointError, OptimumExtError, UnsupportedArchitectureError
from ...quantization.matrix import Quantized
from ..names import ADAPTER_CONFIG_NAME
from ..tensors import Header, SourceTensors, Tensors
from .changes import Options, canonical_ref
from .model_config import embedding_overrides

_PRECISION_KEYS = ("dtype", "torch_dtype", "quantization_config", "compression_config")
# These name a module for PEFT to import, which a downloaded file mustn't choose. They apply to no layer of ours.
_MEGATRON_OPTIONS = ("megatron_config", "megatron_core")
_PROBE_TOKENS = 8
_MAX_RELATIVE_ERROR = 1e-3  # between the logits before and after merging, which float32's rounding stays far below


class MergedTensors(SourceTensors):
    """A merged model's tensors. Those of a quantized base stay quantized where the adapter leaves them alone."""

    def __init__(self, base: SourceTensors, adapter_label: str) -> None:
        self.label, self.error, self._base = f"{adapter_label} on {base.label}", CheckpointError, base

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        return self._base.read_quantized(self._unchanged[name])

    def _inherit_quantization(self, unchanged: Mapping[str, str], changed: Mapping[str, str]) -> None:
        """Note which tensors keep their codes. Both arguments give each tensor's name in the base."""
        self._unchanged, schemes, reasons = unchanged, self._base.schemes, self._base.dequantized
        self.schemes = {name: schemes[source] for name, source in unchanged.items() if source in schemes}
        self.dequantized = {name: reasons[source] for name, source in unchanged.items() if source in reasons}
        quantized = {canonical_ref(name).tensor for name in (*schemes, *reasons)}
        for name, source in changed.items():
            if canonical_ref(source).tensor in quantized:
                self.dequantized[name] = "an adapter's changes"


class MergedByPeft(MergedTensors):
    """The merged model's tensors, under the names that the installed transformers gives them."""

    def __init__(
        self,
        base: SourceTensors,
        config: Mapping[str, Any],
        files: Tensors,
        options: Options,
        folder: Path,
        reason: str,
    ) -> None:
        """`reason` is a clause that names the option for which PEFT is needed."""
        super().__init__(base, files.label)
        if importlib.util.find_spec("peft") is None:
            raise UnsupportedArchitectureError(
                f"{reason}, and merging such an adapter takes PEFT. Run: pip install peft"
            )
        announce(f"Merging {files.label} with PEFT")
        try:
            peft_config = _peft_config(options, files.label)
            # Some methods use random numbers as they load, and every rank must get the same weights.
            with warnings.catch_warnings(), torch.random.fork_rng(devices=()), torch.no_grad(), torch.device("cpu"):
                warnings.simplefilter("ignore")
                torch.default_generator.manual_seed(0)
                model = _load_base(base, config, embedding_overrides(files.headers).get("vocab_size"))
                self._tensors = _merge(model, peft_config, folder, files.label)
        except OptimumExtError:
            raise
        except Exception as cause:  # PEFT and transformers refuse with any kind of error
            message = " ".join(f"{type(cause).__name__}: {cause}".split()).rstrip(".")
            raise UnsupportedArchitectureError(
                f"{reason}, and PEFT can't merge the adapter into {base.label} ({message:.400})."
            ) from cause
        self.headers = {name: Header(tuple(tensor.shape), "F32") for name, tensor in self._tensors.items()}
        self._inherit_quantization(unchanged={}, changed={name: name for name in self.headers})

    def read(self, name: str) -> Tensor:
        return self._tensors[name]


def warn_of_unknown(names: list[str], subject: str) -> None:
    warnings.warn(
        f"{subject} has unknown options, which are passed over as PEFT does: {', '.join(names):.200}. "
        "If a newer PEFT saved the adapter, install that version.",
        stacklevel=2,
    )


def _peft_config(options: Options, label: str) -> Any:
    import peft

    config_classes: Mapping[Any, Any] = peft.PEFT_TYPE_TO_CONFIG_MAPPING
    if (config_class := config_classes.get(options.get("peft_type"))) is None:
        raise ValueError(f"PEFT {peft.__version__} has no such peft_type")
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    fixed = {field.name for field in dataclasses.fields(config_class)} - known
    if unknown := sorted(name for name, value in options.items() if value and name not in known | fixed):
        warn_of_unknown(unknown, f"{ADAPTER_CONFIG_NAME} of {label}")
    checked = config_class.check_kwargs(**copy.deepcopy(dict(options)))
    accepted = {name: value for name, value in checked.items() if name in known and name not in _MEGATRON_OPTIONS}
    return config_class(**accepted | {"inference_mode": True})


def _load_base(base: Tensors, config: Mapping[str, Any], vocabulary: int | None) -> Any:
    """Load the base in transformers. `vocabulary` is the size of the adapter's embedding or head, if it holds one."""
    import transformers

    values = {key: value for key, value in config.items() if key not in _PRECISION_KEYS}
    model_config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
    state = {name: base.read(name).to(torch.float32, copy=True) for name in base.headers}
    model, info = model_class.from_pretrained(
        None, config=model_config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    if info["missing_keys"]:
        raise CheckpointError(f"{base.label} lacks {min(info['missing_keys'])}, which its config.json calls for.")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def _merge(model: Any, peft_config: Any, folder: Path, label: str) -> dict[str, Tensor]:
    """Merge the adapter in `folder`, and check that doing so leaves the logits as they were with it attached."""
    import peft

    head, tokens = model.get_output_embeddings(), torch.randint(model.config.vocab_size, (1, _PROBE_TOKENS))
    tuned = peft.PeftModel(model, peft_config)
    loading = tuned.load_adapter(str(folder), "default", torch_device="cpu")
    for names, verb in (loading.missing_keys, "lacks"), (loading.unexpected_keys, "holds"):
        if names:
            raise CheckpointError(
                f"The adapter {label} doesn't agree with its {ADAPTER_CONFIG_NAME} and its base: it {verb} "
                f"{min(names)}. It is incomplete, or was trained on another base."
            )
    expected = tuned.eval()(input_ids=tokens, use_cache=False).logits
    head.weight = nn.Parameter(head.weight.clone())  # or a change to either end of a tied model would reach the other
    merged = tuned.merge_and_unload()
    error = (merged(input_ids=tokens, use_cache=False).logits - expected).norm() / expected.norm()
    if not error <= _MAX_RELATIVE_ERROR:
        raise ValueError(f"its merged weights give logits that differ from the adapter's by {error:.2g} of their size")
    return {name: tensor.detach() for name, tensor in merged.state_dict().items()}
