"""The error for a family that isn't supported: what it would need, judging by its config."""

import re
from collections.abc import Iterable

from ..errors import UnsupportedArchitectureError
from .hyperparameters import Hyperparameters

_GUIDE = "docs/guides/add-a-model.md in optimum-ext's repository"
# Patterns of keys, and of the names in layer_types, with what each calls for.
_NEW_LAYERS = {
    r"is_encoder_decoder|cross_attention_layers": "an encoder and cross-attention",
    r"index_topk|indexed_attention|sparse_attention": "sparse attention with an indexer",
    r"time_step_rank|mamba_dt_rank": "Mamba-1's selective scan",
    r"lru_width|rwkv|wkv|linear_attn_config": "another kind of recurrence",
    r"altup_|hc_mult": "several residual streams",
    r"pos_att_type": "disentangled attention",
}
_OUR_LAYERS = {
    r"kv_lora_rank": "latent attention",
    r"^(mamba_|ssm_|linear_)|state_size": "a recurrent mixer",
    r"type_vocab_size": "encoders",
    r"experts": "a mixture of experts",
    r"sliding_window": "sliding windows",
}


def missing_family(config: Hyperparameters, named: object, supported: Iterable[str]) -> UnsupportedArchitectureError:
    """`named` is the model_type at the top of config.json, which differs from `config`'s in a multimodal model."""
    values = config.as_dict()
    kinds = values.get("layer_types")
    words = [key for key, value in values.items() if value] + (list(map(str, kinds)) if isinstance(kinds, list) else [])

    def found(table: dict[str, str]) -> str:
        return " and ".join(need for pattern, need in table.items() if any(re.search(pattern, word) for word in words))

    if new := found(_NEW_LAYERS):
        need = f"new layers for {new}, beside a file that reads its config.json"
    else:
        ours = ", ".join(filter(None, ["attention", "MLPs", found(_OUR_LAYERS)]))
        need = f"only a short file that builds it from layers that exist ({ours})"
    inner = "" if named == values["model_type"] else f"whose language model is {values['model_type']!r:.200}, "
    return UnsupportedArchitectureError(
        f"config.json has model_type={named!r:.200}, {inner}which isn't supported. Its config suggests that it "
        f"needs {need}. {_GUIDE} shows how to add a family. If another package adds it, install that here. "
        f"Supported, also as the language model of a multimodal checkpoint: {', '.join(supported)}."
    )
