"""A decode node's calls to its prefill node."""

import json
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPSConnection
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from .._progress import logger
from ..errors import ConfigError, InputError

if TYPE_CHECKING:
    from ..api.model import NeuronModelForCausalLM
    from .handoff import Handoff
    from .protocol import Job

ROUTE = "/prefill"
_BACKOFF_SECONDS = 5.0  # after a failure, so that a node that hangs doesn't cost every request its timeout
_DECLINED_STATUSES = (400, 429)  # the node works, but not for this prompt or not just now


class _Declined(Exception):
    pass


@dataclass
class PrefillNode:
    """A client that follows no redirect and uses no proxy: prompts and the key go only where the operator said."""

    url: str
    api_key: str | None
    timeout: float
    _retry_at: float = 0.0
    _problem: str | None = None

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_plain = parts.port != 0 and not (parts.username or parts.query or parts.fragment)
        except ValueError:
            is_plain = False
        if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
            raise ConfigError("--prefill_url should be like http://HOST:PORT, with no user name or query.")

    def fetch(self, model: "NeuronModelForCausalLM", job: "Job") -> "Handoff | None":
        """Have the prefill node encode a job's prompt. None if the decode node must do that itself."""
        from .handoff import most_bytes, take_over

        if time.monotonic() < self._retry_at:
            return None
        try:
            handoff = take_over(model, job.tokens, self._post(job, most_bytes(model, len(job.tokens))))
        except _Declined:
            return None
        except Exception as error:  # whatever another machine does, the request goes on
            problem = str(error) or type(error).__name__
            if problem != self._problem:
                logger.warning("warning: prefilling here, since the node at %s failed: %r", self.url, problem)
            self._retry_at, self._problem = time.monotonic() + _BACKOFF_SECONDS, problem
            return None
        if self._problem:
            logger.info("The prefill node at %s works again.", self.url)
            self._problem = None
        return handoff

    def _post(self, job: "Job", max_bytes: int) -> bytes:
        parts, deadline = urlsplit(self.url), time.monotonic() + self.timeout
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(connect(parts.netloc, timeout=self.timeout)) as connection:
            route = parts.path.rstrip("/").removesuffix("/v1") + ROUTE
            body = {"prompt": job.tokens, "temperature": 0, "cache_salt": job.params.cache_salt}
            connection.request("POST", route, json.dumps(body), headers)
            response = connection.getresponse()
            if response.status in _DECLINED_STATUSES:
                raise _Declined
            if response.status != 200:
                hints = {
                    401: " Give it this node's first API key.",
                    403: " Name its host in its --allowed_hosts.",
                    404: " Start it with --role prefill.",
                }
                raise InputError(f"It answered with status {response.status}.{hints.get(response.status, '')}")
            pieces, size = [], 0
            while piece := response.read1(1 << 22):
                pieces.append(piece)
                if (size := size + len(piece)) > max_bytes or time.monotonic() > deadline:
                    raise InputError(f"Its answer is too {'long' if size > max_bytes else 'slow'}.")
            return b"".join(pieces)
