"""`GraphRunner`: a back end's half of a step. It holds the cache's memory, and runs passes over the graphs."""

from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..configs.resolved import ResolvedConfig
from ..engine.executor import Limits, Row, Want
from ..ops.graph import Graph, Operand, Weights
from ..ops.library import substituting
from ..ops.sampling import SamplingTensors, sampling_operands
from . import long_attention
from .buckets import Buckets, Division, Shape
from .memory import empty_cache_tensor, to_device
from .stage import LORA_PREFIX, TOKEN_INPUTS, GraphCall, PassKind, StageGraphs

SAMPLING_INPUTS = tuple(f"sampling.{name}" for name in SamplingTensors._fields)
_MOST_LOGPROBS = 32  # that a back end's sampling kernel gives. A row that wants more is sampled on the host

# Of "hidden", "logits", "sampled", "dropped" and "taps", those that a pass gives: tensors or arrays. Under
# `keeps_tokens`, "sampled" may be Pending.
Results = dict[str, Any]
Sampler = Callable[..., Tensor]  # `ops.sample_tokens` with any top_k, and without its last argument


class Microbatch(NamedTuple):
    """The rows of one pass."""

    members: list[int]  # their indices among the step's rows
    rows: list[Row]
    shape: Shape | None  # that they are padded to, unless they are packed
    samples: bool  # the device picks their tokens
    variant: Hashable = None  # anything else that the back end decided in `divide`


class Batch(NamedTuple):
    """A pass's inputs on the host."""

    arrays: dict[str, "array[Any]"]  # each flat, by the name that the graph calls know it by
    sizes: dict[str, int]  # the value of each named size in the inputs' shapes
    # For inputs that only the device or another rank has. It may change the uploaded tensors, and add "hidden".
    complete: Callable[[dict[str, Tensor]], None] | None = None
    turn: int = 0  # steps that follow each other take turns at 0 and 1


@dataclass(frozen=True)
class RunnerSetup:
    """What a back end makes a GraphRunner from."""

    stage: StageGraphs
    config: ResolvedConfig
    limits: Limits
    weights: Any  # what `Backend.load` returned
    groups: Mapping[str, Tensor]  # this rank's groups, by their names among a call's weights
    stays_on_device: bool  # its collectives don't pass through the host
    on_progress: Callable[[], None] | None = None  # to be called after each layer, at least
    on_layer: Callable[[int, Tensor], None] | None = None  # sees each layer's output, and may change it in place


class GraphRunner:
    """Runs each graph's function as it is, on padded static shapes. A back end overrides what it does better."""

    keeps_tokens = False  # it gives a row that `follows` its token by itself
    passes_hidden = False  # it passes hidden states between pipeline stages by itself

    def __init__(self, device: torch.device, setup: RunnerSetup) -> None:
        self.device, self.setup, self.stage = device, setup, setup.stage
        self.cache: dict[str, Tensor] = {}
        self.most_logprobs = min(_MOST_LOGPROBS, setup.limits.vocabulary)
        self.buckets = Buckets.dense(setup.config)
        self._bound: dict[int, Callable[..., Any]] = {}  # by the id of a GraphCall
        self._sampler = None if setup.config.on_device_sampling or not setup.config.generates else self.make_sampler()
        self._sampled_by_head: set[Want] = set()
        if setup.config.on_device_sampling:
            self._sampled_by_head = {Want.NOTHING, Want.TOKEN, Want.TOKEN_AND_LOGITS}
            if setup.config.output_logits:
                self._sampled_by_head.add(Want.LAST_LOGITS)

    # The cache's memory

    def resize_cache(self, operands: Mapping[str, Operand]) -> None:
        """Create these cache tensors, or enlarge them and keep their pages. Only one is held twice at a time."""
        for name, operand in operands.items():
            old = self.cache.get(name)
            if old is None or len(old) < operand.sizes[0]:
                new = empty_cache_tensor(operand.sizes, operand.dtype, self.device)
                if old is not None:
                    new[: len(old)] = old
                elif name.startswith(LORA_PREFIX) and self.device.type != "cpu":  # the host's memory comes as zeros
                    new.zero_()
                self.cache[name] = new

    def read_pages(self, name: str, pages: Sequence[int]) -> Tensor:
        """Copy these pages of a cache tensor to the host."""
        return self.cache[name][list(pages)].cpu()

    @torch.inference_mode()
    def write_page(self, name: str, page: int, values: Tensor) -> None:
        self.cache[name][page] = values

    # Passes

    def divide(self, rows: Sequence[Row]) -> Iterator[Microbatch]:
        """Divide a step into passes. Rows that the sampling head can't serve run apart from those that it can."""
        by_head: dict[bool, list[int]] = {}
        for index, row in enumerate(rows):
            by_head.setdefault(row.want in self._sampled_by_head, []).append(index)
        for uses_sampling_head, indices in by_head.items():
            for places, shape in self.choose_shapes([rows[index] for index in indices]):
                members = [indices[place] for place in places]
                chosen = [rows[index] for index in members]
                yield Microbatch(members, chosen, shape, uses_sampling_head or all(map(self._suits_sampler, chosen)))

    def choose_shapes(self, rows: Sequence[Row]) -> Division:
        return self.buckets.divide(rows)

    @torch.inference_mode()
    def run(self, microbatch: Microbatch, kind: PassKind, batch: Batch, timer: AbstractContextManager[None]) -> Results:
        """Start one pass, within `timer`. It need not wait for the device."""
        inputs = {name: to_device(tensor, self.device) for name, tensor in self.host_tensors(kind, batch).items()}
        if batch.complete:
            batch.complete(inputs)
        with timer:
            return dict(self.forward(kind, inputs))

    def forward(self, kind: PassKind, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call a pass's graphs in turn. It reaches other Python only through `call_back`, so it can be traced."""
        tensors = {**self.cache, **inputs}
        for call in self.stage.calls(kind):
            results = self._bound_graph(call)(*(tensors[name] for name in call.inputs))
            tensors |= zip(call.outputs, tree_leaves(results), strict=True)
            if call.layer is not None:
                self._after_layer(call.layer, tensors["hidden"])
        if kind.samples and self._sampler and self.stage.head:
            tensors["sampled"] = self._sampler(tensors["logits"], *(tensors[name] for name in SAMPLING_INPUTS))
        return {name: tensors[name] for name in self.result_names(kind) if name in tensors}

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        """Make a graph and its placed weights into a function of the graph's inputs."""
        tables = [place for place, operand in enumerate(graph.inputs) if "table_width" in operand.shape]
        most_pages = long_attention.KEYS_AT_ONCE // self.setup.limits.page_size

        def run(*inputs: Tensor) -> Any:
            if any(inputs[place].shape[1] > most_pages for place in tables):
                return substituting(long_attention.FORMS, graph.function, weights, *inputs)
            return graph.function(weights, *inputs)

        return run

    def make_sampler(self) -> Sampler | None:
        """A kernel that picks what the host would, so that logits can stay on the device. It gives `most_logprobs`."""
        return None

    def call_back(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Call Python from within `forward`."""
        function(*tensors)

    # For subclasses

    def batch_operands(self, kind: PassKind) -> dict[str, Operand]:
        """The shapes of the arrays that a pass takes from its Batch."""
        operands = {name: Operand(("tokens",), torch.int32) for name in TOKEN_INPUTS}
        operands["logit_index"] = Operand(("wanted",), torch.int32)
        if kind.images:
            operands["grid"] = Operand(("tokens", 2), torch.int32)
        operands |= self.stage.inputs(kind)
        if kind.samples:
            operands |= zip(SAMPLING_INPUTS, sampling_operands("wanted", self.setup.limits.vocabulary), strict=True)
        computed = {"hidden", *self.stage.position_tables}
        return {name: operand for name, operand in operands.items() if name not in computed}

    def array_views(self, kind: PassKind, batch: Batch) -> dict[str, Tensor]:
        """A Batch's arrays as tensors that share their memory."""
        return {
            name: torch.frombuffer(batch.arrays[name], dtype=operand.dtype).view(operand.sized(batch.sizes).sizes)
            for name, operand in self.batch_operands(kind).items()
        }

    def host_tensors(self, kind: PassKind, batch: Batch) -> dict[str, Tensor]:
        return self.with_position_tables(self.array_views(kind, batch))

    def with_position_tables(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        given = [inputs[name] for name in ("positions", "regimes", "grid") if name in inputs]
        return inputs | {name: compute(*given) for name, compute in self.stage.position_tables.items()}

    def result_names(self, kind: PassKind) -> list[str]:
        wanted = {"dropped": kind.capped, "taps": self.stage.has_taps}
        if self.stage.head is None:
            wanted["hidden"] = True
        else:
            wanted |= {"sampled": kind.samples, "logits": kind.logits}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def _bound_graph(self, call: GraphCall) -> Callable[..., Any]:
        if id(call) not in self._bound:
            placed, groups = self.setup.weights, self.setup.groups
            weights = tree_map(lambda key: groups[key] if isinstance(key, str) else placed[key], call.weights)
            self._bound[id(call)] = self.bind(call.graph, weights)
        return self._bound[id(call)]

    def _after_layer(self, layer: int, hidden: Tensor) -> None:
        on_progress, on_layer = self.setup.on_progress, self.setup.on_layer
        if on_progress:
            self.call_back(on_progress)
        if on_layer:
            self.call_back(lambda output: on_layer(layer, output), hidden)

    def _suits_sampler(self, row: Row) -> bool:
        if self._sampler is None or row.want is Want.NOTHING:
            return self._sampler is not None
        return row.want is Want.TOKEN and not row.drafts and (row.sampling.params.logprobs or 0) <= self.most_logprobs
