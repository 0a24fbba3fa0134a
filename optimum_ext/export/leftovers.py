"""A checkpoint's tensors that the model has no place for: which are passed over, and which show a wrong config.json."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from ..artifact.tensors import Tensors

_BLOCK = re.compile(r".*?\.\d+(?=\.)")  # a name up to its first number
_PARAMETER = re.compile(r"(weight|bias)[^.]*$")


def find_unexpected(files: Tensors, leftovers: Iterable[str], unused: Collection[str]) -> list[str]:
    """The leftovers worth mentioning: all but those that match the `unused` globs, and biases of zeros.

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
