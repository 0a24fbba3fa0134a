# yaml-language-server: $schema=schema.json
# Qwen/Qwen2.5-7B-Instruct, for requests that share a long system prompt, on this machine's device.
# Pin that prompt with `serve --system_prompt_file FILE --prefix_file FILE`.
torch_dtype: bfloat16
batch_size: 8
sequence_length: 4096
is_prefix_caching: true
pa_num_blocks: 1152       # pages of 32 tokens: eight full sequences, and 4096 tokens for cached prefixes
prefill_chunk_size: 512
# On Neuron a step is padded to the smallest bucket that fits.
context_encoding_buckets: [128, 512]
token_generation_buckets: [1024, 2048, 4096]
