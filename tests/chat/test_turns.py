"""Ordinary histories reach templates that refuse some turns or leave them out."""

import pytest

from optimum_ext.chat.conversation import ChatOptions, encode_chat
from optimum_ext.chat.messages import ChatTemplate
from tests.chat.templates import tokenizer_for

CALLS = "{{ (m.tool_calls or []) | map(attribute='function') | map('tojson') | join('; ') }}"
TURN = "[{{ m.role }} {{ m.content }}" + CALLS + "]"
EACH = "{% for m in messages %}" + TURN + "{% endfor %}"
LATER = "{% for m in messages %}{% if m.role in ('system', 'developer') and not loop.first %}"
DROPS_LATER = LATER + "{% else %}" + TURN + "{% endif %}{% endfor %}"  # as gpt-oss's does
REFUSES_LATER = LATER + "{{ raise_exception('Only first.') }}{% endif %}{% endfor %}" + EACH  # as Qwen3.5's does
BY_TURNS = "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('By turns.') }}{% endif %}{% endfor %}"
GEMMA = "{% for m in messages %}" + BY_TURNS + EACH
MISTRAL = "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}" + BY_TURNS + EACH
CALL = '{"name": "f", "arguments": {}}'


def prompt(source, turns, **options):
    """A turn is its role and its content, or `call`."""
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    messages = [
        calling if turn == "call" else dict(zip(("role", "content"), turn.split(), strict=True))
        for turn in turns.split(", ")
    ]
    tokenizer = tokenizer_for(source)
    return tokenizer.decode(encode_chat(ChatTemplate(tokenizer), messages, ChatOptions(**options), dict).tokens)


@pytest.mark.parametrize("source", [DROPS_LATER, REFUSES_LATER], ids=["drops", "refuses"])
def test_a_later_system_message_joins_a_users_turn(source):
    turns = "system A, developer B, user C, system D, assistant E, developer F, user G, user H"
    assert prompt(source, turns) == "[system A\n\nB][user C\n\nD][assistant E][user F\n\nG][user H]"


@pytest.mark.parametrize(
    ("source", "turns", "expected"),
    [
        (
            EACH,
            "system A, system B, user C, system D, user E, user F",
            "[system A][system B][user C][system D][user E][user F]",
        ),
        (GEMMA, "system A, user B, assistant C, user D, user E", "[user A\n\nB][assistant C][user D\n\nE]"),
        (MISTRAL, "user A, user B, call, tool C, user D", f"[user A\n\nB][assistant {CALL}][tool C\n\nD]"),
    ],
    ids=["any", "gemma", "mistral"],
)
def test_turns_are_joined_only_where_the_template_needs_it(source, turns, expected):
    assert prompt(source, turns) == expected


def test_a_tool_gets_an_empty_description_where_the_template_needs_one():
    source = "{% for t in tools or [] %}{{ t.function.name + ' // ' + t.function.description }};{% endfor %}" + EACH
    assert prompt(source, "user A", tools=[{"function": {"name": "f"}}]) == "f // ;[user A]"
