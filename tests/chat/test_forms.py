"""What a template writes for a reply, the parser reads back and the grammar accepts."""

import copy
import json
import random

import jsonschema_rs
import pytest

from optimum_ext.chat.constraints import Guidance
from optimum_ext.chat.conversation import ChatOptions, encode_chat
from optimum_ext.chat.grammars import GrammarError, read_answer
from optimum_ext.chat.messages import ChatTemplate
from optimum_ext.chat.replies import ReplyParser, calls_of, text_of
from tests.chat.templates import NAMING, TEMPLATES, tokenizer_for
from tests.checkpoints import IS_TRANSFORMERS_4

PLACE = {
    "type": "object",
    "properties": {"lat": {"type": "number", "minimum": -90, "maximum": 90}, "tag": {"enum": ["a b", 2]}},
    "required": ["lat"],
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{3}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hourly": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}
ARGUMENTS = {
    "city": '  Os"lo\\ <b>\n\té}\n',
    "code": "123",
    "days": 3,
    "hourly": True,
    "note": None,
    "places": [{"lat": -1.5, "tag": "a b"}],
}
CALLS = [("get-weather", ARGUMENTS), ("now", {})]
QUESTION = {"role": "user", "content": "Well?"}
ONE_A_TURN = ("llama", "harmony")
each_form = pytest.mark.parametrize("name", TEMPLATES)
with_and_without_tokens = pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])


def tools(strict=False, parameters=PARAMETERS):
    functions = [{"name": "get-weather", "parameters": parameters}, {"name": "now"}]
    return [{"type": "function", "function": function | {"strict": strict}} for function in functions]


def written(name, content="", reasoning="", calls=()):
    """The reply as transformers renders it, from the end of the prompt up to the token that ends the turn."""
    tokenizer, as_text = tokenizer_for(TEMPLATES[name]), name == "deepseek-v3"
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning, "thinking": reasoning}
    message["tool_calls"] = [
        {
            "id": f"functions.{tool}:{index}" if name == "kimi" else "abcde1234",
            "function": {
                "name": tool,
                "arguments": json.dumps(arguments, ensure_ascii=False) if as_text else arguments,
            },
        }
        for index, (tool, arguments) in enumerate(calls[: 1 if name in ONE_A_TURN else None])
    ]
    prompt = tokenizer.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([QUESTION, message], tokenize=False)
    assert whole.startswith(prompt)
    return whole[len(prompt) : None if name == "glm" else whole.rindex("<")]


def encode(tokenizer, messages=(QUESTION,), **options):
    template = ChatTemplate(tokenizer)
    guidance = Guidance(tokenizer, len(tokenizer), template.end_tokens())
    return encode_chat(template, list(messages), ChatOptions(**options), lambda: guidance.special), guidance


def parse(reply, pieces, is_cut=False):
    parser = ReplyParser(reply)
    segments = [segment for piece in pieces for segment in parser.feed(piece)] + parser.feed("", True, is_cut)
    assert "".join(segment.text for segment in segments) == "".join(pieces)
    return text_of(segments, "reasoning"), text_of(segments, "content"), calls_of(segments)


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def accepts(tokenizer, text, **options):
    (_, _, grammar, _), guidance = encode(tokenizer, **options)
    constraint, tokens = guidance.constraint(grammar, 0, None), tokenizer.encode(text, add_special_tokens=False)
    return all(constraint.allowed(tokens[:at])[token] for at, token in enumerate([*tokens, guidance.eos[0]]))


@each_form
def test_reasoning_and_calls_are_read_back_wherever_the_text_is_split(name):
    reply, content = encode(tokenizer_for(TEMPLATES[name]), tools=tools())[0].reply, "So." * (name not in ONE_A_TURN)
    text = written(name, content, "Let me\n\nsee.", CALLS)
    for pieces in [text], list(text), *([text[:at], text[at:]] for at in range(len(text))):
        reasoning, said, calls = parse(reply, pieces)
        assert (reasoning, said, loaded(calls)) == ("Let me\n\nsee.", content, CALLS[: 1 if name in ONE_A_TURN else 2])


@each_form
def test_an_answer_is_read_back_without_its_marks(name):
    reply, answer = encode(tokenizer_for(TEMPLATES[name]), tools=tools())[0].reply, 'If 1 < 2, {"now": [1]} to=x'
    assert parse(reply, list(written(name, answer, "Hm."))) == ("Hm.", answer, [])


@each_form
def test_arguments_stream_and_a_call_that_is_cut_short_never_looks_whole(name):
    reply = encode(tokenizer_for(TEMPLATES[name]), tools=tools())[0].reply
    text = written(name, "", "Hm.", CALLS[:1])
    (whole,) = parse(reply, [text])[2]
    for end in range(text.index("Os") + 2, text.index("a b")):
        _, content, calls = parse(reply, [text[:end]], is_cut=True)
        assert content == ""
        if name != "unseen object":  # whose name comes last
            assert ("Os" in calls[0].arguments, whole.arguments.startswith(calls[0].arguments)) == (True, True)
            assert calls[0].arguments != whole.arguments


@each_form
def test_a_call_of_no_tool_of_the_requests_stays_text(name):
    reply = encode(tokenizer_for(TEMPLATES[name]), tools=tools())[0].reply
    _, content, calls = parse(reply, list(written(name, "", "Hm.", [("other", {"city": "Oslo"})])))
    assert ("other" in content, "Oslo" in content, calls) == (True, True, [])


@with_and_without_tokens
@each_form
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_accepts_what_the_template_writes_and_no_wrong_argument(name, has_tokens, choice):
    tokenizer, options = tokenizer_for(TEMPLATES[name], has_tokens), {"tools": tools(True), "tool_choice": choice}
    assert accepts(tokenizer, written(name, "", "Hm.", CALLS), **options)
    assert accepts(tokenizer, written(name, "Rain.", "Hm."), **options) == (choice == "auto")
    for wrong in {"days": 10}, {"code": "12"}, {"places": [{}]}, {"other": 1}, {"note": "too long"}:
        if choice == "required" or has_tokens or name != "harmony":  # whose marks, as text, could be content
            assert not accepts(tokenizer, written(name, "", "Hm.", [("get-weather", ARGUMENTS | wrong)]), **options)


@each_form
def test_any_walk_through_a_forced_calls_grammar_gives_arguments_that_fit_the_schema(name):
    tokenizer, schema = tokenizer_for(TEMPLATES[name]), copy.deepcopy(PARAMETERS)
    schema["properties"]["city"] |= {"format": "date"}
    choice = {"type": "function", "function": {"name": "get-weather"}}
    (_, reply, grammar, _), guidance = encode(tokenizer, tools=tools(True, schema), tool_choice=choice)
    reasoning = written(name, "?", "Hm.").partition("?")[0].removesuffix("<|channel|>final<|message|>")
    for seed in range(5):
        rng, constraint = random.Random(seed), guidance.constraint(grammar, 0, None)
        tokens = tokenizer.encode(reasoning, add_special_tokens=False)
        while not constraint.is_complete(tokens):
            allowed = constraint.allowed(tokens).nonzero()[0].tolist()
            tokens.append(rng.choice([token for token in allowed if tokenizer.decode(token).isascii()] or allowed))
        ((_, arguments),) = loaded(parse(reply, [tokenizer.decode(tokens)])[2])
        jsonschema_rs.validate(schema, arguments)


@each_form
def test_a_response_format_holds_the_content_and_leaves_the_reasoning_free(name):
    answer = read_answer({"type": "json_schema", "json_schema": {"schema": PLACE}}, None)
    tokenizer = tokenizer_for(TEMPLATES[name])
    assert accepts(tokenizer, written(name, '{"lat": 1}', "Hm."), answer=answer)
    assert not accepts(tokenizer, written(name, '{"lat": "1"}', "Hm."), answer=answer)


@each_form
def test_earlier_calls_reach_the_template_in_the_types_and_with_the_ids_that_it_takes(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    calls = [
        {"id": f"call_of_{tool}", "function": {"name": tool, "arguments": json.dumps(each)}} for tool, each in CALLS
    ]
    calls.append({"id": "cut", "function": {"name": "now", "arguments": '{"city": "Li'}})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Result {at}"} for at, call in enumerate(calls)]
    answer = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    text = tokenizer.decode(encode(tokenizer, [QUESTION, answer, *results], tools=tools())[0].tokens)
    assert written(name, "", "Hm.", CALLS[:1]).partition("a b")[0].replace("abcde1234", "")[:40] in text
    assert [text.count(word) for word in ("Hm.", "a b", "Result 0", "Result 1", "Result 2")] == [1, 2, 1, 1, 1]


def test_gpt_oss_may_name_its_tool_after_the_channel_and_speak_first():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    call = "<|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    tokenizer = tokenizer_for(TEMPLATES["harmony"])
    assert parse(encode(tokenizer, tools=tools())[0].reply, list(text + call)) == ("Hm.", "Wait.", [("now", "{}")])
    assert accepts(tokenizer, call.removeprefix("<|start|>assistant"), tools=tools(True))


@pytest.mark.parametrize(
    ("name", "end"), [("llama", "<|eom|>"), ("gemma4", "<|tool_response>"), ("harmony", "<|call|>")]
)
def test_the_token_that_ends_a_turn_with_calls_ends_a_reply(name, end):
    tokenizer = tokenizer_for(TEMPLATES[name])
    assert tokenizer.convert_ids_to_tokens(ChatTemplate(tokenizer).end_tokens()[-1]) == end


def test_a_template_that_only_names_its_mark_is_read_by_it_and_gets_no_prompt_of_ours():
    tokenizer, call = tokenizer_for(NAMING), '<|tool_call|>[{"name": "now", "arguments": {}}]'
    answer = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": "{}"}}]}
    (tokens, reply, *_), _ = encode(tokenizer, [QUESTION, answer], tools=tools())
    shown = [
        {"type": "function", "function": {k: v for k, v in t["function"].items() if k != "strict"}} for t in tools()
    ]
    expected = tokenizer.apply_chat_template([QUESTION, {"role": "assistant", "content": call}], shown, tokenize=False)
    assert tokens == tokenizer.encode(expected, add_special_tokens=False)
    assert parse(reply, list(call)) == ("", "", [("now", "{}")])


DECLARED = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"\s*<do\|(?P<name>[\w-]+)>",
            "close": "</do>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<set (?P<key>\w+)>(?P<value>.*?)</set>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


@pytest.mark.parametrize("source", [NAMING, TEMPLATES["hermes"], "{{ messages }}"], ids=["named", "other", "none"])
def test_a_tokenizers_response_template_comes_before_what_the_chat_template_shows(source):
    tokenizer = tokenizer_for.__wrapped__(source)
    tokenizer.response_template = DECLARED
    text = "<muse>Hm.</muse>So.\n<do|get-weather><set city>Oslo</set><set days>3</set></do>"
    reasoning, content, calls = parse(encode(tokenizer, tools=tools())[0].reply, list(text))
    assert (reasoning, content, loaded(calls)) == ("Hm.", "So.", [("get-weather", {"city": "Oslo", "days": 3})])
    assert accepts(tokenizer, text, tools=tools(True))
    if not IS_TRANSFORMERS_4:
        theirs = tokenizer.parse_response(text, prefix="", tools=tools())
        assert (theirs["thinking"], theirs["content"]) == (reasoning, content)
        assert [tuple(call["function"].values()) for call in theirs["tool_calls"]] == loaded(calls)


@pytest.mark.parametrize(
    "wrong", [{"not": {}}, {"type": "string", "format": "poem"}, {"$ref": "#/properties/x"}], ids=str
)
def test_what_a_bare_value_cannot_be_held_to_is_refused_only_for_a_strict_tool(wrong):
    tokenizer, parameters = tokenizer_for(TEMPLATES["glm"]), {"type": "object", "properties": {"x": wrong}}
    text = written("glm", calls=[("get-weather", {"x": "y"})])
    assert accepts(tokenizer, text, tools=tools(False, parameters), tool_choice="required")
    with pytest.raises(GrammarError, match="tools can't be enforced"):
        accepts(tokenizer, text, tools=tools(True, parameters), tool_choice="required")


def strictly(name, parameters, arguments):
    text = written(name, "", "Hm.", [("get-weather", arguments)])
    return accepts(tokenizer_for(TEMPLATES[name]), text, tools=tools(True, parameters), tool_choice="required")


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "integer", "anyOf": [{"minimum": 5}, {"maximum": 0}]}, [5, -1, 3, "banana"]),
        ({"maxLength": 2, "anyOf": [{"type": "string"}, {"type": "integer"}]}, ["ab", "abc"]),
        ({"$ref": "#/$defs/text", "maxLength": 2}, ["ab", "abc"]),
        ({"type": "string", "pattern": "^a|b$"}, ["ax", "xb", "xa", "bx"]),
        ({"type": "string", "pattern": r"^(a|[|])\$"}, ["a$x", "|$", "xa$", "a"]),
    ],
    ids=["type", "length", "$ref", "anchors", "escapes"],
)
def test_a_strict_value_is_accepted_just_where_a_validator_accepts_it(name, schema, values):
    parameters = {"properties": {"x": schema}, "$defs": {"text": {"type": "string"}}}
    for value in values:
        assert strictly(name, parameters, {"x": value}) == jsonschema_rs.is_valid(parameters, {"x": value}), value


def test_a_strict_tool_may_require_either_of_two_arguments():
    parameters = {"properties": {key: {"type": "integer"} for key in "ab"}}
    parameters["anyOf"] = [{"required": [key]} for key in "ab"]
    tried = [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}, {"b": "x"}]
    assert [strictly("qwen3.5", parameters, each) for each in tried] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/$defs/0"}, "1,024 alternatives"),
        ({"maxLength": 2, "anyOf": [{"maxLength": 3}]}, "maxLength"),
        ({"type": "integer", "oneOf": [{"minimum": 1}, {"maximum": 5}]}, "oneOf"),
    ],
)
def test_branches_that_cannot_be_held_are_refused(schema, reason):
    doubling = {str(at): {"anyOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(12)} | {"12": {}}
    with pytest.raises(GrammarError, match=reason):
        strictly("qwen3.5", {"properties": {"x": schema}, "$defs": doubling}, {})


OPEN, CLOSE = "<tool_call>\n<function=get-weather>\n", "</function>\n</tool_call>"
CITY, DAYS, END = "<parameter=city>\nOslo\n", "<parameter=days>\n3\n", "</parameter>\n"


@pytest.mark.parametrize(
    "text",
    [
        f"</think><function=get-weather>\n{CITY}{END}{DAYS}{END}{CLOSE}",
        '</think><function=get-weather>{"city": "Oslo", "days": 3}</function>',
        f"\n{OPEN}{CITY}{END}{DAYS}{END}{CLOSE}",
        f"</think>{OPEN}{CITY}{DAYS}{CLOSE}",
        f"</think>{OPEN}{DAYS}{CITY}{CLOSE}",
    ],
    ids=["no outer tag", "llama's", "no end of reasoning", "no end of a string", "no end of a number"],
)
def test_a_call_is_read_though_the_model_leaves_a_mark_out(text):
    reply = encode(tokenizer_for(TEMPLATES["qwen3.5"]), tools=tools())[0].reply
    for pieces in ["Hm." + text], list("Hm." + text):
        reasoning, content, calls = parse(reply, pieces)
        assert (reasoning, content, loaded(calls)) == ("Hm.", "", [("get-weather", {"city": "Oslo", "days": 3})])


@pytest.mark.parametrize(("tool", "strict"), [("other", False), ("now", True)])
def test_reasoning_goes_on_past_a_call_of_no_tool_or_one_that_the_grammar_didnt_hold(tool, strict):
    reply = encode(tokenizer_for(TEMPLATES["qwen3.5"]), tools=tools(strict))[0].reply
    reasoning = f"Try <tool_call>\n<function={tool}>\n{CLOSE}, or not."
    assert parse(reply, list(f"{reasoning}</think>No.")) == (reasoning, "No.", [])
