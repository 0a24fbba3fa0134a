"""Between the ranks' shards of a sequence's cache and what one rank alone would hold, which loads under any degrees."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..modeling.layers.step import CacheSpec
from ..modeling.weights import Slice
from ..plan.memory import pipeline_stages
from ..plan.plan import Plan
from ..plan.sharding import Heads, RankPlacement, slice_tensor
from ..runner.cache import SavedCache, page_of


class CacheShards:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._kv_group = plan, plan.config.num_cores_per_group
        self._layers = [stage.layers for stage in pipeline_stages(plan)]

    def join(self, shards: Sequence[SavedCache], length: int) -> SavedCache:
        """Join every rank's shard of a sequence's first tokens and of its state."""
        group, whole = self._kv_group, dict[str, Tensor]()
        for layer in range(len(self._plan.decoder.blocks)):
            operands = self._spec(layer).saved(layer, length + -length % group).items()
            whole |= {name: torch.empty(each.sizes, dtype=each.dtype, device="cpu") for name, each in operands}
        for rank, shard in enumerate(shards):
            for name, heads in self._paged(rank):
                whole[name][:, heads.start : heads.stop, rank % group :: group] = shard[name][:, : len(heads)]
            for name, segments in self._states(rank):
                for (first, cut), piece in zip(
                    segments, shard[name].split([cut.size for _, cut in segments], 1), strict=True
                ):
                    whole[name][:, first + cut.start : first + cut.stop] = piece[:, : len(cut)]
        return {name: kv[:, :, :length].contiguous() if name.isdigit() else kv for name, kv in whole.items()}

    def page(self, saved: SavedCache, index: int, page_size: int, rank: int) -> dict[str, Tensor]:
        """A rank's shard of one page."""
        shard = {}
        for name, heads in self._paged(rank):
            page = page_of(saved[name], index, page_size)[:, :, rank % self._kv_group :: self._kv_group]
            shard[name] = slice_tensor(page, (Slice(0, len(page), len(page)), heads))
        return shard

    def state(self, saved: SavedCache, rank: int) -> dict[str, Tensor]:
        """A rank's shard of the recurrent state."""
        return {
            name: torch.cat([slice_tensor(saved[name].T[first:], [cut]) for first, cut in segments]).T.contiguous()
            for name, segments in self._states(rank)
        }

    def _spec(self, layer: int) -> CacheSpec:
        return self._plan.decoder.blocks[layer].layer.cache(self._plan.config.torch_dtype)

    def _paged(self, rank: int) -> Iterator[tuple[str, Slice]]:
        """The names of a rank's paged tensors, each with the KV heads that it holds."""
        place = RankPlacement.of(self._plan.config, rank)
        for layer, attention in self._plan.decoder.attentions.items():
            if layer in self._layers[place.stage] and self._spec(layer).tensors:
                yield str(layer), Heads.of(attention, place.width, place.index).kv

    def _states(self, rank: int) -> Iterator[tuple[str, list[tuple[int, Slice]]]]:
        """The names of a rank's states, each with its segments: where one begins in the whole, and the rank's slice."""
        place = RankPlacement.of(self._plan.config, rank)
        for layer in self._layers[place.stage]:
            mixer = self._plan.decoder.blocks[layer].layer.mixer
            for name, state in self._spec(layer).states.items():
                assert mixer is not None
                heads, first, segments = Heads.of(mixer, place.width, place.index), 0, []
                for axis, size in state.segments:
                    segments.append((first, heads.along(axis, size, mixer)))
                    first += size
                yield f"{layer}.{name}", segments
