# yaml-language-server: $schema=schema.json
# replit/replit-code-v1_5-3b, for completing code, on whatever device is there. Its repository's own code isn't run.
# For a bare copy of its weights, add --weight_file and --tokenizer.
torch_dtype: bfloat16
batch_size: 1
sequence_length: 4096
is_prefix_caching: true   # an editor sends nearly the same file again and again
speculation_length: 8     # code repeats itself, so guesses from the prompt are often right
