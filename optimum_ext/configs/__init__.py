"""`NeuronConfig` and the other settings classes. Nothing here loads torch."""
