# yaml-language-server: $schema=schema.json
# meta-llama/Llama-3.1-8B-Instruct on the four logical cores of one Trainium2 chip.
target: trn2
tp_degree: 4
vocab_parallel: true      # without it, each rank would hold the whole embedding and head, 2 GB
torch_dtype: bfloat16
batch_size: 16
sequence_length: 8192
prefill_chunk_size: 1024  # a long prompt delays other requests by only one chunk at a time
on_device_sampling: true
context_encoding_buckets: [256, 1024]
token_generation_buckets: [2048, 8192]
