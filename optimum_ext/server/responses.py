"""OpenAI's Responses API, as a translation to and from a chat."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from . import bodies
from .bodies import Body
from .errors import ApiError
from .gateway import Usage
from .logprobs import chat_logprobs
from .protocol import Delta, Update
from .replying import Block, BlockWriter, Json, new_id
from .vocabulary import Vocabulary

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


class RefusalContent(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Parts = Annotated[list[Annotated[TextContent | RefusalContent, Discriminator("type")]], Field(fail_fast=True)]


class Item(Body):
    type: str = "message"
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts
    phase: str | None = None


class CallItem(Item):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class ResultItem(Item):
    call_id: str
    output: str | Parts


class ReasoningItem(Item):
    summary: Parts = Field(default_factory=list)
    content: Parts = Field(default_factory=list)
    encrypted_content: str | None = None
    """Only its maker can read it."""


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="its type should be message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(bodies.Function):
    unsupported = bodies.Function.unsupported | {"function": None}

    type: Literal["function"]


class ChosenFunction(bodies.Named):
    type: Literal["function"]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenFunction]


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
    effort: str | None = None
    summary: str | None = None
    """The reasoning itself is returned, and no summary of it."""


class ResponseRequest(bodies.SamplingBody):
    unsupported = bodies.SamplingBody.unsupported | {"background": False}
    unsupported |= dict.fromkeys(("previous_response_id", "conversation", "max_tokens", "max_completion_tokens"))

    input: str | Annotated[list[InputItem], Field(min_length=1, max_length=bodies.MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: bodies.Positive | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=bodies.MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: bodies.Logprobs | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    stream_options: bodies.StreamOptions | None = None
    metadata: dict[str, str] | None = None
    store: bool = False
    """Nothing is stored either way."""
    service_tier: str | None = None

    def as_chat(self) -> bodies.Chat:
        tools, choice = self.tools, self._choice_for_a_chat()
        if isinstance(self.tool_choice, AllowedTools):
            tools = [tool for tool in tools if tool.name in {each.name for each in self.tool_choice.tools}]
        functions = [tool.model_dump(exclude={"type"}) for tool in tools]
        described = self.text.format.model_dump(exclude={"type"}, exclude_none=True, by_alias=True)
        if (self.text.format.type == "json_schema") != ("schema" in described):
            raise ApiError("It goes with the type json_schema, and only with that.", "text.format.schema")
        return bodies.Chat.translated(
            self,
            messages=self._messages(),
            tools=[{"function": function} for function in functions],
            tool_choice=choice,
            max_tokens=self.max_output_tokens,
            response_format={
                "type": self.text.format.type,
                "json_schema": described if "schema" in described else None,
            },
            reasoning_effort=self.reasoning.effort,
            logprobs=self.wants_logprobs,
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
            **self.model_dump(include={"parallel_tool_calls", "chat_template_kwargs", "top_logprobs"}),
        )

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or bool(self.top_logprobs)

    def _choice_for_a_chat(self) -> str | Json:
        if isinstance(choice := self.tool_choice, ChosenFunction):
            return {"type": "function", "function": {"name": choice.name}}
        return choice.mode if isinstance(choice, AllowedTools) else choice

    def _messages(self) -> list[Json]:
        """The assistant's reasoning, text and calls are separate items here, and one message in a chat."""
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for is_reply, run in itertools.groupby(items, _is_assistants):
            if is_reply:
                messages.append(_reply(list(run)))
                continue
            for item in run:
                if isinstance(item, ResultItem):
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
                elif isinstance(item, MessageItem):
                    messages.append({"role": item.role, "content": _text(item.content)})
        return bodies.with_one_system_message(messages)


def _is_assistants(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, ResultItem)


def _reply(items: list[Any]) -> Json:
    texts = (_text(item.content) for item in items if isinstance(item, MessageItem))
    reasoning = (_text(item.content or item.summary) for item in items if isinstance(item, ReasoningItem))
    calls = [
        {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        for item in items
        if isinstance(item, CallItem)
    ]
    thought = "\n".join(filter(None, reasoning)) or None
    return {"role": "assistant", "content": "\n".join(texts), "reasoning_content": thought, "tool_calls": calls}


def _text(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponseRequest, model: str, usage: Usage, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._usage, self._vocabulary, self._top = usage, vocabulary, body.top_logprobs or 0
        self._unplaced: list[Json] = []  # log-probabilities of tokens that no block has yet
        self._logprobs: dict[int, list[Json]] = {}  # by block
        self._numbers, self._output = itertools.count(), list[Json]()
        echoed = {"instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice", "reasoning"}
        echoed |= {"parallel_tool_calls", "truncation", "top_logprobs", "user", "safety_identifier", "prompt_cache_key"}
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= body.model_dump(include=echoed) | {"metadata": body.metadata or {}, "store": False}
        self._head |= {"text": body.text.model_dump(by_alias=True, exclude_none=True), "previous_response_id": None}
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

    def grow(self, block: Block, piece: str) -> Json:
        logprobs, self._unplaced = self._unplaced, []
        self._logprobs.setdefault(block.index, []).extend(logprobs)
        return self._about_text(block, "delta", logprobs, delta=piece)

    def close(self, block: Block) -> Iterator[Json]:
        text = {"name": block.name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        yield self._about_text(block, "done", self._logprobs.get(block.index, []), **text)
        if block.kind != "call":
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
        return self.last is not None and self.last.finish_reason == "length"

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return {"type": "function_call", **head, **call}
        if block.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": [self._part(block)]}
        return {"type": "message", **head, "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _about_text(self, block: Block, stage: str, logprobs: list[Json], **fields: Any) -> Json:
        kind = {"call": "function_call_arguments", "reasoning": "reasoning_text", "content": "output_text"}[block.kind]
        return self._about(
            block, f"{kind}.{stage}", **fields, **{"logprobs": logprobs} if kind == "output_text" else {}
        )

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place = {"item_id": _item_id(block), "output_index": block.index}
        return self._event(kind, **place, **{} if block.kind == "call" else {"content_index": 0}, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return {"call": "fc_", "reasoning": "rs_", "content": "msg_"}[block.kind] + block.id
