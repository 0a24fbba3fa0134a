"""What the degrees of parallelism must agree with, and what follows from them: in the model, and on this machine."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ..backends.cores import allowed_cpus
from ..configs.loading import LoadOptions
from ..configs.neuron_config import NeuronConfig
from ..configs.parallel import DEGREES, ParallelSection
from ..configs.validated import require
from ..errors import DeviceError, UnsupportedSettingError
from ..modeling.decoder import Decoder
from .sharding import copies_of
from .torchrun import AloneWarning, Torchrun

HOST_SETTINGS = ("start_rank_id", "local_ranks_size")
_WITHIN_A_STAGE = ("vocab_parallel", "sequence_parallel_enabled", "flash_decoding_enabled")


def lowered(settings: Mapping[str, Any], fixed: Mapping[str, Any], target: str) -> dict[str, Any]:
    """The changes to an artifact's settings with which it has a core or a GPU for each rank. `fixed` ones stay."""
    asked = ParallelSection(**{name: settings[name] for name in DEGREES if name in settings})
    room = torch.cuda.device_count() if target == "cuda" else len(allowed_cpus())
    if (torchrun := Torchrun.find()) is not None:
        room = torchrun.world_size
    if asked.world_size <= room:
        return {}
    room //= math.prod(getattr(asked, name) for name in DEGREES if name in fixed)
    changes: dict[str, Any] = {}
    for name in ("tp_degree", "ep_degree", "pp_degree"):
        if name not in fixed:
            if (degree := max(1, min(getattr(asked, name), room))) < getattr(asked, name):
                changes[name] = degree
            room //= degree
    if changes and settings.get("flash_decoding_enabled") and "flash_decoding_enabled" not in fixed:
        changes["flash_decoding_enabled"] = False
    return changes


def work_out(config: NeuronConfig, decoder: Decoder, named: Mapping[str, Any]) -> None:
    """Put in the values that follow from the model and from torchrun, without marking them as the user's."""
    width = config.ranks_per_stage
    size = _kv_group(config, decoder) if config.flash_decoding_enabled else 1
    require(
        config.num_cores_per_group == size or "num_cores_per_group" not in config.model_fields_set,
        f"num_cores_per_group={config.num_cores_per_group}, but with these degrees {size} of this model's ranks would "
        f"hold one KV head. Use num_cores_per_group={size}, or leave it out.",
    )
    config.__dict__["num_cores_per_group"] = size
    if config.world_size > 1 and (torchrun := Torchrun.find()) and torchrun.world_size == config.world_size:
        actual = zip(HOST_SETTINGS, (torchrun.rank - torchrun.local_rank, torchrun.local_size), strict=True)
        config.__dict__.update({name: value for name, value in actual if name not in config.model_fields_set})
    idle = [name for name in _WITHIN_A_STAGE if getattr(config, name)]
    idle += ["rpl_reduce_dtype"] * (config.rpl_reduce_dtype != config.torch_dtype)
    for name in (name for name in idle if name in named):
        if width == 1:
            warnings.warn(f"{name} has no effect unless tp_degree or ep_degree is above 1.", stacklevel=2)
        elif name == "flash_decoding_enabled" and size == 1:
            warnings.warn(f"{name} has no effect, since no two of the {width} ranks hold one KV head.", stacklevel=2)


def _kv_group(config: NeuronConfig, decoder: Decoder) -> int:
    width, page = config.ranks_per_stage, config.pa_block_size
    size, *others = {max(1, copies_of(stage.layer.attention, width)) for stage in decoder.blocks}
    require(not others, "flash_decoding_enabled=True needs the same KV heads in every layer. Leave it out.")
    require(
        width % size == 0,
        f"flash_decoding_enabled=True has {size} ranks share each KV head, but {width} ranks don't divide into such "
        f"groups. Use a tp_degree that is a multiple of the {decoder.blocks[0].layer.attention.kv_heads} KV heads.",
    )
    require(
        page % size == 0,
        f"flash_decoding_enabled=True splits each page among {size} ranks, but pa_block_size={page} doesn't divide. "
        f"Use pa_block_size={page + -page % size}.",
    )
    return size


def warn_if_alone(config: NeuronConfig) -> None:
    if config.world_size == 1 and (torchrun := Torchrun.find()) and torchrun.world_size > 1:
        warnings.warn(
            f"torchrun started {torchrun.world_size} ranks, but tp_degree, pp_degree and ep_degree are 1, so they "
            f"don't work together. Use degrees whose product is {torchrun.world_size}.",
            AloneWarning,
            stacklevel=2,
        )


def check_ranks(config: NeuronConfig, options: LoadOptions, must_run: bool) -> None:
    """That this host can have the ranks that the config gives it."""
    world, ids, torchrun = config.world_size, options.device_ids, Torchrun.find()
    if ids is not None and config.target == "cpu":
        raise UnsupportedSettingError(
            f"device_ids={list(ids)} names GPUs or Neuron cores, but the target is cpu, whose ranks share the cores "
            "that this process may use. Leave it out, and choose those with taskset."
        )
    start, size = 0, world
    if torchrun and world > 1:
        require(
            torchrun.world_size == world,
            f"tp_degree, pp_degree and ep_degree make {world} ranks, but torchrun started {torchrun.world_size}. "
            "Change the degrees, or --nnodes and --nproc_per_node; `plan --nnodes` prints each host's command.",
        )
        start, size = torchrun.rank - torchrun.local_rank, torchrun.local_size
    require(
        (config.start_rank_id, config.local_ranks_size) == (start, size) or (config.is_neuron and not must_run),
        f"start_rank_id={config.start_rank_id} and local_ranks_size={config.local_ranks_size}, but this host has "
        f"{size} ranks from rank {start}. Leave them out: they follow torchrun, which is how to use several hosts.",
    )
    require(
        ids is None or len(ids) == size,
        f"device_ids={list(ids or ())} names {len(ids or ())} devices, but this host has {size} ranks. Name one each.",
    )
    if config.target == "cuda" and 0 < (count := torch.cuda.device_count()) <= max(ids or [size - 1]):
        asked = f"device_ids={list(ids)}" if ids else f"This host's {size} ranks need as many GPUs"
        raise DeviceError(f"{asked}, but torch finds {count}. Use lower degrees, or device_ids below {count}.")
