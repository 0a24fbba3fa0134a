"""From a checkpoint's RoPE options, in any of the spellings that transformers has used, to frequencies."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .hyperparameters import Hyperparameters
from .layers.positions import Rope

_ORIGINAL = "original_max_position_embeddings"
_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_KNOWN = {
    *(*_AT_TOP_LEVEL, _ORIGINAL, "max_position_embeddings", "rope_type", "type", "factor", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    "finetuned",  # a note in early YaRN checkpoints
}


def rope_section(config: Hyperparameters) -> dict[str, Any]:
    newer = config.section("rope_parameters")
    if older := config.section("rope_scaling"):
        return {key: newer[key] for key in _AT_TOP_LEVEL if key in newer} | older
    return newer


def with_rope_section(config: Hyperparameters, section: dict[str, Any]) -> Hyperparameters:
    return config.with_values(rope_scaling=section, rope_parameters=None)


def read_rope(config: Hyperparameters, head_size: int, interleaved: bool = False) -> Rope:
    section, longest = rope_section(config), config.integer("max_position_embeddings", 2048)
    values = {_ORIGINAL: longest} | {key: config.get(key) for key in _AT_TOP_LEVEL} | section
    values |= {_ORIGINAL: config.get(_ORIGINAL, values[_ORIGINAL]), "max_position_embeddings": longest}
    options = Hyperparameters(values)
    kind = options.choice("rope_type" if "rope_type" in options else "type", _SCALINGS, "default")
    if "factor" in options and "rope_type" not in options and "type" not in options:
        options.reject("factor", "given with a rope_type")
    options.only(**dict.fromkeys(sorted(section.keys() - _KNOWN)))

    size = int(head_size * options.number("partial_rotary_factor", 1.0))
    if size % 2 or not 0 < size <= head_size:
        key = "partial_rotary_factor" if "partial_rotary_factor" in options else "head_dim"
        options.reject(key, f"such that an even part of a head of {head_size} is rotated")
    frequencies = 1.0 / options.number("rope_theta", 10000.0) ** (torch.arange(0, size, 2).float() / size)
    if kind in ("linear", "yarn") and "factor" in options:  # these often leave max_position_embeddings as it was
        longest = max(longest, int(options.number("factor") * options.integer(_ORIGINAL)))
    return replace(_SCALINGS[kind](frequencies, options), longest=longest, interleaved=interleaved)


def _rope(frequencies: Tensor, amplitude: float = 1.0, long_beyond: int | None = None) -> Rope:
    """frequencies[regimes, rotated values / 2]"""
    regimes, half = frequencies.shape
    return Rope(2 * half, frequencies, frequencies.new_full((regimes,), amplitude), long_beyond=long_beyond)


def _stretch(options: Hyperparameters) -> float:
    return options.number("factor", options.integer("max_position_embeddings") / options.integer(_ORIGINAL))


def _blend(frequencies: Tensor, factor: float, slowed: Tensor) -> Tensor:
    """Divide each frequency by the factor, to the degree given, from 0 to 1."""
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1))[None]


def _llama3(frequencies: Tensor, options: Hyperparameters) -> Rope:
    low, high = options.number("low_freq_factor"), options.number("high_freq_factor")
    turns = frequencies * options.integer(_ORIGINAL) / math.tau
    slowed = (high - turns) / (high - low) if high > low else (turns < low).float()
    return _rope(_blend(frequencies, options.number("factor"), slowed))


def _yarn(frequencies: Tensor, options: Hyperparameters) -> Rope:
    factor, count = _stretch(options), len(frequencies)

    def index_that_turns(times: float) -> float:
        return count * math.log(options.integer(_ORIGINAL) / (times * math.tau), options.number("rope_theta", 10000.0))

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low, high = index_that_turns(options.number("beta_fast", 32)), index_that_turns(options.number("beta_slow", 1))
    if options.switch("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    amplitude = gain(1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        amplitude = gain(options.number("mscale")) / gain(options.number("mscale_all_dim"))
    slowed = (torch.arange(count) - low) / (high - low or 0.001)
    return _rope(_blend(frequencies, factor, slowed.float()), options.number("attention_factor", amplitude))


def _longrope(frequencies: Tensor, options: Hyperparameters) -> Rope:
    factors = torch.tensor([options.numbers(key, len(frequencies)) for key in ("short_factor", "long_factor")])
    original = options.integer(_ORIGINAL, least=2)
    amplitude = math.sqrt(1 + math.log(max(_stretch(options), 1), original))
    return _rope(frequencies / factors, options.number("attention_factor", amplitude), long_beyond=original)


_SCALINGS: dict[str, Callable[[Tensor, Hyperparameters], Rope]] = {
    "default": lambda frequencies, _: _rope(frequencies[None]),
    "linear": lambda frequencies, options: _rope(frequencies[None] / options.number("factor")),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
