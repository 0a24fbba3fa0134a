# yaml-language-server: $schema=schema.json
# meta-llama/Llama-3.1-8B-Instruct on both cores of one Inferentia2 chip.
target: inf2
tp_degree: 2              # the weights alone would fill one core's 16 GiB
torch_dtype: bfloat16
batch_size: 4
sequence_length: 4096
on_device_sampling: true  # only token ids leave the device
# Each bucket is another program to compile.
context_encoding_buckets: [512, 2048, 4096]
token_generation_buckets: [1024, 4096]
