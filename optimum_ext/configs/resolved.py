"""The config as everything after `resolve` sees it."""

from .neuron_config import NeuronConfig

ResolvedConfig = NeuronConfig
