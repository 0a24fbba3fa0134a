"""What a config must agree with beyond itself: the model, and what this version has built."""

from ..configs.neuron_config import NeuronConfig
from ..configs.nxd import NxDNeuronConfig
from ..configs.validated import require
from ..errors import UnsupportedSettingError
from ..modeling.decoder import Decoder

_NOT_BUILT = {
    "the Neuron back end": ("neuron_route", "logical_nc_config", "cc_pipeline_tiling_factor"),
    "split prefill and decode": ("role",),
    "chunked prefill": ("prefill_chunk_size", "is_chunked_prefill"),
    "prefix caching": ("is_prefix_caching",),
    "on-device sampling": ("async_mode", "on_device_sampling", "max_topk", "output_logits"),
    "speculation": ("speculation_length",),
    "parallelism": ("tp_degree", "pp_degree", "vocab_parallel", "sequence_parallel_enabled", "flash_decoding_enabled"),
    "quantization": ("quantization", "kv_cache_dtype"),
    "a memory-mapped embedding": ("embedding_on_disk",),
}


def check_against_model(config: NeuronConfig, decoder: Decoder, model_type: str) -> None:
    for name, works, lack in (
        ("ep_degree", 1, "has no experts"),
        ("capacity_factor", None, "has no experts"),
        ("expert_quantization", config.quantization, "has no experts"),
        ("glu_mlp", True, "has gated MLPs"),
        ("qk_layernorm", False, "has no norm on queries and keys"),
    ):
        value = getattr(config, name)
        require(
            value == works,
            f"{name}={value!r} doesn't suit this {model_type} model, which {lack}. Use {name}={works!r}.",
        )
    layers = len(decoder.blocks)
    require(
        config.pp_degree <= layers,
        f"pp_degree={config.pp_degree} needs a layer for each stage, but the model has {layers}. "
        f"Use pp_degree={layers} or less.",
    )


def refuse_unbuilt(config: NeuronConfig) -> None:
    values, plain = config.model_dump(), NxDNeuronConfig(target=config.target)
    # Each setting, with the feature that it calls for at any value but one.
    needs: dict[str, tuple[str, object]] = {
        name: (feature, getattr(plain, name))
        for feature, names in _NOT_BUILT.items()
        for name in names
        if name in values
    }
    needs["max_batch_size"] = "sequences taking turns", config.batch_size
    needs["rpl_reduce_dtype"] = "parallelism", values["torch_dtype"]
    if config.target not in ("cpu", "cuda"):
        needs["target"] = "the Neuron back end", "cpu"
    if config.n_active_tokens < config.max_context_length:
        needs["n_active_tokens"] = "chunked prefill", config.max_context_length
    refused = [name for name, (_, works) in needs.items() if values[name] != works]
    if refused:
        raise UnsupportedSettingError(
            " ".join(
                f"{name}={values[name]!r} needs {needs[name][0]}, which this version doesn't have. "
                f"Use {name}={needs[name][1]!r}."
                for name in [name for name in refused if name in config.model_fields_set] or refused
            )
        )
