"""Starting, stopping and dying, in each layout."""

import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import requests

from tests.checkpoints import byte_tokenizer, prompt
from tests.distributed.processes import assert_gone
from tests.distributed.test_torchrun import free_port
from tests.server.served import EAGER, ENDLESS, Served, eventually, greedy_text, joined

IDS = prompt(5)[0].tolist()
SMALL = *EAGER, "--sequence_length", 256
VERDICT = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": {"enum": [[1, 2], {"a": None}]}}}


def assert_serves(server, reference):
    """Plain, scored and constrained requests at once."""
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(server.complete, [IDS, IDS[:3]], max_tokens=9, **ENDLESS)
        scored = pool.submit(server.complete, IDS, max_tokens=0, echo=True, logprobs=0)
        bound = pool.submit(server.chat, "Hi", response_format=VERDICT)
    assert [one.text for one in plain.result().choices] == [greedy_text(reference, each, 9) for each in (IDS, IDS[:3])]
    expected = reference(prompt(5)).logits[0].log_softmax(-1)[range(4), IDS[1:]].tolist()
    assert scored.result().choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=2e-3)
    assert json.loads(bound.result().choices[0].message.content) in VERDICT["json_schema"]["schema"]["enum"]


def is_listening(server):
    try:
        return server.send("/health") is not None
    except requests.ConnectionError:
        return False


def test_a_full_queue_gets_429_and_sigterm_finishes_what_was_taken(llama, reference, tmp_path):
    with Served(tmp_path, llama, *SMALL, "--batch_size=1", "--max_queue_size=1", levers=True) as server:
        with server.lever("crawl"):
            streams = [server.complete(IDS, max_tokens=100, stream=True, **ENDLESS) for _ in range(2)]
            with pytest.raises(openai.RateLimitError, match="max_queue_size=1"):
                server.complete(IDS)
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: "Stopping" in server.log and not is_listening(server))  # uvicorn closes at its next tick
            with pytest.raises(openai.APIConnectionError):
                server.complete(IDS)
        assert [joined(stream) for stream in streams] == [greedy_text(reference, IDS, 100)] * 2
        assert (server.process.wait(60), "warning" in server.log, "Traceback" in server.log) == (0, False, False)


IMPATIENT = """
import runpy, sys
from optimum_ext.server import listening
listening._LINGER_SECONDS = float(sys.argv[1])
del sys.argv[1:4]
runpy.run_module("optimum_ext", run_name="__main__")
"""


@pytest.mark.full
@pytest.mark.parametrize(("linger", "code"), [(0.5, 0), (600, 143)], ids=["it is cut off", "a second signal"])
def test_a_client_that_never_finishes_its_request_cant_keep_a_server_from_stopping(linger, code, llama, tmp_path):
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n"
    with (
        Served(tmp_path, llama, *SMALL, launcher=("-c", IMPATIENT, linger), keys={}) as server,
        socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60) as connection,
    ):
        connection.sendall(head)
        assert is_listening(server)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "Stopping" in server.log)
        assert (server.stop() if code else server.process.wait(60), "Traceback" in server.log) == (code, False)


def test_a_draft_model_and_a_system_prompt_serve_until_no_step_works(llama, draft, reference, tmp_path):
    (tmp_path / "system").write_bytes("Be brief, always.\r\n".encode("utf-16"))
    system = "--system_prompt_file", tmp_path / "system", "--prefix_file", tmp_path / "prefix", "--pa_block_size", 4
    with Served(tmp_path, llama, *SMALL, *system, "--draft_model", draft, levers=True) as server:
        reply = server.chat("Hi", max_tokens=9, **ENDLESS)
        ids = byte_tokenizer().encode("[system] Be brief, always.\n[user] Hi\n[assistant]")
        assert reply.choices[0].message.content == greedy_text(reference, ids, 9)
        assert (reply.usage.prompt_tokens_details.cached_tokens, (tmp_path / "prefix").exists()) == (32, True)
        assert_serves(server, reference)
        assert 0 < server.metric("accepted_tokens_total") < server.metric("draft_tokens_total")
        with server.lever("break"):
            with pytest.raises(openai.InternalServerError, match="the step broke"):
                server.complete(IDS)
            eventually(lambda: server.send("/health").status_code == 503)
        assert (server.send("/v1/completions", {"prompt": "a"}).status_code, server.stop()) == (503, 7)


def test_a_worker_killed_during_a_request_fails_it_and_health_and_leaves_no_orphan(llama, reference, tmp_path):
    with Served(tmp_path, llama, *SMALL, "--tp_degree=2", levers=True) as server:
        assert_serves(server, reference)
        (worker,) = server.children()
        with server.lever("crawl"):
            next(stream := server.complete(IDS, max_tokens=120, stream=True, timeout=10, **ENDLESS))
            os.kill(worker, signal.SIGKILL)
            with pytest.raises(openai.APIError, match="Rank 1 has died"):
                list(stream)
        eventually(lambda: server.send("/health").status_code == 503)
        assert (server.children(), server.stop()) == ([], 7)


def test_replicas_share_the_load_and_outlive_each_other_but_not_the_front(llama, reference, tmp_path):
    with Served(tmp_path, llama, *SMALL, "--data-parallel-size", 2) as server:
        assert_serves(server, reference)
        with pytest.raises(openai.BadRequestError, match="can't be enforced") as refused:
            server.chat("Hi", response_format={"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}})
        assert (refused.value.param, refused.value.code) == ("response_format", "invalid_schema")
        assert server.complete(IDS, max_tokens=1, temperature=1, n=2, seed=2**64 - 1).usage.completion_tokens == 2
        children = server.children()
        replicas = [pid for pid in children if b"replica_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        os.kill(replicas[0], signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            stuck = pool.submit(server.complete, IDS)
            eventually(lambda: server.metric("waiting_sequences", replica="0") == 1)
            assert server.complete(IDS, max_tokens=4, **ENDLESS).choices[0].text == greedy_text(reference, IDS, 4)
            os.kill(replicas[0], signal.SIGKILL)
        assert "replica 0 has died" in str(stuck.exception())
        assert (server.send("/health").status_code, server.metric("engine_up")) == (503, 1)
        assert_serves(server, reference)
    assert_gone(children)


@pytest.mark.full
def test_a_replica_that_cant_load_gives_its_error_and_exit_code(cli, llama, tmp_path):
    draft = shutil.copytree(llama, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = "--data_parallel_size=2", "--draft_model", draft  # the front reads only its config
    code, _, error = cli("serve", "-m", llama, "--port", 0, *SMALL, *flags)
    assert (code, "Replica 0: " in error, "weightless" in error) == (3, True, True), error


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [
        ["--pp_degree=2", "--prefill_chunk_size=4", "--pa_block_size=2", "--pa_num_blocks=80"],
        ["--tp_degree=2", "--vocab_parallel"],
        ["--async_mode"],
        ["--speculation_length=3", "--no-continuous_batching"],
        ["--data_parallel_size=2", "--tp_degree=2"],
    ],
    ids=" ".join,
)
def test_other_layouts_serve_and_stop_cleanly(flags, llama, reference, tmp_path):
    with Served(tmp_path, llama, *SMALL, *flags) as server:
        assert_serves(server, reference)
        children = server.children()
        assert (server.stop(), "Traceback" in server.log) == (0, False)
    assert_gone(children)


@pytest.mark.full
def test_under_torchrun_sigterm_finishes_what_is_running(llama, reference, tmp_path):
    torchrun = "-m", "torch.distributed.run", "--master_addr=127.0.0.1", "--nproc_per_node=2", "--master_port"
    with Served(tmp_path, llama, *SMALL, "--tp_degree=2", launcher=(*torchrun, free_port()), levers=True) as server:
        assert_serves(server, reference)
        ranks = server.children()
        with server.lever("crawl"):
            stream = server.complete(IDS, max_tokens=100, stream=True, **ENDLESS)
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: "Stopping" in server.log)
        assert joined(stream) == greedy_text(reference, IDS, 100)
        assert_gone(ranks)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "port='70000'"),
        (["--api_key", ""], "--api_key is empty"),
        (["--role", "decode"], "needs --prefill_url"),
        (["--prefill_url", "http://127.0.0.1:1"], "Use --role decode"),
        (["--role", "decode", "--prefill_url", "file:///x"], "--prefill_url should be like"),
        (["--prefill_timeout", "1"], "needs --prefill_url"),
        (["--role", "prefill", "--speculation_length", "2"], "role='prefill' has none"),
    ],
)
def test_flags_that_cant_work_are_refused(flags, message, cli, llama):
    code, _, error = cli("serve", "-m", llama, "--port", 0, *flags)
    assert (code, message in error) == (2, True), error


def test_a_port_in_use_is_found_before_the_model_is_looked_for(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = cli("serve", "-m", "./absent", "--port", taken.getsockname()[1])
    assert (code, "Can't listen" in error) == (2, True)
