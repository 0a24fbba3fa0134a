"""One rank's part of a model as a back end sees it: graphs, and the order in which a pass calls them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

from torch import Tensor

from ..ops.graph import Graph, Operand, Weights

# Every batch has these, each [tokens] int32. A token's regime is 1 if its sequence is past LongRoPE's threshold.
TOKEN_INPUTS = ("tokens", "positions", "regimes")
LORA_PREFIX = "lora."  # of the cache tensors that are adapters' slots. Those must start as zeros
VARIANTS = tuple(product((False, True), repeat=3))  # the keys of StageGraphs.layers


class PassKind(NamedTuple):
    """What one pass over the weights consists of. It is the same on every rank."""

    sequence_parallel: bool = False
    capped: bool = False  # it encodes a prompt under a capacity factor
    samples: bool = False  # the device picks the tokens
    logits: bool = False  # the host needs the logits
    images: bool = False  # some of its tokens stand for images


@dataclass(frozen=True)
class GraphCall:
    """One call of a graph. A pass keeps its tensors by name, and a call names those that it reads and writes."""

    label: str = field(repr=False)  # for an error: "layer 3"
    graph: Graph
    weights: Weights  # as the graph's, with an index into StageGraphs.weights, or a group's name, at each leaf
    inputs: dict[str, Operand]  # in the graph's order
    outputs: tuple[str, ...] = ("hidden",)
    layer: int | None = field(default=None, repr=False)  # that ends with this call. The embedding is 0


@dataclass(frozen=True)
class StageGraphs:
    """A pipeline stage on one rank. Its repr holds all that is traced, and nothing of a checkpoint's or a rank's."""

    weights: tuple[Operand, ...]
    cache: dict[str, Operand]  # each cache tensor, by the name that the calls know it by
    layers: dict[tuple[bool, bool, bool], tuple[GraphCall, ...]]  # by a PassKind's sequence_parallel, capped and images
    head: GraphCall | None
    sampling_head: GraphCall | None  # with on_device_sampling, it runs in place of the head in a pass that samples
    greedy_head: GraphCall | None  # may run in place of that if `needs_only_the_largest`
    group_sizes: tuple[int, ...]
    # Each table of positions, as a function of the batch's positions and regimes, and with images its grid.
    position_tables: Mapping[str, Callable[..., Tensor]] = field(repr=False)

    @cached_property
    def has_taps(self) -> bool:
        """Whether its passes also give every token's hidden states at some layers, for a draft head."""
        return any("taps" in call.outputs for call in self.every_call())

    def calls(self, kind: PassKind) -> list[GraphCall]:
        calls = list(self.layers[kind.sequence_parallel, kind.capped, kind.images])
        if kind.samples and self.sampling_head:
            calls.append(self.sampling_head)
        elif (kind.samples or kind.logits) and self.head:
            calls.append(self.head)
        return calls

    def every_call(self) -> list[GraphCall]:
        """The calls of all kinds of pass. Kinds that don't differ for this model share one tuple, which counts once."""
        variants = {id(calls): calls for calls in self.layers.values()}.values()
        return [*chain(*variants), *filter(None, (self.head, self.sampling_head))]

    def inputs(self, kind: PassKind) -> dict[str, Operand]:
        """What a pass reads besides the weights and the cache."""
        inputs: dict[str, Operand] = {}
        known = set(self.cache)
        for call in self.calls(kind):
            inputs |= {name: operand for name, operand in call.inputs.items() if name not in known}
            known.update(call.inputs, call.outputs)
        return inputs

    def without_head(self) -> "StageGraphs":
        return replace(self, head=None, sampling_head=None, greedy_head=None)


def group_name(size: int) -> str:
    return f"group{size}"
