"""A checkpoint in transformers, in float32: whole, or with each block loaded as it is reached.

transformers is given the checkpoint's tensors under the checkpoint's names, so it shares none of our reading of them.
"""

import copy
import inspect
import json
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from ..backends.memory import available_memory
from ..checkpoint.tensors import Tensors
from ..configs.overrides import older_rope_spelling
from ..configs.tasks import FEATURE_EXTRACTION, FILL_MASK, QUESTION_ANSWERING, TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION
from ..errors import OptimumExtError
from ..modeling.decoder import Decoder
from ..runner.quiet import quiet_transformers
from .reference import ProbeImage, token_types_of

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")

_BLOCK = re.compile(r"\.(\d+)\.")  # the first number in a tensor's name
_HEADROOM = 1.5  # for the tensors that are being converted, and the activations
_NOT_OF_FLOAT32 = ("dtype", "torch_dtype", "quantization_config", "compression_config")
_MAPPINGS = {
    FEATURE_EXTRACTION: "MODEL_MAPPING",
    TEXT_CLASSIFICATION: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    TOKEN_CLASSIFICATION: "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    QUESTION_ANSWERING: "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    FILL_MASK: "MODEL_FOR_MASKED_LM_MAPPING",
}
_MOST_MAPPINGS = 4000  # each tensor that is held maps its whole file


class NoReferenceError(Exception):
    """There is nothing to compare a model with. The message is the reason, as a clause."""


class Pass(NamedTuple):
    tokens: list[int]
    positions: list[int]  # whose logits are wanted
    image: ProbeImage | None = None


def side_by_side(states: torch.Tensor, results: torch.Tensor, positions: Sequence[int]) -> torch.Tensor:
    """Some positions' hidden states, each followed by its results or by the whole text's.

    A few labels' logits may all be near 0, so their error alone has nothing to be relative to.
    """
    return torch.cat((states, results.expand(len(states), -1)), dim=1)[list(positions)]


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

    def logits(self, given: Pass, cache: Any = None) -> torch.Tensor:
        """A sequence's logits at some of its positions, [positions, vocabulary].

        For a head that gives hidden states, those stand for them, with any classifier's results beside them.
        """
        decoder, positions, states = self._decoder, given.positions, []
        with _running_transformers(), ExitStack() as hooks:
            if decoder.has_logits:
                head = self.model.get_output_embeddings()
                hooks.enter_context(head.register_forward_pre_hook(lambda _, x: x[0][:, positions]))
            else:
                hooks.enter_context(
                    self.model.base_model.register_forward_hook(lambda *seen: states.append(seen[2][0]))
                )
            options = {} if decoder.is_bidirectional else {"past_key_values": cache, "use_cache": cache is not None}
            output = self.model(torch.tensor([given.tokens]), **options, **self._other_inputs(given))
        if decoder.has_logits:
            return output.logits[0].float()
        if decoder.task == FEATURE_EXTRACTION:
            return states[0][0, positions].float()
        results = (
            torch.stack((output.start_logits, output.end_logits), -1) if "start_logits" in output else output.logits
        )
        return side_by_side(states[0][0].float(), results.flatten(0, -2).float(), positions)

    def _other_inputs(self, given: Pass) -> dict[str, Any]:
        if types := token_types_of(self._decoder, len(given.tokens)):
            return {"token_type_ids": torch.tensor([types])}
        if (image := given.image) is None:
            return {}
        self.model.model.get_image_features = lambda *_, **__: copy.copy(image.output)
        is_image = torch.tensor([[int(index in image.span) for index in range(len(given.tokens))]])
        names = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(self.model.forward).parameters.keys()
        return image.tile.inputs | dict.fromkeys(names, is_image)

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
        whole: Any = _model_class(config, self._decoder.task)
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
        if self._decoder.task == FEATURE_EXTRACTION:  # the pooler isn't compared, and a checkpoint may lack it
            missing = [name for name in missing if "pooler" not in name]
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


def _model_class(config: Any, task: str) -> Any:
    """A multimodal checkpoint runs in its own wrapper, which shows if that changes what its language model does."""
    names = ["MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"]
    if config.get_text_config() is not config:
        names.insert(0, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING")
    for mapping in (getattr(transformers, name) for name in ([_MAPPINGS[task]] if task in _MAPPINGS else names)):
        if type(config) in mapping:
            return mapping[type(config)]
    raise NoReferenceError(f"transformers has no {task} model for a {type(config).__name__}")


def _drop_towers(model: Any) -> None:
    """Take out every module that holds weights, apart from the language model and its head."""
    table = model.get_input_embeddings()
    language = [module for module in model.modules() if table in module.children()][-1]
    kept = {language, model.get_output_embeddings(), getattr(model, "score", None)}
    for parent in [module for module in model.modules() if module is not language and language in module.modules()]:
        for name, child in parent.named_children():
            if kept.isdisjoint(child.modules()):
                setattr(parent, name, nn.Identity())
        for name, _ in list(parent.named_parameters(recurse=False)):
            setattr(parent, name, None)


@contextmanager
def _running_transformers() -> Iterator[None]:
    """Run transformers quietly, and turn any failure into NoReferenceError."""
    try:
        with quiet_transformers():
            yield
    except (NoReferenceError, OptimumExtError):
        raise
    except Exception as cause:  # it rejects a config or a tensor with any kind of error
        reason = " ".join(str(cause).split()).rstrip(".")
        raise NoReferenceError(f"transformers can't run it ({type(cause).__name__}: {reason:.300})") from cause
