"""How a model is split over ranks."""

from pydantic import Field, model_validator
from typing_extensions import Self

from .validated import Count, Positive, Validated, require

DEGREES = ("tp_degree", "pp_degree", "ep_degree")


class ParallelSection(Validated):
    tp_degree: Positive = 1
    """Ranks that split each layer's heads and widths."""
    pp_degree: Positive = 1
    """Pipeline stages."""
    ep_degree: Positive = 1
    """Sets of tp_degree ranks that each hold different experts. All the sets split the other layers."""
    vocab_parallel: bool = False
    """Split the embedding and the head by vocabulary."""
    sequence_parallel_enabled: bool = False
    """Split prefill activations by position between blocks."""
    flash_decoding_enabled: bool = False
    """Have ranks that share a KV head split its positions."""
    num_cores_per_group: Positive = 1
    """Ranks that share a KV head under flash decoding. It follows from the degrees and the model."""
    start_rank_id: Count = 0
    """This host's first rank. It follows torchrun."""
    local_ranks_size: Positive = Field(
        default_factory=lambda given: given["tp_degree"] * given["pp_degree"] * given["ep_degree"]
    )
    """Ranks on this host. All, or what torchrun started."""

    @property
    def world_size(self) -> int:
        return self.tp_degree * self.pp_degree * self.ep_degree

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        start, world = self.start_rank_id, self.world_size
        require(
            start < world,
            f"start_rank_id={start} lies outside world_size={world}. Use start_rank_id={world - 1} or less.",
        )
        require(
            start + self.local_ranks_size <= world,
            f"start_rank_id={start} and local_ranks_size={self.local_ranks_size} run past world_size={world}. "
            f"Use local_ranks_size={world - start} or less.",
        )
        require(
            self.flash_decoding_enabled or self.num_cores_per_group == 1,
            f"num_cores_per_group={self.num_cores_per_group} needs flash decoding, but flash_decoding_enabled=False. "
            "Use num_cores_per_group=1.",
        )
        return self
