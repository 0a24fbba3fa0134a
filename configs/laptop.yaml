# yaml-language-server: $schema=schema.json
# A small chat model on a CPU, such as HuggingFaceTB/SmolLM2-360M-Instruct.
target: cpu
quantization: int8        # half the bytes, and generating is bound by reading them
batch_size: 4
sequence_length: 2048
is_prefix_caching: true   # a conversation's earlier turns aren't encoded again
