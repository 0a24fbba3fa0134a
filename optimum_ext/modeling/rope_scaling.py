"""From a checkpoint's RoPE options, in any of the spellings that transformers has used, to frequencies.

Where config.json has an option in two places, the place that transformers 5 reads wins.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .hyperparameters import Hyperparameters
from .layers.positions import Rope

ORIGINAL = "original_max_position_embeddings"
_AT_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_KNOWN = {
    *(*_AT_TOP_LEVEL, ORIGINAL, "max_position_embeddings", "rope_type", "type", "factor", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "short_mscale", "long_mscale"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("llama_4_scaling_beta", "mrope_section", "mrope_interleaved"),
    "finetuned",  # a note in early YaRN checkpoints
}


def rope_section(config: Hyperparameters) -> dict[str, Any]:
    """The RoPE options, without their nulls. `rope_scaling`, if it is set, replaces all of `rope_parameters`."""
    newer, older = _section(config, "rope_parameters"), _section(config, "rope_scaling")
    theta = newer.get("rope_theta")
    if older and theta and "rope_theta" not in older and config.get("rope_theta") != theta:
        warnings.warn(
            f"config.json has rope_theta={theta} in rope_parameters, but its rope_scaling replaces that section, as "
            "in transformers. Move the scaling into rope_parameters to use both.",
            stacklevel=2,
        )
    return older or newer


def with_rope_section(config: Hyperparameters, section: dict[str, Any]) -> Hyperparameters:
    return config.with_values(rope_scaling=section, rope_parameters=None)


def rope_by_layer_type(config: Hyperparameters) -> dict[str, Hyperparameters]:
    """The configs of the full and the sliding layers, each with its RoPE options as transformers reads them.

    Families with a RoPE for each merge `rope_scaling` into the full layers' section, take the original length from a
    section alone, and take YaRN's `truncate` from beside the sections.
    """
    ropes = Hyperparameters(config.section("rope_parameters"))
    ropes.only(factor=None)  # a scaling here wouldn't say which layers it is for

    def options(kind: str, scaling: dict[str, Any]) -> Hyperparameters:
        section = ropes.section(kind) or {"rope_type": "default"}
        section |= scaling | {"truncate": ropes.get("truncate", True)}
        return with_rope_section(config, section).with_values(**{ORIGINAL: None})

    local = options("sliding_attention", {}).with_values(rope_theta=config.number("rope_local_base_freq", 1e4))
    return {"full_attention": options("full_attention", config.section("rope_scaling")), "sliding_attention": local}


def with_default_rope(config: Hyperparameters, section: dict[str, Any]) -> Hyperparameters:
    """The config with a family's RoPE options, if it has none of its own."""
    return config if rope_section(config) else with_rope_section(config, section)


def rope_type(section: dict[str, Any]) -> Any:
    """The name of a section's scaling, unchecked."""
    return section.get("rope_type", section.get("type", "default"))


def check_rope_overrides(overrides: dict[str, Any]) -> None:
    """Refuse RoPE options that would have no effect. A checkpoint may hold such options, but an override may not."""
    given = Hyperparameters(overrides)
    for key in ("rope_parameters", "rope_scaling"):
        section = _section(given, key)
        by_layer_type = [inner for inner in section.values() if isinstance(inner, dict)]
        for values in by_layer_type or [section]:
            options = Hyperparameters(values)
            options.only(**dict.fromkeys(sorted(values.keys() - _KNOWN)))
            if "factor" in options and "rope_type" not in options and "type" not in options:
                options.reject("factor", "given with a rope_type")


def read_rope(config: Hyperparameters, head_size: int, interleaved: bool = False) -> Rope:
    section, longest = rope_section(config), config.integer("max_position_embeddings", 2048)
    values = {ORIGINAL: longest} | {key: config.get(key) for key in _AT_TOP_LEVEL} | section
    values |= {ORIGINAL: config.get(ORIGINAL, values[ORIGINAL]), "max_position_embeddings": longest}
    options = Hyperparameters(values)
    options.only(full_attention=None, sliding_attention=None)  # a family with a RoPE for each has taken them apart
    kind = options.choice("rope_type" if "rope_type" in options else "type", _SCALINGS, "default")
    if kind == "default" and options.get("factor", 1) != 1:
        warnings.warn(
            f"config.json has a RoPE scaling with factor={options.get('factor')}, which is passed over, as in "
            "transformers, since no rope_type names the scaling. Add rope_type beside it to apply it.",
            stacklevel=2,
        )
    if kind in ("linear", "yarn") and "factor" in options:  # these often leave max_position_embeddings as it was
        longest = max(longest, int(options.number("factor") * options.integer(ORIGINAL)))
    frequencies = _unscaled_frequencies(options, head_size, spans_head=kind == "proportional")
    return replace(_SCALINGS[kind](frequencies, options), longest=longest, interleaved=interleaved)


def _section(config: Hyperparameters, key: str) -> dict[str, Any]:
    """Read a RoPE section, where any false value means none. A null `truncate` is false, as in transformers."""
    if not (given := config.get(key)):
        return {}
    section = config.section(key)
    return section | {"truncate": False} if given.get("truncate", True) is None else section


def _unscaled_frequencies(options: Hyperparameters, head_size: int, spans_head: bool) -> Tensor:
    """A frequency for each rotated pair. With `spans_head`, a whole head's, with zeros past the rotated part."""
    rotated = int(head_size * options.number("partial_rotary_factor", 1.0))
    size = head_size if spans_head else rotated
    if not 0 < size + size % 2 <= head_size:
        key = "partial_rotary_factor" if "partial_rotary_factor" in options else "head_dim"
        options.reject(key, f"such that an even part of a head of {head_size} is rotated")
    frequencies = 1.0 / options.number("rope_theta", 10000.0) ** (torch.arange(0, size, 2).float() / size)
    if spans_head:
        frequencies[rotated // 2 :] = 0
    return frequencies


def _rope(frequencies: Tensor, amplitude: float = 1.0, long_beyond: int | None = None) -> Rope:
    """A Rope from frequencies[regimes, rotated values / 2]."""
    regimes, half = frequencies.shape
    return Rope(2 * half, frequencies, frequencies.new_full((regimes,), amplitude), long_beyond=long_beyond)


def _stretch(options: Hyperparameters) -> float:
    return options.number("factor", options.integer("max_position_embeddings") / options.integer(ORIGINAL))


def _blend(frequencies: Tensor, factor: float, slowed: Tensor) -> Tensor:
    """Divide each frequency by the factor, to the degree given, from 0 to 1."""
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1))[None]


def _llama3(frequencies: Tensor, options: Hyperparameters) -> Rope:
    low, high = options.number("low_freq_factor"), options.number("high_freq_factor")
    turns = frequencies * options.integer(ORIGINAL) / math.tau
    slowed = (high - turns) / (high - low) if high > low else (turns < low).float()
    return _rope(_blend(frequencies, options.number("factor"), slowed))


def _yarn(frequencies: Tensor, options: Hyperparameters) -> Rope:
    factor, count = _stretch(options), len(frequencies)

    def index_that_turns(times: float) -> float:
        return count * math.log(options.integer(ORIGINAL) / (times * math.tau), options.number("rope_theta", 10000.0))

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low = index_that_turns(options.number("beta_fast", 0, or_zero=True) or 32)
    high = index_that_turns(options.number("beta_slow", 0, or_zero=True) or 1)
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
    original = options.integer(ORIGINAL, least=2)
    amplitude = math.sqrt(1 + math.log(max(_stretch(options), 1), original))
    return _rope(frequencies / factors, options.number("attention_factor", amplitude), long_beyond=original)


def _dynamic(frequencies: Tensor, options: Hyperparameters) -> Rope:
    """Dynamic NTK scaling changes nothing up to max_position_embeddings, which is as far as it is implemented."""
    return replace(_rope(frequencies[None]), limit=options.integer("max_position_embeddings"))


_SCALINGS: dict[str, Callable[[Tensor, Hyperparameters], Rope]] = {
    "default": lambda frequencies, _: _rope(frequencies[None]),
    "mrope": lambda frequencies, _: _rope(frequencies[None]),  # in text, its three axes all count the tokens
    "linear": lambda frequencies, options: _rope(frequencies[None] / options.number("factor")),
    "proportional": lambda frequencies, options: _rope(frequencies[None] / options.number("factor", 1)),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
