"""What a config must agree with beyond itself: the model."""

import warnings

from ..artifact.source import Source
from ..checkpoint.names import GENERATION_CONFIG_NAME, MODEL_CONFIG_NAME
from ..configs.neuron_config import NeuronConfig
from ..configs.overrides import DTYPE_KEYS, TOKEN_KEYS
from ..configs.validated import require, suggest
from ..errors import ConfigError
from ..modeling.decoder import Decoder
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.layers.experts import Mixture
from ..modeling.layers.mlp import GatedMLP
from ..modeling.layers.norm import LayerNorm, PlainRMSNorm


def model_facts(decoder: Decoder) -> dict[str, bool]:
    """The settings that the checkpoint decides."""
    blocks = [stage.layer for stage in decoder.blocks]
    return {
        "glu_mlp": all(isinstance(block.mlp, GatedMLP | Mixture) for block in blocks),
        "qk_layernorm": any(isinstance(block.attention.key_norm, PlainRMSNorm | LayerNorm) for block in blocks),
    }


def check_overrides(source: Source, config: Hyperparameters) -> None:
    """An override that nothing reads would be ignored in silence."""
    known = {*config.keys_read, *TOKEN_KEYS, *DTYPE_KEYS}
    overrides = source.options.config_overrides or {}
    sections = {key.partition(".")[0] for key in known if "." in key}
    inner = [f"{name}.{key}" for name in sections & overrides.keys() for key in overrides[name] or ()]
    for key in (*overrides, *inner):
        if key not in known or (key in overrides and "." in key):
            raise ConfigError(
                f"config_overrides has {key!r}, which this {config.get('model_type')} model makes no use of."
                + suggest(key, known)
            )


def check_tokenizer(source: Source, decoder: Decoder) -> None:
    """One that was named apart from the model."""
    if (name := source.options.tokenizer) is None:
        return
    files, vocabulary = source.small_files, decoder.embedding.layer.vocabulary
    inner = source.json("tokenizer.json").get("model") if "tokenizer.json" in files else None
    if isinstance(inner, dict) and (size := len(inner.get("vocab") or ())) > vocabulary:
        warnings.warn(
            f"tokenizer={name!r} has {size:,} tokens, but the model has {vocabulary:,}. It may be another model's.",
            stacklevel=2,
        )
    configs = [source.json(own) for own in (MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME) if own in files]
    if all(config.get("eos_token_id") is None for config in configs):
        warnings.warn(
            f"{source.label} names no EOS token, so only a length will end an answer. "
            'Give its id as in config_overrides={"eos_token_id": 1}.',
            stacklevel=2,
        )


def check_against_model(config: NeuronConfig, decoder: Decoder, model_type: str) -> None:
    facts = model_facts(decoder)
    fixed: list[tuple[str, object, str]] = [
        ("glu_mlp", facts["glu_mlp"], f"has {'' if facts['glu_mlp'] else 'no '}gated MLPs"),
        (
            "qk_layernorm",
            facts["qk_layernorm"],
            f"has {'a' if facts['qk_layernorm'] else 'no'} norm on queries and keys",
        ),
    ]
    if not decoder.routers:
        unused = {"ep_degree": 1, "capacity_factor": None, "expert_quantization": config.quantization}
        fixed += [(name, works, "has no experts") for name, works in unused.items()]
    for name, works, reason in fixed:
        value = getattr(config, name)
        require(
            value == works,
            f"{name}={value!r} doesn't suit this {model_type} model, which {reason}. Use {name}={works!r}.",
        )
    positions = decoder.embedding.layer.learned_positions
    require(
        not positions or config.sequence_length <= positions,
        f"sequence_length={config.sequence_length} is beyond the {positions} positions that this {model_type} model "
        f"has learned. Use sequence_length={positions} or less.",
    )
    layers = len(decoder.blocks)
    require(
        config.pp_degree <= layers,
        f"pp_degree={config.pp_degree} needs a layer for each stage, but the model has {layers}. "
        f"Use pp_degree={layers} or less.",
    )
