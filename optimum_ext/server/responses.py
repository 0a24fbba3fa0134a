"""The requests of OpenAI's Responses API, and their translation to a chat."""

import itertools
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from . import bodies
from .bodies import Body, RefusalPart, joined_text
from .errors import ApiError
from .replying import Json
from .response_tools import AnyTool, HostedTool, OfferedTool, flat_name, offered_tools

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    ".function.": ".",
}
_LOGPROBS = "message.output_text.logprobs"


class TextContent(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class ImageContent(Body):
    unsupported = dict.fromkeys(("file_id",))

    type: Literal["input_image"]
    url: bodies.DataUrl = Field(alias="image_url")
    detail: str | None = None
    """A hint that isn't used: the model's processor decides an image's size."""


Parts = Annotated[list[Annotated[TextContent | RefusalPart, Discriminator("type")]], Field(fail_fast=True)]
InputParts = Annotated[
    list[Annotated[TextContent | RefusalPart | ImageContent, Discriminator("type")]], Field(fail_fast=True)
]


class Item(Body):
    type: str = "message"
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | InputParts
    phase: str | None = None


class CallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(CallItem):
    arguments: str
    parsed_arguments: Any = None


class CustomCallItem(CallItem):
    input: str

    @property
    def arguments(self) -> str:
        return json.dumps({"input": self.input}, ensure_ascii=False)


class ResultItem(Item):
    call_id: str
    output: str | InputParts


class ReasoningItem(Item):
    summary: Parts = Field(default_factory=list)
    content: Parts = Field(default_factory=list)
    encrypted_content: str | None = None
    """Only its maker can read it."""


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[ResultItem, Tag("custom_tool_call_output")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="its type should be message, reasoning, function_call, custom_tool_call or their output",
    ),
]


class ChosenFunction(bodies.Named):
    type: Literal["function", "custom"]
    namespace: str | None = None

    def as_chosen_tool(self, tools: dict[str, OfferedTool]) -> Json:
        """A namespace's tool may be chosen by its own name, if no tool outside a namespace has that."""
        name = flat_name(self.name, self.namespace)
        if name not in tools:
            name = next((flat for flat, each in tools.items() if each.tool.name == name), name)
        return {"type": "function", "function": {"name": name}}


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list[Annotated[ChosenFunction | HostedTool, Discriminator("type")]], Field(max_length=bodies.MAX_TOOLS)
    ]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: bodies.Schema | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")
    verbosity: str | None = None


class ReasoningOptions(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: str | None = None
    """The reasoning itself is returned, and no summary of it."""


class CacheOptions(Body):
    prewarm: bool = False
    """The prompt is only put in the prefix cache."""


class ResponseRequest(bodies.SamplingBody):
    unsupported = bodies.SamplingBody.unsupported | {"background": False}
    unsupported |= dict.fromkeys(("previous_response_id", "conversation", "max_tokens", "max_completion_tokens"))

    input: str | Annotated[list[InputItem], Field(min_length=1, max_length=bodies.MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: bodies.Positive | None = None
    tools: Annotated[list[AnyTool], Field(max_length=bodies.MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: bodies.Logprobs | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = CacheOptions()
    stream: bool = False
    stream_options: bodies.StreamOptions | None = None
    metadata: dict[str, str] | None = None
    store: bool = False
    """Nothing is stored either way."""
    service_tier: str | None = None

    def as_chat(self) -> bodies.Chat:
        tools = list(itertools.islice(offered_tools(self.tools), bodies.MAX_TOOLS + 1))  # the chat refuses so many
        described = self.text.format.model_dump(exclude={"type"}, exclude_none=True, by_alias=True)
        if (self.text.format.type == "json_schema") != ("schema" in described):
            raise ApiError("It goes with the type json_schema, and only with that.", "text.format.schema")
        return bodies.Chat.translated(
            self,
            messages=self._messages(),
            tools=[{"function": tool.as_function()} for tool in tools],
            tool_choice=self._choice_for_a_chat({tool.name: tool for tool in tools}),
            max_tokens=1 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            response_format={
                "type": self.text.format.type,
                "json_schema": described if "schema" in described else None,
            },
            reasoning_effort=self.reasoning.effort,
            logprobs=self.wants_logprobs,
            **self.model_dump(include={"parallel_tool_calls", "chat_template_kwargs", "top_logprobs"}),
        )

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or bool(self.top_logprobs)

    def _choice_for_a_chat(self, tools: dict[str, OfferedTool]) -> str | Json:
        if isinstance(choice := self.tool_choice, ChosenFunction):
            return choice.as_chosen_tool(tools)
        if isinstance(choice, AllowedTools):
            allowed = [each.as_chosen_tool(tools) for each in choice.tools if isinstance(each, ChosenFunction)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
        return choice

    def _messages(self) -> list[Json]:
        """The assistant's reasoning, text and calls are separate items here, and one message in a chat."""
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        _check_items(items)
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for is_reply, run in itertools.groupby(items, _is_assistants):
            if is_reply:
                messages.append(_reply(list(run)))
                continue
            for item in run:
                if isinstance(item, ResultItem):
                    messages.append(
                        {"role": "tool", "tool_call_id": item.call_id, "content": bodies.chat_content(item.output)}
                    )
                elif isinstance(item, MessageItem):
                    messages.append({"role": item.role, "content": bodies.chat_content(item.content)})
        return messages


def _check_items(items: Sequence[Item]) -> None:
    called = set()
    for at, item in enumerate(items):
        if (
            isinstance(item, MessageItem)
            and item.role == "assistant"
            and any(isinstance(part, ImageContent) for part in item.content)
        ):
            raise ApiError("The assistant's messages can't have images.", f"input[{at}].content")
        if isinstance(item, CallItem):
            called.add(item.call_id)
        elif isinstance(item, ResultItem) and item.call_id not in called:
            raise ApiError("No earlier call has this id.", f"input[{at}].call_id")


def _is_assistants(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, ResultItem)


def _reply(items: list[Any]) -> Json:
    texts = (joined_text(item.content) for item in items if isinstance(item, MessageItem))
    reasoning = (joined_text(item.content or item.summary) for item in items if isinstance(item, ReasoningItem))
    calls = [
        {"id": item.call_id, "function": {"name": flat_name(item.name, item.namespace), "arguments": item.arguments}}
        for item in items
        if isinstance(item, FunctionCallItem | CustomCallItem)
    ]
    reasoning_text = "\n".join(filter(None, reasoning)) or None
    return {"role": "assistant", "content": "\n".join(texts), "reasoning_content": reasoning_text, "tool_calls": calls}
