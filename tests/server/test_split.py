"""Prefill and decode on two servers."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
import safetensors.torch
import torch

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.engine.executor import Want
from optimum_ext.server.handoff import PrefillNode, hand_off, take_over
from optimum_ext.server.protocol import Job
from tests.checkpoints import TOLERANCE, prompt, reference_steps
from tests.families import FAMILIES, build_family
from tests.server.served import EAGER, ENDLESS, Served, greedy_text
from tests.server.test_lifetime import assert_serves


def eager(folder, **settings):
    settings |= {"target": "cpu", "enforce_eager": True, "sequence_length": 64}
    return NeuronModelForCausalLM.from_pretrained(folder, **settings)


def prefilled(model, tokens):
    core = model.engine.core
    request = core.create(tokens, SamplingParams(), want=Want.LAST_LOGITS, keeps_all_pages=True)
    with core.owning([request]):
        core.run([request])
        return hand_off(model, request, 0)


def test_two_nodes_give_the_tokens_of_one_and_the_decode_node_survives_the_other(llama, reference, model, tmp_path):
    small = *EAGER, "--sequence_length", 128
    with Served(tmp_path / "prefill", llama, *small, "--role=prefill", "--prefill_chunk_size=8") as prefill:
        split = "--role=decode", "--prefill_url", prefill.url, "--pa_block_size=4"
        starting = Served(tmp_path / "decode", llama, *small, *split, levers=True)
        ids = prompt(17)
        answer = safetensors.torch.load(prefill.send("/prefill", {"prompt": ids[0].tolist()}).content)
        assert answer["first_token"].tolist() == reference_steps(reference, ids, 1)[0]
        values = reference(ids, use_cache=True).past_key_values.layers[1].values[0]
        torch.testing.assert_close(answer["kv.short.1"][1], values, atol=TOLERANCE, rtol=0)
        with pytest.raises(openai.BadRequestError, match="max_tokens=2 needs token generation"):
            prefill.complete("a", max_tokens=2)

        with starting as decode, ThreadPoolExecutor(9) as pool:
            # The lever breaks any step that encodes the last of these on the decode node.
            prompts = [*(prompt(length)[0].tolist() for length in (1, 3, 4, 5, 8, 9, 33, 33)), [7, 7, 7]]
            replies = pool.map(lambda text: decode.complete(text, max_tokens=9, **ENDLESS).choices[0].text, prompts)
            assert list(replies) == [greedy_text(reference, prompt, 9) for prompt in prompts]
            sampled = decode.complete("Hi", max_tokens=9, n=2, seed=3, temperature=1).choices
            params = [SamplingParams(max_tokens=9, seed=seed, temperature=1) for seed in (3, 4)]
            assert [each.text for each in sampled] == [
                output.text for output in model.engine.generate(["Hi"] * 2, params)
            ]
            assert (decode.metric("remote_prefills_total"), decode.metric("fallback_prefills_total")) == (10, 0)
            assert_serves(decode, reference)
            decode.send("/v1/completions", {"prompt": "a", "prefill_url": f"{prefill.url}/elsewhere"})
            assert decode.metric("fallback_prefills_total") == 0  # a client can't name the node
            assert prefill.stop() == 0
            assert_serves(decode, reference)
            assert (decode.metric("fallback_prefills_total"), "prefilling here" in decode.log) == (3, True)


@pytest.fixture
def node():
    """A node of the test's own, which answers as told."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.calls += 1
            time.sleep(server.delay)
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(server.answer)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.delay, server.status = 0, 0, 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", [None, "weights", "dtype", "prompt", "cut", "flipped", "redirect", "slow"])
def test_an_answer_that_isnt_this_models_own_is_never_used(fault, node, llama, draft):
    other = eager(draft if fault == "weights" else llama, torch_dtype="bfloat16" if fault == "dtype" else "float32")
    data = prefilled(other, [5, 6, 8 if fault == "prompt" else 7])
    node.answer = {"cut": data[:-9], "flipped": data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]}.get(fault, data)
    node.status, node.delay = 307 if fault == "redirect" else 200, fault == "slow"
    client = PrefillNode(f"http://127.0.0.1:{node.server_port}", None, 0.5 if fault == "slow" else 60)
    model = eager(llama)
    assert [client.fetch(model, Job([5, 6, 7], SamplingParams(cache_salt="hers"))) is None for _ in range(2)] == [
        fault is not None
    ] * 2
    assert node.calls == (1 if fault else 2)  # one that has failed is left alone for a while
    assert node.asked["cache_salt"] == "hers"


@pytest.mark.parametrize(
    ("family", "length", "settings"),
    [
        *(("phi3", length, {}) for length in (31, 32, 33)),  # around LongRoPE's threshold
        ("llama", 10, {"kv_cache_dtype": "int8"}),
        ("mixtral", 10, {"capacity_factor": 0.5}),
        *((name, 10, {}) for name in ("qwen3_5_text", "nemotron_h", "deepseek_v3", "gemma4_text")),
        *(pytest.param(name, 8, {}, marks=pytest.mark.full) for name in FAMILIES),
        pytest.param("granitemoehybrid", 10, {"tp_degree": 4, "pp_degree": 2}, marks=pytest.mark.full),
        pytest.param("llama", 10, {"tp_degree": 2, "pp_degree": 2}, marks=pytest.mark.full),
    ],
)
def test_received_kv_continues_as_the_models_own_does(family, length, settings, tmp_path):
    build_family(tmp_path, family)
    tokens, params = prompt(length)[0].tolist(), SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0)
    with eager(tmp_path, role="prefill", **settings) as sender, eager(tmp_path, pa_block_size=4, **settings) as model:
        (expected,), core = model.engine.generate([tokens], params), model.engine.core
        request, handoff = core.create(tokens, params), take_over(model, tokens, prefilled(sender, tokens))
        request.received = handoff.kv
        with core.owning([request]):
            core.append(request, int(handoff.logits.argmax()))
            core.run([request])
        assert request.new_tokens == expected.token_ids
        assert request.logprobs[-1] == pytest.approx(expected.logprobs[-1], abs=TOLERANCE)
        if "capacity_factor" in settings:
            with pytest.raises(errors.InputError, match="another capacity_factor"):
                take_over(eager(tmp_path), tokens, prefilled(sender, tokens))
