"""Chat templates that write reasoning and tool calls in each published format, and in two that nobody has seen."""

import re
from functools import cache

from tokenizers import AddedToken

from tests.checkpoints import byte_tokenizer


def template(call, *, calls=("", "", ""), reasoning=("<think>\n", "\n</think>\n\n"), content="", ends=None, prompt=""):
    """`call` is Jinja for one call `f`, and `calls` is what comes before, between and after several."""
    before, between, after = calls
    end, end_of_calls = ends or ("<|end|>", "<|end|>")
    parts = [
        "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}",
        "{% for m in messages %}<|start|>{{ m.role }}",
        "{% if m.role != 'assistant' %}: {{ m.tool_call_id }}{{ m.content }}<|end|>{% else %}",
        "{% if m.reasoning_content %}", text(reasoning[0]), "{{ m.reasoning_content }}",
        text(reasoning[1]), "{% endif %}",
        "{% if m.content %}", text(content), "{{ m.content }}{% endif %}",
        "{% if m.tool_calls %}", text(before), "{% for c in m.tool_calls %}{% set f = c.function %}", call,
        "{% if not loop.last %}", text(between), "{% endif %}{% endfor %}", text(after + end_of_calls),
        "{% else %}", text(end), "{% endif %}{% endif %}{% endfor %}",
        "{% if add_generation_prompt %}<|start|>assistant", text(prompt), "{{ cue }}{% endif %}",
    ]  # fmt: skip
    return "".join(parts)


def text(literal):
    return "{{ " + repr(literal) + " }}"


def pairs(before_key, before_value, after_value, before_other=None):
    other = text(before_other or before_value) + "{{ value | tojson }}"
    value = "{% if value is string %}" + text(before_value) + "{{ value }}{% else %}" + other + "{% endif %}"
    pair = text(before_key) + "{{ key }}" + value + text(after_value)
    return "{% for key, value in f.arguments.items() %}" + pair + "{% endfor %}"


ARGUMENTS = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + ARGUMENTS
ONLY_ONE = "{% if loop.index > 1 %}{{ raise_exception('One call a turn.') }}{% endif %}"
NINE = "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
GEMMA_VALUE = (
    """{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ '{' }}"""
    "{% for k, y in x | dictsort %}{{ k }}:{{ v(y) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif x is iterable %}[{% for y in x %}{{ v(y) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "hermes": template("<tool_call>\n" + OBJECT + "}\n</tool_call>", calls=("", "\n", "")),
    "llama": template(ONLY_ONE + OBJECT.replace('"arguments"', '"parameters"') + "}", ends=("<|end|>", "<|eom|>")),
    "qwen3.5": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + pairs("<parameter=", ">\n", "\n</parameter>\n")
        + "</function>\n</tool_call>",
        calls=("", "\n", ""),
        prompt="<think>\n",
    ),
    "mistral-nemo": template(NINE + OBJECT + ', "id": "{{ c.id }}"}', calls=("[TOOL_CALLS][", ", ", "]")),
    "mistral": template(
        NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + ARGUMENTS, reasoning=("[THINK]", "[/THINK]")
    ),
    "gemma4": GEMMA_VALUE
    + template(
        "<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>",
        reasoning=("<|channel>thought\n", "\n<channel|>"),
        ends=("<turn|>", "<|tool_response>"),
    ),
    "deepseek-v3": template(
        "<|tool▁call▁begin|>function<|tool▁sep|>{{ f.name + '\n```json\n' + f.arguments + '\n```' }}<|tool▁call▁end|>",
        calls=("<|tool▁calls▁begin|>", "\n", "<|tool▁calls▁end|>"),
    ),
    "deepseek-v3.2": template(
        '<|DSML|invoke name="{{ f.name }}">\n'
        + pairs('<|DSML|parameter name="', '" string="true">', "</|DSML|parameter>\n", '" string="false">')
        + "</|DSML|invoke>",
        calls=("\n\n<|DSML|function_calls>\n", "\n", "\n</|DSML|function_calls>"),
    ),
    "glm": template(
        "<tool_call>{{ f.name }}" + pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>") + "</tool_call>",
        reasoning=("<think>", "</think>"),
        ends=("", ""),
    ),
    "harmony": template(
        ONLY_ONE + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + ARGUMENTS,
        reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        content="<|channel|>final<|message|>",
        ends=("<|return|>", "<|call|>"),
    ).replace("reasoning_content", "thinking"),
    "kimi": template(
        "<|call_begin|>{{ c.id }}<|argument_begin|>" + ARGUMENTS + "<|call_end|>", calls=("<|calls|>", "", "<|done|>")
    ),
    "python": template(
        "{{ f.name }}({% for k, x in f.arguments.items() %}{{ k }}={{ x | pprint if x is boolean else x | tojson }}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        calls=("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    "unseen object": template(
        '{"with": ' + ARGUMENTS + ', "do": "{{ f.name }}"}',
        calls=("<<act>>", " & ", "<<done>>"),
        reasoning=("<ponder>", "</ponder>"),
    ),
    "unseen pairs": template(
        "<run {{ f.name }} #{{ loop.index }}>" + pairs("\n* ", " := ", " ;;") + "\n<over>",
        reasoning=("(((", ")))"),
    ),
}
# It lists the tools and names the mark, as Granite 3.1's does, and writes no call.
NAMING = (
    "{% if tools %}Answer with <|tool_call|> and a JSON list. {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}<|start|>assistant: "
)
_TAG = re.compile(r"""<\|[\w▁"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|</?(?:think|tool_call|arg_key|arg_value)>""")


@cache
def tokenizer_for(source, has_tokens=True):
    """A tokenizer of bytes. With `has_tokens` the template's tags are special tokens, and otherwise only its ends."""
    tokenizer = byte_tokenizer()
    ends = re.findall(r"<\|(?:end|eom|return|call)\|>|<turn\|>|<\|tool_response>", source)
    tags = sorted({*ends, *(_TAG.findall(source) if has_tokens else ())})
    tokenizer.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in tags])
    tokenizer.chat_template = source
    return tokenizer
