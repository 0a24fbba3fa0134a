import json
import re
import socket

import anthropic
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.server.served import KEY

pytestmark = pytest.mark.xdist_group("server")

SECRET = "a private matter"
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "file:///nowhere"}}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


def chain(length, link=lambda inner: {"type": "array", "items": inner}):
    links = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


EITHER = [
    ({"model": "other"}, "model"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"temprature": 1}, "temprature"),
    ({"n": True}, "n"),
    ({"n": 129}, "n"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stop": ["a", "b" * 257]}, "stop[1]"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"259": 1}}, "logit_bias"),
    ({"min_tokens": 5, "max_tokens": 2}, "min_tokens"),
    ({"maxTokens": 1}, "maxTokens"),
    ({"max_new_tokens": 1}, "max_new_tokens"),
    ({"do_sample": False}, "do_sample"),
    ({"suppress_tokens": [5]}, "suppress_tokens"),
    ({"response_format": {"type": "json_object", "schema": {"type": "array"}}}, "response_format.schema"),
    ({"guided_choice": ["a"]}, "guided_choice"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs"),
    ({"structured_outputs": {"grammar": "::"}}, "structured_outputs"),
    ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ({"structured_outputs": {"choice": ["a"]}, "bad_words": ["a"]}, "bad_words"),
    ({"bad_words": [""]}, "bad_words[0]"),
    ({"priority": 0.5}, "priority"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"stream": True, "stream_options": {"include_usge": True}}, "stream_options.include_usge"),
    ({"stop_token_ids": [259]}, "stop_token_ids"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (schema({"description": "x" * 300_000}), "response_format.json_schema.schema"),
    (schema({"type": "nonsense"}) | {"stream": True}, "response_format"),
    (schema(chain(2000)), "response_format.json_schema.schema"),
    (schema({"$ref": "other.json"}), "response_format"),
    (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format"),
]
COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [1, -1]}, "prompt"),
    ({"prompt": "x" * 600}, "prompt"),
    ({"prompt": "x" * 10_000_000}, "prompt"),
    ({"prompt": ["a"] * 9, "n": 128}, "n"),
    ({"prompt": ["x" * 500] * 8, "n": 128, "echo": True, "logprobs": 20}, "echo"),
    ({"suffix": "a"}, "suffix"),
    ({"best_of": 2}, "best_of"),
    ({"tools": [TOOL]}, "tools"),
    ({"logprobs": 21}, "logprobs"),
]
CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": SECRET}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].image_url.url"),
    ({"messages": [{"role": "user", "content": "x" * 600}]}, "messages"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"messages": [{"role": "user", "content": SECRET, "images": ["AA=="]}]}, "messages[0].images"),
    ({"tools": [TOOL | {"strict": True}]}, "tools[0].strict"),
    ({"functions": [TOOL["function"]]}, "functions"),
    ({"messages": [{"role": "user", "contents": SECRET}]}, "messages[0].contents"),
    ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    ({"tools": [TOOL, TOOL]}, "tools"),
    ({"tools": [{"type": "function", "function": {"name": 'f"'}}]}, "tools[0].function.name"),
    ({"chat_template_kwargs": {"assistent": 1}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
]
RESPONSES = [
    ({"input": None}, "input"),
    ({"input": "x" * 600}, "input"),
    ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
    ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "input[0].call_id"),
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"background": True}, "background"),
    ({"max_tokens": 1}, "max_tokens"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
    ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]}}, "tool_choice"),
    ({"input": [{"type": "function_call_output", "call_id": "a", "output": "b"}]}, "input[0].call_id"),
    ({"input": "x" * 600, "truncation": "auto"}, "input"),
    ({"reasoning": {"effort": "banana"}}, "reasoning.effort"),
    ({"tools": [{"type": "function", "name": "f", "parameters": {"type": "array"}}]}, "tools[0].parameters"),
    ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "nonsense"}}}}, "text.format"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
]
MESSAGES = [
    ({"max_tokens": None}, "max_tokens"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].source"),
    (
        {"messages": [{"role": "assistant", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]},
        "messages[0].content",
    ),
    ({"messages": [{"role": "user", "content": "x" * 600}], "stream": True}, "prompt is too long"),
    (
        {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]},
        "messages[0].content[0].tool_use_id",
    ),
    ({"system": [{"type": "text"}]}, "system[0].text"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
    ({"tools": [{"name": "f", "input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
    ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "output_config.format"),
    ({"mcp_servers": [{}]}, "mcp_servers"),
    ({"model": "other"}, "model"),
]
SOUND = {
    "input": "a",
    "max_output_tokens": 4,
    "prompt": "a",
    "messages": [{"role": "user", "content": "a"}],
    "n": 2,
    "max_tokens": 4,
}
SOUND |= dict.fromkeys(("model", "best_of", "stream_options", "logit_bias", "min_tokens", "chat_template_kwargs"))
CASES = [
    *(("/v1/completions", {"prompt": SECRET} | body, field) for body, field in EITHER + COMPLETIONS),
    *(
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": SECRET}]} | body, field)
        for body, field in EITHER + CHATS
    ),
    *(("/v1/responses", {"input": SECRET} | body, field) for body, field in RESPONSES),
    ("/invocations", {"inputs": SECRET}, "messages"),
    ("/invocations", {"prompt": SECRET, "top_p": 2}, "top_p"),
    ("/tokenize", {}, "prompt"),
    ("/tokenize", {"prompt": "a", "tools": [TOOL]}, "tools"),
    ("/detokenize", {"tokens": [259]}, "tokens"),
]


@pytest.mark.parametrize(("route", "body", "field"), CASES, ids=[f"{route} {field}" for route, _, field in CASES])
def test_a_bad_request_names_its_field_and_isnt_logged(route, body, field, server):
    response = server.send(route, body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (404 if field == "model" else 400, field)
    assert (error["type"], field in error["message"], SECRET in server.log) == ("invalid_request_error", True, False)


@pytest.mark.parametrize(("body", "field"), MESSAGES, ids=[field for _, field in MESSAGES])
def test_a_bad_message_gets_anthropics_error_with_its_field(body, field, server):
    response = server.send("/v1/messages", {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1} | body)
    refusal = anthropic.types.ErrorResponse.model_validate(response.json())
    expected = (404, "not_found_error") if field == "model" else (400, "invalid_request_error")
    assert (response.status_code, refusal.error.type) == expected
    assert (field in refusal.error.message, refusal.request_id) == (True, response.headers["request-id"]), refusal


@pytest.mark.parametrize(
    "data",
    [b"", b"{", b"[]", b"\xff{}", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=lambda data: repr(data[:32]),
)
def test_a_body_that_isnt_a_json_object_is_refused(data, server):
    response = server.send("/v1/completions", data=data)
    assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_by_any_editor_reads_the_same(encoding, server):
    body = {"prompt": "é", "max_tokens": 2.0, "suffix": None}
    saved = server.send("/v1/completions", data=json.dumps(body, ensure_ascii=False).encode(encoding))
    assert saved.json()["choices"] == server.send("/v1/completions", body).json()["choices"]


@pytest.mark.parametrize(
    "nested",
    [
        chain(660, dict),
        chain(495),
        *(chain(395, lambda nested, key=key: {key: [nested, nested]}) for key in ("anyOf", "allOf")),
    ],
    ids=["$ref", "items", "anyOf", "allOf"],
)
def test_the_deepest_schema_that_is_admitted_leaves_the_server_standing(nested, server):
    response = server.send("/v1/completions", {"prompt": "a"} | schema(nested))
    assert response.status_code == 200 or response.json()["error"]["code"] == "invalid_schema"
    assert server.send("/v1/completions", {"prompt": "a"}).status_code == 200


def test_a_huge_body_is_refused_before_it_is_read(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 30) as connection:
        headers = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json\r\n"
        connection.sendall(f"POST /tokenize HTTP/1.1\r\n{headers}Content-Length: {2**30}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert server.send("/tokenize", data=(b" " * 2**20 for _ in range(17))).status_code == 413


def test_other_routes_methods_and_types_are_refused_in_the_same_form(server):
    form = {"Content-Type": "text/plain"}
    responses = [server.send("/prefill", {}), server.send("/tokenize"), server.send("/tokenize", {}, headers=form)]
    assert [(response.status_code, response.json()["error"]["param"]) for response in responses] == [
        (status, None) for status in (404, 405, 415)
    ]


@pytest.mark.parametrize("key", [None, "wrong", "é"])
def test_the_key_guards_all_but_health(key, server):
    routes = [*server.send("/openapi.json").json()["paths"], "/openapi.json", "/nowhere"]
    statuses = {route: server.send(route, key=key).status_code for route in routes}
    assert (statuses.pop("/health"), statuses.pop("/ping")) == (200, 200)
    assert (set(statuses.values()), "/metrics" in statuses) == ({401}, True)


@pytest.mark.parametrize("examples", [40, pytest.param(600, marks=pytest.mark.full)])
def test_schemathesis_finds_no_server_error(examples, server):
    headers, statuses = {"Authorization": f"Bearer {KEY}"}, set()
    api = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=headers)
    for operation in (result.ok() for result in api.get_all_operations()):
        modes = list(schemathesis.GenerationMode)[: 1 + (operation.method.upper() == "POST")]

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]), st.booleans())
        def call(case, is_helped):
            if is_helped and isinstance(case.body, dict):  # or few would get as far as the engine
                case.body = {name: SOUND.get(name, each) for name, each in case.body.items()}
            response = case.call(headers=headers, timeout=300)
            statuses.add((case.path, response.status_code))
            assert response.status_code < 500, response.text
            assert not re.search("server_error|api_error", response.text)

        call()
    assert {
        (route, status) for route in ("/v1/completions", "/v1/chat/completions") for status in (200, 400)
    } < statuses
