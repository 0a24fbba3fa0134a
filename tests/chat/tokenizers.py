"""A small tokenizer of each kind that published models have, and chat templates in their usual styles."""

import string
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from tests.checkpoints import byte_tokenizer

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]", "<|end|>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
ORDINARY = ["<table>", "\n\n"]  # added tokens that are text
KINDS = ["byte-level", "sentencepiece", "legacy sentencepiece", "unigram", "python"]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}"
)
# Its tokens for roles are built from pieces, and it deletes a switch from the text.
BUILT = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content.replace('/quiet', '') + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# It joins parts and messages with nothing between, and prints other data in every way that templates do.
JOINING = (
    "<s>{{ tools | tojson(ensure_ascii=True) }}{{ tools }}{{ note | lower }}"
    "{% for tool in tools or [] %}{% for key in tool.extras %}<{{ key }}>{% endfor %}{% endfor %}"
    "{% for m in messages %}{% if m.content is string %}{{ m.content | trim }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}</s>"
)
# It cuts the reasoning off earlier replies.
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and '</think>' in m.content %}"
    "{{ m.content.split('</think>')[-1].lstrip('\n') }}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@cache
def make_tokenizer(kind, template):
    tokenizer = byte_tokenizer() if kind == "byte-level" else ByT5Tokenizer(extra_ids=0) if kind == "python" else None
    if tokenizer is None:
        inner = _unigram() if kind == "unigram" else _sentencepiece(is_legacy=kind.startswith("legacy"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>")
    is_normalized = kind == "unigram"
    special = [AddedToken(each, special=True, normalized=is_normalized, rstrip=each == "<|end|>") for each in SPECIAL]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in (*MARKUP, *ROLES, *ORDINARY)])
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.chat_template = "<s>", "</s>", template
    return tokenizer


def control_tokens_of(tokenizer, ids):
    """Reasoning's marks are control tokens only to a template that has them."""
    markup = MARKUP if "<think>" in tokenizer.chat_template else MARKUP[2:]
    return [token for token in tokenizer.convert_ids_to_tokens(ids) if token in (*SPECIAL, *markup, *ROLES)]


def _sentencepiece(is_legacy):
    merges = [("▁", "G"), ("o", "o"), ("▁G", "oo"), ("▁Goo", "d"), ("▁", "d"), ("a", "y"), ("▁d", "ay"), ("<", "|")]
    pieces = ["<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_letters, *"<|"]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    inner = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if is_legacy:
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    return inner


def _unigram():
    """Its control tokens are pieces of its vocabulary too, and its normalizer makes them of full-width characters."""
    pieces = [("<unk>", 0.0), *((piece, 0.0) for piece in SPECIAL), *((each, -5.0) for each in string.printable)]
    inner = Tokenizer(models.Unigram(pieces, unk_id=0))
    inner.normalizer, inner.decoder = normalizers.NFKC(), decoders.Fuse()
    return inner
