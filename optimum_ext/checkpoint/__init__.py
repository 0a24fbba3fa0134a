"""Other tools' files: Hugging Face checkpoints, PEFT adapters, quantized formats and optimum-neuron's exports."""
