"""The prompts that a check runs, its probe, and what they should give, its reference."""

import importlib
import random
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..modeling.decoder import Decoder
from ..plan.plan import Plan
from ..runner.image_formats import Tile

_STEPS = 7
_SHORT_EDGE = 128
_BRIEF_PROMPT = 9
_CAPPED_PROMPT = 256  # every token of it gets logits
_ASSUMED_TIE_NOISE = 0.02  # of routing ties, where there are no hidden states to follow

TrackKey = tuple[int, bool]  # the sequence, and whether it is longer than the model's `long_beyond`


@dataclass(frozen=True)
class Case:
    """A prompt's context encoding, and then steps of token generation that are fed the sequence's next tokens."""

    sequence: int
    prompt: int
    steps: int
    # If not 0, the prompt is encoded under the capacity factor, and this many first tokens are compared: an expert
    # takes its first tokens, so those are never dropped.
    undropped: int = 0
    # If not 0, the task generates nothing, and the outputs of at most so many tokens, evenly spread, are compared.
    spread: int = 0

    @property
    def positions(self) -> range:
        """The positions whose logits are compared."""
        if self.spread:
            return range(0, self.prompt, -(-self.prompt // self.spread))
        return range(self.undropped) if self.undropped else range(self.prompt - 1, self.prompt + self.steps)

    def length_at(self, position: int) -> int:
        """The sequence's length in the step that computes this position."""
        return max(self.prompt, position + 1)


class ProbeImage(NamedTuple):
    span: range  # of its tokens
    tile: Tile
    output: Any  # of the tower, as transformers gives it
    features: Tensor


@dataclass(frozen=True)
class Probe:
    """A check's cases. They are prefixes of a few sequences, so a few passes of the reference serve them all."""

    sequences: list[list[int]]
    cases: list[Case]
    images: dict[int, ProbeImage] = field(default_factory=dict)  # by sequence


def token_types_of(decoder: Decoder, length: int) -> list[int]:
    """For a model that has them, a sequence's second half is of the second type. Stored references rely on this."""
    return [int(2 * index > length) for index in range(length)] if decoder.embedding.layer.token_types > 1 else []


def make_probe(plan: Plan, tokenizer: Any, max_length: int | None) -> Probe:
    """Cases around every bucket's and window's edge up to `max_length`, or with None around the first bucket's."""
    config, decoder = plan.config, plan.decoder
    longest = min(plan.longest_check, max_length or _SHORT_EDGE + _STEPS)
    context = min(config.max_context_length, longest)
    edges = {*(config.context_encoding_buckets or ()), *(config.token_generation_buckets or ()), context, longest}
    if not config.generates:
        lengths = (
            {min(context, _SHORT_EDGE)} if max_length is None else {edge + step for edge in edges for step in (0, 1)}
        )
        return _probe_texts(decoder, tokenizer, [each for each in sorted({_BRIEF_PROMPT, *lengths}) if each <= context])
    if max_length is None:
        first = min(*edges, _SHORT_EDGE)
        prompts = {first - 3, first}
    else:
        edges |= {decoder.long_beyond or 0, config.chunk_size}
        edges |= {reach for attention in decoder.attentions.values() for reach in (attention.window, attention.chunk)}
        prompts = {1} | {edge + step for edge in edges for step in (-3, 0, 1)}
    cases = [Case(0, prompt, min(_STEPS, longest - prompt)) for prompt in sorted(prompts) if 0 < prompt <= longest]
    # Other tokens than its neighbours in the batch have, or it could read their KV unnoticed.
    brief = min(_BRIEF_PROMPT, context)
    cases.insert(0, Case(1, brief, min(_STEPS, longest - brief)))
    if config.capacity_factor is not None:
        prompt = min(cases[-1].prompt, context, config.chunk_size, _CAPPED_PROMPT)
        capacity = decoder.expert_capacity(config.capacity_factor)(prompt)
        cases.append(Case(0, prompt, 0, min(capacity, _STEPS + 1)))
    tokens = _tokens(tokenizer, decoder.embedding.layer.vocabulary, longest + _BRIEF_PROMPT + _STEPS)
    return Probe([tokens[:longest], tokens[longest:]], cases)


def _probe_texts(decoder: Decoder, tokenizer: Any, lengths: list[int]) -> Probe:
    """A sequence for each case, since an encoder's outputs for a prefix aren't those of the whole."""
    trailing = decoder.readout and decoder.readout.layer.trailing_token
    tokens = _tokens(tokenizer, decoder.embedding.layer.vocabulary, lengths[-1] + len(lengths))
    tokens = [int(not token) if token == trailing else token for token in tokens]
    sequences = [[tokens[0], *tokens[1 + index : index + length]] for index, length in enumerate(lengths)]
    return Probe(sequences, [Case(index, length, 0, spread=_STEPS + 1) for index, length in enumerate(lengths)])


def _tokens(tokenizer: Any, vocabulary: int, count: int) -> list[int]:
    """English from Python's manual, as far as there is a tokenizer and a manual, and then random ids."""
    ids: list[int] = []
    with suppress(ImportError):
        if tokenizer is not None:
            topics = importlib.import_module("pydoc_data.topics").topics
            text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
            ids = [id_ for id_ in tokenizer(text[: 8 * count], verbose=False).input_ids if id_ < vocabulary]
    return (ids + random.Random(0).choices(range(vocabulary), k=count))[:count]


@dataclass
class Track:
    """The record of one pass over a sequence. The lists have the embedding and then each block, unless stored."""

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
    """What a probe should give, and how much noise the dtype adds to it."""

    description: str
    probe: Probe
    long_beyond: int | None
    dtype: torch.dtype  # that the noise is for
    tracks: dict[TrackKey, Track]
    columns: Tensor | None = None  # the token ids whose logits a stored reference has

    def has_loose_ties(self, decoder: Decoder) -> bool:
        """Whether rounding may send tokens to other experts, with no hidden states to bring them back."""
        has_hidden = any(track.hidden for track in self.tracks.values())
        return bool(decoder.routers) and not has_hidden and self.dtype != torch.float32

    def logits_alone(self, decoder: Decoder, least_noise: float = 0.0) -> "Reference":
        """This reference without its hidden states, for a check that sees none, and with at least so much noise."""
        bare = replace(self, tracks={key: replace(track, hidden=[]) for key, track in self.tracks.items()})
        least = max(least_noise, _ASSUMED_TIE_NOISE if bare.has_loose_ties(decoder) else 0)
        tracks = {key: replace(track, noise=track.noise.clamp(min=least)) for key, track in bare.tracks.items()}
        return replace(bare, tracks=tracks)

    def track(self, sequence: int, length: int) -> Track:
        return self.tracks[track_key(sequence, length, self.long_beyond)]

    def expected(self, case: Case) -> tuple[Tensor, Tensor]:
        """The logits and the noise at the case's positions."""
        found = self._places(case)
        return torch.stack([track.logits[i] for track, i in found]), torch.stack([track.noise[i] for track, i in found])

    def unquantized(self, case: Case) -> list[Tensor]:
        """The unquantized checkpoint's logits at the case's positions, if we quantized it."""
        return [track.unquantized_logits[i] for track, i in self._places(case) if track.unquantized_logits is not None]

    def _places(self, case: Case) -> list[tuple[Track, int]]:
        tracks = [self.track(case.sequence, case.length_at(position)) for position in case.positions]
        return [(track, track.positions.index(at)) for track, at in zip(tracks, case.positions, strict=True)]


def track_key(sequence: int, length: int, long_beyond: int | None) -> TrackKey:
    return sequence, long_beyond is not None and length > long_beyond


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
