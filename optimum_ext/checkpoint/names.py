"""The names of a checkpoint's files, and recognising the formats that aren't read, so that an error can name them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any, NoReturn

from .._files import first_bytes
from ..errors import UnsupportedArchitectureError

MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME = "config.json", "generation_config.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG_NAME, ADAPTER_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# Globs for the tensors of a multimodal model's towers, and of what joins them to its language model.
TOWERS = tuple(
    f"*{word}*" for word in ("vision", "visual", "audio", "projector", "connector", "image_newline", "mlp1.")
)
TOKENIZER_CONFIG_NAME, PROCESSOR_TEMPLATE_NAME = "tokenizer_config.json", "chat_template.json"
BARE_TOKENIZER_CONFIG = b'{"tokenizer_class": "PreTrainedTokenizerFast"}\n'  # for a lone tokenizer.json
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tiktoken.model",
    "sentencepiece.bpe.model",
)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    TOKENIZER_CONFIG_NAME,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "tokenization_*.py",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE_NAME,
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
SENTENCE_MODULES_NAME, SENTENCE_CONFIG_NAME = "modules.json", "config_sentence_transformers.json"
SENTENCE_TRANSFORMER_CONFIGS = "sentence_*_config.json"
DRAFT_CONFIG_NAME, DRAFT_PREFIX = "draft_config.json", "draft."  # of an artifact's draft head, and of its tensors
# A loaded model holds these in memory.
SMALL_FILES = (
    *(MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME, *TOKENIZER_FILES, *PROCESSOR_FILES, "video_preprocessor_config.json"),
    *(SENTENCE_MODULES_NAME, SENTENCE_CONFIG_NAME, SENTENCE_TRANSFORMER_CONFIGS, "[0-9]_*/config.json"),
    DRAFT_CONFIG_NAME,
)

_BY_NAME = {
    "GGUF": ("*.gguf", "*.gguf.part*", "*.gguf-split-*", "*.llamafile"),
    "GGML": ("*.ggml", "*ggml*.bin"),
    "ONNX": ("*.onnx", "*.onnx_data", "*.onnx.data", "*.ort"),
    "OpenVINO": ("openvino_model*.bin", "openvino_model*.xml"),
    "Flax": ("*.msgpack", "*.msgpack.index.json"),
    "TensorFlow": ("*.h5", "*.h5.index.json", "*.keras", "*.tflite", "saved_model.pb", "*.ckpt.index"),
    "MLX": ("weights*.npz", "model*.npz"),
    "Core ML": ("*.mlmodel", "*.mlpackage"),
    "TensorRT": ("*.engine",),
    "NeMo": ("*.nemo",),
    "ExecuTorch": ("*.pte",),
    "PaddlePaddle": ("*.pdparams",),
}
_BY_MAGIC = {b"GGUF": "GGUF", b"lmgg": "GGML", b"tjgg": "GGML", b"\x89HDF": "TensorFlow"}
_ORIGINAL_WEIGHTS = "consolidated*"  # as Meta and Mistral first publish them, beside a params.json
_ADVICE = "Name the checkpoint that it was converted from, which has config.json and safetensors or pytorch_model.bin."


def is_small_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in SMALL_FILES)


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in TOKENIZER_FILES)


def check_file_format(name: str) -> None:
    """Refuse a file of another format, known by its first bytes if it is on this machine, or else by its name."""
    check_file_magic(Path(name).expanduser())
    if kind := _format_named(name):
        _refuse(f"{name} is a file", kind)


def check_file_magic(path: Path) -> None:
    """Refuse a file that begins as one of another format does, whatever its name."""
    if kind := _BY_MAGIC.get(first_bytes(path)[:4]):
        _refuse(f"{path} is a file", kind)


def check_folder_format(label: str, names: Iterable[str]) -> None:
    """Refuse a model that has none of the weights that we read, if one of its files is in another format."""
    for name in sorted(names):
        if kind := _format_named(name):
            _refuse(f"{label} holds {name}, a file", kind)
        if fnmatchcase(name, _ORIGINAL_WEIGHTS):
            raise UnsupportedArchitectureError(
                f"{label} holds {name}, in Meta's or Mistral's original format, which isn't read. Name the model's "
                "checkpoint for transformers, or convert this one with transformers' script for the family."
            )


def check_not_mlx(label: str, config: Mapping[str, Any]) -> None:
    """MLX keeps quantized weights in safetensors under the usual names, so only config.json gives them away."""
    section = config.get("quantization")
    if isinstance(section, dict) and section.keys() >= {"bits", "group_size"} and "quant_method" not in section:
        _refuse(f"{label} is quantized", "MLX")


def _format_named(name: str) -> str | None:
    base = PurePath(name).name.lower()
    return next((kind for kind, patterns in _BY_NAME.items() if any(fnmatchcase(base, p) for p in patterns)), None)


def _refuse(subject: str, kind: str) -> NoReturn:
    raise UnsupportedArchitectureError(f"{subject} in the {kind} format, and {kind} isn't read. {_ADVICE}")
