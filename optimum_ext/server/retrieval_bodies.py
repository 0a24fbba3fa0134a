"""The bodies of requests for embeddings, as OpenAI's, and for reranking, as Cohere's."""

from typing import Annotated, Literal

from pydantic import Field

from .bodies import Body, CacheLabels, Count, CountOrUnlimited, ModelBody, Positive, Priority, Tokens

MAX_TEXTS = 2048
RERANK_ROUTES = ("/v1/rerank", "/v2/rerank", "/rerank")

_SOME = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)


class TextsBody(ModelBody, CacheLabels):
    truncate_prompt_tokens: CountOrUnlimited | None = None
    """Keep at most so many tokens of each text, or with -1 as many as the model takes."""
    truncate: bool = False
    """The same as truncate_prompt_tokens of -1."""
    truncation_side: Literal["left", "right"] | None = None
    """The side that loses tokens. By default the tokenizer's, which as a rule is the right."""
    priority: Priority = 0


class Embeddings(TextsBody):
    unsupported = dict.fromkeys(("messages", "normalize", "use_activation", "instruction", "output_dimension", "task"))
    unsupported |= {"embed_dtype": "float32", "output_dtype": "float", "endianness": "native"}

    input: str | Tokens | Annotated[list[str], _SOME] | Annotated[list[Tokens], _SOME]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    """Keep the first so many. A model that normalises does so again."""
    prompt_name: str | None = None
    """One of the checkpoint's prompts, to put before each text."""
    input_type: Literal["query", "document", "passage"] | None = None
    """Picks the checkpoint's prompt for such a text, if it has one."""
    add_special_tokens: bool = True


class Document(Body):
    text: str


class Rerank(TextsBody):
    unsupported = dict.fromkeys(("instruction", "use_activation", "max_tokens_per_query", "raw_scores"))
    unsupported |= {"rank_fields": ["text"], "max_chunks_per_doc": 1}

    query: str
    documents: Annotated[list[str | Document], _SOME]
    top_n: Count = 0
    """By default all."""
    return_documents: bool = True
    max_tokens_per_doc: Positive | None = None
    """Keep at most so many tokens of each document, and then of each pair as many as the model takes."""

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]
