"""The bodies of requests. null is the same as leaving a field out.

A field that no body declares is ignored, and logged once, unless it would have changed the answer.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, model_validator

from .._progress import logger
from ..chat.images import DATA_URL
from ..chat.schemas import MAX_SCHEMA_BYTES, check_size
from ..configs.validated import suggest
from ..engine.sampling_params import FOREIGN_OPTIONS, is_idle

MAX_BODY_BYTES = 16 << 20
MAX_CHOICES, MAX_SEQUENCES = 128, 1024
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_LOGPROBS, MAX_BIASES = 20, 1024
MAX_SCORES = 1 << 21  # log-probabilities of the prompts that one response echoes
MAX_MESSAGES, MAX_TOOLS = 8192, 1024
MAX_TEXT_LENGTH = 1 << 21  # in characters or tokens, for /tokenize and /detokenize
MAX_NAME_LENGTH = 80
_MAX_UNKNOWN_FIELDS, _MAX_LOGGED = 256, 1024
_TYPO_SIMILARITY = 0.85

# Other servers' names for our fields.
_SYNONYMS = {
    "max_tokens": "max_new_tokens max_output_tokens max_length n_predict num_predict",
    "min_tokens": "min_new_tokens",
    "stop": "stop_sequences stop_strings",
    "temperature": "do_sample temp",
    "repetition_penalty": "repeat_penalty",
    "seed": "random_seed",
    "n": "num_return_sequences",
    "tools": "functions",
    "tool_choice": "function_call",
    "tool_calls": "function_call",
    "messages": "system instructions input",
    "response_format": "json_schema format",
    "structured_outputs": "guided_json guided_regex guided_choice guided_grammar",
    "reasoning_effort": "reasoning thinking think",
}
# Fields that are refused unless the body declares them, each with the value at which it does nothing.
_UNSUPPORTED_FIELDS: dict[str, Any] = FOREIGN_OPTIONS | {
    **dict.fromkeys(("prompt", "messages", "documents", "audio", "web_search_options", "moderation")),
    **dict.fromkeys(("regex", "ebnf", "lora", "response_format", "structured_outputs")),
    **dict.fromkeys(("tool_choice", "function_call"), "none"),
    **dict.fromkeys(("add_special_tokens", "return_token_ids", "return_tokens_as_token_ids"), False),
    "include_reasoning": True,
}

_ignored: ContextVar[set[str]] = ContextVar("ignored")
_logged: set[str] = set()


def _select_fields(values: Mapping[str, Any], known: Collection[str], unsupported: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out nulls and the fields that can be ignored. An undeclared field that remains is to be refused.

    `unsupported` fields would change the answer, unless they are empty or have the value that it gives them.
    """
    selected = {}
    for name, value in values.items():
        if value is None:
            continue
        if name in known:
            selected[name] = value
        elif name in unsupported or suggestion(name, known, synonyms_only=True):
            if not is_idle(value, unsupported.get(name)):
                selected[name] = value
        elif not ignore_field(name, known):
            selected[name] = value
    return selected


def ignore_field(name: str, known: Collection[str]) -> bool:
    """Note an unknown field for the log and return True, unless it looks like a typo of a known one."""
    if suggestion(name, known):
        return False
    (names := _ignored.get(set())).add(name[:MAX_NAME_LENGTH])
    if len(names) > _MAX_UNKNOWN_FIELDS:
        raise ValueError(f"the request has more than {_MAX_UNKNOWN_FIELDS} unknown fields")
    return True


def suggestion(name: str, known: Collection[str], synonyms_only: bool = False) -> str:
    """A sentence that offers the known field that was probably meant, or nothing."""
    for ours, theirs in _SYNONYMS.items():
        if ours in known and name in theirs.split():
            return f" Did you mean {ours!r}?"
    return "" if synonyms_only else suggest(name[:MAX_NAME_LENGTH], known, _TYPO_SIMILARITY)


@contextmanager
def logging_ignored_fields() -> Iterator[None]:
    """Log the names of the fields that one request has had ignored, each only once in the server's life."""
    reset = _ignored.set(names := set[str]())
    try:
        yield
        for name in sorted(names - _logged)[: _MAX_LOGGED - len(_logged)]:
            _logged.add(name)
            logger.warning("warning: passing over the field %r, which this server or its model doesn't use.", name)
    finally:
        _ignored.reset(reset)


def _as_integer(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_data_url(url: str) -> str:
    if not DATA_URL.match(url):
        raise ValueError(
            "it should be a data URL, as in data:image/png;base64,... The server fetches and reads nothing"
        )
    return url


Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_as_integer)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_as_integer)]
CountOrUnlimited = Annotated[int, Field(ge=-1, lt=2**31), BeforeValidator(_as_integer)]
Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_as_integer)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_as_integer)]
DataUrl = Annotated[str, AfterValidator(_check_data_url)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Tokens = Annotated[list[int], Field(fail_fast=True, max_length=MAX_TEXT_LENGTH)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=MAX_BIASES)]
Schema = Annotated[dict[str, Any], AfterValidator(check_size)]
Source = Annotated[str, Field(max_length=MAX_SCHEMA_BYTES)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
_PROMPT_LIST = Field(min_length=1, max_length=MAX_SEQUENCES, fail_fast=True)


class Body(BaseModel):
    """The base of all bodies. It forbids only those undeclared fields that `_select_fields` lets through."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra={"additionalProperties": True},
    )
    unsupported: ClassVar[Mapping[str, Any]] = {}  # as _select_fields takes them

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, values: Any) -> Any:
        return _select_fields(values, cls.names(), cls.unsupported) if isinstance(values, dict) else values


class ModelBody(Body):
    model: str | None = None


class CacheLabels(Body):
    """A request shares cached prefixes only with those that have the same labels, and the same API key."""

    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None


class SamplingBody(ModelBody, CacheLabels):
    """SamplingParams' fields, but for the length and the logprobs, within OpenAI's bounds where it has any."""

    unsupported = _UNSUPPORTED_FIELDS

    min_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: CountOrUnlimited | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_as_integer)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[Count], Field(max_length=MAX_BIASES, fail_fast=True)] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_last_n: CountOrUnlimited | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    bad_words: Annotated[list[Annotated[Stop, Field(min_length=1)]], Field(max_length=MAX_BIASES)] | None = None
    priority: Priority = 0
    """Of the requests that wait for a place in a batch, the lowest goes first."""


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
    """The schema is enforced either way. If this is false, what can't be enforced is ignored."""


class ResponseFormat(Body):
    unsupported = dict.fromkeys(("schema", "value", "regex", "grammar"))

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    unsupported = dict.fromkeys(("structural_tag", "whitespace_pattern", "disable_additional_properties"), False)

    json_: Schema | Source | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: Source | None = None
    choice: Annotated[list[Stop], Field(min_length=1, max_length=MAX_BIASES, fail_fast=True)] | None = None
    grammar: Source | None = None


class GenerationBody(SamplingBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), BeforeValidator(_as_integer)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: CountOrUnlimited | None = None
    """Keep so many of the prompt's last tokens, or with -1 as many as leave room for the answer."""
    return_token_ids: bool = False
    max_completion_tokens: Positive | None = None
    metadata: Any = None
    store: bool = False
    """Nothing is stored either way."""
    service_tier: str | None = None


class Completion(GenerationBody):
    prompt: str | Tokens | Annotated[list[str], _PROMPT_LIST] | Annotated[list[Tokens], _PROMPT_LIST]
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


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Body):
    url: DataUrl
    detail: str | None = None
    """A hint that isn't used: the model's processor decides an image's size."""


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | DataUrl
    cache_control: Any = None

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


def chat_content(content: str | list[Any]) -> str | list[dict[str, Any]]:
    """Any API's content as a chat has it: one string, unless some of its parts are images, which have a `url`."""
    if isinstance(content, str) or not any(hasattr(part, "url") for part in content):
        return joined_text(content)
    return [
        {"type": "image_url", "image_url": part.url} if hasattr(part, "url") else {"type": "text", "text": part.text}
        for part in content
    ]


def joined_text(content: str | list[Any]) -> str:
    """Content as one string, with a line for each of its parts."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class CalledFunction(Body):
    name: str
    arguments: str
    parsed_arguments: Any = None
    """The openai package's reading of `arguments`, which comes back with them."""


class ToolCall(Body):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    unsupported = dict.fromkeys(("images", "audio", "videos", "files", "prefix", "partial"), False)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        str
        | Annotated[list[Annotated[TextPart | RefusalPart | ImagePart, Discriminator("type")]], Field(fail_fast=True)]
        | None
    ) = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """As text, another name for reasoning_content."""
    refusal: str | None = None
    error: str | None = None
    """This or `refusal` is the content, if there is no other."""
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_SEQUENCES, fail_fast=True)] | None = None
    tool_call_id: str | None = None
    id: Any = None
    annotations: Any = None
    cache_control: Any = None
    parsed: Any = None
    """The openai package's reading of `content`, which comes back with it."""


class Named(Body):
    name: ToolName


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


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(max_length=MAX_TOOLS)]


class ChosenTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class TemplateBody(Body):
    """What the chat template takes besides the messages."""

    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    """Given to a template that takes it. To one with a switch for reasoning, "none" is off and any other on."""
    enable_thinking: bool | None = None
    """As in chat_template_kwargs."""
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Chat(GenerationBody, TemplateBody):
    messages: Messages
    max_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Logprobs | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTool | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] | None = None
    verbosity: str | None = None
    """A hint that no open model takes."""
    prediction: Any = None
    """A hint for speed, which isn't used."""

    @classmethod
    def translated(cls, body: Body, **fields: Any) -> "Chat":
        """The chat with these fields that another API's request stands for, with that one's sampling fields."""
        return cls.model_validate({name: value for name, value in body if name in SamplingBody.model_fields} | fields)


class Prefill(SamplingBody):
    prompt: str | Tokens
    add_special_tokens: bool = True


class Tokenize(ModelBody, TemplateBody):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class Detokenize(ModelBody):
    tokens: Tokens
