"""What is refused before a weight is fetched or a graph compiled."""

import warnings

import torch

from ..artifact.ciphers import opening_cipher, sealing_cipher
from ..artifact.manifest import MANIFEST_NAME
from ..backends.cpu.toolchain import runnable_instruction_sets
from ..configs.neuron_config import NeuronConfig
from ..configs.validated import require
from ..errors import ArtifactError, DeviceError
from .compilation import why_not_cpu
from .neuron import check_neuron_host, check_neuron_settings
from .plan import Plan
from .ranks import check_ranks


def check_runnable(plan: Plan, *, must_run: bool = True, defer_compile: bool = False) -> None:
    """Without `must_run` the model is only exported, and Neuron compiles with no device."""
    _check_instruction_sets(plan, must_run)
    _check_encryption(plan, must_run)
    check_ranks(plan.config, plan.source.options, must_run)
    check_neuron_settings(plan, defer_compile)
    if plan.config._is_neuron and not defer_compile:
        check_neuron_host(plan, must_run)
    _ = plan.unpacked  # refuses a name that the model lacks
    require(
        not (plan.config.enforce_eager and plan.source.options.require_compiled),
        "require_compiled=True asks for compiled graphs, but enforce_eager=True. Use enforce_eager=False.",
    )
    if plan.config.target == "cuda" and not torch.cuda.is_available():
        raise DeviceError(f"target='cuda' needs a GPU, but torch {torch.__version__} finds none. Use target='cpu'.")


def _check_instruction_sets(plan: Plan, must_run: bool) -> None:
    if (named := plan.source.options.cpu_isa) is None:
        return
    require(
        not plan.config.enforce_eager and not why_not_cpu(),
        f"cpu_isa={','.join(named)} asks for compiled graphs, which takes Linux and enforce_eager=False.",
    )
    require(
        not must_run or plan.config.target == "cpu",
        f"cpu_isa={','.join(named)} is for exporting, or for running on a CPU, but target={plan.config.target!r}.",
    )
    if must_run and not set(named) & set(runnable := runnable_instruction_sets()):
        raise DeviceError(f"cpu_isa={','.join(named)}, but this CPU runs only {', '.join(runnable)}. Leave it out.")


def _check_encryption(plan: Plan, must_run: bool) -> None:
    source, options = plan.source, plan.source.options
    if source.encryption:
        opening_cipher(source.encryption, options, source.label)
    elif must_run and options.key_file is not None:
        if (source.location.folder / MANIFEST_NAME).exists():  # or plain weights could be slipped in
            raise ArtifactError(
                f"key_file is given, but {source.label} isn't encrypted. Leave it out, or export with it."
            )
        warnings.warn(f"{source.label} isn't encrypted, so key_file applies only to what is saved.", stacklevel=2)
    if options.encrypts:
        sealing_cipher(options, source.encryption)
    check_mappable(plan.config, bool(source.encryption) or options.encrypts)


def check_mappable(config: NeuronConfig, is_encrypted: bool) -> None:
    require(
        not (config.embedding_on_disk and is_encrypted),
        "embedding_on_disk=True maps the table from its file, which can't be done with encrypted weights. "
        "Use embedding_on_disk=False.",
    )
