"""Recognising the model formats that aren't read, so that an error can name the true cause."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any, NoReturn

from ..errors import UnsupportedArchitectureError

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


def check_file_format(name: str) -> None:
    """Refuse a file of another format, known by its first bytes if it is on this machine, or else by its name."""
    check_file_magic(Path(name).expanduser())
    if kind := _format_named(name):
        _refuse(f"{name} is a file", kind)


def check_file_magic(path: Path) -> None:
    """Refuse a file that begins as one of another format does, whatever its name."""
    magic = b""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                magic = file.read(4)
    if kind := _BY_MAGIC.get(magic):
        _refuse(f"{path} is a file", kind)


def check_folder_format(label: str, names: Iterable[str]) -> None:
    """Refuse a model that has none of the weights that we read, if these files of it are in another format."""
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
