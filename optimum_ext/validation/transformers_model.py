"""A checkpoint in transformers, in float32: whole, or with each block loaded as it is reached.

transformers is given the checkpoint's tensors under the checkpoint's names, so it shares none of our reading of them.
"""

import copy
import json
import math
import re
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from logging import CRITICAL
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils import logging

from ..backends.memory import available_memory
from ..checkpoint.tensors import Tensors
from ..configs.overrides import older_rope_spelling
from ..errors import OptimumExtError
from ..modeling.decoder import Decoder

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")

_BLOCK = re.compile(r"\.(\d+)\.")  # the first number in a tensor's name
_HEADROOM = 1.5  # for the tensors that are being converted, and the activations
_NOT_OF_FLOAT32 = ("dtype", "torch_dtype", "quantization_config", "compression_config")
_MOST_MAPPINGS = 4000  # each tensor that is held maps its whole file


class NoReferenceError(Exception):
    """There is nothing to compare a model with. The message is the reason, as a clause."""


class TransformersModel:
    def __init__(
        self, values: dict[str, Any], tensors: Tensors, decoder: Decoder, reserved: int, ignored: Container[str] = ()
    ) -> None:
        """`reserved` bytes of memory are left for the caller. The `ignored` tensors aren't loaded."""
        if values["model_type"] not in transformers.CONFIG_MAPPING:
            raise NoReferenceError(f"transformers {transformers.__version__} has no {values['model_type']} model")
        self._tensors, self._decoder = tensors, decoder
        self._names: dict[int | None, list[str]] = {}
        for name in tensors.headers:
            if name not in ignored:
                self._names.setdefault(int(found[1]) if (found := _BLOCK.search(name)) else None, []).append(name)
        self.is_whole = self._fits_whole(reserved)
        self._preparations: list[Callable[[nn.Module, int | None], None]] = []
        with _running_transformers():
            values = {key: value for key, value in values.items() if key not in _NOT_OF_FLOAT32}
            if IS_TRANSFORMERS_4 and values.get("rope_parameters"):  # which it would pass over
                values = older_rope_spelling(values)
            self.config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values), object_hook=_decode_float))
            self.model = self._load(self.config, set(self._names) if self.is_whole else {None})
            self.blocks = self._find_blocks(self.model)
        for index, block in enumerate(() if self.is_whole else self.blocks):
            block.forward = partial(self._run_block, index)

    def prepare(self, change: Callable[[nn.Module, int | None], None]) -> None:
        """Have `change` see each module that holds weights, with its block's index, before that runs."""
        self._preparations.append(change)
        inside = set(self.blocks.modules())
        for module in self.model.modules():
            if module not in inside:
                change(module, None)
        for index, block in enumerate(self.blocks if self.is_whole else ()):
            for module in block.modules():
                change(module, index)

    def logits(self, tokens: list[int], positions: list[int], cache: Any = None) -> torch.Tensor:
        """The logits of a sequence at some of its positions, [positions, vocabulary]."""
        head = self.model.get_output_embeddings()
        with _running_transformers(), head.register_forward_pre_hook(lambda _, x: x[0][:, positions]):
            output = self.model(torch.tensor([tokens]), past_key_values=cache, use_cache=cache is not None)
        return output.logits[0].float()

    def _fits_whole(self, reserved: int) -> bool:
        headers, free = self._tensors.headers, available_memory()
        sizes = {
            part: 4 * _HEADROOM * sum(math.prod(headers[name].shape) for name in names)
            for part, names in self._names.items()
        }
        outside = reserved + sizes.pop(None, 0)
        if (least := outside + max(sizes.values(), default=0)) > free:
            raise NoReferenceError(
                f"even a layer at a time the reference needs {least / 1e9:,.1f} GB, of which {reserved / 1e9:,.1f} GB "
                f"would shrink with max_length, and {free / 1e9:,.1f} GB of memory is free"
            )
        return outside + sum(sizes.values()) < free and len(headers) < _MOST_MAPPINGS

    def _run_block(self, index: int, *arguments: Any, **options: Any) -> Any:
        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        text.vocab_size, text.pad_token_id = 1, None  # the embedding and the head that come with it are unused
        if hasattr(text, "vocab_size_per_layer_input"):
            text.vocab_size_per_layer_input = 1
        block = self._find_blocks(self._load(config, {index}))[index]
        for change in self._preparations:
            for module in block.modules():
                change(module, index)
        return block(*arguments, **options)

    def _load(self, config: Any, parts: set[int | None]) -> Any:
        """Load a model with the weights of only these blocks, where None stands for all that is outside the blocks."""
        whole: Any = _model_class(config)
        find_blocks = self._find_blocks
        set_aside: dict[int, nn.Module] = {}

        def initialise(model: nn.Module, *arguments: Any, **options: Any) -> None:
            whole.__init__(model, *arguments, **options)
            if config.get_text_config() is not config:
                _drop_towers(model)
            blocks = find_blocks(model)
            for index in set(range(len(blocks))) - parts:
                set_aside[index], blocks[index] = blocks[index], nn.Identity()

        # Under the same name and module, by which transformers finds how to convert a checkpoint's tensors.
        some: Any = type(whole.__name__, (whole,), {"__init__": initialise, "__module__": whole.__module__})
        adapt, read = self._decoder.reference_adapter.tensor, self._tensors.read
        state = {name: adapt(name, read(name)) for part in parts for name in self._names.get(part, ())}
        model, info = some.from_pretrained(
            None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
        )
        missing = [name for name in info["missing_keys"] if None in parts or _BLOCK.search(name)]
        for names, problem in ((missing, "needs"), (info["unexpected_keys"], "has no place for")):
            if names:
                raise NoReferenceError(f"transformers' {whole.__name__} {problem} {min(names)}")
        for index, block in set_aside.items():
            find_blocks(model)[index] = block
        return model.eval()

    def _find_blocks(self, model: nn.Module) -> nn.ModuleList:
        count = len(self._decoder.blocks)
        return next(module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == count)


def _decode_float(values: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}, and reads that back only from a file."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _model_class(config: Any) -> Any:
    """A multimodal checkpoint runs in its own wrapper, which shows if that changes what its language model does."""
    names = ["MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"]
    if config.get_text_config() is not config:
        names.insert(0, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING")
    for mapping in (getattr(transformers, name) for name in names):
        if type(config) in mapping:
            return mapping[type(config)]
    raise NoReferenceError(f"transformers has no model that generates text for a {type(config).__name__}")


def _drop_towers(model: Any) -> None:
    """Take out every module that holds weights, apart from the language model and its head."""
    table = model.get_input_embeddings()
    language = [module for module in model.modules() if table in module.children()][-1]
    kept = {language, model.get_output_embeddings()}
    for parent in [module for module in model.modules() if module is not language and language in module.modules()]:
        for name, child in parent.named_children():
            if kept.isdisjoint(child.modules()):
                setattr(parent, name, nn.Identity())
        for name, _ in list(parent.named_parameters(recurse=False)):
            setattr(parent, name, None)


@contextmanager
def _running_transformers() -> Iterator[None]:
    """Silence transformers, preserve the caller's random state, and turn any failure into NoReferenceError."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except (NoReferenceError, OptimumExtError):
        raise
    except Exception as cause:  # it rejects a config or a tensor with any kind of error
        reason = " ".join(str(cause).split()).rstrip(".")
        raise NoReferenceError(f"transformers can't run it ({type(cause).__name__}: {reason:.300})") from cause
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
