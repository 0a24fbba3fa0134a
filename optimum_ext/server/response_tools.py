"""The Responses API's kinds of tools, each as the plain functions that a chat has."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Discriminator, Field

from ..chat.arguments import arguments_object
from . import bodies
from .bodies import Body
from .replying import Json

_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class FunctionTool(bodies.Function):
    unsupported = bodies.Function.unsupported | {"function": None}

    type: Literal["function"]

    def as_function(self) -> Json:
        return self.model_dump(exclude={"type"})


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: bodies.Source = ""
    """It is shown to the model, and not enforced."""


class FreeformTool(bodies.Named):
    """A custom tool, whose input is any text."""

    type: Literal["custom"]
    description: str | None = None
    format: InputFormat = InputFormat(type="text")

    def as_function(self) -> Json:
        syntax, definition = self.format.syntax, self.format.definition
        grammar = definition and f"The input follows this {syntax} grammar:\n{definition}"
        return {"description": "\n".join(filter(None, [self.description, grammar])) or None, "parameters": _ONE_STRING}


class Namespace(bodies.Named):
    type: Literal["namespace"]
    description: str | None = None
    tools: Annotated[
        list[Annotated[FunctionTool | FreeformTool, Discriminator("type")]], Field(max_length=bodies.MAX_TOOLS)
    ]


class HostedTool(BaseModel, extra="allow"):
    """A tool that OpenAI would run itself. The model isn't offered it."""

    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "file_search",
        "tool_search",
        "code_interpreter",
        "image_generation",
        "mcp",
    ]


AnyTool = Annotated[FunctionTool | FreeformTool | Namespace | HostedTool, Discriminator("type")]


class OfferedTool(NamedTuple):
    """A tool that the model may call."""

    tool: FunctionTool | FreeformTool
    namespace: Namespace | None = None

    @property
    def name(self) -> str:
        return flat_name(self.tool.name, self.namespace.name if self.namespace else None)

    def as_function(self) -> Json:
        function = self.tool.as_function() | {"name": self.name}
        if self.namespace and self.namespace.description:
            function["description"] = f"{self.namespace.description}\n{function['description'] or ''}".rstrip()
        return function


def offered_tools(tools: Sequence[Any]) -> Iterator[OfferedTool]:
    """Flatten namespaces, and leave hosted tools out with a note in the log."""
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (OfferedTool(inner, tool) for inner in tool.tools)
        elif isinstance(tool, HostedTool):
            bodies.ignore_field(f"tools.{tool.type}", ())
        else:
            yield OfferedTool(tool)


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def freeform_input(arguments: str) -> str:
    """A custom tool's input, or else whatever the model wrote in place of its arguments."""
    text = arguments_object(arguments).get("input")
    return text if isinstance(text, str) else arguments
