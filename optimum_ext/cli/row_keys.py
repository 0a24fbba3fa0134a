"""What each key of a batch row is: part of the request, a mistake, or the user's data, which its result repeats."""

import difflib
import re
from functools import lru_cache
from typing import Any

from ..engine.sampling_params import SamplingParams
from ..errors import InputError

ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}
OPTIONS = frozenset(("parameters", *SamplingParams.model_fields, *ALIASES))
KNOWN = frozenset(("id", "prompt", "messages", *OPTIONS))
RESULT_KEYS = frozenset(
    ("index", "text", "finish_reason", "token_ids", "logprobs", "prompt_tokens", "fingerprint", "error", "line")
)

# Options of transformers, OpenAI, vLLM, TGI and llama.cpp that a row can't have, with the value at which they are idle.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "length_penalty", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("diversity_penalty", "top_logprobs", "mirostat"), 0),
    **dict.fromkeys(("echo", "return_full_text", "use_beam_search", "watermark", "token_healing"), False),
    **dict.fromkeys(
        """do_sample max_length max_time max_output_tokens n_predict num_predict temp repeat_penalty top_a top_h
        eos_token_id forced_bos_token_id forced_eos_token_id bad_words bad_words_ids force_words_ids allowed_token_ids
        suppress_tokens begin_suppress_tokens sequence_bias exponential_decay_length_penalty dola_layers
        watermarking_config prompt_logprobs truncate truncate_prompt_tokens suffix system system_prompt tools
        tool_choice functions function_call response_format structured_outputs json_schema grammar guided_json
        guided_regex guided_choice guided_grammar reasoning_effort enable_thinking chat_template chat_template_kwargs
        add_generation_prompt continue_final_message add_special_tokens adapter adapter_id sampling_params
        generation_config generation_kwargs generate_kwargs extra_body""".split()  # noqa: SIM905
    ),
}
_LIKENESS = 0.85
_ORDINARY = ("speed", "top", "n_tokens", "in_tokens")  # names for data that are that like an option's


def check_extra_key(name: str, value: Any) -> None:
    """Refuse a key that we don't know, if its writer must have expected it to change the answer."""
    if name in _UNSUPPORTED:
        if value not in (None, "", []) and not _is_idle(value, _UNSUPPORTED[name]):
            raise InputError(
                f"{name} is an option of generation that a row doesn't support. Remove it, or if it is your own data, "
                "rename it."
            )
    elif name not in _ORDINARY and (meant := _nearest_option(name)):
        raise InputError(f"A row has no option {name!r}. Did you mean {meant!r}? If it is your own data, rename it.")


def known_spelling(name: str) -> str | None:
    """The known key that differs from `name` at most in case and punctuation, as `Max tokens` and `topP` do."""
    return next((key for key in KNOWN if _letters(key) == _letters(name)), None)


def echoed(row: dict[str, Any]) -> dict[str, Any]:
    """A row less its options. A key that results have too gets `input_` before its name, until the name is free."""
    echo = {}
    for name, value in row.items():
        if name not in OPTIONS:
            free = name
            while free in RESULT_KEYS or (free != name and free in row):
                free = f"input_{free}"
            echo[free] = value
    return echo


def _is_idle(value: Any, idle: Any) -> bool:
    """A table's cell has the value as text."""
    return idle is not None and (value == idle or str(value).lower() in (str(idle).lower(), str(float(idle))))


@lru_cache(maxsize=1024)  # every row of a file has much the same keys
def _nearest_option(name: str) -> str | None:
    if (spelling := known_spelling(name)) in OPTIONS:
        return spelling
    return next(iter(difflib.get_close_matches(name.lower(), sorted(OPTIONS), 1, _LIKENESS)), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
