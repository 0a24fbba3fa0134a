# yaml-language-server: $schema=schema.json
# A small chat model on a CPU, such as HuggingFaceTB/SmolLM2-360M-Instruct.
target: cpu
quantization: int8        # halves the weights, and reading them is what limits the speed of generation
batch_size: 4
sequence_length: 2048     # by default the model's limit, which takes longer to verify
is_prefix_caching: true   # reuses the KV of earlier turns. `chat` and `serve` turn it on anyway
