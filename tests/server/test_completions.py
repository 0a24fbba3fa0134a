import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema_rs
import openai
import pytest
import torch

from optimum_ext import SamplingParams
from tests.checkpoints import BOS, TOLERANCE, byte_tokenizer, prompt, reference_steps
from tests.server.served import ENDLESS, eventually, greedy_text, joined

pytestmark = pytest.mark.xdist_group("server")
tokenizer = byte_tokenizer()


def ids(length, seed=0):
    return prompt(length, seed)[0].tolist()


def test_with_no_flags_it_batches_chunks_and_caches(server):
    chosen = [server.settings[name] for name in ("batch_size", "prefill_chunk_size", "is_prefix_caching")]
    assert chosen == [16, 512, True]
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_greedy_replies_under_concurrency_equal_transformers(server, reference):
    def ask(length):
        reply = server.complete(ids(length), max_tokens=12, temperature=0, stream=length % 2 == 1, **ENDLESS)
        return joined(reply) if length % 2 else reply.choices[0].text

    lengths = range(1, 80, 3)
    with ThreadPoolExecutor(len(lengths)) as pool:
        assert list(pool.map(ask, lengths)) == [greedy_text(reference, ids(length), 12) for length in lengths]


def test_a_chat_gets_one_bos_from_a_template_that_writes_it(server, reference):
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "{{ there }}"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    expected = tokenizer.encode("[system] Be brief.\n[user] Hi\n{{ there }}\n[assistant]")
    assert expected.count(BOS) == 1
    assert server.send("/tokenize", {"messages": messages}).json()["tokens"] == expected
    reply = server.chat(messages, max_completion_tokens=8, **ENDLESS)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        greedy_text(reference, expected, 8),
        "length",
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(expected), len(expected) + 8)


def test_text_survives_tokenize_and_detokenize(server):
    tokens = server.send("/tokenize", {"prompt": "é 你好", "add_special_tokens": False}).json()["tokens"]
    assert tokens == tokenizer.encode("é 你好", add_special_tokens=False)
    assert server.send("/detokenize", {"tokens": tokens}).json() == {"prompt": "é 你好"}


def test_usage_and_metrics_count_cached_tokens(server):
    before, asked = server.metric("cached_tokens_total"), {"max_tokens": 2, **ENDLESS}
    assert server.complete(ids(30, 5), **asked).usage.prompt_tokens_details.cached_tokens == 0
    *chunks, last = server.complete(ids(30, 5), stream=True, stream_options={"include_usage": True}, **asked)
    assert ({chunk.usage for chunk in chunks}, last.choices, last.usage.completion_tokens) == ({None}, [], 2)
    assert last.usage.prompt_tokens_details.cached_tokens == server.metric("cached_tokens_total") - before == 28
    for name in ("time_to_first_token", "time_between_tokens", "request_duration"):
        assert server.metric(f"{name}_seconds_count") >= 2


def test_each_prompt_has_n_choices_that_a_seed_repeats_as_the_engine_draws_them(server, model):
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "repeat_last_n": 4, "min_tokens": 6}
    options = {"max_tokens": 6, "temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.3}
    reply = server.complete(["a", "bc"], n=3, seed=7, logit_bias={"40": 3}, extra_body=extra, **options)
    params = [SamplingParams(seed=7 + index, logit_bias={40: 3}, **extra, **options) for index in range(3)]
    expected = [output.text for text in ("a", "bc") for output in model.engine.generate([text] * 3, params)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert (len(set(expected)), reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 5, 36)


@pytest.mark.parametrize(("new", "stream"), [(0, False), (3, False), (3, True)])
def test_echo_scores_the_prompt_as_transformers_does(new, stream, server, reference):
    tokens, text = tokenizer.encode("Score é this."), "Score é this."
    tokens += reference_steps(reference, torch.tensor([tokens]), new)[0] if new else []
    expected = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    reply = server.complete(text, echo=True, logprobs=2, max_tokens=new, stream=stream, **ENDLESS)
    pieces = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    first, *scores = [value for piece in pieces for value in piece.logprobs.token_logprobs]
    assert (first, "".join(piece.text for piece in pieces)) == (None, tokenizer.decode(tokens[1:]))
    assert scores == pytest.approx(expected[range(len(scores)), tokens[1:]].tolist(), abs=TOLERANCE)
    _, *tops = [top for piece in pieces for top in piece.logprobs.top_logprobs]
    assert [[*top.values()][1] for top in tops] == pytest.approx(expected.topk(2).values[:, 1].tolist(), abs=TOLERANCE)
    assert pieces[0].logprobs.tokens[6:10] == [" ", "bytes:\\xc3", "bytes:\\xa9", " "]
    assert pieces[0].logprobs.text_offset[6:10] == [5, 6, 6, 7]


def test_a_chats_logprobs_equal_transformers(server, reference):
    tokens, logits = reference_steps(reference, torch.tensor([tokenizer.encode("[user] Hi\n[assistant]")]), 4)
    content = server.chat("Hi", max_tokens=4, logprobs=True, top_logprobs=3, **ENDLESS).choices[0].logprobs.content
    best = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in content])
    torch.testing.assert_close(best, logits.log_softmax(-1).topk(3).values, atol=TOLERANCE, rtol=0)
    assert b"".join(bytes(entry.bytes) for entry in content).decode(errors="replace") == tokenizer.decode(tokens)


def test_a_schema_is_enforced_on_a_model_that_knows_no_json(server):
    unit = {"$ref": "#/$defs/unit"}
    properties = {"days": {"type": "integer", "minimum": 1, "maximum": 30}, "units": {"items": unit, "maxItems": 2}}
    properties["units"]["type"] = "array"
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    schema["$defs"] = {"unit": {"enum": ["°C", "</tool_call>"]}}
    wanted = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": schema}}
    choices = server.chat("Hi", n=8, temperature=1, seed=0, response_format=wanted).choices
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": unit}}}}]
    tools[0]["function"]["parameters"] |= {"$defs": schema["$defs"], "required": ["a"], "additionalProperties": False}
    forced = {"type": "function", "function": {"name": "f"}}
    called = server.chat("Hi", tools=tools, tool_choice=forced, temperature=1, seed=0).choices[0]
    assert ({choice.finish_reason for choice in choices}, called.finish_reason) == ({"stop"}, "tool_calls")
    texts = {choice.message.content for choice in choices}
    assert len(texts) > 1
    assert json.loads(called.message.tool_calls[0].function.arguments) in ({"a": "°C"}, {"a": "</tool_call>"})
    for text in texts:
        jsonschema_rs.validate(schema, json.loads(text))


def test_fifty_clients_that_hang_up_give_every_page_back(server):
    aborted = server.metric("requests_total", outcome="aborted")
    with server.lever("crawl"):
        streams = [server.complete(ids(9, seed), max_tokens=480, stream=True, **ENDLESS) for seed in range(49)]
        next(streams[0])
        with pytest.raises(openai.APITimeoutError):
            server.complete(ids(9), max_tokens=480, timeout=0.5, **ENDLESS)
        assert (server.metric("running_sequences"), server.metric("waiting_sequences") >= 33) == (16, True)
        assert server.metric("kv_free_pages") < server.metric("kv_pages")
        for stream in streams:
            stream.close()
        eventually(lambda: server.metric("kv_free_pages") == server.metric("kv_pages"))
    assert server.metric("requests_total", outcome="aborted") == aborted + 50


def test_a_step_that_fails_ends_its_own_requests_and_no_others(server, reference):
    with server.lever("crawl"):
        other = server.complete(ids(5), max_tokens=20, stream=True, **ENDLESS)
        with pytest.raises(openai.InternalServerError, match="the step broke"):
            server.complete([7, 7, 7])
        with pytest.raises(openai.APIError, match="the step broke"):
            list(server.complete([7, 7, 7], stream=True))
        with pytest.raises(openai.BadRequestError, match="logit_bias has the token id 259"):
            server.complete("a", logit_bias={"259": 1})
    assert joined(other) == greedy_text(reference, ids(5), 20)
    assert server.send("/health", key=None).status_code == 200
