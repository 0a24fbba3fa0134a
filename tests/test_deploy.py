"""The steps of deploy/, outside any container: /opt is a temporary folder, and the port is a free one."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import requests
import yaml

from tests.distributed.test_torchrun import free_port
from tests.pages import ROOT
from tests.server.served import eventually
from tests.server.test_clients import TOOLS

DEPLOY = ROOT / "deploy"


def instructions(name):
    text = re.sub(r"^#.*\n", "", (DEPLOY / name).read_text(), flags=re.M).replace("\\\n", "")
    return [line.split(maxsplit=1) for line in text.splitlines() if line]


def variables_in(words):
    return dict(word.split("=", 1) for word in shlex.split(words))


def image(name):
    """An image's command, and the variables that it gives the server."""
    steps = instructions(name)
    command = [word for kind, words in steps if kind in ("ENTRYPOINT", "CMD") for word in json.loads(words)]
    variables = {key: value for kind, words in steps if kind == "ENV" for key, value in variables_in(words).items()}
    return command, {key: value for key, value in variables.items() if key.startswith("OPTIMUM_EXT_SERVE_")}


@contextmanager
def container(name, variables, programs=Path(sys.executable).parent):
    """Run an image's command until it is healthy, and then stop it as an orchestrator does. Yields its URL."""
    (program, *arguments), port = image(name)[0], free_port()
    environment = os.environ | image(name)[1] | variables | {"OPTIMUM_EXT_SERVE_PORT": str(port)}
    url = f"http://127.0.0.1:{port}"

    def is_healthy():
        assert process.poll() is None
        try:
            return requests.get(f"{url}/ping", headers={"Host": "10.1.2.3:8080"}).ok
        except requests.ConnectionError:
            return False

    with subprocess.Popen([programs / program, *arguments], env=environment, cwd=programs) as process:
        try:
            eventually(is_healthy)
            yield url
        finally:
            process.terminate()
    assert process.returncode == 0


def test_both_images_start_the_server_alike_and_not_without_a_key():
    command, variables = image("Dockerfile.cpu")
    assert image("Dockerfile.neuron") == (command, variables)
    program, environment = Path(sys.executable).with_name(command[0]), os.environ | variables
    environment["OPTIMUM_EXT_SERVE_PORT"] = "0"
    done = subprocess.run([program, *command[1:]], env=environment, capture_output=True, text=True)
    assert (done.returncode, "since it has no API key" in done.stderr) == (2, True)


def test_the_pod_answers_its_probes_and_asks_others_for_the_key(llama):
    deployment, service = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]
    (server,) = pod["spec"]["containers"]
    ports = {port["name"]: str(port["containerPort"]) for port in server["ports"]}
    assert ["EXPOSE", ports[service["spec"]["ports"][0]["targetPort"]]] in instructions("Dockerfile.cpu")
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    variables = {each["name"]: each.get("value", "the secret") for each in server["env"]}
    variables |= {"OPTIMUM_EXT_SERVE_MODEL": str(llama), "OPTIMUM_EXT_SERVE_ENFORCE_EAGER": "true"}
    with container("Dockerfile.cpu", variables) as url:
        for probe in (server[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
            assert (probe["port"] in ports, requests.get(url + probe["path"]).status_code) == (True, 200)
        keys = "the secret", "another"
        assert [requests.get(f"{url}/v1/models", headers={"x-api-key": key}).status_code for key in keys] == [200, 401]


@pytest.mark.full
def test_the_cpu_images_steps_give_a_server_that_needs_no_compiler(llama, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    kept = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    for kind, words in instructions("Dockerfile.cpu"):
        words = re.sub(r" --index-url \S+", "", words).replace("/opt/", f"{tmp_path}/")  # pip's own index serves
        if kind == "ENV" and words.startswith("PATH"):
            environment["PATH"] = variables_in(words)["PATH"].replace("$PATH", os.environ["PATH"])
        elif kind == "RUN":
            subprocess.run(words, shell=True, check=True, env=environment, cwd=tmp_path)
        elif kind == "COPY" and words.startswith(". "):
            (source := Path(words[2:])).mkdir()
            subprocess.run(["cp", "-r", *kept, source], check=True, cwd=ROOT)
    shutil.rmtree(source)
    variables = {"OPTIMUM_EXT_SERVE_MODEL": str(llama), "OPTIMUM_EXT_SERVE_NO_API_KEY": "1", "PYTHONPATH": ""}
    variables |= {"OPTIMUM_EXT_SERVE_REQUIRE_COMPILED": "1", "OPTIMUM_EXT_CACHE": str(tmp_path / "cache")}
    with container("Dockerfile.cpu", variables | {"PATH": str(tmp_path / "venv/bin")}, tmp_path / "venv/bin") as url:
        assert requests.post(f"{url}/invocations", json={"prompt": "a"}).json()["usage"]["completion_tokens"] > 0


@pytest.mark.full
def test_the_sagemaker_example_gets_an_answer(llama):
    """boto3 checks each call against AWS's schema, and sends it to a stand-in that runs the image's command."""
    with ExitStack() as stack:
        urls = []

        class SageMaker(BaseHTTPRequestHandler):
            def do_POST(self):
                data, answer = self.rfile.read(int(self.headers["Content-Length"])), b'{"EndpointStatus": "InService"}'
                if self.path.endswith("/invocations"):
                    headers = {"Content-Type": self.headers["Content-Type"]}
                    answer = requests.post(f"{urls[0]}/invocations", data, headers=headers).content
                elif self.headers["X-Amz-Target"] == "SageMaker.CreateModel":
                    variables = json.loads(data)["PrimaryContainer"]["Environment"]
                    urls.append(stack.enter_context(container("Dockerfile.cpu", variables)))
                self.send_response(200)
                self.send_header("Content-Length", len(answer))
                self.end_headers()
                self.wfile.write(answer)

        stand_in = stack.enter_context(HTTPServer(("127.0.0.1", 0), SageMaker))
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        stack.callback(stand_in.shutdown)
        aws = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{stand_in.server_port}", "AWS_DEFAULT_REGION": "us-east-1"}
        aws |= {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none", "AWS_EC2_METADATA_DISABLED": "true"}
        flags = "--image", "optimum-ext", "--role", "arn:aws:iam::000000000000:role/none", "--model", llama
        command = [TOOLS / "python", DEPLOY / "sagemaker_endpoint.py", *flags]
        printed = subprocess.run(command, env=os.environ | aws, stdout=subprocess.PIPE, check=True).stdout.decode()
        body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64}
        expected = requests.post(f"{urls[0]}/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
        assert printed == f"{expected}\n"
