"""OpenAI's Responses API, through its client, whose types are the reference for each event."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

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
        {"role": "system", "content": "A\n\nB"},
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
