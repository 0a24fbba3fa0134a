import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_ext.chat import replies as calls_module
from optimum_ext.chat.replies import ReplyFormat, ReplyParser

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


def parse(pieces, is_cut=False, **reply):
    """The reasoning, content and calls. The segments must also join to the text."""
    parser = ReplyParser(ReplyFormat(tools=("f", "g"), **reply))
    segments = [segment for piece in pieces for segment in parser.feed(piece)] + parser.feed("", True, is_cut)
    assert "".join(segment.text for segment in segments) == "".join(pieces)
    texts = ("".join(each.text for each in segments if each.kind == kind) for kind in ("reasoning", "content"))
    return *texts, [segment.call for segment in segments if segment.call]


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
    assert parse([text]) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('So.\n<tool_call>\n{"name": "f", "argu', "So.", []),
        (f"<tool_call>{F}</tool_call>\n<tool_call>", "", CALLS[:1]),
        ("<function=", "", []),
        ('{"name": "f", "parameters": {"a', "", []),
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
    assert {parse([text[:end]], True, only_form=form, must_call=True)[1] for end in range(len(text))} == {""}


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, "<|python_tag|>", '"', " " * 9]), max_size=8).map("".join),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "bare", "marked"]),
)
def test_a_reply_read_a_character_at_a_time_joins_to_the_whole(text, is_cut, opens_reasoning, only_form):
    reply = {"opens_reasoning": opens_reasoning, "only_form": only_form}
    assert parse(text, is_cut, **reply) == parse([text], is_cut, **reply)


@pytest.mark.parametrize(("only", "bound"), [("bare", 0), ("marked", 1)])
def test_under_a_grammar_no_call_is_read_in_a_form_that_it_leaves_free(only, bound):
    texts = [G, f"<tool_call>{G}</tool_call>", "<function=g>{}</function>"]
    assert [index for index, text in enumerate(texts) if parse([text], only_form=only)[2]] == [bound]


@pytest.mark.parametrize("call", [f"<tool_call>{F}</tool_call>\n", f"{F}; "], ids=["marked", "bare"])
def test_each_of_a_thousand_calls_is_parsed_a_fixed_number_of_times(call, monkeypatch):
    parsed, parse_object = [], calls_module._object_at
    monkeypatch.setattr(calls_module, "_object_at", lambda *where: parsed.append(1) or parse_object(*where))
    text = call * 1000
    assert parse([text[at : at + 4] for at in range(0, len(text), 4)])[2] == CALLS[:1] * 1000
    assert len(parsed) <= 3 * 1000
