import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_ext.server.bodies import Chat
from optimum_ext.server.replies import Reply
from optimum_ext.server.templates import render
from tests.checkpoints import byte_tokenizer
from tests.server.parrot import LLAMA

F, G = '{"name": "f", "arguments": {"a": "</tool_call>"}}', '{"parameters": {"b": 1}, "name": "g"}'
CALLS = [("f", '{"a": "</tool_call>"}'), ("g", '{"b": 1}')]
FRAGMENTS = [
    F,
    G,
    *"<{ \n;x",
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<function=f>",
    "</function>",
    "{}",
]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"So.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "So.", CALLS),
        (f"<tool_call>{F}", "", CALLS[:1]),
        (f"<|python_tag|>{F}; {G}", "", CALLS),
        ('<function=g>{"b": 1}</function>', "", CALLS[1:]),
        ('{"name": "f", "parameters": {"big": 1e999}}', "", [("f", '{"big": 1e999}')]),
        ('<tool_call>{"name": "f", "argu', None, []),
        ('<tool_call>{"name": "unknown"}</tool_call>', None, []),
        ('{"name": "f"}', None, []),
        (" 1 < 2, and a <think> here is text \n", None, []),
    ],
)
def test_calls_are_found_and_what_isnt_one_stays_text(text, content, calls):
    assert Reply({"f", "g"}, False).feed(text, True) == ("", text if content is None else content, calls)


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, "<|python_tag|>"]), max_size=8).map("".join),
    st.booleans(),
    st.sampled_from([None, "bare", "marked"]),
)
def test_a_reply_read_a_character_at_a_time_joins_to_the_whole(text, is_thinking, only):
    reply = Reply({"f", "g"}, is_thinking, only)
    reasoning, content, calls = zip(*(reply.feed(own, False) for own in text), reply.feed("", True), strict=True)
    gathered = "".join(reasoning), "".join(content), [call for own in calls for call in own]
    assert gathered == Reply({"f", "g"}, is_thinking, only).feed(text, True)


@pytest.mark.parametrize(("only", "bound"), [("bare", 0), ("marked", 1)])
def test_under_a_grammar_no_call_is_read_in_a_form_that_it_leaves_free(only, bound):
    texts = [G, f"<tool_call>{G}</tool_call>", "<function=g>{}</function>"]
    assert [index for index, text in enumerate(texts) if Reply({"g"}, False, only).feed(text, True).calls] == [bound]


def test_llamas_template_gets_one_call_a_turn_with_its_result():
    tokenizer, calls = byte_tokenizer(), [{"id": own, "function": {"name": own, "arguments": "{}"}} for own in "fg"]
    tokenizer.chat_template = LLAMA
    results = [{"role": "tool", "content": own.upper(), "tool_call_id": own} for own in "gf"]
    body = Chat(messages=[{"role": "assistant", "tool_calls": calls}, *results])
    text = render(tokenizer, [], body.messages, body, []).text
    assert text == "[assistant]  calls f for |[tool] F|[assistant]  calls g for |[tool] G|"


def test_a_template_without_tools_gets_them_as_plain_turns():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    results = [{"role": "tool", "content": text} for text in "AB"]
    tools = [{"type": "function", "function": {"name": "f", "description": "Does {it}."}}]
    body = Chat(messages=[{"role": "assistant", "tool_calls": [call]}, *results], tools=tools)
    text = render(byte_tokenizer(), [{"role": "system", "content": "Be kind."}], body.messages, body, body.tools).text
    system, _, rest = text.partition("\n[assistant] ")
    assert (system[:20], '{"name": "f", "description": "Does {it}."}' in system) == ("<s>[system] Be kind.", True)
    assert rest == (
        '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>\n'
        "[user] <tool_response>\nA\n</tool_response>\n<tool_response>\nB\n</tool_response>\n[assistant]"
    )
