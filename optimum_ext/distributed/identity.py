"""Telling a worker which model to load, and whether all ranks have loaded the same one."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .._version import __version__
from ..artifact.learned import LearnedWeights
from ..artifact.manifest import WEIGHTS_FOLDER, digest
from ..artifact.source import Source
from ..checkpoint.names import MODEL_CONFIG_NAME
from ..configs.loading import LoadOptions, name_of
from ..configs.validated import require
from ..modeling.registry import registered_in
from ..plan.plan import Plan
from ..plan.ranks import HOST_SETTINGS
from ..plan.resolve import plan_from_resolved, resolved_settings
from .protocol import ModelSpec

_SAME = "Start every rank with the same model, settings and version."


def describe(plan: Plan) -> ModelSpec:
    """Describe a plan so that `plan_from` can rebuild it in a new process on this host."""
    source, model_type = plan.source, plan.source.json(MODEL_CONFIG_NAME)["model_type"]
    module = registered_in(model_type)
    require(
        module is None or (module != "__main__" and getattr(sys.modules.get(module), "__spec__", None) is not None),
        f"The architecture {model_type!r} is registered in the script or notebook itself, which the workers for "
        f"{plan.config.world_size} ranks don't run. Move it into a module, and import that.",
    )
    decrypt = source.options.decrypt if source.encryption == "custom" else None
    require(
        decrypt is None or name_of(decrypt) is not None,
        f"The workers for {plan.config.world_size} ranks must import decrypt, so it can't be a lambda or be defined in "
        "the script itself. Move it to the top level of a module.",
    )
    options = source.options.model_dump(mode="json", exclude={"decrypt", "encrypt", "tokenizer"})
    options |= {"revision": source.location.commit, "decrypt": decrypt and name_of(decrypt)}
    learned = source.learned.folder if source.learned else None
    return ModelSpec(source.location.id, options, resolved_settings(plan.config), module, learned)


def plan_from(spec: ModelSpec, rank: int) -> Plan:
    if spec.architecture_module:
        importlib.import_module(spec.architecture_module)
    source = Source(spec.model, LoadOptions(**spec.options))
    source.learned = LearnedWeights(spec.learned_folder) if spec.learned_folder else None
    return plan_from_resolved(source, spec.config, rank)


def identify(plan: Plan) -> dict[str, Any]:
    """Collect what must be the same on every rank and is known before a weight is read. Paths may differ."""
    source, manifest = plan.source, plan.source.manifest
    files = sorted(manifest.files[name].xxh3_128 for name in manifest.under(WEIGHTS_FOLDER)) if manifest else None
    values = {f"{name} in {MODEL_CONFIG_NAME}": value for name, value in source.json(MODEL_CONFIG_NAME).items()}
    facts = {"optimum-ext": __version__, "artifact": files and digest("".join(files).encode()), **values}
    per_host = (*HOST_SETTINGS, "checkpoint_id", "checkpoint_revision", "kv_scale_dir")
    return facts | {name: value for name, value in resolved_settings(plan.config).items() if name not in per_host}


def check_same(facts_by_rank: Sequence[Mapping[str, Any]]) -> None:
    expected = facts_by_rank[0]
    for rank, facts in enumerate(facts_by_rank):
        for name in {**expected, **facts}:
            found, wanted = repr(facts.get(name)), repr(expected.get(name))  # as text, NaN equals NaN
            require(
                found == wanted, f"Rank {rank} has another {name} than rank 0: {found:.80}, not {wanted:.80}. {_SAME}"
            )


def merge_digests(digests_by_rank: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Join the digests of the tensors that each rank has read, and refuse ranks that disagree about one."""
    merged: dict[str, tuple[str, int]] = {}
    for rank, digests in enumerate(digests_by_rank):
        for name, value in digests.items():
            known, first = merged.setdefault(name, (value, rank))
            require(known == value, f"Rank {rank} has other weights than rank {first}, such as {name}. {_SAME}")
    return {name: value for name, (value, _) in merged.items()}
