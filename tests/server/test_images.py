"""Images through the three chat APIs, against transformers."""

import base64

import pytest

from tests.server.served import Served
from tests.vision import as_file, build_with_vision, chat_of, data_url, greedy, picture, processed

pytestmark = pytest.mark.xdist_group("images")

FILE = as_file(picture(0))


def bodies(url):
    """Each API's route, and a request that shows this image."""
    data = url.partition("base64,")[2]
    source = {"type": "base64", "media_type": "image/png", "data": data} if data else {"type": "url", "url": url}
    text, shared = {"type": "text", "text": "What is it?"}, {"temperature": 0, "ignore_eos": True}

    def turn(*content):
        return [{"role": "user", "content": list(content)}]

    return {
        "/v1/chat/completions": shared
        | {"max_tokens": 5, "messages": turn({"type": "image_url", "image_url": {"url": url}}, text)},
        "/v1/messages": shared | {"max_tokens": 5, "messages": turn({"type": "image", "source": source}, text)},
        "/v1/responses": shared
        | {
            "max_output_tokens": 5,
            "input": turn({"type": "input_image", "image_url": url, "detail": "auto"}, text | {"type": "input_text"}),
        },
    }


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    built = build_with_vision(folder / "checkpoint", "qwen3_vl")
    with Served(folder, folder / "checkpoint", "--pa_block_size", 4) as server:
        yield server, *built


def test_each_api_answers_as_transformers_and_finds_the_image_again(served):
    server, reference, processor = served
    chat = chat_of(picture(0), "What is it?")
    tokens, length = greedy(reference, processor, chat)[0], processed(processor, chat)["input_ids"].shape[1]
    text, given = processor.tokenizer.decode(tokens, skip_special_tokens=True), bodies(data_url(FILE))
    first, message, response = (server.send(route, body).json() for route, body in given.items())
    assert (first["choices"][0]["message"]["content"], first["usage"]["prompt_tokens"]) == (text, length)
    assert (message["content"][0]["text"], response["output"][0]["content"][0]["text"]) == (text, text)
    assert response["usage"]["input_tokens_details"]["cached_tokens"] >= length - 4
    assert server.send("/v1/messages/count_tokens", given["/v1/messages"]).json() == {"input_tokens": length}
    other = server.send("/v1/chat/completions", bodies(data_url(as_file(picture(1))))["/v1/chat/completions"]).json()
    assert other["usage"]["prompt_tokens_details"]["cached_tokens"] <= 8


def test_a_tools_result_may_be_an_image(served):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()},
    }

    def count(result):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        turns = [
            ("user", "Look."),
            ("assistant", [call]),
            ("user", [{"type": "tool_result", "tool_use_id": "a", "content": result}]),
        ]
        messages = [{"role": role, "content": content} for role, content in turns]
        return served[0].anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens

    assert count([image]) >= count("") + 15


def test_no_url_is_fetched_and_no_path_is_read(served):
    server = served[0]
    (path := server.folder / "a.png").write_bytes(FILE)
    for url in (f"{server.url}/health", path.as_uri(), str(path)):
        for route, body in bodies(url).items():
            refusal = server.send(route, body)
            assert (refusal.status_code, "should be a data URL" in refusal.text, "content[0]" in refusal.text) == (
                400,
                True,
                True,
            )


@pytest.mark.parametrize(
    ("data", "message"), [(FILE[:200], "damaged"), (as_file(picture(0, 900, 2)), "900 by 2")], ids=["cut", "thin"]
)
def test_a_bad_image_gets_each_apis_error(served, data, message):
    for route, body in bodies(data_url(data)).items():
        refusal = served[0].send(route, body)
        assert (refusal.status_code, message in refusal.json()["error"]["message"]) == (400, True)
