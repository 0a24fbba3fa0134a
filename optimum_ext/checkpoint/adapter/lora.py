"""A LoRA adapter, merged into its base a tensor at a time."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from ...configs.overrides import with_text_config
from ...errors import CheckpointError, UnsupportedArchitectureError
from ..names import TOWERS
from ..tensors import Header, SourceTensors, Tensors
from .changes import Change, Options, TensorRef, canonical_ref, is_target
from .merged import MergedTensors
from .model_config import BIAS_SWITCHES, EMBEDDING, HEAD, bias_switches, embedding_overrides, layer_sources

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer, and then of an expert
_LAYER = re.compile(r"((?:\w+\.)*?)(layers|h|blocks)\.\d+\.")
_CONV1D = re.compile(r"(^|\.)h\.\d+\.\w+\.c_(attn|proj|fc)\.")
_ANOTHER_BASE = "It is incomplete, or was trained on another base."


class MergedLora(MergedTensors):
    """The base's tensors under their names there, with those that the adapter changes in float32."""

    def __init__(
        self, base: SourceTensors, config: Mapping[str, Any], files: Tensors, options: Options, changes: list[Change]
    ) -> None:
        super().__init__(base, files.label)
        self._files = files
        # Each tensor's name in the base. A bias that has none there starts as zeros.
        self._sources = _replicate(list(base.headers), layer_sources(options, config, files.label))
        embedding = next(filter(EMBEDDING.fullmatch, base.headers), None)
        if embedding_overrides(files.headers):
            head = next((name for name in base.headers if canonical_ref(name).tensor == HEAD), None)
            is_tied = with_text_config(config).get("tie_word_embeddings", not (embedding and head))
            if embedding and not head:
                self._sources[_head_name(embedding)] = embedding
            elif is_tied and head and not embedding:
                self._sources[_embedding_name(base.headers)] = head
            changes = _with_tied_tokens(changes) if is_tied else changes
        self.headers = {name: base.headers[source] for name, source in self._sources.items()}
        self._add_biases(bias_switches(changes, config))
        self._refs = {name: canonical_ref(name) for name in self.headers}
        self._experts = self._count_experts()
        changes = [change for change in changes if not any(fnmatchcase(change.target, tower) for tower in TOWERS)]
        self._changes = self._assign(changes)
        self._check_complete(options, changes)
        self._are_stacks_transposed = self._find_transposed_stacks(config.get("model_type") == "gpt_oss")
        self._last_stack: dict[str, Tensor] = {}  # a stack is asked for once for each of its experts
        changed = {name: source for name, source in self._sources.items() if name in self._changes}
        unchanged = {name: self._sources[name] for name in self._sources if name not in changed}
        self._inherit_quantization(unchanged, changed)

    def read(self, name: str) -> Tensor:
        if name in self._last_stack:
            return self._last_stack[name]
        source = self._sources.get(name)
        tensor = self._base.read(source) if source else torch.zeros(self.headers[name].shape, device="cpu")
        if name not in self._changes:
            return tensor
        ref, before = self._refs[name], tensor.shape
        tensor = tensor.to(torch.float32, copy=ref.is_stack)
        for change in self._changes[name]:
            try:
                tensor = self._apply(change, tensor, ref)
                if tensor.shape != self.headers[name].shape:
                    raise RuntimeError("the shapes differ")
            except (KeyError, RuntimeError, IndexError) as cause:
                shapes = {kind: list(self._files.headers[piece].shape) for kind, piece in change.pieces.items()}
                raise CheckpointError(
                    f"The adapter {self._files.label} has {', '.join(f'{k} {v}' for k, v in shapes.items())} for "
                    f"{change.target}, but {name} is {list(before)} in {self._base.label}. {_ANOTHER_BASE}"
                ) from cause
        self._last_stack = {name: tensor} if ref.is_stack else {}
        return tensor

    def _add_biases(self, switches: list[str]) -> None:
        """Give a bias to every module that these switches of config.json give one."""
        for name, header in list(self.headers.items()):
            module = name.removesuffix(".weight")
            if any(BIAS_SWITCHES[switch].fullmatch(module) for switch in switches):
                self.headers.setdefault(f"{module}.bias", Header(header.shape[:1], "F32"))

    def _count_experts(self) -> dict[str, int]:
        """The size of each stack, whether the base stores it as one or not."""
        counts: dict[str, int] = {}
        for name, ref in self._refs.items():
            if ref.is_stack:
                counts[ref.tensor] = self.headers[name].shape[0]
            elif ref.expert is not None:
                counts[ref.tensor] = max(counts.get(ref.tensor, 0), ref.expert + 1)
        return counts

    def _assign(self, changes: list[Change]) -> dict[str, list[Change]]:
        """The changes to each of the base's tensors. Either side may have experts singly, and the other stacked."""
        names: dict[TensorRef, list[str]] = {}
        for name, ref in self._refs.items():
            for key in {ref, TensorRef(ref.tensor)}:
                names.setdefault(key, []).append(name)
        stacks = {ref.tensor: [name] for name, ref in self._refs.items() if ref.is_stack}
        assigned: dict[str, list[Change]] = {}
        for change in changes:
            # Either may have been saved without the class that adds the head, and so without a first part.
            target = change.target
            refs = map(canonical_ref, (target, target.partition(".")[2], f"model.{target}", f"transformer.{target}"))
            found = next(filter(None, (names.get(ref) or stacks.get(ref.tensor) for ref in refs)), None)
            if found is None:
                raise self._without_target(change)
            for name in found:
                assigned.setdefault(name, []).append(change)
                if "whole" in change.pieces and ".experts." not in self._refs[name].tensor:  # it may have more tokens
                    shape = self._files.headers[change.pieces["whole"]].shape
                    self.headers[name] = replace(self.headers[name], shape=shape)
        return assigned

    def _without_target(self, change: Change) -> Exception:
        if "lora_B" in change.pieces and change.target.endswith(".bias"):
            return UnsupportedArchitectureError(
                f"The adapter {self._files.label} has lora_bias=True, but {change.module} has no bias in "
                f"{self._base.label}, whose architecture has no option for one. Run this adapter with PEFT."
            )
        return CheckpointError(
            f"The adapter {self._files.label} holds {min(change.pieces.values())}, but {self._base.label} has no "
            f"{change.target}."
        )

    def _check_complete(self, options: Options, changes: list[Change]) -> None:
        """Refuse an adapter that changes a module in some layers or experts, but not in all that its config targets."""
        targets = {change.target for change in changes if change.down}
        examples: dict[str, dict[str, str]] = {}  # for each kind of the base's tensors, one target of each kind
        for name, assigned in self._changes.items():
            kinds = {_NUMBER.sub("", change.target): change.target for change in assigned if change.down}
            examples.setdefault(_NUMBER.sub("", name), {}).update(kinds)
        for name in self.headers:
            for example in examples.get(_NUMBER.sub("", name), {}).values():
                if (alike := _renumber(example, name)) not in targets and is_target(options, alike):
                    raise CheckpointError(
                        f"The adapter {self._files.label} holds nothing for {alike.removesuffix('.weight')}, which "
                        f"its target_modules or target_parameters name. {_ANOTHER_BASE}"
                    )

    def _find_transposed_stacks(self, by_default: bool) -> bool:
        """Whether A spans a stacked matrix's rows and B its columns, as PEFT has gpt-oss's, and once had all.

        Only a matrix that isn't square can tell. If all are, they are read as today's PEFT reads them: `by_default`.
        """
        for name, assigned in self._changes.items():
            for change in assigned:
                if change.down and canonical_ref(change.target).is_stack:
                    height, width = self.headers[name].shape[-2:]
                    rows = height if self._refs[name].half is None else 2 * height
                    if rows != width:
                        return self._files.headers[change.down].shape[-1] == rows
        return by_default

    def _apply(self, change: Change, tensor: Tensor, ref: TensorRef) -> Tensor:
        """Apply a change to the base's tensor that `ref` refers to. A stack is changed in place."""
        target = canonical_ref(change.target)
        if target.is_stack and ref.is_stack:
            for expert, matrix in enumerate(tensor):
                matrix.copy_(_merge(change, matrix, self._of_expert(change, TensorRef(ref.tensor, expert))))
            return tensor
        if target.is_stack:
            return _merge(change, tensor, self._of_expert(change, ref))
        pieces = {kind: self._files.read(name).float() for kind, name in change.pieces.items()}
        if ref.is_stack:
            matrix = target.rows(tensor[target.expert])
            matrix.copy_(_merge(change, matrix, pieces))
            return tensor
        return _merge(change, tensor, pieces)

    def _of_expert(self, change: Change, ref: TensorRef) -> dict[str, Tensor]:
        """One expert's pieces of a change to a stack. A is [experts * rank, width], and B [rows, rank * experts]."""
        pieces = {kind: self._files.read(name) for kind, name in change.pieces.items()}
        if "whole" in pieces:
            pieces["whole"] = ref.rows(pieces["whole"][ref.expert])
        if change.rank:
            a = pieces["lora_A"].unflatten(0, (self._experts[ref.tensor], change.rank))[ref.expert]
            b = pieces["lora_B"].unflatten(1, (change.rank, self._experts[ref.tensor]))[:, :, ref.expert]
            a, b = (b.T, a.T) if self._are_stacks_transposed else (a, b)
            pieces |= {"lora_A": a, "lora_B": ref.rows(b)}
        return {kind: piece.float() for kind, piece in pieces.items()}


def _merge(change: Change, start: Tensor, pieces: dict[str, Tensor]) -> Tensor:
    """Apply a change to a matrix or a vector, whose pieces have been read."""
    start = pieces.get("whole", start)
    if change.tokens:
        start = start.index_copy(0, torch.tensor(change.tokens, device="cpu"), pieces["trainable_tokens_delta"])
    if not any(kind.startswith("lora_") for kind in pieces):
        return start
    if change.target.endswith(".bias"):
        return start + pieces["lora_B"].view(start.shape) * change.scale
    is_embedding = "lora_embedding_A" in pieces
    prefix = "lora_embedding_" if is_embedding else "lora_"
    a, b = pieces[prefix + "A"], pieces[prefix + "B"]
    # PEFT's fan_in_fan_out says the same of GPT-2's matrices, but only of the last one that it wrapped.
    input_first = is_embedding or bool(_CONV1D.search(change.target))
    matrix, product = start.T if input_first else start, b @ a
    if product.shape != matrix.shape:
        raise RuntimeError("the shapes differ")
    merged = matrix + product * change.scale
    if "lora_magnitude_vector" in pieces:
        merged = merged * (pieces["lora_magnitude_vector"].flatten() / merged.norm(dim=1))[:, None]
    return merged.T if input_first else merged


def _replicate(names: list[str], layers: list[int]) -> dict[str, str]:
    """Map the merged model's tensor names to the base's. Its layer i is a copy of `layers[i]`, if any are given."""
    sources: dict[str, str] = {}
    for name in names:
        if layers and (found := re.fullmatch(r"((?:model\.)?layers)\.(\d+)\.(.+)", name)):
            copies = [index for index, layer in enumerate(layers) if layer == int(found[2])]
            sources |= {f"{found[1]}.{index}.{found[3]}": name for index in copies}
        else:
            sources[name] = name
    return sources


def _embedding_name(names: Iterable[str]) -> str:
    """The name that the embedding would have beside these tensors' layers."""
    for found in filter(None, map(_LAYER.match, names)):
        return f"{found[1]}{'embed_tokens' if found[2] == 'layers' else 'wte'}.weight"
    return "model.embed_tokens.weight"


def _head_name(embedding: str) -> str:
    """The name that the head would have beside this embedding."""
    return f"language_model.{HEAD}" if embedding.startswith("language_model.model.") else HEAD


def _with_tied_tokens(changes: list[Change]) -> list[Change]:
    """A tied head gets the rows that were trained in the embedding, unless it has trained rows too."""
    trained = [change for change in changes if change.tokens]
    if len(trained) != 1 or not EMBEDDING.fullmatch(trained[0].target):
        return changes
    return [*changes, replace(trained[0], target=HEAD)]


def _renumber(name: str, like: str) -> str:
    """Give a tensor's name the layer of another's, and its expert if both have one."""
    numbers = iter(_NUMBER.findall(like))
    return _NUMBER.sub(lambda found: next(numbers, found[0]), name)
