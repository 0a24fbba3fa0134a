"""A real checkpoint that says what a test wants: each token's successor is set in its weights."""

import itertools

import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM

from tests.chat.templates import TEMPLATES
from tests.checkpoints import EOS, SIZES, byte_tokenizer

# The cue is the prompt's last token, and so picks the script. Without one, a chat with tools gets a call and an answer.
_CUE = (
    "{{ '<think>' if cue == '@open' else cue or '@' ~ ('call' if tools and messages[-1].role == 'user' else 'think') }}"
)
HERMES = TEMPLATES["hermes"].replace("{{ cue }}", _CUE)
LLAMA = TEMPLATES["llama"].replace("<|eom|>", "<|end|>").replace("think>", "unused>").replace("reasoning_content", "x")
SCRIPTS = [
    ["@wide", ("🙂",), " and ", ("你",), "!!"],
    ["@stop", "one ", "two EN", "D OF", " IT three"],
    ["@think", "<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is", " four."],
    [
        "@call",
        "Wait.\n",
        "<tool_call>",
        '\n{"name": "weather", "argu',
        'ments": {"ci',
        'ty": "Oslo"}}\n',
        "</tool_call>",
    ],
    ["@patch", '<tool_call>{"name": "files__patch", "arguments": {"input": "a', '\\n\\"b"}}</tool_call>'],
    ["@bare", "<|python_tag|>", '{"name": "weather", "para', 'meters": {"city": "Oslo"}}'],
]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def build_parrot(folder, scripts, special, template):
    """A script is a cue and then the tokens that follow it, each of which must always have the one successor.

    A string is one token, and a tuple of one is spelt in bytes.
    """
    tokenizer = byte_tokenizer()
    words = [word for script in scripts for word in script if isinstance(word, str)]
    spelt = {word: tokenizer.encode(word[0], add_special_tokens=False) for script in scripts for word in script}
    tokenizer.add_tokens([AddedToken(word, special=word in special, normalized=False) for word in words])
    tokenizer.chat_template = template
    size = len(tokenizer)
    sizes = {"vocab_size": size, "hidden_size": 384, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    config = AutoConfig.for_model("llama", **SIZES | sizes)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    model.model.embed_tokens.weight.copy_(torch.eye(size, 384))
    model.lm_head.weight[EOS] = 0.1  # so a grammar that forces it off its script lets it end when it may
    model.lm_head.weight[tokenizer.convert_tokens_to_ids('"')] = 0.05  # and close a string
    for script in scripts:
        each = ([tokenizer.convert_tokens_to_ids(word)] if word in words else spelt[word] for word in script)
        for token, successor in itertools.pairwise([*itertools.chain(*each), EOS]):
            model.lm_head.weight[successor, token] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
