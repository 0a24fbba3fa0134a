"""A source's tensors, checked against what the architecture declares, and converted to its dtype or quantized."""

import math
import re
import warnings
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from ..artifact.kv_scales import read_kv_scales
from ..artifact.learned import is_learned
from ..checkpoint.names import DRAFT_PREFIX
from ..checkpoint.tensors import FLOATS, Tensors
from ..errors import IncompatibleConfigError
from ..modeling.layout import Layout, Origin, best_layout
from ..modeling.weights import StoredTensor
from ..quantization.matrix import Matrix, quantize
from .plan import Plan

# With no scale beside it, an 8-bit float is just a narrow one. Safetensors and pickles name them differently.
_NARROW_FLOATS = ("F8_E4M3", "F8_E5M2", "torch.float8_e4m3fn", "torch.float8_e5m2")
_BLOCK = re.compile(r".*?\.\d+(?=\.)")  # a name up to its first number
_PARAMETER = re.compile(r"(weight|bias)[^.]*$")


class CheckedTensors:
    """Fetches a plan's weights and checks their names, shapes and dtypes. Their values are read on demand."""

    def __init__(self, plan: Plan, only_this_stage: bool = False) -> None:
        """With `only_this_stage`, an artifact's files for other pipeline stages are left alone."""
        by_module, modules = plan.decoder.stored_by_module(), None
        if only_this_stage and plan.source.holds_weights and plan.config.pp_degree > 1:
            weights = plan.weights + (plan.decoder.embedding.declared if plan.embeds_on_host else [])
            weights += [weight for module in plan.decoder.readouts for weight in module.declared]
            held = {part for weight in weights for part in weight.parts}
            modules = by_module = {name: parts for name, parts in by_module.items() if held.intersection(parts)}
        self._plan, self._files = plan, plan.source.open_tensors(modules)
        layouts = [Layout()] if plan.source.holds_weights else plan.decoder.layouts  # an artifact has our names
        declared = [part for parts in by_module.values() for part in parts]
        self.origins = best_layout(layouts, declared, self._files.headers)  # where the files have each declared tensor
        self._is_quantized = any(part.scheme for part in self.origins)
        shapes, folder = {part.name: part.shape for part in plan.decoder.calibrated}, plan.config.kv_scale_dir
        self._kv_scales = read_kv_scales(folder, shapes) if folder is not None and shapes else {}
        used = {name for origin in self.origins.values() for name in origin.names}
        self.passed_over = self._files.headers.keys() - used
        self._check_headers(used)

    def read(self, part: StoredTensor) -> Matrix:
        """Read a whole declared tensor, in the plan's dtype or its scheme. An optional one that is absent is zeros."""
        if part.is_calibrated:
            return self._kv_scales[part.name]
        origin, files = self.origins[part], self._files
        if not (names := self._present(origin)):
            return torch.zeros(part.shape, dtype=self._plan.dtype_of(part), device="cpu")
        if part.scheme and files.schemes.get(names[0]) == part.scheme:
            return files.read_quantized(names[0]).map(origin.take_rows)
        if part.scheme and (learned := self._plan.source.learned) and is_learned(part.scheme):
            return learned.read(part.name, part.scheme, part.shape[-1])
        floats = self._read_floats(origin, names[0], self._plan.dtype_of(part))
        if self._is_quantized and not all(map(math.isfinite, floats.aminmax())):
            raise files.error(
                f"{names[0]} of {files.label} holds NaN or infinite values, so the model can't be quantized."
            )
        return quantize(floats, part.scheme) if part.scheme else floats

    def as_stored(self, part: StoredTensor) -> Matrix:
        """Read a tensor without converting or quantizing it, as a view of its file where that is possible."""
        name = self._present(origin := self.origins[part])[0]
        is_quantized = part.scheme and self._files.schemes.get(name) == part.scheme
        return self.read(part) if is_quantized else origin.extract(self._files.read(name))

    def _read_floats(self, origin: Origin, name: str, dtype: torch.dtype) -> Tensor:
        stored = origin.extract(self._files.read(name))
        converted = stored.to(dtype).contiguous()
        if dtype == torch.float16 != stored.dtype and converted.isinf().any() and not stored.float().isinf().any():
            raise IncompatibleConfigError(
                f"torch_dtype='float16' holds values up to 65504, but {name} reaches {stored.abs().max():.0f}. "
                "Use torch_dtype='bfloat16'."
            )
        return converted

    def _present(self, origin: Origin) -> list[str]:
        """Those of a tensor's names that the files have. A tied table may be there under two."""
        return [name for name in origin.names if name in self._files.headers]

    def _check_headers(self, used: set[str]) -> None:
        files, origins = self._files, self.origins
        extra = find_unexpected(files, self.passed_over, (*self._plan.decoder.unused, f"{DRAFT_PREFIX}*"))
        needed = [origin for part, origin in origins.items() if not part.optional]
        if missing := [origin.names[0] for origin in needed if not self._present(origin)]:
            if self._plan.decoder.embedding.name.startswith(DRAFT_PREFIX.rstrip(".")):
                lacking = _some([name.removeprefix(DRAFT_PREFIX) for name in missing])
                raise files.error(f"{files.label} lacks {lacking}, which the draft head needs.")
            instead = f" It holds others, such as {extra[0]}." if extra else ""
            raise files.error(f"{files.label} lacks {_some(missing)}, which config.json calls for.{instead}")
        for origin in {origin.names: origin for origin in origins.values()}.values():
            self._check_tensor(origin)
        if undeclared := find_undeclared(used, extra):
            raise files.error(
                f"{files.label} holds {_some(undeclared)}, which config.json has no place for. Leaving out a part of a "
                "layer would change the answers, so correct config.json, as with config_overrides, or delete what "
                "isn't wanted."
            )
        if extra and self._plan.rank == 0:
            warnings.warn(f"Passing over {_some(extra)} of {files.label}, as transformers does.", stacklevel=1)

    def _check_tensor(self, origin: Origin) -> None:
        files, names = self._files, self._present(origin)
        for name in names:
            header = files.headers[name]
            if header.shape != origin.shape:
                raise files.error(
                    f"{name} of {files.label} has the shape {list(header.shape)}, but config.json calls for "
                    f"{list(origin.shape)} ({', '.join(origin.axes)})."
                )
            if header.dtype not in (*FLOATS, *_NARROW_FLOATS):
                raise files.error(
                    f"{name} of {files.label} is {header.dtype}, but with no quantization_config only floats are read."
                )
        if len(names) == 2 and not torch.equal(*map(files.read, names)):
            raise files.error(
                f"config.json of {files.label} ties {names[1]} to {names[0]}, but they differ. "
                "Set tie_word_embeddings to false there to use both."
            )


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def find_unexpected(files: Tensors, leftovers: Iterable[str], unused: Collection[str]) -> list[str]:
    """The unused tensors worth mentioning: all but those that match the `unused` globs, and biases of zeros.

    Quantizers add such biases to layers that have none.
    """
    names = sorted(name for name in leftovers if not any(fnmatchcase(name, glob) for glob in unused))
    return [name for name in names if not name.endswith(".bias") or files.read(name).float().any()]


def find_undeclared(used: Collection[str], unexpected: Iterable[str]) -> list[str]:
    """The tensors that the model was evidently trained with, so that leaving them out would give wrong answers.

    They are the weights, biases and weight scales inside a block or a module that the model runs, such as the biases of
    a Qwen2 that is labelled a Llama. A value head is not among them, nor is a block past `num_hidden_layers`.
    """
    modules = {block[0] if (block := _BLOCK.match(name)) else name.rpartition(".")[0] for name in used}
    prefixes = tuple(f"{module}." for module in modules)
    return [name for name in unexpected if name.startswith(prefixes) and _PARAMETER.search(name)]
