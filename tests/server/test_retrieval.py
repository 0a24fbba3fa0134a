"""/v1/embeddings and /v1/rerank, against sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules

from tests.encoders import build_for, build_sentences
from tests.server.served import Served

pytestmark = pytest.mark.xdist_group("retrieval")

TEXTS = [f"Text {index} " + "la " * (index % 13) for index in range(70)]
LONG = "far too long " * 5000


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """An embedder's server and a cross-encoder's, each with its reference."""
    folder = tmp_path_factory.mktemp("retrieval")
    sentences, embedder = build_sentences(folder, layers=[modules.Normalize()], prompts={"query": "find: "})
    build_for(folder / "cross", task="text-classification", num_labels=1, max_position_embeddings=128)
    (folder / "cross" / "chat_template.jinja").unlink()
    starting = Served(folder / "one", sentences), Served(folder / "other", folder / "cross")
    with starting[0] as one, starting[1] as other:
        yield (one, embedder), (other, CrossEncoder(str(folder / "cross")))


def embed(server, given, **options):
    return np.array(
        [each.embedding for each in server.client.embeddings.create(model="tiny", input=given, **options).data]
    )


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_the_openai_client_gets_embeddings_in_each_form(served):
    server, reference = served[0]
    tokens = reference.tokenizer(TEXTS)["input_ids"]
    for given, options in [(TEXTS, {}), (TEXTS, {"encoding_format": "float"}), (tokens, {})]:
        assert_close(embed(server, given, **options), reference.encode(TEXTS))
    assert_close(
        embed(server, TEXTS[0], dimensions=8), reference.encode(TEXTS[:1], truncate_dim=8, normalize_embeddings=True)
    )
    assert_close(embed(server, TEXTS[0], extra_body={"input_type": "query"}), reference.encode_query(TEXTS[:1]))
    answer = server.send("/invocations", {"input": TEXTS}).json()
    assert (answer["usage"]["total_tokens"], answer["data"][69]["index"]) == (sum(map(len, tokens)), 69)


def test_requests_at_once_each_get_their_own(served):
    server, reference = served[0]
    with ThreadPoolExecutor(16) as pool:
        assert_close(np.concatenate(list(pool.map(lambda text: embed(server, text), TEXTS))), reference.encode(TEXTS))
    assert server.metric("running_sequences") == server.metric("waiting_sequences") == 0


def test_a_long_text_is_truncated_only_on_request(served):
    server, reference = served[0]
    refusal = server.send("/v1/embeddings", {"input": ["short", LONG]})
    error = refusal.json()["error"]
    assert (refusal.status_code, error["param"], error["code"]) == (400, "input[1]", "context_length_exceeded")
    assert_close(embed(server, LONG, extra_body={"truncate_prompt_tokens": -1}), reference.encode([LONG]))
    from_left = {"truncate_prompt_tokens": 6, "truncation_side": "left"}
    assert_close(embed(server, LONG, extra_body=from_left), reference.encode([LONG[-5:]]))
    with_prompt = from_left | {"truncate_prompt_tokens": 12, "input_type": "query"}
    assert_close(embed(server, LONG, extra_body=with_prompt), reference.encode_query([LONG[-5:]]))
    ended = [*reference.tokenizer("a long text")["input_ids"], end := reference.tokenizer.eos_token_id]
    assert_close(embed(server, ended, extra_body={"truncate_prompt_tokens": 5}), embed(server, [*ended[:4], end]))
    assert server.client.models.retrieve("tiny").max_model_len == reference.max_seq_length


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/invocations"])
def test_a_cross_encoder_ranks_documents(served, route):
    server, reference = served[1]
    results = server.send(
        route, {"query": "which?", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 40}
    ).json()["results"]
    scores = reference.predict([("which?", text) for text in TEXTS])
    assert_close([each["relevance_score"] for each in results], sorted(scores, reverse=True)[:40])
    assert_close([each["relevance_score"] for each in results], scores[[each["index"] for each in results]])
    assert all(each["document"]["text"] == TEXTS[each["index"]] for each in results)


def test_a_long_pair_is_truncated_only_on_request(served):
    (server, reference), body = served[1], {"query": "which?", "documents": [LONG], "return_documents": False}
    assert server.send("/v1/rerank", body).json()["error"]["code"] == "context_length_exceeded"
    for options, document in [({"truncate_prompt_tokens": -1}, LONG), ({"max_tokens_per_doc": 7}, LONG[:7])]:
        (result,) = server.send("/v1/rerank", body | options).json()["results"]
        assert result == {
            "index": 0,
            "relevance_score": pytest.approx(reference.predict(("which?", document)), abs=1e-4),
        }


def test_an_embedder_ranks_by_the_cosine(served):
    server, reference = served[0]
    results = server.send("/v1/rerank", {"query": "which?", "documents": TEXTS[:5]}).json()["results"]
    cosines = reference.encode(TEXTS[:5]) @ reference.encode_query("which?")
    assert_close([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])], cosines)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": [[5], [9999]]}, "input[1]"),
        ({"input": "a", "dimensions": 73}, "dimensions"),
        ({"input": "a", "prompt_name": "b"}, "prompt_name"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
    ],
)
def test_bad_input_is_refused_by_its_field(served, body, field):
    refusal = served[0][0].send("/v1/embeddings", body)
    assert (refusal.status_code, refusal.json()["error"]["param"].partition("[0]")[0]) == (400, field)


def test_a_server_offers_only_its_models_routes(served, tmp_path, cli):
    for (server, _), route in zip(served, ("/v1/chat/completions", "/v1/embeddings"), strict=True):
        refusal = server.send(route, {"input": "a"})
        assert (refusal.status_code, "It needs a model for" in refusal.json()["error"]["message"]) == (404, True)
    build_for(tmp_path, task="fill-mask")
    status, _, err = cli("serve", tmp_path, "--port", 0)
    assert (status, "this model is for fill-mask" in err) == (2, True)
