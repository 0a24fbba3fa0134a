"""What a probe should give."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..modeling.decoder import Decoder
from .probe import Case, Probe

_ASSUMED_TIE_NOISE = 0.02  # of routing ties, where there are no hidden states to follow

TrackKey = tuple[int, bool]  # the sequence, and whether it is longer than the model's `long_beyond`


@dataclass
class Track:
    """One pass over a sequence. The lists have the embedding first and then each block; a kept reference has none."""

    positions: list[int]
    logits: Tensor  # [positions, vocabulary or columns]
    noise: Tensor  # [positions]
    hidden: list[Tensor] = field(default_factory=list)  # [tokens, hidden]
    hidden_noise: list[Tensor] = field(default_factory=list)  # [tokens]
    ties: dict[int, Tensor] = field(default_factory=dict)  # [tokens], by the index of a block with experts
    noisy_logits: Tensor | None = None
    unquantized_logits: Tensor | None = None  # if `logits` are from weights that we quantized


@dataclass(frozen=True)
class Reference:
    description: str
    probe: Probe
    long_beyond: int | None
    dtype: torch.dtype  # that the noise is for
    tracks: dict[TrackKey, Track]
    columns: Tensor | None = None  # the token ids whose logits a kept reference has

    def has_loose_ties(self, decoder: Decoder) -> bool:
        """Whether rounding may send tokens to other experts, with no hidden states to bring them back."""
        has_hidden = any(track.hidden for track in self.tracks.values())
        return bool(decoder.routers) and not has_hidden and self.dtype != torch.float32

    def logits_alone(self, decoder: Decoder, least_noise: float = 0.0) -> "Reference":
        """For a check that sees no hidden states."""
        bare = replace(self, tracks={key: replace(track, hidden=[]) for key, track in self.tracks.items()})
        least = max(least_noise, _ASSUMED_TIE_NOISE * bare.has_loose_ties(decoder))
        tracks = {key: replace(track, noise=track.noise.clamp(min=least)) for key, track in bare.tracks.items()}
        return replace(bare, tracks=tracks)

    def track(self, sequence: int, length: int) -> Track:
        return self.tracks[track_key(sequence, length, self.long_beyond)]

    def expected(self, case: Case) -> tuple[Tensor, Tensor]:
        """The logits and the noise at the case's positions."""
        found = self._places(case)
        return torch.stack([track.logits[i] for track, i in found]), torch.stack([track.noise[i] for track, i in found])

    def unquantized(self, case: Case) -> list[Tensor]:
        """The checkpoint's own logits at those positions, if they are others."""
        return [track.unquantized_logits[i] for track, i in self._places(case) if track.unquantized_logits is not None]

    def _places(self, case: Case) -> list[tuple[Track, int]]:
        tracks = [self.track(case.sequence, case.length_at(position)) for position in case.positions]
        return [(track, track.positions.index(at)) for track, at in zip(tracks, case.positions, strict=True)]


def track_key(sequence: int, length: int, long_beyond: int | None) -> TrackKey:
    return sequence, long_beyond is not None and length > long_beyond


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
