"""`NeuronModelForCausalLM` and `pipeline`: transformers' interface, on the engine."""
