# yaml-language-server: $schema=schema.json
# microsoft/Phi-3.5-MoE-instruct on eight logical cores of Trainium2: two stages of 16 layers, on four ranks each.
target: trn2
tp_degree: 4
pp_degree: 2
torch_dtype: bfloat16
batch_size: 8
max_batch_size: 16        # so that each stage has a batch to work on
sequence_length: 4096     # past this, LongRoPE switches factors and a sequence is prefilled again
prefill_chunk_size: 512
context_encoding_buckets: [128, 512]
token_generation_buckets: [1024, 4096]
