"""What real clients send by default."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints import SMOL
from tests.server import agents
from tests.server.served import KEY, Served

pytestmark = pytest.mark.xdist_group("server")

HI = {"role": "user", "content": "Hi"}
CACHED = {"cache_control": {"type": "ephemeral"}}
ASSISTANT = {"role": "assistant", "content": "Yes?"}
TOOLS = Path(os.environ.get("CLIENTS_VENV", ".venv-clients"), "bin").absolute()
OVERFLOWS = """
import sys, langchain_core.exceptions, langchain_openai, litellm
url, key, text = sys.argv[1], sys.argv[2], "word " * 3000
for ask, expected in (
    (lambda: litellm.completion("openai/tiny", [{"role": "user", "content": text}], api_base=url, api_key=key),
     litellm.ContextWindowExceededError),
    (lambda: langchain_openai.ChatOpenAI(model="tiny", base_url=url, api_key=key).invoke(text),
     langchain_core.exceptions.ContextOverflowError),
):
    try:
        ask()
    except expected:
        print("overflow")
"""


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"run": "1"}, "store": True, "verbosity": "low", "service_tier": "flex", "priority": 1},
        {"prediction": {"type": "content", "content": "Hello"}, "stream_options": {"include_usage": True}},
        {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
        {"best_of": 1, "use_beam_search": False, "bad_words": [], "echo": False, "functions": []},
        {"stop_sequences": [], "num_return_sequences": 1, "system": "", "reasoning": {}},
        {"messages": [HI | CACHED | {"id": "1"}, ASSISTANT | {"reasoning": "Hm.", "annotations": [{}]}, HI]},
        {"messages": [HI | {"content": [{"type": "text", "text": "Hi"} | CACHED]}, ASSISTANT, HI]},
    ],
    ids=" ".join,
)
def test_a_field_that_cant_change_the_answer_is_accepted(fields, server):
    body = {"messages": [HI, ASSISTANT, HI], "max_tokens": 3}
    plain, with_fields = (server.send("/v1/chat/completions", each).json() for each in (body, body | fields))
    assert with_fields.get("choices") == plain["choices"], with_fields


def test_an_unknown_field_is_passed_over_and_its_name_logged_once_as_text(server):
    body = {"prompt": "a", "max_tokens": 1, "trace\nerror: forged": "a private matter"}
    assert [server.send("/v1/completions", body).status_code for _ in range(2)] == [200, 200]
    assert (server.log.count(r"'trace\nerror: forged'"), "private matter" in server.log) == (1, False)


def test_a_flood_of_unknown_fields_is_refused(server):
    response = server.send("/v1/completions", {"prompt": "a"} | {f"x{index}": 1 for index in range(1000)})
    assert (response.status_code, "more than 256 unknown fields" in response.text) == (400, True)


def test_continuous_usage_counts_the_tokens_so_far_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "logit_bias": {"70": 100}}
    chunks = list(server.chat("Hi", max_completion_tokens=3, stream=True, stream_options=options, extra_body=extra))
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 1, 2, 3, 3]
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {len("_[user] Hi\n[assistant]")}


@pytest.mark.parametrize("length", [600, 1_000_000])
def test_an_overflow_is_said_in_the_words_that_clients_look_for(length, server):
    text = "x" * length
    for route, body in (
        ("completions", {"prompt": text}),
        ("chat/completions", {"messages": [HI | {"content": text}]}),
    ):
        error = server.send(f"/v1/{route}", body).json()["error"]
        assert ("prompt is too long" in error["message"], error["code"]) == (True, "context_length_exceeded")


@pytest.mark.full
def test_litellm_and_langchain_raise_their_overflow_classes(server):
    environment = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command = [TOOLS / "python", "-c", OVERFLOWS, f"{server.url}/v1", KEY]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout.split().count("overflow")) == (0, 2), done.stderr


@pytest.mark.full
@pytest.mark.xdist_group("chat")
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("client", agents.CLIENTS)
def test_an_agent_finishes_a_tool_loop_on_its_defaults(client, is_streamed, parrots):
    url = parrots["hermes"].url
    environment = os.environ | agents.WITHOUT_TELEMETRY | {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
    environment |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    command = [TOOLS / "python", "-I", agents.__file__, client, *["stream"] * is_streamed]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert (done.stdout.count("The tool ran."), done.stdout.endswith("It is four.\n")) == (1, True), done.stderr


@pytest.mark.full
def test_guidellm_completes_a_run_on_its_defaults(tmp_path):
    with Served(tmp_path, SMOL, "--target=cpu", "--served_model_name", SMOL, keys={}) as server:
        flags = {
            "--backend": f"kind=openai_http,target={server.url}",
            "--profile": "kind=concurrent,streams=2",
            "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
            "--constraint": "kind=max_requests,count=6",
            "--output": f"kind=json,path={tmp_path / 'report.json'}",
        }
        command = [TOOLS / "guidellm", "run", *(word for pair in flags.items() for word in pair)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=900)
        assert (done.returncode, "passing over" in server.log) == (0, False), done.stdout + done.stderr
    runs = [run["metrics"] for run in json.loads((tmp_path / "report.json").read_text())["benchmarks"]]
    assert {(run["request_totals"]["successful"], run["request_totals"]["errored"]) for run in runs} == {(6, 0)}
    assert {run["output_token_count"]["successful"]["mean"] for run in runs} == {8}
