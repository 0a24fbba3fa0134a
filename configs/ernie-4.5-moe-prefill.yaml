# yaml-language-server: $schema=schema.json
# The prefill node for baidu/ERNIE-4.5-21B-A3B-PT, on eight logical cores of Trainium2.
# The decode nodes that call it need the same quantization.
target: trn2
role: prefill              # no token-generation program is compiled
ep_degree: 8               # 8 of a layer's 64 experts on each rank
torch_dtype: bfloat16
quantization: int8
expert_quantization: int4  # the experts are nine tenths of the weights
batch_size: 1
max_batch_size: 4
continuous_batching: true  # automatic only if batch_size is above 1
sequence_length: 4096
prefill_chunk_size: 1024
context_encoding_buckets: [256, 1024]
token_generation_buckets: [1024, 4096]  # on a prefill node, the lengths that a prompt's later chunks attend over
