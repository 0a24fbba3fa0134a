"""The responses of OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from .dispatch import PendingRequest
from .errors import ApiError
from .logprobs import chat_logprobs
from .protocol import Delta, Update
from .replying import Block, BlockWriter, Json, new_id
from .response_tools import freeform_input, offered_tools
from .responses import ResponseRequest
from .vocabulary import Vocabulary

_TEXT_EVENTS = {"call": "function_call_arguments", "reasoning": "reasoning_text", "content": "output_text"}


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponseRequest, model: str, pending: PendingRequest, vocabulary: Vocabulary) -> None:
        super().__init__(pending.usage, is_warming=body.prompt_cache_options.prewarm)
        self._vocabulary, self._top = vocabulary, body.top_logprobs or 0
        self._tools = {tool.name: tool for tool in offered_tools(body.tools)}
        self._unplaced: list[Json] = []  # log-probabilities of tokens that no block has yet
        self._logprobs: dict[int, list[Json]] = {}  # by block
        self._numbers, self._output = itertools.count(), list[Json]()
        echoed = {"instructions", "max_output_tokens", "tools", "tool_choice", "reasoning"}
        echoed |= {"parallel_tool_calls", "truncation", "top_logprobs", "user", "safety_identifier", "prompt_cache_key"}
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= body.model_dump(include=echoed) | {"metadata": body.metadata or {}, "store": False}
        self._head |= {"text": body.text.model_dump(by_alias=True, exclude_none=True), "previous_response_id": None}
        self._head |= pending.jobs[0].params.model_dump(include={"temperature", "top_p"})
        self._state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}

    def begin(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self.whole())

    def add(self, prompt: int, update: Update) -> Iterator[Json]:
        assert isinstance(update, Delta)
        self._unplaced += chat_logprobs(zip(update.tokens, update.logprobs, strict=False), self._top, self._vocabulary)
        yield from super().add(prompt, update)
        if update.segments:  # any that are left are of markup. Without a segment, their text is still to come
            self._unplaced = []

    def open(self, block: Block) -> Iterator[Json]:
        item: Json = self._item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grow(self, block: Block, piece: str) -> Iterator[Json]:
        logprobs, self._unplaced = self._unplaced, []
        self._logprobs.setdefault(block.index, []).extend(logprobs)
        if not self._is_custom(block):  # whose input is known only once its JSON is whole
            yield self._about_text(block, "delta", logprobs, delta=piece)

    def close(self, block: Block) -> Iterator[Json]:
        if self._is_custom(block):
            text = freeform_input(block.text)
            yield self._about(block, "custom_tool_call_input.delta", delta=text)
            yield self._about(block, "custom_tool_call_input.done", input=text)
        elif block.kind == "call":
            yield self._about_text(block, "done", [], name=self._tools[block.name].tool.name, arguments=block.text)
        else:
            yield self._about_text(block, "done", self._logprobs.get(block.index, []), text=block.text)
            yield self._about(block, "content_part.done", part=self._part(block))
        self._output.append(self._item(block, "incomplete" if self._is_cut else "completed"))
        yield self._event("output_item.done", output_index=block.index, item=self._output[-1])

    def end(self) -> Iterator[Json]:
        yield from self.close_last()
        usage, status = self._usage, "incomplete" if self._is_cut else "completed"
        self._state |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
        }
        self._state["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self._state["completed_at"] = None if self._is_cut else int(time.time())
        yield self._event(status, response=self.whole())

    def fail(self, error: ApiError) -> Iterator[Json]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._state |= {"status": "failed", "error": {"code": code, "message": error.text}}
        yield self._event("failed", response=self.whole())

    def whole(self) -> Json:
        return self._head | self._state | {"output": list(self._output)}

    @property
    def _is_cut(self) -> bool:
        return self.last is not None and self.last.finish_reason == "length" and not self._is_warming

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools[block.name].tool.type == "custom"

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            tool, namespace = self._tools[block.name]
            head |= {"call_id": f"call_{block.id}", "name": tool.name}
            head |= {"namespace": namespace.name} if namespace else {}
            if self._is_custom(block):
                return {"type": "custom_tool_call", **head, "input": freeform_input(block.text)}
            return {"type": "function_call", **head, "arguments": block.text}
        if block.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": [self._part(block)]}
        return {"type": "message", **head, "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _about_text(self, block: Block, stage: str, logprobs: list[Json], **fields: Any) -> Json:
        if block.kind == "content":
            fields["logprobs"] = logprobs
        return self._about(block, f"{_TEXT_EVENTS[block.kind]}.{stage}", **fields)

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return {"call": "fc_", "reasoning": "rs_", "content": "msg_"}[block.kind] + block.id
