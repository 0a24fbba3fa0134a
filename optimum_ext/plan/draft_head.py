"""The plan for a model's draft head, which runs whole on the model's first rank."""

from dataclasses import replace
from typing import Any

from ..checkpoint.draft_head import DraftConfig
from ..checkpoint.names import DRAFT_PREFIX
from ..configs.neuron_config import NEURON_ONLY
from ..configs.parallel import DEGREES
from ..configs.resolved import ResolvedConfig
from ..modeling.draft_heads import build_draft_head
from .plan import Plan
from .precision import StoredSchemes, apply_precision, read_stored_schemes, with_schemes

_ON_ONE_RANK: dict[str, Any] = {
    **dict.fromkeys((*DEGREES, "local_ranks_size", "num_cores_per_group"), 1),
    **dict.fromkeys(("vocab_parallel", "sequence_parallel_enabled", "flash_decoding_enabled"), False),
    **{"start_rank_id": 0, "max_loras": 0, "embedding_on_disk": False, "capacity_factor": None, "kv_scale_dir": None},
}


def plan_draft_head(model: Plan, described: DraftConfig, reads_weights: bool) -> Plan:
    """It has the model's shapes and formats. Beside several Neuron ranks, which leave it no core, it is on the host."""
    source, changes = model.source.for_draft_head(), dict(_ON_ONE_RANK)
    if model.backend_class.fixed_shapes and model.config.world_size > 1:
        fields = type(model.config.neuron_config).model_fields
        changes |= {name: fields[name].get_default(call_default_factory=True) for name in NEURON_ONLY if name in fields}
        changes["target"] = "cpu"
        source.options = source.options.with_changes(device_ids=None)
    config = ResolvedConfig.of(model.config.with_changes(**changes).neuron_config, unpacked=())
    head = build_draft_head(model.decoder, described)
    shared = {part.name: part.scheme for part in head.stored() if part.scheme}
    stored = read_stored_schemes(source, head, reads_weights)
    if source.draft_files:  # which are floats, whatever the model's files are
        stored = StoredSchemes(stored.label, {}, {}, None)
    head = apply_precision(head, config, stored)
    schemes = {part.name: part.scheme for part in head.stored() if part.scheme and part.name.startswith(DRAFT_PREFIX)}
    return replace(model, source=source, decoder=with_schemes(head, schemes | shared), config=config)
