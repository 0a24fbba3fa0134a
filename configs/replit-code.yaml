# yaml-language-server: $schema=schema.json
# replit/replit-code-v1_5-3b, for completing code, on this machine's device. Its repository's code isn't run.
# If its weights or tokenizer aren't beside config.json, add --weight_file or --tokenizer.
torch_dtype: bfloat16
batch_size: 1             # for one user. `serve` would choose a larger batch
sequence_length: 4096
is_prefix_caching: true   # an editor sends nearly the same file again and again
speculation_length: 8     # up to 8 draft tokens a step, looked up in the prompt, since code repeats itself
