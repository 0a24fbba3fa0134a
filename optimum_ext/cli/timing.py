"""Timing a loaded model."""

import random
import time
from dataclasses import dataclass
from statistics import median

from ..api.model import NeuronModelForCausalLM
from ..configs.neuron_config import NeuronConfig
from ..engine.engine import Engine
from ..engine.sampling_params import SamplingParams
from ..errors import InputError

_PROMPT_TOKENS, _NEW_TOKENS = 128, 64


@dataclass(frozen=True)
class Timing:
    batch: int
    seconds_to_first_token: float  # until every row has one
    seconds_between_tokens: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def fit_lengths(config: NeuronConfig, prompt: int | None, new: int | None) -> tuple[int, int]:
    """The lengths asked for, and for the others the usual ones, as far as the model holds them."""
    room = config.sequence_length
    prompt = prompt or max(
        1, min(_PROMPT_TOKENS, config.max_context_length, room - (new or min(_NEW_TOKENS, room // 2)))
    )
    new = new or max(2, min(_NEW_TOKENS, room - prompt))
    if new < 2:
        raise InputError("max_new_tokens=1 leaves no time between tokens to measure. Use 2 or more.")
    if prompt + new > room:
        raise InputError(
            f"{prompt} tokens in and {new} out are {prompt + new}, but sequence_length={room}. "
            f"Ask for fewer, or use sequence_length={prompt + new}."
        )
    return prompt, new


def time_batch(model: NeuronModelForCausalLM, batch: int, prompt: int, new: int, runs: int) -> Timing:
    """Medians over the runs, each of fresh random prompts."""
    engine, vocabulary = model.engine, range(model.config.vocab_size)
    params = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)
    firsts, gaps = [], []
    for _ in range(1 + runs):
        counts = {engine.add_request(random.choices(vocabulary, k=prompt), params): 0 for _ in range(batch)}
        started = time.perf_counter()
        while not all(counts.values()):
            _step(engine, counts)
        answered, before = time.perf_counter(), sum(counts.values())
        while engine.has_unfinished():
            _step(engine, counts)
        firsts.append(answered - started)
        gaps.append((time.perf_counter() - answered) * batch / (batch * new - before))
    first, gap = median(firsts[1:]), median(gaps[1:])
    return Timing(batch, first, gap, batch * prompt / first, batch / gap)


def _step(engine: Engine, counts: dict[int, int]) -> None:
    for output in engine.step():
        if output.error:
            raise output.error
        counts[output.request_id] = len(output.token_ids)
