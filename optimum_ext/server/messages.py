"""Anthropic's Messages API, as a translation to and from a chat."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field

from ..chat.arguments import arguments_object
from . import bodies
from .bodies import Body
from .errors import ApiError
from .gateway import Usage
from .replying import Block, BlockWriter, Json, new_id

FIELD_NAMES = {"response_format": "output_config.format", ".function.parameters": ".input_schema"}


class Cacheable(Body):
    cache_control: Any = None
    """Prefixes are cached without being asked for."""


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: Any = None
    parsed_output: Any = None


class PlainText(Body):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class DocumentBlock(Cacheable):
    unsupported = {"citations": {"enabled": False}}  # noqa: RUF012

    type: Literal["document"]
    source: PlainText
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None
    data: str | None = None
    """Only its maker can read it."""


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None


Texts = Annotated[list[Annotated[TextBlock | DocumentBlock, Discriminator("type")]], Field(fail_fast=True)]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Texts = ""
    is_error: bool = False


AnyBlock = Annotated[TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Discriminator("type")]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[AnyBlock], Field(fail_fast=True)]


class CustomTool(bodies.Named, Cacheable):
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_schema: bodies.Schema
    input_examples: list[dict[str, Any]] = Field(default_factory=list)
    strict: bool | None = None

    def as_function(self) -> Json:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: bodies.ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: bodies.Count | None = None
    """A hint that no chat template takes. `max_tokens` bounds the reasoning."""
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: bodies.Schema = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    user_id: str | None = None


class CountTokens(bodies.ModelBody, Cacheable):
    unsupported = dict.fromkeys(("container", "mcp_servers"))

    messages: Annotated[list[Turn], Field(min_length=1, max_length=bodies.MAX_MESSAGES, fail_fast=True)]
    system: str | Texts = ""
    tools: Annotated[list[CustomTool], Field(max_length=bodies.MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older place of output_config.format."""
    chat_template_kwargs: dict[str, Any] | None = None

    def as_chat(self, **others: Any) -> bodies.Chat:
        choice, wanted = self.tool_choice, self.output_config.format or self.output_format
        if (choice.type == "tool") != (choice.name is not None):
            raise ApiError("It goes with the type tool, and only with that.", "tool_choice.name")
        chosen = {"type": "function", "function": {"name": choice.name}}
        messages, thinks = self._messages(), self.thinking.type != "disabled"
        if messages[-1] == {"role": "assistant", "content": ""} and len(messages) > 1:
            messages.pop()
        return bodies.Chat.translated(
            self,
            messages=messages,
            continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            tools=[{"function": tool.as_function()} for tool in self.tools],
            tool_choice={"any": "required", "tool": chosen}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=wanted and {"type": "json_schema", "json_schema": {"schema": wanted.schema_}},
            enable_thinking=thinks,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            **others,
        )

    def _messages(self) -> list[Json]:
        """Turns of one role in a row are one, and the results among a user's blocks come before the text."""
        messages: list[Json] = [{"role": "system", "content": _text(self.system)}] if self.system else []
        for index, turn in enumerate(self.messages):
            misplaced = ToolResultBlock if turn.role == "assistant" else ToolUseBlock
            if any(isinstance(block, misplaced) for block in _blocks(turn)):
                message = "Only the assistant has tool_use blocks, and only the user tool_result blocks."
                raise ApiError(message, f"messages[{index}].content")
        for role, turns in itertools.groupby(self.messages, lambda turn: turn.role):
            blocks = [block for turn in turns for block in _blocks(turn)]
            results = [_result(block) for block in blocks if isinstance(block, ToolResultBlock)]
            texts = [block for block in blocks if isinstance(block, TextBlock | DocumentBlock)]
            message_of_role: Json = {"role": role, "content": _text(texts)}
            if thinking := "\n".join(block.thinking for block in blocks if getattr(block, "thinking", "")):
                message_of_role["reasoning_content"] = thinking
            if calls := [_call(block) for block in blocks if isinstance(block, ToolUseBlock)]:
                message_of_role["tool_calls"] = calls
            messages += [*results, message_of_role] if texts or not results else results
        return bodies.with_one_system_message(messages)


class MessageRequest(CountTokens, bodies.SamplingBody):
    unsupported = bodies.SamplingBody.unsupported | CountTokens.unsupported | {"max_completion_tokens": None}

    max_tokens: bodies.Positive
    stop_sequences: Annotated[list[bodies.Stop], Field(max_length=bodies.MAX_STOPS)] | None = None
    stream: bool = False
    metadata: Metadata = Metadata()
    service_tier: str | None = None
    anthropic_version: str | None = None
    """In the body, as Bedrock has it, this sends a request to /invocations here."""

    def as_chat(self, **others: Any) -> bodies.Chat:
        stop, user = self.stop_sequences or self.stop, self.metadata.user_id or self.user
        return super().as_chat(max_tokens=self.max_tokens, stop=stop, user=user)


def _blocks(turn: Turn) -> list[Any]:
    return [TextBlock(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content


def _text(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _call(block: ToolUseBlock) -> Json:
    return {"id": block.id, "function": {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}}


def _result(block: ToolResultBlock) -> Json:
    content = "Error: " * block.is_error + _text(block.content)
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


class MessageWriter(BlockWriter):
    def __init__(self, body: MessageRequest, model: str, usage: Usage) -> None:
        super().__init__(shows_reasoning=body.thinking.type != "disabled" and body.thinking.display != "omitted")
        self._usage, self._max_tokens = usage, body.max_tokens
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block) | _unsigned(block)}

    def grow(self, block: Block, piece: str) -> Json:
        kind, key = {"call": ("input_json", "partial_json"), "reasoning": ("thinking",) * 2}.get(
            block.kind, ("text",) * 2
        )
        return _delta(block, {"type": f"{kind}_delta", key: piece})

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
            "content": list(map(_content, self.blocks)),
            **self._ending(),
            "usage": self._usage_so_far(),
        }

    def _ending(self) -> Json:
        stop, reason = self.last and self.last.stop_string, None
        if stop:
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


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments_object(block.text),
        }
    if block.kind == "reasoning":  # clients drop a block without a signature. Nothing checks it
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    return {"type": "text", "text": block.text}


def _unsigned(block: Block) -> Json:
    return {"signature": ""} if block.kind == "reasoning" else {}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
