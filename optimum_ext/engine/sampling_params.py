"""How one request's tokens are sampled, and when it stops."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from typing_extensions import Self

from ..chat.grammars import read_answer
from ..configs.validated import Count, Integer, Number, Positive, Validated, require
from .text import token_list

Share = Annotated[Number, Field(ge=0, le=1)]
StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or ()),
]
TokenIds = Annotated[
    tuple[Count, ...], BeforeValidator(lambda ids: ids.split(",") if isinstance(ids, str) else token_list(ids))
]


def _read_format(value: Any) -> Any:
    """A flag gives JSON text, and a program may give a pydantic model's class."""
    if isinstance(value, type) and issubclass(value, BaseModel):
        return {"type": "json_schema", "json_schema": {"name": value.__name__, "schema": value.model_json_schema()}}
    return json.loads(value) if isinstance(value, str) else value


Format = Annotated[dict[str, Any], BeforeValidator(_read_format)]

_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class SamplingParams(Validated):
    """A request's options. A value left as None comes from the checkpoint's generation_config.json."""

    max_tokens: Positive | None = None
    """The most new tokens. By default the rest of the context."""
    min_tokens: Count = 0
    """New tokens before the request may stop by itself."""
    temperature: Annotated[Number, Field(ge=0)] | None = None
    """Divides the logits. 0 is greedy."""
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    """Sample from this many of the best tokens. 0 or -1 is no limit."""
    top_p: Share | None = None
    """Sample from the fewest best tokens that hold this much probability. 0 is greedy."""
    min_p: Share | None = None
    """Leave out tokens less likely than this share of the best."""
    seed: Integer | None = None
    """Makes sampling repeatable."""
    stop: StopStrings = ()
    """Strings that end the output, and are left out of it. In a chat they apply to the content."""
    stop_token_ids: TokenIds = ()
    """Token ids that end the output, as an end-of-sequence token does. In a flag, with commas between."""
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the text of the token that ended the output."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    ignore_eos: bool = False
    """Go on past an end-of-sequence token."""
    repetition_penalty: Annotated[Number, Field(gt=0)] | None = None
    """Scales down the logits of tokens in the prompt or the output. 1 is none."""
    repeat_last_n: Annotated[Integer, Field(ge=-1)] | None = None
    """How far back the repetition penalty looks. By default, or at -1, all the way."""
    presence_penalty: Number = 0.0
    """Subtracted from the logit of each token in the output."""
    frequency_penalty: Number = 0.0
    """Subtracted once for each time that a token is in the output."""
    logit_bias: dict[Count, Number] | None = None
    """Added to the logits of these token ids."""
    bad_words: StopStrings = ()
    """Words that are never generated, in the tokens that spell them with a space before and without."""
    response_format: Format | None = None
    """OpenAI's, as in {"type": "json_object"}, or a pydantic model's class. It is enforced, and shown in a chat."""
    structured_outputs: Format | None = None
    """vLLM's: an object with one of json, json_object, regex, choice and grammar."""
    logprobs: Count | None = None
    """Report each new token's log-probability, and those of this many of the best."""
    cache_salt: str | None = None
    """Share cached prefixes only with requests that have the same salt. Pinned prefixes are everyone's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            self.max_tokens is None or self.min_tokens <= self.max_tokens,
            f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}. Use min_tokens={self.max_tokens}.",
        )
        read_answer(self.response_format, self.structured_outputs)
        return self

    def with_defaults(self, checkpoint: Mapping[str, Any], max_topk: int | None) -> "SamplingParams":
        """Fill in unset values from the checkpoint. A filter that the user gave means that they want sampling."""
        given = self.model_dump(exclude_none=True, exclude_unset=True)
        defaults = _NEUTRAL | {name: checkpoint[name] for name in _NEUTRAL if checkpoint.get(name) is not None}
        defaults["top_k"] = min(defaults["top_k"], max_topk or defaults["top_k"])
        if not checkpoint.get("do_sample") and not given.keys() & {"top_k", "top_p", "min_p"}:
            defaults["temperature"] = 0.0
        least = checkpoint.get("min_new_tokens") or 0
        defaults |= {"stop": checkpoint.get("stop_strings"), "min_tokens": min(least, self.max_tokens or least)}
        return SamplingParams(**(defaults | given))


# Those of transformers, OpenAI, vLLM, TGI and llama.cpp, each with the value at which it does nothing, if it has one.
FOREIGN_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("repeat_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("diversity_penalty", "top_logprobs", "top_a", "top_n_sigma", "mirostat"), 0),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    **dict.fromkeys(("echo", "return_full_text", "use_beam_search", "watermark", "token_healing"), False),
    **dict.fromkeys(
        """do_sample max_length max_time max_output_tokens n_predict num_predict temp top_h eos_token_id
        forced_bos_token_id forced_eos_token_id bad_words_ids force_words_ids allowed_token_ids
        suppress_tokens begin_suppress_tokens sequence_bias exponential_decay_length_penalty dola_layers
        watermarking_config logits_processors prompt_logprobs prompt_embeds truncate truncate_prompt_tokens suffix
        system system_prompt tools tool_choice functions function_call json_schema
        grammar guided_json guided_regex guided_choice guided_grammar structural_tag reasoning_effort enable_thinking
        chat_template chat_template_kwargs add_generation_prompt continue_final_message add_special_tokens adapter
        adapter_id lora_request sampling_params generation_config generation_kwargs generate_kwargs
        extra_body""".split()  # noqa: SIM905
    ),
}


def is_idle(value: Any, idle: Any) -> bool:
    """Whether an option's value is empty, or is `idle`, which does nothing. A CSV cell gives it as text."""
    if value in (None, "", [], {}):
        return True
    return idle is not None and (value == idle or str(value).lower().removesuffix(".0") == str(idle).lower())
