"""From a rank's layers to what a back end takes: graphs, and the order in which a pass calls them."""

import dataclasses
import inspect
import operator
import secrets
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils._pytree import tree_map

from ..artifact.manifest import digest
from ..backends.stage import LORA_PREFIX, VARIANTS, GraphCall, StageGraphs, group_name
from ..modeling.decoder import AnyModule, Module
from ..modeling.layers.block import GatherTokens, ScatterTokens
from ..modeling.layers.drafting import KeepWanted, Tap
from ..modeling.layers.ends import GreedyHead, Head, SamplingHead
from ..modeling.layers.images import InsertImages
from ..modeling.layers.positions import Positions
from ..modeling.layers.step import SharedCache, StepInputs
from ..modeling.weights import Group, Weight
from ..ops.graph import Graph, Weights

if TYPE_CHECKING:
    from .plan import Plan


@dataclass(frozen=True)
class LayerFunction:
    """A layer as a function of plain tensors, which is what compilers take."""

    layer: Any
    names: tuple[str, ...]  # of the inputs, as fields of StepInputs

    def __call__(self, weights: Weights, *inputs: Tensor) -> Any:
        return self.layer(weights, StepInputs.from_names(self.names, inputs))


class StageBuilder:
    """Builds one rank's StageGraphs."""

    def __init__(self, plan: "Plan") -> None:
        self._plan, self._decoder, self._config = plan, plan.shard, plan.config
        self._weight_indices = {weight: index for index, weight in enumerate(plan.weights)}
        self._encodings = self._decoder.position_encodings

    def build(self, with_logits: bool, is_watched: bool) -> StageGraphs:
        plan, config, head = self._plan, self._config, self._decoder.head
        head_call = sampling_call = greedy_call = None
        if plan.place.is_last:
            head_call = self._call("the head", head, outputs=("logits",))
            if config.on_device_sampling and isinstance(head.layer, Head):
                layer = SamplingHead(head.layer, min(config.max_topk, plan.vocabulary), with_logits)
                outputs = ("sampled", "logits") if with_logits else ("sampled",)
                sampling_call = self._call("the sampling head", Module(head.name, layer, head.weights), outputs=outputs)
                greedy = Module(head.name, GreedyHead(head.layer), head.weights)
                greedy_call = self._call("the greedy head", greedy, outputs=("sampled", "logits"))

        splits = config.sequence_parallel_enabled and config.ranks_per_stage > 1
        layers = cache(lambda split, capped, images: tuple(self._layers(split, capped, images, is_watched)))
        possible = splits, plan.expert_share is not None, self._decoder.vision is not None
        variants: Any = {variant: layers(*map(operator.and_, variant, possible)) for variant in VARIANTS}
        used = {layer.positions for index, layer in self._decoder.attentions.items() if index in plan.layers}
        return StageGraphs(
            weights=tuple(map(plan.operand, self._weight_indices)),
            cache={
                cache_name(place, name): tensor
                for place, spec in enumerate(plan.caches)
                for name, tensor in spec.operands.items()
            }
            | plan.lora_operands,
            layers=variants,
            head=head_call,
            sampling_head=sampling_call,
            greedy_head=greedy_call,
            group_sizes=tuple(sorted({config.ranks_per_stage, config.num_cores_per_group} - {1})),
            position_tables={
                self._table_name(each): partial(_position_table, each) for each in self._encodings if each in used
            },
        )

    def _layers(self, sequence_parallel: bool, capped: bool, images: bool, is_watched: bool) -> Iterator[GraphCall]:
        """The embedding and the blocks. Each pipeline stage starts and ends with every token's hidden state."""
        plan, decoder = self._plan, self._decoder
        depths = decoder.vision.depths if images and decoder.vision else 0
        if plan.place.is_first and not plan.embeds_on_host:
            yield self._call("the embedding", decoder.embedding, layer=None if images else 0)
        if plan.place.is_first and images:
            yield replace(self._insert_images(0), layer=0)
        is_split = False
        for place, index in enumerate(plan.layers):
            # The last block keeps few tokens, so it takes them all. So does one after which images' features are added.
            splits = sequence_parallel and depths - 1 <= index < len(decoder.blocks) - 1
            if index in decoder.taps:
                if is_split:
                    yield self._regroup(GatherTokens)
                is_split = False
                yield from self._taps(index)
            if splits != is_split:
                yield self._regroup(ScatterTokens if splits else GatherTokens)
            block, is_split = self._block(place, index, splits, capped and index in decoder.routers, images), splits
            if is_split and (is_watched or index == plan.layers[-1]):
                yield block
                block, is_split = self._regroup(GatherTokens), False
            if index == len(decoder.blocks) - 1 and index + 1 in decoder.taps:
                yield from (block, *self._taps(index + 1))
                wanted = Module("wanted", KeepWanted(decoder.head.layer.hidden), {})
                block = _renamed(self._call("the wanted tokens", wanted), {"keep": "logit_index"})
            yield replace(block, layer=index + 1)
            if index + 1 < depths:
                yield self._insert_images(index + 1)

    def _taps(self, index: int) -> Iterator[GraphCall]:
        """Take the hidden states before block `index` for a draft head, as often as it reads them."""
        taps, hidden = (
            [tap for tap in self._decoder.taps if tap >= self._plan.layers[0]],
            self._decoder.head.layer.hidden,
        )
        for place in (place for place, tap in enumerate(taps) if tap == index):
            yield self._call("a draft head's input", Module("tap", Tap(hidden, place * hidden), {}), outputs=("taps",))

    def _insert_images(self, depth: int) -> GraphCall:
        module = Module("images", InsertImages(self._decoder.embedding.layer.hidden, adds=depth > 0), {})
        return _renamed(self._call("the images", module), {"image_features": f"image_features.{depth}"})

    def _block(self, place: int, index: int, sequence_parallel: bool, capped: bool, images: bool) -> GraphCall:
        """Call the model's block `index`, which has this place among the rank's."""
        plan, module = self._plan, self._decoder.blocks[index]
        share = float(plan.expert_share) if capped and plan.expert_share else None
        block = replace(module.layer, sequence_parallel=sequence_parallel, expert_share=share)
        block = replace(block, lora=plan.lora_slots[place])
        if images and (vision := self._decoder.vision):
            block = block.with_images(looks_ahead=index in vision.looks_ahead)
        if index == len(self._decoder.blocks) - 1 and index + 1 not in self._decoder.taps:
            keep, kept = "logit_index", "wanted"
        else:
            keep, kept = ("local_tokens", "local") if sequence_parallel else ("every_token", "tokens")
        spec = plan.caches[place]
        if isinstance(spec, SharedCache):
            place, spec = plan.layers.index(spec.source), spec.spec
        names = {
            "keep": keep,
            "position_table": self._table_name(block.positions),
            "image_features": "image_features.0",
        }
        names |= {f"cache.{name}": cache_name(place, name) for name in spec.operands}
        names |= {f"lora.{name}": lora_name(index, name) for layer in block.lora for name in layer.names}
        if spec.tensors:
            group = plan.windows.index(spec.window)
            names |= {"slots": f"slots.{group}", "page_table": f"page_table.{group}"}
        call = _renamed(self._call(f"layer {index}", replace(module, layer=block)), names)
        return replace(call, inputs=call.inputs | {keep: replace(call.inputs[keep], shape=(kept,))})

    def _regroup(self, kind: type[ScatterTokens | GatherTokens]) -> GraphCall:
        block = self._decoder.blocks[0].layer
        module = Module(kind.__name__, kind(block.hidden, block.ranks), {"group": Group(block.ranks.count)})
        return self._call(f"sequence parallelism's {module.name}", module)

    def _call(self, label: str, module: AnyModule, **fields: Any) -> GraphCall:
        layer, inputs = module.layer, module.layer.inputs(self._config.torch_dtype)
        function, operands = LayerFunction(layer, tuple(inputs)), tree_map(self._plan.operand, module.weights)
        graph = Graph(type(layer).__name__.lower(), function, operands, tuple(inputs.values()), _foreign_code(layer))
        return GraphCall(label, graph, tree_map(self._weight_key, module.weights), inputs, **fields)

    def _weight_key(self, weight: Weight | Group) -> int | str:
        return group_name(weight.size) if isinstance(weight, Group) else self._weight_indices[weight]

    def _table_name(self, encoding: Any) -> str:
        return f"position_table.{self._encodings.index(encoding)}"


def _renamed(call: GraphCall, names: Mapping[str, str]) -> GraphCall:
    return replace(call, inputs={names.get(name, name): operand for name, operand in call.inputs.items()})


def _position_table(encoding: Positions, positions: Tensor, regimes: Tensor, grid: Tensor | None = None) -> Tensor:
    return encoding.table(positions, regimes) if grid is None else encoding.grid_table(positions, regimes, grid)


def cache_name(layer: int, name: str) -> str:
    """The name of a cache tensor in a pass. `layer` is the block's place among the rank's."""
    return f"cache.{layer}.{name}"


def lora_name(layer: int, name: str) -> str:
    """The name in a pass of a tensor of adapters' slots. `layer` is the block's index in the model."""
    return f"{LORA_PREFIX}{layer}.{name}"


def _foreign_code(layer: object) -> str:
    """A digest of other packages' modules that define the layer's parts, so that an edit never finds a stale graph."""
    return "".join(sorted({_digest_of(cls) for cls in _classes(layer)}))


def _classes(layer: object) -> Iterator[type]:
    if dataclasses.is_dataclass(layer):
        yield from (cls for cls in type(layer).__mro__[:-1] if not cls.__module__.startswith("optimum_ext."))
        for field in dataclasses.fields(layer):
            yield from _classes(getattr(layer, field.name))


@cache
def _digest_of(cls: type) -> str:
    try:
        return digest(inspect.getsource(sys.modules[cls.__module__]).encode())
    except (KeyError, OSError, TypeError):  # a notebook's cell has no file, so its graphs serve this class alone
        return secrets.token_hex(16)
