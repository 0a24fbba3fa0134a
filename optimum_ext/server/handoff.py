"""Prefill and decode on separate servers: the hand-off of a prompt's KV, and the decode node's client that asks for it.

A hand-off is a saved prefix of the whole prompt, with its first token and its last logits.
"""

import json
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlsplit

import torch
from torch import Tensor

from .._progress import logger
from ..api.model import NeuronModelForCausalLM
from ..engine.adapters import digest_of
from ..engine.engine import Prefix
from ..engine.request import Request
from ..errors import ConfigError, InputError
from ..ops.graph import Operand
from ..runner.cache import SavedCache, in_whole_pages
from .protocol import Job

PREFILL_ROUTE = "/prefill"
_MAX_HEADER_BYTES = 1 << 22
_BACKOFF_SECONDS = 5.0  # after a failure, so that a node that hangs doesn't cost every request its timeout
_DECLINED_STATUSES = (400, 429)  # the node works, but not for this prompt or not just now
_STATUS_HINTS = {
    401: " Give it this node's first API key.",
    403: " Name its host in its --allowed_hosts.",
    404: " Start it with --role prefill.",
}


class Handoff(NamedTuple):
    kv: dict[bool, SavedCache]  # as Request.received
    logits: Tensor  # [1, vocabulary]


def hand_off(model: NeuronModelForCausalLM, request: Request, first_token: int) -> bytes:
    """Serialize a request that holds its prompt's pages and logits, for a decode node."""
    kv = model.engine.core.read_kv(request)
    others = {"first_token": torch.tensor([first_token], dtype=torch.int32), "logits": request.logits[0].clone()}
    prefix = Prefix(request.tokens, {request.is_long: kv}, None, adapter=digest_of(request.adapter))
    return model.prefix_files.encode(prefix, others)


def take_over(model: NeuronModelForCausalLM, tokens: list[int], data: bytes, adapter: str | None = None) -> Handoff:
    """Read what `hand_off` wrote. Raises unless it is complete, for these tokens, and from the same model."""
    prefix, tensors = model.prefix_files.decode(data, "Its answer")
    limits, logits = model.engine.core.limits, tensors.get("logits")
    given = [{name: Operand(tuple(kv.shape), kv.dtype) for name, kv in saved.items()} for saved in prefix.kv.values()]
    is_right = given == [_saved_cache(model, len(tokens))]
    if prefix.tokens != tokens or not is_right or logits is None or logits.shape != (limits.vocabulary,):
        raise InputError("Its answer doesn't hold this prompt's KV and logits.")
    if prefix.adapter != digest_of(model.engine.find_adapter(adapter)):
        raise InputError(f"It has another adapter under the name {adapter!r}.")
    if logits.isnan().any():
        raise InputError("Its logits are NaN.")
    ((is_long, saved),) = prefix.kv.items()
    return Handoff({is_long: in_whole_pages(saved, limits.page_size)}, logits.float()[None])


def _saved_cache(model: NeuronModelForCausalLM, length: int) -> dict[str, Operand]:
    """The shape and dtype of each tensor of a sequence's cache, for `length` tokens."""
    specs = enumerate(module.layer.cache(model.dtype) for module in model.plan.decoder.blocks)
    return {name: operand for layer, spec in specs for name, operand in spec.saved(layer, length).items()}


class PrefillNode:
    """A client that follows no redirect and uses no proxy: prompts and the key go only where the operator said."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            self._url = parts = urlsplit(url)
            is_plain = parts.port != 0 and not (parts.username or parts.query or parts.fragment)
        except ValueError:
            is_plain = False
        if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
            raise ConfigError("--prefill_url should be like http://HOST:PORT, with no user name or query.")
        self._api_key, self._timeout, self._retry_at, self._problem = api_key, timeout, 0.0, ""

    def fetch(self, model: NeuronModelForCausalLM, job: Job) -> Handoff | None:
        """Have the prefill node encode a job's prompt. None if the decode node must do that itself."""
        if time.monotonic() < self._retry_at:
            return None
        length, url = len(job.tokens), self._url.geturl()
        kv_bytes = sum(operand.nbytes for operand in _saved_cache(model, length).values())
        try:
            data = self._post(job, kv_bytes + 4 * (length + model.engine.core.limits.vocabulary) + _MAX_HEADER_BYTES)
            if data is None:
                return None
            handoff = take_over(model, job.tokens, data, job.adapter)
        except Exception as error:  # whatever another machine does, the request goes on
            problem = str(error) or type(error).__name__
            if problem != self._problem:
                logger.warning("warning: prefilling here, since the node at %s failed: %r", url, problem)
            self._retry_at, self._problem = time.monotonic() + _BACKOFF_SECONDS, problem
            return None
        if self._problem:
            logger.info("The prefill node at %s works again.", url)
            self._problem = ""
        return handoff

    def _post(self, job: Job, max_bytes: int) -> bytes | None:
        """The node's answer, or None if it declines the job."""
        url, deadline = self._url, time.monotonic() + self._timeout
        headers = {"Content-Type": "application/json"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        with closing(connect(url.netloc, timeout=self._timeout)) as connection:
            route = url.path.rstrip("/").removesuffix("/v1") + PREFILL_ROUTE
            body = {"prompt": job.tokens, "temperature": 0, "cache_salt": job.params.cache_salt}
            body |= {"model": job.adapter} if job.adapter else {}
            connection.request("POST", route, json.dumps(body), headers)
            response = connection.getresponse()
            if response.status in _DECLINED_STATUSES or (response.status == 404 and job.adapter):
                return None
            if response.status != 200:
                raise InputError(f"It answered with status {response.status}.{_STATUS_HINTS.get(response.status, '')}")
            pieces, size = [], 0
            while piece := response.read1(1 << 22):
                pieces.append(piece)
                if (size := size + len(piece)) > max_bytes or time.monotonic() > deadline:
                    raise InputError(f"Its answer is too {'long' if size > max_bytes else 'slow'}.")
            return b"".join(pieces)
