"""OpenAI's Responses API, through its client, whose types are the reference for each event."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from optimum_ext.server.responses import ResponseRequest
from tests.server.parrot import CITY
from tests.server.served import events_of

pytestmark = pytest.mark.xdist_group("chat")

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def create(request, parrots):
    def run(input, **options):
        responses = parrots["hermes"].client.responses
        if not request.param:
            return responses.create(model="tiny", input=input, **options)
        with responses.stream(model="tiny", input=input, **options) as stream:
            return list(stream)[-1].response

    return run


def test_a_tool_loop_ends_with_an_answer_and_its_reasoning(create):
    question = [{"role": "user", "content": "Hi"}]
    first = create(question, tools=[WEATHER], instructions="Be brief.")
    _, call = first.output
    assert (first.output_text, call.name, json.loads(call.arguments)) == ("Wait.", "weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    second = create([*question, *first.output, result], tools=[WEATHER], instructions="Be brief.")
    assert (second.output[0].content[0].text, second.output_text, second.status) == (
        "Let me see.",
        "It is four.",
        "completed",
    )
    assert (second.usage.output_tokens, second.usage.output_tokens_details.reasoning_tokens) == (7, 3)
    assert 0 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens


def test_items_make_the_prompt_that_the_same_chat_does(parrots):
    server, call = parrots["hermes"], {"name": "weather", "arguments": '{"city": "Oslo"}'}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "B"}]},
        {"role": "user", "content": "Hi"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
    ]
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "1", "function": call}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    length = server.chat(messages, user="items").usage.prompt_tokens
    usage = server.client.responses.create(model="tiny", input=items, instructions="A", user="items").usage
    page = 16
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens >= length - 2 * page) == (length, True)


def test_every_event_is_valid_and_in_its_place(parrots):
    body = {"input": "Hi", "tools": [WEATHER], "top_logprobs": 1}
    Response.model_validate(parrots["hermes"].send("/v1/responses", body).json())
    events = [EVENT.validate_python(event) for event in events_of(parrots["hermes"], "/v1/responses", body)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "output_item.added", *["function_call_arguments.delta"] * 2),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    reasoned = [
        EVENT.validate_python(event) for event in events_of(parrots["hermes"], "/v1/responses", {"input": "Hi"})
    ]
    assert "".join(event.delta for event in reasoned if event.type == "response.reasoning_text.delta") == "Let me see."


def test_logprobs_are_those_of_the_texts_tokens(create):
    (part,) = create("Hi", include=["message.output_text.logprobs"]).output[1].content
    assert [each.token for each in part.logprobs] == ["\n\nIt is", " four."]


def test_a_limit_leaves_the_response_and_its_last_item_incomplete(create):
    response = create("Hi", tools=[WEATHER], max_output_tokens=4)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
    ids=lambda choice: choice["type"],
)
def test_a_chosen_tool_is_called_by_its_schema(choice, create):
    (call,) = create("Hi", tools=[WEATHER | {"name": "other"}, WEATHER], tool_choice=choice).output
    assert (call.name, call.arguments) == ("weather", '{"city": "Lima"}')


def test_the_client_parses_a_reply_into_its_own_class(parrots):
    class Verdict(pydantic.BaseModel):
        is_right: bool

    response = parrots["hermes"].client.responses.parse(model="tiny", input="Hi", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a.*b"}}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [PATCH]}


def test_codexs_tools_are_taken_and_a_custom_call_has_its_text_and_its_namespace(parrots):
    body = {"input": "Hi", "tools": [{"type": "web_search", "external_web_access": False}, FILES]}
    body["chat_template_kwargs"] = {"cue": "@patch"}
    events = [EVENT.validate_python(event) for event in events_of(parrots["hermes"], "/v1/responses", body)]
    (call,) = events[-1].response.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", 'a\n"b')
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == 'a\n"b'
    assert "web_search" in parrots["hermes"].log


def test_a_custom_tool_and_its_earlier_calls_are_a_function_of_one_string():
    call = {"type": "custom_tool_call", "call_id": "1", "namespace": "files", "name": "patch", "input": "ab"}
    items = [call, {"type": "custom_tool_call_output", "call_id": "1", "output": "Done"}]
    chat = ResponseRequest(input=items, tools=[FILES], tool_choice={"type": "custom", "name": "patch"}).as_chat()
    called, offered = chat.messages[0].tool_calls[0].function, chat.tools[0].function
    assert {called.name, offered.name, chat.tool_choice.function.name} == {"files__patch"}
    assert (called.arguments, chat.messages[1].content) == ('{"input": "ab"}', "Done")
    assert offered.description == "On disk.\nThe input follows this regex grammar:\na.*b"


def test_truncation_drops_the_oldest_items_and_leaves_room_for_an_answer(create):
    def turn(at):
        call = {"type": "function_call", "call_id": str(at), "name": "weather", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": str(at), "output": "x" * (300 + at)}]

    question, turns = {"role": "user", "content": "Hi"}, [item for at in range(9) for item in turn(at)]
    old = [{"role": "user", "content": "y" * 50_000}, {"role": "assistant", "content": "So."}]
    cut = create([*old, question, *turns], instructions="Be brief.", truncation="auto")
    kept = create([question, *turns[-6:]], instructions="Be brief.")  # a fourth turn passes 3/4 of the 2,048 tokens
    assert (cut.status, cut.usage.input_tokens) == ("completed", kept.usage.input_tokens)


def test_a_response_has_the_sampling_values_that_were_used(create):
    response = create("Hi")  # the checkpoint doesn't sample
    assert (response.temperature, response.top_p) == (0, 1)


def test_prewarming_fills_the_cache_and_gives_no_output(create, request):
    options = {"extra_body": {"prompt_cache_options": {"prewarm": True}}}
    warmed = create(request.node.name, **options)
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    assert create(request.node.name).usage.input_tokens_details.cached_tokens >= 48
