import json

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.checkpoints import byte_tokenizer
from tests.server.parrot import HERMES, LLAMA, build_parrot
from tests.server.served import EAGER, Served

pytestmark = pytest.mark.xdist_group("chat")

SCRIPTS = [
    ["@wide", ("🙂",), " and ", ("你",), "!!"],
    ["@stop", "one ", "two EN", "D OF", " IT three"],
    ["@think", "<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is", " four."],
    ["@call", "Wait.\n", "<tool_call>", '\n{"name": "weather", "argu', 'ments": {"city": "Oslo"}}\n', "</tool_call>"],
    ["@bare", "<|python_tag|>", '{"name": "weather", "para', 'meters": {"city": "Oslo"}}'],
]
CITY = {"type": "object", "properties": {"city": {"enum": ["Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}


@pytest.fixture(scope="module")
def parrots(tmp_path_factory):
    folder, special = tmp_path_factory.mktemp("parrots"), {"<think>", "</think>", "<|python_tag|>"}
    starting = [
        Served(folder / name, build_parrot(folder / f"{name}-model", SCRIPTS, special, template), *EAGER)
        for name, template in (("hermes", HERMES), ("llama", LLAMA))
    ]
    with starting[0] as hermes, starting[1] as llama:
        yield {"hermes": hermes, "llama": llama}


@pytest.fixture
def say(parrots):
    """The reasoning, content, calls and finish reason, which the client must gather from a stream as they are whole."""

    def parts(choice):
        message = choice.message
        calls = [(own.function.name, json.loads(own.function.arguments)) for own in message.tool_calls or ()]
        return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason

    def run(cue, form="hermes", **options):
        options = {"max_tokens": 100, "extra_body": {"chat_template_kwargs": {"cue": cue}}} | options
        state = ChatCompletionStreamState()
        for chunk in parrots[form].chat("Hi", stream=True, **options):
            state.handle_chunk(chunk)
        whole = parts(parrots[form].chat("Hi", **options).choices[0])
        assert parts(state.current_completion_snapshot.choices[0]) == whole
        return whole

    return run


def test_characters_that_span_tokens_are_streamed_whole(parrots, say):
    assert say("@wide") == (None, "🙂 and 你!!", [], "stop")
    pieces = [chunk.choices[0].text for chunk in parrots["hermes"].complete("@wide", stream=True)]
    assert pieces == ["🙂", " and ", "你", "!!", ""]


def test_none_of_a_stop_string_that_spans_three_tokens_is_sent(parrots, say):
    assert say("@stop", stop="END OF IT")[1:] == ("one two ", [], "stop")
    assert say("@stop", stop=["END OF US"])[1] == "one two END OF IT three"
    chunks = parrots["hermes"].complete("@stop", stream=True, stop="END OF IT", logprobs=0)
    assert [(own.choices[0].text, own.choices[0].logprobs.tokens) for own in chunks] == [
        ("one ", ["one "]),
        ("two ", []),
        ("", ["two EN"]),
    ]


@pytest.mark.parametrize("cue", ["@think", "@open"], ids=["opened by the model", "opened by the template"])
def test_a_thought_is_returned_apart_even_under_a_schema(cue, say):
    assert say(cue) == ("Let me see.", "It is four.", [], "stop")
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert say(cue, response_format=wanted) == ("Let me see.", '{"city": "Lima"}', [], "stop")


@pytest.mark.parametrize(("form", "cue", "said"), [("hermes", "@call", "Wait."), ("llama", "@bare", None)])
def test_a_tool_is_called_in_the_models_own_form(form, cue, said, say):
    assert say(cue, form, tools=[WEATHER]) == (None, said, [("weather", {"city": "Oslo"})], "tool_calls")
    assert say(cue, form, tools=[WEATHER], tool_choice="none")[2:] == ([], "stop")
    assert say(cue, form, tools=[STRICT]) == (None, said, [("weather", {"city": "Lima"})], "tool_calls")
    assert say("@stop", form, tools=[STRICT])[1:] == ("one two END OF IT three", [], "stop")
    forced = say("@stop", form, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
    assert forced[1:] == (None, [("weather", {"city": "Lima"})], "tool_calls")


@pytest.mark.parametrize(("form", "cue"), [("hermes", "@call"), ("llama", "@bare")])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_max_tokens_cuts_leaves_no_markup(form, cue, choice, say):
    said, most = "Wait." if (form, choice) == ("hermes", "auto") else None, 3 if form == "hermes" else 2
    most += 10 * (choice == "required")  # past its reasoning, and into the call
    assert say(cue, form, tools=[WEATHER], tool_choice=choice, max_tokens=most)[1:] == (said, [], "length")


@pytest.mark.parametrize(
    ("days", "arguments"), [({"type": "array", "uniqueItems": True}, {"city": "Lima"}), ({"$ref": "#/nowhere"}, {})]
)
def test_a_tool_that_isnt_strict_is_called_with_as_much_of_its_schema_as_can_be_enforced(days, arguments, say):
    function = {"name": "weather", "parameters": CITY | {"properties": CITY["properties"] | {"days": days}}}
    brief = {"logit_bias": {str(byte_tokenizer().convert_tokens_to_ids("}")): 100}}
    forced = {"tool_choice": "required", "parallel_tool_calls": False} | brief
    reply = say("@bare", "llama", tools=[{"type": "function", "function": function}], **forced)
    assert reply == (None, None, [("weather", arguments)], "tool_calls")
    with pytest.raises(openai.BadRequestError, match="can't be enforced"):
        say("@bare", "llama", tools=[{"type": "function", "function": function | {"strict": True}}], **forced)


def test_stop_strings_spare_the_reasoning_but_a_special_token_stops_anywhere(say):
    assert say("@think", stop=["\n", " see"]) == ("Let me see.", "It is four.", [], "stop")
    assert say("@think", stop=" four") == ("Let me see.", "It is", [], "stop")
    assert say("@think", stop="</think>") == ("Let me see.", None, [], "stop")


def test_vllms_fields_for_stopping_and_special_tokens(parrots):
    server = parrots["hermes"]
    (two,) = server.send("/tokenize", {"prompt": "two EN", "add_special_tokens": False}).json()["tokens"]

    def text(prompt, **fields):
        return server.complete(prompt, extra_body=fields).choices[0].text

    assert text("@stop", stop_token_ids=[two], ignore_eos=True) == "one "
    assert text("@stop", stop_token_ids=[two], include_stop_str_in_output=True) == "one two EN"
    assert text("@stop", stop="END", include_stop_str_in_output=True) == "one two END"
    assert text("@think", stop="</think>") == "\nLet me see.\n"
    assert text("@think", skip_special_tokens=False) == "<think>\nLet me see.\n</think>\n\nIt is four."


def test_a_call_and_its_result_go_back_as_the_client_gave_them(parrots):
    server, cue = parrots["hermes"], {"chat_template_kwargs": {"cue": "@call"}}
    message = server.chat("Hi", tools=[WEATHER], extra_body=cue).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    tokens = server.send("/tokenize", {"messages": [message.model_dump(), result], "tools": [WEATHER]}).json()["tokens"]
    text = server.send("/detokenize", {"tokens": tokens}).json()["prompt"]
    assert text == "[assistant] Wait. calls weather for Oslo|[tool] Rain|Tools: weather. "


def test_the_client_parses_a_reply_into_its_own_class(parrots):
    class Verdict(pydantic.BaseModel):
        is_right: bool

    messages = [{"role": "user", "content": "Hi"}]
    reply = parrots["llama"].client.chat.completions.parse(model="tiny", messages=messages, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
