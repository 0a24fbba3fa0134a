"""Saved prefixes: a prompt's KV in a safetensors file, with a record of the model that made it."""

import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from .._files import check_replaceable, replace_file
from .._version import __version__
from ..artifact.encryption import ID_BYTES, Cipher, Head, SealedFile, opening_cipher, seal, sealing_cipher
from ..artifact.manifest import digest
from ..artifact.respelling import respelling
from ..checkpoint.names import DRAFT_PREFIX, MODEL_CONFIG_NAME
from ..checkpoint.tensors import digest_tensor, has_format
from ..configs.precision import dtype_name
from ..engine.engine import FileName, Prefix
from ..errors import ArtifactError, CheckpointError, InputError
from ..modeling.decoder import Decoder
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.registry import build_decoder
from ..plan.plan import Plan

FORMAT_NAME, FORMAT_VERSION = "optimum-ext prefix", 1
_REGIMES = {False: "short", True: "long"}


class PrefixFiles:
    """Writes and reads one model's saved prefixes, and refuses those of another model."""

    def __init__(self, plan: Plan, weights_digest: str) -> None:
        self._plan, self._weights_digest, config = plan, weights_digest, plan.config
        self._kv_dtype = config.kv_cache_dtype or dtype_name(config.torch_dtype)
        self._capacity = config.capacity_factor and json.dumps([config.capacity_factor, config.chunk_size])
        self._config_seen: tuple[str, str] | None = None  # with its writer's version, and found to compute alike

    def check_destination(self, path: FileName) -> None:
        check_replaceable(_path(path), "a saved prefix", _is_prefix_file)
        self._cipher()

    def write(self, prefix: Prefix, path: FileName) -> None:
        self.check_destination(path)
        data, cipher = self.encode(prefix, {}), self._cipher()
        if cipher:
            replace_file(_path(path), seal(data, cipher, Head("prefix", cipher.scheme, os.urandom(ID_BYTES)), ""))
        else:
            replace_file(_path(path), data)

    def read(self, path: FileName) -> Prefix:
        path = _path(path)
        if not path.exists():
            raise InputError(f"The prefix {path} doesn't exist.")
        if not _is_prefix_file(path):
            raise InputError(f"{path} is not a saved prefix, or can't be read. Make one with save_prefix.")
        if head := Head.of(path):
            cipher = opening_cipher(head.scheme, self._plan.source.options, label := f"The prefix {path}")
            data = SealedFile(path, cipher, head, "", label).read_all()
        else:
            data = path.read_bytes()
        try:
            return self.decode(data, str(path))[0]
        except InputError as cause:
            advice = "Delete it or name another file, and make the prefix again with this model."
            raise InputError(f"{cause} {advice}") from cause

    def encode(self, prefix: Prefix, others: Mapping[str, Tensor]) -> bytes:
        tensors = {"tokens": torch.tensor(prefix.tokens, dtype=torch.int32, device="cpu"), **others}
        for is_long, saved in prefix.kv.items():
            tensors |= {f"kv.{_REGIMES[is_long]}.{name}": tensor for name, tensor in _models_own(saved)}
        metadata = {
            "format": FORMAT_NAME,
            "format_version": str(FORMAT_VERSION),
            "written_by": __version__,
            "kv_dtype": self._kv_dtype,
            "weights": "+".join(filter(None, (self._weights_digest, prefix.adapter.hex()))),
            "config": json.dumps(self._plan.source.json(MODEL_CONFIG_NAME)),
            "messages": json.dumps(prefix.messages, default=str),
        }
        if prefix.state_at:
            metadata["state_at"] = str(prefix.state_at)
        if self._capacity:
            metadata["capacity"] = self._capacity
        return safetensors.torch.save(tensors, metadata | {"xxh3_128": _digest(tensors, metadata)})

    def decode(self, data: bytes, label: str) -> tuple[Prefix, dict[str, Tensor]]:
        """Read a prefix that this model could have made. Also returns all the tensors in it."""
        metadata, tensors = _intact(data, label)
        self._check_model(label, metadata)
        kv: dict[bool, dict[str, Tensor]] = {}
        for (is_long, regime), (name, tensor) in itertools.product(_REGIMES.items(), tensors.items()):
            if name.startswith(start := f"kv.{regime}."):
                kv.setdefault(is_long, {})[name.removeprefix(start)] = tensor
        messages, state_at = json.loads(metadata["messages"]), int(metadata.get("state_at", 0))
        adapter = bytes.fromhex(metadata["weights"].partition("+")[2])
        return Prefix(tensors["tokens"].tolist(), kv, messages, state_at, adapter), tensors

    def _cipher(self) -> Cipher | None:
        return sealing_cipher(self._plan.source.options, self._plan.source.encryption)

    def _check_model(self, label: str, metadata: dict[str, str]) -> None:
        plan, dtype = self._plan, self._kv_dtype
        if metadata["kv_dtype"] != dtype:
            raise InputError(f"{label} holds KV in {metadata['kv_dtype']}, but this model keeps it in {dtype}.")
        if metadata["weights"].partition("+")[0] != self._weights_digest:
            others = ", or with another quantization or other KV scales"
            raise InputError(f"{label} was made with other weights than those of {plan.source.label}{others}.")
        if metadata.get("capacity") != self._capacity:
            raise InputError(f"{label} was made with another capacity_factor, or under one with another chunk.")
        if (stored := (metadata["config"], metadata["written_by"])) == self._config_seen:
            return
        theirs, ours = json.loads(metadata["config"]), plan.source.json(MODEL_CONFIG_NAME)
        theirs |= respelling(theirs, metadata["written_by"])
        if not _compute_alike(theirs, build_decoder(Hyperparameters(ours))):
            names = sorted(name for name in {*theirs, *ours} if theirs.get(name) != ours.get(name))
            raise InputError(f"{label} was made with another {', '.join(names)} in {MODEL_CONFIG_NAME}.")
        self._config_seen = stored


def _models_own(saved: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """Without a draft head's KV, so that a prefix serves the model with any head or with none."""
    return [(name, tensor) for name, tensor in saved.items() if not name.startswith(DRAFT_PREFIX)]


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise InputError(f"A prefix's file is named by a path, not by {path!r:.80}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def _is_prefix_file(path: Path) -> bool:
    """Whether the file is a saved prefix, even a damaged one."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    if head := Head.of(path):
        return head.kind == "prefix"
    return has_format(path, FORMAT_NAME)


def _intact(data: bytes, label: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    try:
        tensors = safetensors.torch.load(data)
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        version = int(metadata["format_version"])
    except (SafetensorError, KeyError, ValueError) as cause:
        raise ArtifactError(f"The prefix {label} is damaged ({cause}). Delete it, and make it again.") from cause
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"The prefix {label} has format {version}, but this version reads up to {FORMAT_VERSION}. "
            "Upgrade optimum-ext."
        )
    if metadata.pop("xxh3_128", None) != _digest(tensors, metadata):
        raise ArtifactError(f"The prefix {label} doesn't match its digest. Delete it, and make it again.")
    return metadata, tensors


def _digest(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    parts = {name: [list(tensor.shape), digest_tensor(tensor)] for name, tensor in tensors.items()}
    return digest(json.dumps([metadata, parts], sort_keys=True).encode())


def _compute_alike(config: dict[str, Any], ours: Decoder) -> bool:
    """Whether a config.json describes the same arithmetic as our decoder, however it is spelt."""
    try:
        theirs = build_decoder(Hyperparameters(config))
    except CheckpointError:
        return False
    if [repr(module.layer) for module in theirs.modules] != [repr(module.layer) for module in ours.modules]:
        return False
    positions = torch.tensor([1, 100, 10_000, 1_000_000] * 2, dtype=torch.int32, device="cpu")
    regimes = (torch.arange(8, device="cpu") >= (8 if ours.long_beyond is None else 4)).int()
    return theirs.long_beyond == ours.long_beyond and all(
        torch.equal(*(module.layer.positions.table(positions, regimes) for module in pair))
        for pair in zip(theirs.blocks, ours.blocks, strict=True)
    )
