"""The prompts that a check runs. They are prefixes of a few sequences, so a few passes of the reference serve all."""

import importlib
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..plan.plan import Plan

_STEPS = 7
_SHORT_EDGE = 128
_BRIEF_PROMPT = 9
_CAPPED_PROMPT = 256  # every token of it gets logits


@dataclass(frozen=True)
class Case:
    """A prompt's context encoding, and then steps of token generation that are fed the sequence's own tokens."""

    sequence: int
    prompt: int
    steps: int
    # If not 0, the prompt is encoded under the capacity factor, and this many first tokens are compared: an expert
    # takes its first tokens, so those are never dropped.
    undropped: int = 0

    @property
    def positions(self) -> range:
        """Whose logits are compared."""
        return range(self.undropped) if self.undropped else range(self.prompt - 1, self.prompt + self.steps)

    def length_at(self, position: int) -> int:
        """Of the sequence, in the step that computes this position."""
        return max(self.prompt, position + 1)


@dataclass(frozen=True)
class Probe:
    sequences: list[list[int]]
    cases: list[Case]


def make_probe(plan: Plan, tokenizer: Any, max_length: int | None) -> Probe:
    """Around every edge up to `max_length`, or with None a short one, around the first bucket's alone."""
    config, decoder = plan.config, plan.decoder
    longest = min(plan.longest_check, max_length or _SHORT_EDGE + _STEPS)
    context = min(config.max_context_length, longest)
    edges = {*(config.context_encoding_buckets or ()), *(config.token_generation_buckets or ()), context, longest}
    if max_length is None:
        first = min(*edges, _SHORT_EDGE)
        prompts = {first - 3, first}
    else:
        for attention in (stage.layer.attention for stage in decoder.blocks):
            edges |= {attention.window, attention.chunk, decoder.long_beyond or 0, config.chunk_size}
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


def _tokens(tokenizer: Any, vocabulary: int, count: int) -> list[int]:
    """English from Python's own manual, as far as there is a tokenizer and a manual, and then random ids."""
    ids: list[int] = []
    with suppress(ImportError):
        if tokenizer is not None:
            topics = importlib.import_module("pydoc_data.topics").topics
            text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
            ids = [id_ for id_ in tokenizer(text[: 8 * count], verbose=False).input_ids if id_ < vocabulary]
    return (ids + random.Random(0).choices(range(vocabulary), k=count))[:count]
