"""The NeuronConfig hierarchy. Nothing here loads torch."""

from . import nxd  # noqa: F401  (registers NxDNeuronConfig, which a saved config may name)
