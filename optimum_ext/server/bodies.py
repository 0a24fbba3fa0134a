"""The bodies of requests. null is the same as leaving a field out."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from .unknown_fields import UNSUPPORTED_IN_A_REQUEST, select_fields

MOST_BODY_BYTES = 16 << 20
MOST_SCHEMA_BYTES, DEEPEST_SCHEMA = 256 << 10, 2000
MOST_CHOICES, MOST_SEQUENCES = 128, 1024
MOST_STOPS, LONGEST_STOP = 64, 256
MOST_LOGPROBS, MOST_BIASES = 20, 1024
MOST_SCORES = 1 << 21  # log-probabilities of the prompts that one response echoes
MOST_MESSAGES, MOST_TOOLS = 8192, 128
LONGEST_TEXT = 1 << 21  # in characters or tokens, for /tokenize and /detokenize


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _small(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := len(schema_text := json.dumps(schema))) > MOST_SCHEMA_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MOST_SCHEMA_BYTES:,}")
    references = list(_references(schema, 1))
    if (schema_text.count('"$id"') + schema_text.count('"id": "')) <= 1:  # or one $ref could lead to several places
        references = list(dict(sorted(references)).items())
    if sum(depth for _, depth in references) > DEEPEST_SCHEMA:
        raise ValueError(f"its $refs could nest more than {DEEPEST_SCHEMA:,} deep")
    return schema


def _references(value: Any, depth: int) -> Iterator[tuple[str, int]]:
    """llguidance follows them by recursion, and would take the process down with its stack."""
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"], depth
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(inner, depth + 1)


Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_whole)]
Reach = Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(_whole)]
Logprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS), BeforeValidator(_whole)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Tokens = Annotated[list[int], Field(fail_fast=True, max_length=LONGEST_TEXT)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=MOST_BIASES)]
Schema = Annotated[dict[str, Any], AfterValidator(_small)]
Several = Field(min_length=1, max_length=MOST_SEQUENCES, fail_fast=True)


class Body(BaseModel):
    """An undeclared field is forbidden only if `select_fields` has kept it."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra={"additionalProperties": True},
    )
    unsupported: ClassVar[Mapping[str, Any]] = {}  # as select_fields takes them

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _select_fields(cls, values: Any) -> Any:
        return select_fields(values, cls.names(), cls.unsupported) if isinstance(values, dict) else values


class ForModel(Body):
    model: str | None = None


class Labels(Body):
    """A request shares cached prefixes only with those that have the same labels, and the same API key."""

    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None


class Sampling(ForModel, Labels):
    """SamplingParams' fields, but for the length and the logprobs, within OpenAI's bounds where it has any."""

    unsupported = UNSUPPORTED_IN_A_REQUEST

    min_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Reach | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_whole)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)] | None = None
    stop_token_ids: Annotated[list[Count], Field(max_length=MOST_BIASES, fail_fast=True)] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_last_n: Reach | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases | None = None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With include_usage, every chunk has the usage so far."""
    include_obfuscation: bool = False
    """No padding is added either way."""


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: Schema = Field(alias="schema")
    strict: bool | None = None
    """The schema is enforced either way. If this is false, what can't be enforced is passed over."""


class ResponseFormat(Body):
    unsupported = dict.fromkeys(("schema", "value", "regex", "grammar"))

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generating(Sampling):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES), BeforeValidator(_whole)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    max_completion_tokens: Positive | None = None
    metadata: Any = None
    store: bool = False
    """Nothing is stored either way."""
    service_tier: str | None = None


class Completion(Generating):
    prompt: str | Tokens | Annotated[list[str], Several] | Annotated[list[Tokens], Several]
    add_special_tokens: bool = True
    max_tokens: Count | None = None
    logprobs: Logprobs | None = None
    echo: bool = False
    best_of: Positive | None = None
    """Only as many as n."""


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Any = None
    """Prefixes are cached without being asked for."""


class CalledFunction(Body):
    name: str
    arguments: str
    parsed_arguments: Any = None
    """The openai package's own reading of `arguments`, which comes back with them."""


class ToolCall(Body):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    unsupported = dict.fromkeys(("images", "audio", "videos", "files", "prefix", "partial"), False)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """As text, another name for reasoning_content."""
    refusal: str | None = None
    """The content, if there is no other."""
    tool_calls: Annotated[list[ToolCall], Field(max_length=MOST_SEQUENCES, fail_fast=True)] | None = None
    tool_call_id: str | None = None
    id: Any = None
    annotations: Any = None
    cache_control: Any = None
    parsed: Any = None
    """The openai package's own reading of `content`, which comes back with it."""


class Named(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Function(Named):
    unsupported = dict.fromkeys(("input_schema", "inputSchema", "schema", "arguments"))

    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Body):
    unsupported = dict.fromkeys(("description", "parameters", "input_schema", "strict"), False)  # they go in `function`

    type: Literal["function"] = "function"
    function: Function


class ChosenTool(Body):
    type: Literal["function"]
    function: Named


Messages = Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]


class Templated(Body):
    """What the chat template takes besides the messages."""

    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    """Given to a template that takes it. To one with a switch for reasoning, "none" is off and any other on."""
    enable_thinking: bool | None = None
    """As in chat_template_kwargs."""
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Chat(Generating, Templated):
    messages: Messages
    max_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Logprobs | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] | None = None
    verbosity: str | None = None
    """A hint that no open model takes."""
    prediction: Any = None
    """A hint for speed, which isn't used."""

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


class Prefill(Sampling):
    prompt: str | Tokens
    add_special_tokens: bool = True


class Tokenize(ForModel, Templated):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class Detokenize(ForModel):
    tokens: Tokens
