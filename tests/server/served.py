"""A real server process, and the official client for it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import anthropic
import openai
import requests
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoints import byte_tokenizer, reference_steps

KEY, OTHER_KEY = "a key", "another key"
KEYS = {"OPTIMUM_EXT_API_KEY": KEY, "OPTIMUM_EXT_API_KEYS": f"a third, {OTHER_KEY}"}
EAGER = "--target", "cpu", "--enforce_eager"
ENDLESS = {"extra_body": {"ignore_eos": True}}

# As sitecustomize.py: files in the server's folder make each step crawl, wait or fail.
LEVERS = """
import pathlib, time
from optimum_ext.runner.model_runner import ModelRunner
folder, launch = pathlib.Path(__file__).parent, ModelRunner.launch
def levered(self, rows, after):
    while (folder / "hold").exists():
        time.sleep(0.01)
    time.sleep(0.05 * (folder / "crawl").exists())
    if (folder / "break").exists() or any(", 7, 7, 7," in str([0, *row.tokens, 0]) for row in rows):
        raise RuntimeError("the step broke")
    return launch(self, rows, after)
ModelRunner.launch = levered
"""


class Served:
    def __init__(self, folder, model, *flags, launcher=(), levers=False, keys=KEYS):
        """It goes on starting in the background."""
        self.folder, environment = folder, os.environ | keys
        folder.mkdir(exist_ok=True)
        if levers:
            (folder / "sitecustomize.py").write_text(LEVERS)
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        serve = ["-m", "optimum_ext", "serve", "-m", model, "--served_model_name", "tiny", "--port", 0, "--json"]
        with (folder / "log").open("w") as log:
            command = [sys.executable, *map(str, (*launcher, *serve, *flags))]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment)

    def __enter__(self):
        line = self.process.stdout.readline()
        assert line, self.log
        self.settings = json.loads(line)
        self.url = self.settings["url"]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=KEY, max_retries=0, timeout=120)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def complete(self, prompt, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def chat(self, messages, **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def send(self, route, body=None, key=KEY, **options):
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        method = "GET" if body is None and "data" not in options else "POST"
        headers |= options.pop("headers", {})
        return requests.request(method, self.url + route, json=body, headers=headers, timeout=120, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"optimum_ext_{name}"]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @contextmanager
    def lever(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def children(self):
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for path in lists for pid in path.read_text().split()]

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)


def eventually(holds):
    for _ in range(1200):
        if holds():
            return
        time.sleep(0.05)
    raise AssertionError("it never came to hold")


def greedy_text(reference, ids, count):
    """transformers' own, past any EOS."""
    new = reference_steps(reference, torch.tensor([ids]), count)[0]
    before, after = (byte_tokenizer().decode(each, skip_special_tokens=True) for each in (ids, ids + new))
    return after[len(before) :]


def joined(stream):
    return "".join(choice.text for chunk in stream for choice in chunk.choices)


def events_of(server, route, body):
    """A stream's events, each of which must be named for its type."""
    frames = [frame.split("\n") for frame in server.send(route, body | {"stream": True}).text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events
