"""The requests of Anthropic's Messages API, and their translation to a chat."""

import itertools
import json
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field

from . import bodies
from .bodies import Body, joined_text
from .errors import ApiError
from .replying import Json

FIELD_NAMES = {"response_format": "output_config.format", ".function.parameters": ".input_schema"}
# Claude Code's first system block begins so. It differs in each request, so no prefix would ever be found in the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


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


class ImageSource(Body):
    type: Literal["base64", "url"]
    media_type: Annotated[str, Field(pattern=r"^image/[\w.+-]{1,40}$")] = "image/png"
    data: str = ""
    url: bodies.DataUrl | None = None


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: ImageSource

    @property
    def url(self) -> str:
        return self.source.url or f"data:{self.source.media_type};base64,{self.source.data}"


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


class ToolReference(Cacheable):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


ResultPart = Annotated[TextBlock | DocumentBlock | ImageBlock | ToolReference, Discriminator("type")]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[ResultPart], Field(fail_fast=True)] = ""
    is_error: bool = False


AnyBlock = Annotated[
    TextBlock | DocumentBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Discriminator("type")
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[AnyBlock], Field(fail_fast=True)]


class CustomTool(bodies.Named, Cacheable):
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_schema: bodies.Schema
    input_examples: list[dict[str, Any]] = Field(default_factory=list)
    strict: bool | None = None
    defer_loading: bool = False
    """The model sees the tool only once a tool_reference names it."""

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
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    user_id: str | None = None


class CountTokens(bodies.SamplingBody, Cacheable):
    """A request that needs no max_tokens. Clients count the same body that they go on to send."""

    unsupported = bodies.SamplingBody.unsupported | dict.fromkeys(("container", "mcp_servers", "max_completion_tokens"))

    messages: Annotated[list[Turn], Field(min_length=1, max_length=bodies.MAX_MESSAGES, fail_fast=True)]
    system: str | Texts = ""
    tools: Annotated[list[CustomTool], Field(max_length=bodies.MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older place of output_config.format."""
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: bodies.Count = 0
    stop_sequences: Annotated[list[bodies.Stop], Field(max_length=bodies.MAX_STOPS)] | None = None
    stream: bool = False
    metadata: Metadata = Metadata()
    service_tier: str | None = None
    anthropic_version: str | None = None
    """In the body, as Bedrock has it, this sends a request to /invocations here."""

    def as_chat(self) -> bodies.Chat:
        self._check_tool_blocks()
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
            tools=[{"function": tool.as_function()} for tool in self._loaded_tools()],
            tool_choice={"any": "required", "tool": chosen}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=wanted and {"type": "json_schema", "json_schema": {"schema": wanted.schema_}},
            enable_thinking=thinks,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            max_tokens=self.max_tokens or 1,
            stop=self.stop_sequences or self.stop,
            user=self.metadata.user_id or self.user,
        )

    def _check_tool_blocks(self) -> None:
        called = set()
        for index, turn in enumerate(self.messages):
            where, misplaced = (
                f"messages[{index}].content",
                ToolResultBlock if turn.role == "assistant" else ToolUseBlock,
            )
            for at, block in enumerate(_blocks(turn)):
                if isinstance(block, misplaced):
                    raise ApiError(
                        "Only the assistant has tool_use blocks, and only the user tool_result blocks.", where
                    )
                if isinstance(block, ToolUseBlock):
                    called.add(block.id)
                elif isinstance(block, ToolResultBlock) and block.tool_use_id not in called:
                    raise ApiError("No earlier tool_use block has this id.", f"{where}[{at}].tool_use_id")

    def _loaded_tools(self) -> list[CustomTool]:
        results = (block for turn in self.messages for block in _blocks(turn) if isinstance(block, ToolResultBlock))
        parts = (part for result in results if isinstance(result.content, list) for part in result.content)
        named = {part.tool_name for part in parts if isinstance(part, ToolReference)} | {self.tool_choice.name}
        return [tool for tool in self.tools if not tool.defer_loading or tool.name in named]

    def _messages(self) -> list[Json]:
        """Turns of one role in a row are one, and the results among a user's blocks come before the text."""
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not block.text.startswith(_BILLING_HEADER)]
        messages: list[Json] = [{"role": "system", "content": joined_text(system)}] if system else []
        for role, turns in itertools.groupby(self.messages, lambda turn: turn.role):
            blocks = [block for turn in turns for block in _blocks(turn)]
            results = [_result(block) for block in blocks if isinstance(block, ToolResultBlock)]
            texts = [block for block in blocks if isinstance(block, TextBlock | DocumentBlock | ImageBlock)]
            message: Json = {"role": role, "content": bodies.chat_content(texts)}
            if thinking := [block.thinking for block in blocks if isinstance(block, ThinkingBlock) and block.thinking]:
                message["reasoning_content"] = "\n".join(thinking)
            if calls := [_call(block) for block in blocks if isinstance(block, ToolUseBlock)]:
                message["tool_calls"] = calls
            messages += results
            if texts or not results:
                messages.append(message)
        return messages


class MessageRequest(CountTokens):
    max_tokens: bodies.Count = Field()
    """With 0, the prompt is only put in the prefix cache."""


def _blocks(turn: Turn) -> list[Any]:
    return [TextBlock(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content


def _call(block: ToolUseBlock) -> Json:
    return {"id": block.id, "function": {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}}


def _result(block: ToolResultBlock) -> Json:
    content = bodies.chat_content(block.content)
    if block.is_error:
        content = f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error: "}, *content]
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
