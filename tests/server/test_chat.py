import json
import re

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.checkpoints import byte_tokenizer
from tests.server.parrot import CITY

pytestmark = pytest.mark.xdist_group("chat")

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}


@pytest.fixture
def say(parrots):
    """The reasoning, content, calls and finish reason, which the client must gather from a stream as they are whole."""

    def parts(choice):
        message = choice.message
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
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
    assert [(chunk.choices[0].text, chunk.choices[0].logprobs.tokens) for chunk in chunks] == [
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
def test_a_call_that_max_tokens_cuts_leaves_no_markup(form, cue, choice, parrots):
    said, options = "Wait." * ((form, choice) == ("hermes", "auto")), {"tools": [WEATHER], "tool_choice": choice}
    for most in range(1, 3 if choice == "auto" else 12):
        body = {"chat_template_kwargs": {"cue": cue}}
        (cut,) = parrots[form].chat("Hi", max_tokens=most, extra_body=body, **options).choices
        assert ((cut.message.content or "").strip(), cut.finish_reason) == (said, "length")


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


def test_a_calls_arguments_stream_once_its_name_is_known_and_a_limit_leaves_it_a_call(parrots):
    chunks = parrots["hermes"].chat("Hi", tools=[WEATHER], stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(call.index, bool(call.id), call.function.name, call.function.arguments) for call in calls] == [
        (0, True, "weather", ""),
        (0, False, None, '{"ci'),
        (0, False, None, 'ty": "Oslo"}'),
    ]
    (cut,) = parrots["hermes"].chat("Hi", tools=[WEATHER], max_tokens=4).choices
    assert (cut.message.tool_calls[0].function.arguments, cut.finish_reason) == ('{"ci', "length")


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({"choice": ["a/b.", "a/b.\\"]}, r"a/b\.\\?"),
        ({"regex": r"x/\d{3}"}, r"x/\d{3}"),
        ({"json": json.dumps(CITY)}, '{"city": "Lima"}'),
        ({"grammar": 'root ::= "go " ("up" | "down")'}, "go (up|down)"),
        ({"grammar": 'start: "go " WAY\nWAY: "up"'}, "go up"),
    ],
    ids=["choice", "regex", "json", "gbnf", "lark"],
)
def test_structured_outputs_hold_a_chats_content_and_a_completion(outputs, expected, parrots):
    server, body = parrots["hermes"], {"structured_outputs": outputs}
    message = server.chat("Hi", extra_body=body).choices[0].message
    assert (message.reasoning_content, bool(re.fullmatch(expected, message.content))) == ("Let me see.", True)
    assert re.fullmatch(expected, server.complete("@stop", max_tokens=50, extra_body=body).choices[0].text)


def test_a_bad_word_is_never_completed(parrots):
    def text(*words):
        return parrots["hermes"].complete("@stop", extra_body={"bad_words": words}).choices[0].text

    assert (text("D OF"), text("one two EN"), text("twoD OF")) == ("one two EN", "one ", "one two END OF IT three")


def test_prompts_are_truncated_from_the_left_and_token_ids_returned_on_request(parrots):
    server, fields = parrots["hermes"], {"truncate_prompt_tokens": 3, "return_token_ids": True}
    prompt, answer = (
        server.send("/tokenize", {"prompt": text, "add_special_tokens": False}).json()["tokens"]
        for text in ("nt@think", "<think>\nLet me")
    )
    long = [{"role": "user", "content": "x" * 5000}]
    whole = server.chat(long, max_tokens=2, extra_body=fields)
    chunks = list(server.chat(long, max_tokens=2, stream=True, extra_body=fields))
    streamed = [token for chunk in chunks[1:] for token in chunk.choices[0].token_ids]
    assert (
        (whole.prompt_token_ids, whole.choices[0].token_ids)
        == (chunks[0].prompt_token_ids, streamed)
        == (prompt, answer)
    )
    (choice,) = server.complete("an ant@think", max_tokens=2, extra_body=fields).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (prompt, answer)
    assert server.chat(long, max_tokens=8, extra_body={"truncate_prompt_tokens": -1}).usage.prompt_tokens == 2040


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
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert f"assistantWait.{call}<|end|><|start|>tool: {result['tool_call_id']}Rain<|end|>" in text


def test_the_client_parses_a_reply_into_its_own_class(parrots):
    class Verdict(pydantic.BaseModel):
        is_right: bool

    messages = [{"role": "user", "content": "Hi"}]
    reply = parrots["llama"].client.chat.completions.parse(model="tiny", messages=messages, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
