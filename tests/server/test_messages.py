"""Anthropic's Messages API, through its client, whose types are the reference for each event."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from optimum_ext.server.messages import CountTokens
from tests.server.parrot import CITY
from tests.server.served import events_of

pytestmark = pytest.mark.xdist_group("chat")

HI = {"role": "user", "content": "Hi"}
WEATHER = {"name": "weather", "input_schema": CITY}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def create(request, parrots):
    def run(*messages, cue=None, **options):
        options = {"model": "tiny", "max_tokens": 100, "messages": messages} | options
        options["extra_body"] = {"chat_template_kwargs": {"cue": cue}}
        if not request.param:
            return parrots["hermes"].anthropic.messages.create(**options)
        with parrots["hermes"].anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    return run


def test_a_tool_loop_ends_with_an_answer_and_its_thinking(create, parrots):
    options = {"tools": [WEATHER], "system": "Be brief.", "thinking": THINKING}
    first = create(HI, **options)
    said, call = first.content
    assert (said.text, call.name, call.input, first.stop_reason) == ("Wait.", "weather", {"city": "Oslo"}, "tool_use")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}]}
    messages = HI, {"role": "assistant", "content": first.content}, result
    second = create(*messages, **options)
    assert (second.content[0].thinking, second.content[1].text, second.stop_reason) == (
        "Let me see.",
        "It is four.",
        "end_turn",
    )
    counted = parrots["hermes"].anthropic.messages.count_tokens(model="tiny", messages=messages, **options)
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted.input_tokens
    assert (second.usage.cache_read_input_tokens > 0, second.usage.output_tokens) == (True, 7)


def test_blocks_make_a_prompt_as_long_as_the_same_chats(parrots):
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "No"}], "is_error": True}
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    turns = [HI, HI, {"role": "assistant", "content": [thinking, call]}, {"role": "user", "content": [result]}, HI]
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"role": "user", "content": "Hi\nHi"},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Error: No"},
        HI,
    ]
    count = parrots["hermes"].send("/tokenize", {"messages": messages}).json()["count"]
    assert parrots["hermes"].anthropic.messages.count_tokens(model="tiny", messages=turns).input_tokens == count


def test_every_event_is_valid_and_in_its_place(parrots):
    body = {"messages": [HI], "max_tokens": 100, "thinking": THINKING}
    Message.model_validate(parrots["hermes"].send("/v1/messages", body).json())
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_python(event) for event in events_of(parrots["hermes"], "/v1/messages", body)]
    assert [event.delta.type if event.type == "content_block_delta" else event.type for event in events] == [
        *("message_start", "content_block_start", "thinking_delta", "thinking_delta", "signature_delta"),
        *("content_block_stop", "content_block_start", "text_delta", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


def test_thinking_is_shown_only_on_request(create):
    assert [block.type for block in create(HI).content] == ["text"]


def test_omitted_thinking_is_a_block_with_only_a_signature(create):
    thinking, said = create(HI, thinking=THINKING | {"display": "omitted"}).content
    assert (thinking.thinking, bool(thinking.signature), said.text) == ("", True, "It is four.")


def test_a_stream_pings_while_reasoning_is_hidden(parrots):
    events = events_of(parrots["hermes"], "/v1/messages", {"messages": [HI], "max_tokens": 100})
    assert [event["type"] for event in events[:2]] == ["message_start", "ping"]


def test_no_tokens_warm_the_cache_whatever_claude_codes_billing_header_says(create, request):
    def system(nonce):
        texts = f"x-anthropic-billing-header: cc_version=2; cch={nonce};", request.node.name
        return [{"type": "text", "text": text} for text in texts]

    warmed = create(HI, system=system(1), max_tokens=0, cue="@stop")
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(HI, system=system(2)).usage.cache_read_input_tokens >= 64


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it():
    tools = [{"name": f"t{at}", "input_schema": {}, "defer_loading": at > 0} for at in range(200)]
    call = {"type": "tool_use", "id": "1", "name": "t0", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "t150"}]}
    turns = [HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    chat = CountTokens(messages=turns, tools=tools).as_chat()
    assert ([tool.function.name for tool in chat.tools], "t150" in chat.messages[-1].content) == (["t0", "t150"], True)


def test_counting_takes_a_whole_request_without_a_warning(parrots):
    body = {"messages": [HI], "max_tokens": 1, "stream": True}
    assert parrots["hermes"].send("/v1/messages/count_tokens", body).status_code == 200
    assert "'max_tokens'" not in parrots["hermes"].log


def test_the_stop_reason_says_what_ended_the_reply(create):
    stopped, cut = create(HI, cue="@stop", stop_sequences=["x", "END"]), create(HI, tools=[WEATHER], max_tokens=4)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one two ", "stop_sequence", "END")
    assert (cut.content[1].input, cut.stop_reason) == ({}, "max_tokens")
    assert create({"role": "user", "content": "x" * 2003}).stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistants_is_continued(create):
    assert create(HI, {"role": "assistant", "content": "@stop"}).content[0].text == "one two END OF IT three"


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}], ids=str)
def test_a_forced_call_follows_its_schema(choice, create):
    (call,) = create(HI, tools=[WEATHER], tool_choice=choice).content
    assert call.input == {"city": "Lima"}


def test_an_output_format_is_enforced(create):
    wanted = {"format": {"type": "json_schema", "schema": CITY}}
    assert create(HI, output_config=wanted).content[0].text == '{"city": "Lima"}'


def test_the_client_lists_the_model_and_knows_a_wrong_key(parrots):
    client = parrots["hermes"].anthropic
    assert [model.display_name for model in client.models.list()] == ["tiny"]
    with pytest.raises(anthropic.AuthenticationError) as raised:
        client.with_options(api_key="wrong").messages.create(model="tiny", max_tokens=1, messages=[HI])
    assert raised.value.body["error"]["type"] == "authentication_error"
