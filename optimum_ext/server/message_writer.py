"""The responses of Anthropic's Messages API."""

import time
from collections.abc import Iterator

from ..chat.arguments import arguments_object
from .errors import ApiError
from .gateway import Usage
from .messages import MessageRequest
from .protocol import Delta, Update
from .replying import Block, BlockWriter, Json, new_id

_PING_SECONDS = 5
_DELTAS = {
    "call": ("input_json_delta", "partial_json"),
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
}


class MessageWriter(BlockWriter):
    def __init__(self, body: MessageRequest, model: str, usage: Usage) -> None:
        thinks = body.thinking.type != "disabled"
        super().__init__(usage, is_warming=not body.max_tokens, shows_reasoning=thinks)
        self._max_tokens, self._next_ping = body.max_tokens, 0.0
        self._hides_reasoning = not thinks or body.thinking.display == "omitted"
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def add(self, prompt: int, update: Update) -> Iterator[Json]:
        """Ping while reasoning is hidden, or a client or a proxy could give up on the silent stream."""
        assert isinstance(update, Delta)
        yield from super().add(prompt, update)
        if self._hides_reasoning and update.reasoning_tokens and (now := time.monotonic()) >= self._next_ping:
            self._next_ping = now + _PING_SECONDS
            yield {"type": "ping"}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block, signature="")}

    def grow(self, block: Block, piece: str) -> Iterator[Json]:
        if not (block.kind == "reasoning" and self._hides_reasoning):
            kind, key = _DELTAS[block.kind]
            yield _delta(block, {"type": kind, key: piece})

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": block.id})
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Json]:
        yield from self.close_last()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage_so_far()}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body

    def whole(self) -> Json:
        return self._head | {
            "content": [self._content(block, signature=block.id) for block in self.blocks],
            **self._ending(),
            "usage": self._usage_so_far(),
        }

    def _ending(self) -> Json:
        stop, reason = self.last and self.last.stop_string, None
        if self.last and self._is_warming:
            stop, reason = None, "max_tokens"
        elif stop:
            reason = "stop_sequence"
        elif self.last and self.last.finish_reason == "length":
            is_asked_for = self._usage.completion_tokens >= self._max_tokens
            reason = "max_tokens" if is_asked_for else "model_context_window_exceeded"
        elif self.last:
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage_so_far(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _content(self, block: Block, signature: str) -> Json:
        if block.kind == "call":
            arguments = arguments_object(block.text)
            return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
        if block.kind == "reasoning":  # clients drop a block without a signature. Nothing checks it
            return {"type": "thinking", "thinking": "" if self._hides_reasoning else block.text, "signature": signature}
        return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
