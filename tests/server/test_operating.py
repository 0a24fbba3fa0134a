"""What an operator sees and sets: probes, flags from elsewhere, request ids, the access log, refusals and CORS."""

import json
import socket

import pytest
import requests

from optimum_ext.errors import ConfigError
from tests.distributed.test_torchrun import free_port
from tests.server.served import EAGER, KEY, Served, events_of, eventually

pytestmark = pytest.mark.xdist_group("operating")

SECRET, ORIGIN = "a private matter", "https://app.example.com"
HI = [{"role": "user", "content": SECRET}]
CONFIG = f"""
max-num-seqs: 3
max_model_len: 96
pa_block_size: 4
max_queue_size: 0
allowed_origins: [{ORIGIN}/]
enable-auto-tool-choice: true
"""
SLOW_LOADING = """
import pathlib, runpy, sys, time
from optimum_ext.cli import serve
load, hold = serve._load, pathlib.Path(sys.argv[1])
def held(*arguments):
    while hold.exists():
        time.sleep(0.01)
    return load(*arguments)
serve._load, sys.argv = held, sys.argv[3:]
runpy.run_module("optimum_ext", run_name="__main__")
"""


def status_of(url, method="GET", **options):
    try:
        return requests.request(method, url, timeout=30, **options).status_code
    except requests.ConnectionError:
        return None


@pytest.fixture(scope="module")
def operated(llama, tmp_path_factory):
    """A server, and the statuses that it gave while its model was loading."""
    folder, port = tmp_path_factory.mktemp("operated"), free_port()
    (folder / "serve.yaml").write_text(CONFIG)
    (folder / "loading").touch()
    variables = {"CONFIG": folder / "serve.yaml", "ACCESS_LOG": "1", "MAX_MODEL_LEN": 128, "PORT": 1, "API_KEY": KEY}
    environment = {f"OPTIMUM_EXT_SERVE_{name}": str(value) for name, value in variables.items()}
    launcher, url = ("-c", SLOW_LOADING, folder / "loading"), f"http://127.0.0.1:{port}"
    server = Served(folder, llama, *EAGER, "--port", port, launcher=launcher, levers=True, keys=environment)
    try:
        eventually(lambda: status_of(f"{url}/health") or server.process.poll())
        early = [status_of(f"{url}/{route}") for route in ("health", "ping", "v1/models")]
        early.append(status_of(f"{url}/v1/models", headers={"x-api-key": KEY}))
    finally:
        (folder / "loading").unlink()
    with server:
        yield server, early


@pytest.fixture
def server(operated):
    return operated[0]


def test_the_port_opens_before_the_model_is_ready_and_says_so(operated):
    server, early = operated
    assert early == [503, 503, 401, 503]
    assert [status_of(server.url + route, method) for method, route in (("GET", "/health"), ("POST", "/ping"))] == [
        200
    ] * 2


def test_a_flag_overrides_the_environment_which_overrides_the_config(server):
    assert (server.settings["batch_size"], server.settings["sequence_length"]) == (3, 128)


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ({"PROT": "1"}, ["model"], "$OPTIMUM_EXT_SERVE_PROT names no flag of this command. Did you mean 'port'?"),
        ({"ACCESS_LOG": "maybe"}, ["model"], "$OPTIMUM_EXT_SERVE_ACCESS_LOG is a switch"),
        ({"PORT": "tcp://10.0.0.1:80"}, ["model"], "port='tcp://10.0.0.1:80' is not valid"),
        ({"API_KEY": ""}, ["model"], "is empty"),
        ({}, [], "serve needs a model"),
        ({}, ["model", "-m", "other"], "given twice"),
        ({}, ["model", "--port=0", "--allowed_origins", "example.com"], "takes origins such as"),
    ],
)
def test_a_bad_setting_is_named_before_anything_loads(variables, arguments, message, cli, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"OPTIMUM_EXT_SERVE_{name}", value)
    code, _, error = cli("serve", *arguments)
    assert (code, message in error) == (2, True), error


@pytest.mark.parametrize(
    ("variables", "config", "expected"),
    [
        ({}, "api_key: old", ["old"]),
        ({"OPTIMUM_EXT_API_KEY": "new,one"}, "api_key: old", ["new,one"]),
        ({"OPTIMUM_EXT_SERVE_API_KEY": "a, b"}, "api_key: old", ["a", "b"]),
        *(({}, f"api_key: {empty}", None) for empty in ("", "[]", "[null]")),
    ],
)
def test_the_environments_keys_override_the_configs_which_cant_be_empty(
    variables, config, expected, cli, monkeypatch, tmp_path
):
    def refuse(keys, *_):
        raise ConfigError(f"The keys are {keys}.")

    monkeypatch.setattr("optimum_ext.cli.serve.Access", refuse)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "serve.yaml").write_text(config)
    _, _, error = cli("serve", "model", "--port=0", "--config", tmp_path / "serve.yaml")
    assert (f"The keys are {expected}." if expected else "api_key is empty") in error


def test_help_begins_with_the_common_flags(cli, capsys):
    with pytest.raises(SystemExit):
        cli("serve", "--help")
    flags = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  -")]
    assert (flags[1:4], len(flags) == len(set(flags))) == (["--host", "--port", "--api_key"], True)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"prompt": "a"}, "text_completion"),
        ({"messages": HI, "max_tokens": 1}, "chat.completion"),
        ({"input": "a", "max_output_tokens": 1}, "response"),
        ({"messages": HI, "max_tokens": 1, "anthropic_version": "bedrock-2023-05-31"}, "message"),
    ],
)
def test_an_invocations_body_picks_its_api(body, kind, server):
    answer = server.send("/invocations", body).json()
    assert answer.get("object", answer.get("type")) == kind


def test_the_access_log_has_a_line_for_each_request_with_its_id_and_no_text(server):
    body = {"messages": HI, "max_tokens": 2, "ignore_eos": True, "stream": True}
    responses = [
        server.send(f"/v1/chat/completions?q={SECRET}", body, headers={"x-request-id": 'mine"'}),
        server.send("/nowhere%0Aerror: forged", headers={"x-request-id": "x" * 200}),
        server.send("/v1/messages", body, key=None),
    ]
    ids = [response.headers["x-request-id"] for response in responses]
    assert (ids[0], len(set(ids)), max(map(len, ids)) < 40) == ('mine"', 3, True)
    eventually(lambda: ids[-1] in server.log)
    lines = {
        line["request_id"]: line
        for line in map(json.loads, filter(lambda line: line[0] == "{", server.log.splitlines()))
    }
    assert [(lines[id_]["status"], lines[id_].get("completion_tokens")) for id_ in ids] == [
        (200, 2),
        (404, None),
        (401, None),
    ]
    assert ("private" in server.log, "\nerror: forged" in server.log) == (False, False)


def test_every_refusal_is_counted(server):
    before = server.metric("refusals_total")
    server.send("/v1/completions", {"prompt": "a"}, key="wrong")
    server.send("/v1/completions", {"prompt": 1})
    server.send("/v1/responses", {"input": "x" * 200})
    server.send("/nowhere")
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 30) as connection:
        connection.sendall(b"nonsense\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert server.metric("refusals_total") == before + 5
    assert server.metric("refusals_total", status="400", code="context_length_exceeded") == 1


def test_only_an_allowed_origin_passes_a_browsers_check(server):
    def allowed(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        return requests.options(f"{server.url}/v1/messages", headers=headers).headers.get("access-control-allow-origin")

    assert (allowed(ORIGIN), allowed("https://other.example.com")) == (ORIGIN, None)
    assert (
        server.send("/nowhere", key=None, headers={"Origin": ORIGIN}).headers["access-control-allow-origin"] == ORIGIN
    )


def test_a_step_that_fails_ends_each_apis_stream_with_its_own_error(server):
    messages = [{"role": "user", "content": "%%%"}]  # three sevens, which the lever fails
    failed = events_of(server, "/v1/messages", {"messages": messages, "max_tokens": 1})[-1]
    assert (failed["type"], failed["error"]["type"]) == ("error", "api_error")
    failed = events_of(server, "/v1/responses", {"input": messages})[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
