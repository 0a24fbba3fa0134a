"""Who may use a server, and what its clients can learn of each other."""

import resource
import socket
from contextlib import ExitStack

import pytest

from optimum_ext.server.access import Access
from tests.server.served import EAGER, KEY, OTHER_KEY, Served

FILES = 256
# Runs the server under a hard limit on open files, and with little patience for silence.
CONFINED = f"""
import resource, runpy, sys
from optimum_ext.server import running
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))
running.SILENCE_SECONDS = 2
del sys.argv[1:3]
runpy.run_module("optimum_ext", run_name="__main__")
"""


@pytest.fixture(scope="module")
def keyless(llama, tmp_path_factory):
    flags = *EAGER, "--allowed_hosts", "llm.example.com"
    with Served(tmp_path_factory.mktemp("keyless"), llama, *flags, launcher=("-c", CONFINED), keys={}) as served:
        yield served


def cached_tokens(server, prompt, key=KEY, **fields):
    usage = server.send("/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields, key).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.xdist_group("server")
@pytest.mark.parametrize("label", ["key", "cache_salt", "prompt_cache_key", "user", "safety_identifier"])
def test_a_client_cant_confirm_anothers_prompt(label, server):
    secret = f"{label}: her PIN is 7391."
    hers, his = ({label: value} for value in (KEY, OTHER_KEY))
    assert [cached_tokens(server, secret, **who) for who in (hers, his)] == [0, 0]
    assert cached_tokens(server, secret, **hers) == len(secret) // 4 * 4
    assert label == "key" or cached_tokens(server, secret) == 0


@pytest.mark.xdist_group("server")
def test_a_scored_prompt_is_cached_for_its_own_client_alone(server):
    secret = "Scored: her PIN is 7391."
    cached_tokens(server, secret, echo=True, logprobs=0, max_tokens=0, user="her")
    assert (cached_tokens(server, secret), cached_tokens(server, secret, user="her")) == (0, 24)


@pytest.mark.xdist_group("server")
@pytest.mark.parametrize(("key", "status"), [(KEY, 200), (OTHER_KEY, 200), ("a third", 200), ("a", 401), ("", 401)])
def test_any_of_the_keys_works_in_either_header(key, status, server):
    responses = server.send("/v1/models", key=key), server.send("/v1/models", key=None, headers={"x-api-key": key})
    assert [response.status_code for response in responses] == [status, status]


@pytest.mark.xdist_group("keyless")
@pytest.mark.parametrize("route", ["/v1/models", "/health"])
def test_without_a_key_only_known_host_names_are_answered(route, keyless):
    known = ["localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8080", "llm.example.com:443"]
    foreign = ["foreign.invalid", "localhost.foreign.invalid", "127.0.0.1.foreign.invalid", "localhost@a", "0.0.0.0"]
    statuses = [keyless.send(route, headers={"Host": host}).status_code for host in known + foreign]
    assert statuses == [200] * len(known) + [403] * len(foreign)


@pytest.mark.parametrize(
    ("keys", "allowed_hosts", "is_loopback", "answers"),
    [(["k"], [], True, True), ([], [], False, True), ([], ["*"], True, True), ([], ["a,b"], False, False)],
)
def test_a_server_with_a_key_or_beyond_loopback_answers_to_any_name_unless_told(
    keys, allowed_hosts, is_loopback, answers
):
    assert Access(keys, not keys, allowed_hosts, "::", is_loopback).answers_to("foreign.invalid") is answers


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--host", "0.0.0.0"], 2, "add --no_api_key"),
        (["--host", "0.0.0.0", "--no_api_key"], 3, "absent"),
        (["--host", "0.0.0.0", "--api_key", "k", "--api_key", "l"], 3, "absent"),
        (["--api_key", "k", "--no-api-key"], 2, "but so is a key"),
        (["--allowed_hosts", "https://llm.example.com"], 2, "takes names such as"),
    ],
)
def test_listening_beyond_loopback_needs_a_key_or_no_api_key(flags, code, message, cli):
    result = cli("serve", "-m", "./absent", "--port", 0, *flags)  # so it never does listen
    assert (result[0], message in result[2]) == (code, True)


@pytest.mark.xdist_group("keyless")
@pytest.mark.parametrize("sent", [b"", b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Le"])
def test_more_silent_connections_than_files_time_out_and_dont_stop_the_server(sent, keyless):
    address = "127.0.0.1", int(keyless.url.rpartition(":")[2])
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * FILES
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(FILES + 50)]
        for connection in silent[-20:]:
            connection.sendall(sent)
        assert keyless.send("/health").status_code == 200
        assert keyless.complete("a", max_tokens=1).usage.completion_tokens == 1
        assert {connection.recv(1) for connection in silent} == {b""}
    assert "Traceback" not in keyless.log
