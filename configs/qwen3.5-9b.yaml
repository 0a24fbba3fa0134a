# yaml-language-server: $schema=schema.json
# Qwen/Qwen3.5-9B's language model on one Trainium2 chip, for chats. Only one layer in four has a KV cache.
task: text-generation     # without it, the commands load the vision tower too
target: trn2
tp_degree: 4
torch_dtype: bfloat16
batch_size: 8
sequence_length: 16384
is_prefix_caching: true   # caches snapshots of the recurrent state, so a chat's next turn skips the earlier ones
prefill_chunk_size: 512
context_encoding_buckets: [128, 512]
token_generation_buckets: [4096, 16384]
