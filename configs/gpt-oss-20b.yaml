# yaml-language-server: $schema=schema.json
# openai/gpt-oss-20b on one Trainium2 chip. Its experts stay in MXFP4, and each rank holds a quarter of them.
target: trn2
ep_degree: 4
torch_dtype: bfloat16
batch_size: 8
sequence_length: 8192
prefill_chunk_size: 512
context_encoding_buckets: [128, 512]
token_generation_buckets: [2048, 8192]
