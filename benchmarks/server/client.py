"""A server process, and a client light enough to share its cores."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import ROOT

CHAT_APIS = ("chat/completions", "responses", "messages")
_USAGE = {"stream_options": {"include_usage": True}}


@dataclass
class Streamed:
    text: str = ""
    times: list[float] = field(default_factory=list)  # of its chunks
    tokens: int | None = None  # if it ran to its end

    def read(self, event: dict[str, Any]) -> None:
        """Take an event of any of the APIs."""
        text = None
        if usage := event.get("response", event).get("usage"):
            self.tokens = usage.get("completion_tokens", usage.get("output_tokens"))
        elif "choices" in event:
            (choice,) = event["choices"]
            text = choice["text"] if "text" in choice else choice["delta"].get("content", "")
        elif "delta" in event:
            text = event["delta"] if isinstance(event["delta"], str) else event["delta"]["text"]
        if text is not None:
            self.text += text
            self.times.append(time.perf_counter())


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    async def stream(self, prompt: list[int], count: int, into: Streamed, hangs_up_after: int | None = None) -> None:
        await self._post("completions", {"prompt": prompt, "max_tokens": count} | _USAGE, into, hangs_up_after)

    async def chat(self, api: str, text: str, count: int, into: Streamed, hangs_up_after: int | None) -> None:
        messages = [{"role": "user", "content": text}]
        bodies: dict[str, dict[str, Any]] = {
            "chat/completions": {"messages": messages, "max_tokens": count} | _USAGE,
            "responses": {"input": messages, "max_output_tokens": count},
            "messages": {"messages": messages, "max_tokens": count},
        }
        await self._post(api, bodies[api], into, hangs_up_after)

    async def _post(self, api: str, body: dict[str, Any], into: Streamed, hangs_up_after: int | None) -> None:
        data = json.dumps(body | {"temperature": 0, "ignore_eos": True, "stream": True})
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\nConnection: close"
        writer.write(f"POST /v1/{api} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        while len(into.times) != hangs_up_after and (line := await reader.readline()):
            if line.startswith(b"data: {"):  # the server never splits an event between HTTP chunks
                into.read(json.loads(line[6:]))
        writer.close()

    def metric(self, name: str) -> float:
        with urlopen(f"http://127.0.0.1:{self.port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return next(sample.value for sample in samples if sample.name == f"optimum_ext_{name}")

    def megabytes(self) -> float:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


@contextmanager
def serving(model: str, settings: dict[str, Any]) -> Iterator[Server]:
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "optimum_ext", "serve", "-m", model, "--port=0", "--json", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        try:
            yield Server(process.pid, int(json.loads(process.stdout.readline())["url"].rpartition(":")[2]))
        finally:
            process.terminate()
