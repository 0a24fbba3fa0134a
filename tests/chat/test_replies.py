import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_ext.chat.forms import COMMON_CALLS, CallForm, Pairs, ReplyForm
from optimum_ext.chat.replies import ReplyFormat, ReplyParser, calls_of

F, G = '{"name": "f", "arguments": {"a": "</tool_call>"}}', '{"parameters": {"b": 1}, "name": "g"}'
CALLS = [("f", '{"a": "</tool_call>"}'), ("g", '{"b": 1}')]
TOOLS = {"f": {"s": ("string",), "n": ("number",), "o": ("string", "null"), "l": ("array",)}, "g": {}}
XML = CallForm("<f=", "</f><f=", "</f>", "pairs", after_name=">", pairs=Pairs("<p=", ">\n", ">\n", "\n</p>"))
FRAGMENTS = [
    "<f=f>",
    "<p=s>",
    "<p=l>",
    "</p>",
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


def parse(pieces, is_cut=False, calls=COMMON_CALLS, **reply):
    """The reasoning, content and calls. The segments must also join to the text."""
    parser = ReplyParser(ReplyFormat(tools=TOOLS, form=ReplyForm(calls=calls), **reply))
    segments = [segment for piece in pieces for segment in parser.feed(piece)] + parser.feed("", True, is_cut)
    assert "".join(segment.text for segment in segments) == "".join(pieces)
    texts = ("".join(each.text for each in segments if each.kind == kind) for kind in ("reasoning", "content"))
    return *texts, calls_of(segments)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"So.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "So.", CALLS),
        (f"<tool_call>{F}", "", CALLS[:1]),
        (f"<|python_tag|>{F}; {G}", "", CALLS),
        ('<function=g>{"b": 1}</function>', "", CALLS[1:]),
        ('{"name": "f", "parameters": {"big": 1e999}}', "", [("f", '{"big": 1e999}')]),
        ('<tool_call>[{"arguments": {}, "name": "f"}, {"name": "g"}]', "", [("f", "{}"), ("g", "{}")]),
        ('{"type": "function", "name": "g", "arguments": "{\\"b\\": 1}"}', "", CALLS[1:]),
        ('<tool_call>{"name": "g", "arguments": {\'b\': True, c: \'x\n\'}}', "", [("g", '{"b": true, "c": "x\\n"}')]),
        ('<tool_call>{"name": "g", "arguments": {"b": [1</tool_call>Then', "Then", [("g", '{"b": [1')]),
        ('<tool_call>{"name": "g", "arguments": null}', "", [("g", "{}")]),
        ('<tool_call>{"name": "g", "arguments": ""}', "", [("g", "{}")]),
        ("<function=g>\n</function>", "", [("g", "{}")]),
        ("<function=g>b is 1</function>", "", [("g", "b is 1")]),
        ('<tool_call>{"nam', None, []),
        ('<tool_call>{"name": "unknown"}</tool_call>', None, []),
        ('{"name": "f"}', None, []),
        (" 1 < 2, and a <think> here is text \n", None, []),
    ],
)
def test_calls_are_found_and_what_isnt_one_stays_text(text, content, calls):
    assert parse([text]) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('So.\n<tool_call>\n{"name": "f", "argu', "So.", [("f", "")]),
        ('So.\n<tool_call>\n{"name": "f', "So.", []),
        (f"<tool_call>{F}</tool_call>\n<tool_call>", "", CALLS[:1]),
        ("<function=", "", []),
        ('{"name": "f", "parameters": {"a', "", [("f", '{"a')]),
        (f'{G}; {{"na', "", CALLS[1:]),
        ('{"name": "Ada", "age": 3', None, []),
        ("<tool_call> is a tag", None, []),
    ],
)
def test_a_call_that_a_limit_cuts_short_isnt_content(text, content, calls):
    assert parse([text], is_cut=True) == ("", text if content is None else content, calls)


@pytest.mark.parametrize("form", ["marked", "bare"])
def test_a_forced_call_has_no_content_wherever_it_is_cut(form):
    text = f"<tool_call>\n{F}\n</tool_call>" if form == "marked" else F
    assert {parse([text[:end]], True, must_call=True)[1] for end in range(len(text))} == {""}


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, "<|python_tag|>", '"', " " * 9]), max_size=8).map("".join),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_a_reply_read_a_character_at_a_time_joins_to_the_whole(text, is_cut, opens_reasoning, is_lenient):
    reply = {"opens_reasoning": opens_reasoning, "is_lenient": is_lenient, "calls": (XML, *COMMON_CALLS)}
    assert parse(text, is_cut, **reply) == parse([text], is_cut, **reply)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("s", " 12\n", " 12\n"),
        ("s", "null", "null"),
        ("n", " 1e3", 1000),
        ("n", "many", "many"),
        ("o", "None", None),
        ("o", "nullity", "nullity"),
        ("l", "['</p>', False]", ["</p>", False]),
        ("unknown", "True", True),
        ("unknown", '"a"', '"a"'),
        ("unknown", "NaN", "NaN"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(key, text, expected):
    ((_, arguments),) = parse(f"<f=f><p={key}>\n{text}\n</p></f>", calls=(XML,))[2]
    assert json.loads(arguments) == {key: expected}


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        ("<think>", "a < "),
        ("", f"<tool_call>{F}</tool_call>\n"),
        ("", f"{F}; "),
        ('<tool_call>{"arguments": {"a": "', "b\\n"),
        ("<f=f><p=s>", "</ \n"),
        ("<f=f><p=n>", "1"),
        ("<tool_call>", " "),
        ("<function=f", " "),
    ],
)
def test_the_text_that_is_held_for_another_look_stays_short(start, piece):
    parser = ReplyParser(ReplyFormat(tools=TOOLS, form=ReplyForm(calls=(XML, *COMMON_CALLS))))
    for character in start + piece * 500:
        parser.feed(character)
        assert len(parser._cursor.text) < 100
