"""`ResolvedConfig`: the settings as everything after `resolve` sees them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, InstanceOf

from .neuron_config import NeuronConfig, NxDNeuronConfig, Sections
from .target import CompilerSection, Target
from .tasks import TEXT_GENERATION, Task


class ResolvedConfig(CompilerSection, Sections):
    """Every setting of NxDNeuronConfig at its final value, and the sizes that follow. None means "off" or "any"."""

    target: Target
    task: Task
    weights_to_skip_layout_optimization: tuple[str, ...] = Field(exclude=True)
    neuron_config: InstanceOf[NeuronConfig] = Field(exclude=True, repr=False)
    """The same values in the user's class, with the record of what they set. It is what an artifact saves."""

    @classmethod
    def of(cls, config: NeuronConfig, unpacked: Sequence[str] | None = None) -> "ResolvedConfig":
        """From a config whose values are final. `unpacked` replaces its weights_to_skip_layout_optimization."""
        values = {name: value for name, value in config if name in NxDNeuronConfig.model_fields}
        values["task"] = config.task or TEXT_GENERATION
        unpacked = config.weights_to_skip_layout_optimization if unpacked is None else unpacked
        return cls(**values, weights_to_skip_layout_optimization=tuple(unpacked), neuron_config=config)

    def with_changes(self, **changes: Any) -> "ResolvedConfig":
        """A validated copy in which these settings count as given, and every other value stays as it is."""
        config, inputs = self.neuron_config, self.neuron_config.config_inputs
        values = {name: value for name, value in config if name in type(config).model_fields}
        changed = replace(inputs, given=inputs.given | changes).build(**(values | changes))
        return self.of(changed, self.weights_to_skip_layout_optimization)

    @property
    def is_length_automatic(self) -> bool:
        return "sequence_length" in self.neuron_config.config_inputs.automatic

    @property
    def ranks_per_stage(self) -> int:
        return self.tp_degree * self.ep_degree

    @property
    def chunk_size(self) -> int:
        """The most tokens that one row encodes in one call."""
        return min(self.max_context_length, self.n_active_tokens, self.prefill_chunk_size or self.max_context_length)

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.sequence_length // self.pa_block_size)

    @property
    def num_pages(self) -> int:
        """The pages of the KV pool, beside the scratch page. On a CPU or a GPU, memory may allow fewer."""
        return self.pa_num_blocks or self.max_batch_size * self.pages_per_sequence

    @property
    def context_lengths(self) -> tuple[int, ...]:
        """The lengths that a static graph pads a prompt's chunk to."""
        return _buckets_ending_at(self.context_encoding_buckets, self.chunk_size)

    @property
    def generation_lengths(self) -> tuple[int, ...]:
        """The lengths that a static graph pads a generating sequence to."""
        return _buckets_ending_at(self.token_generation_buckets, self.sequence_length)


def _buckets_ending_at(buckets: tuple[int, ...] | None, longest: int) -> tuple[int, ...]:
    return (*(bucket for bucket in buckets or () if bucket < longest), longest)
