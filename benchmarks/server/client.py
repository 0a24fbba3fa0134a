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


@dataclass
class Streamed:
    text: str = ""
    times: list[float] = field(default_factory=list)  # of its chunks
    tokens: int | None = None  # if it ran to its end


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    async def stream(self, prompt: list[int], count: int, into: Streamed, hangs_up_after: int | None = None) -> None:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
        data = json.dumps(body | {"stream_options": {"include_usage": True}})
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\nConnection: close"
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        while len(into.times) != hangs_up_after and (line := await reader.readline()):
            if line.startswith(b"data: {"):  # the server writes an event as one HTTP chunk
                event = json.loads(line[6:])
                if event["usage"]:
                    into.tokens = event["usage"]["completion_tokens"]
                else:
                    into.text += event["choices"][0]["text"]
                    into.times.append(time.perf_counter())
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
