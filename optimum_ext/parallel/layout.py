"""Which rank does what.

A pipeline stage has tp_degree * ep_degree consecutive ranks. All of them split its heads, dense MLPs and vocabulary.
Each run of tp_degree of them has experts of its own, and splits their width.
"""

from dataclasses import dataclass

from ..configs.neuron_config import NeuronConfig
from ..modeling.layers.attention import Attention
from ..modeling.weights import Take


@dataclass(frozen=True)
class Place:
    """A rank's."""

    rank: int
    width: int  # ranks in a stage
    stages: int

    @classmethod
    def of(cls, config: NeuronConfig, rank: int) -> "Place":
        return cls(rank, config._stage_ranks, config.pp_degree)

    @property
    def stage(self) -> int:
        return self.rank // self.width

    @property
    def index(self) -> int:
        """Within its stage."""
        return self.rank % self.width

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        """Where they don't divide, the earlier stages take one more."""
        size, more = divmod(count, self.stages)
        return range(*(stage * size + min(stage, more) for stage in (self.stage, self.stage + 1)))


@dataclass(frozen=True)
class Heads:
    """A rank's. All ranks have as many, so that they share a graph: queries are padded, and KV heads are copied."""

    queries: Take
    kv: Take

    @classmethod
    def of(cls, attention: Attention, width: int, index: int) -> "Heads":
        group, copies = attention.heads // attention.kv_heads, copies_of(attention, width)
        if not copies:
            kv = Take.share(attention.kv_heads, width, index)
            return cls(kv.times(group), kv)
        kv, own = (
            Take.share(attention.kv_heads, attention.kv_heads, index // copies),
            Take.share(group, copies, index % copies),
        )
        first = kv.start * group
        return cls(Take(first + own.start * len(kv), first + own.stop * len(kv), own.size), kv)


def copies_of(attention: Attention, width: int) -> int:
    """How many ranks have one KV head and share its queries, or 0 if a rank has several."""
    return width // attention.kv_heads
