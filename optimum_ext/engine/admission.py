"""Checks that refuse a request before it is queued, since it could never run."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import InputError
from .executor import Limits
from .images import ImageRun, grid_positions
from .sampling_params import SamplingParams

TOO_LONG = "The prompt is too long"  # LiteLLM and LangChain know an overflow by these words
_USUAL_ANSWER = 1024  # tokens


def check_tokens(tokens: Iterable[int], name: str, limits: Limits) -> None:
    for token in tokens:
        if not 0 <= token < limits.vocabulary:
            raise InputError(f"{name} has the token id {token}, but ids run from 0 to {limits.vocabulary - 1}.")


def check_prompt(prompt: Sequence[int], generates: bool, limits: Limits, max_tokens: int | None = None) -> None:
    length, longest = len(prompt), min(limits.max_context_length, limits.sequence_length - generates)
    if not prompt:
        raise InputError(f"The prompt is empty: it has 0 tokens, but needs from 1 to {longest}.")
    if length + generates > limits.sequence_length:
        answer = (max_tokens or _USUAL_ANSWER) if generates else 0
        raise InputError(
            f"{TOO_LONG}: it has {length} tokens, but sequence_length={limits.sequence_length} leaves room for "
            f"{longest}. {_how_to_fit(length, answer, limits)}"
        )
    if length > longest:
        raise InputError(
            f"{TOO_LONG}: it has {length} tokens, but max_context_length={longest}. "
            f"Shorten it, or load the model with max_context_length={length}."
        )
    check_tokens(prompt, "The prompt", limits)


def image_fields(images: Sequence[ImageRun], length: int, limits: Limits) -> dict[str, Any]:
    """Check the images of a prompt of this length, and return the fields of its Request that follow from them."""
    if not images:
        return {}
    if limits.whole_images and (size := max(image.end - image.start for image in images)) > limits.chunk:
        raise InputError(
            f"An image takes {size} tokens, which see each other and so are encoded together, but a step encodes "
            f"{limits.chunk}. Load the model with prefill_chunk_size={size} or more."
        )
    return {"images": images, "positions": grid_positions(images, length) if images[0].columns else ()}


def _how_to_fit(length: int, answer: int, limits: Limits) -> str:
    """Advice that leaves room for the answer too, as far as the model has positions for it."""
    if limits.model_limit is not None and length + bool(answer) > limits.model_limit:
        return f"Shorten it, since the model was made for {limits.model_limit} tokens."
    if limits.is_bound_by_memory:
        return "Shorten it, or make room with kv_cache_dtype='int8', quantization or more memory."
    needed = min(length + answer, limits.model_limit or length + answer)
    room = f", for an answer of up to {needed - length} tokens" if answer else ""
    return f"Shorten it, or load the model with a sequence_length of {needed} or more{room}."


def check_params(params: SamplingParams, limits: Limits) -> SamplingParams:
    """Returns `params` with on-device sampling's bound on top_k, so that the host samples alike if it takes over."""
    check_tokens(params.logit_bias or (), "logit_bias", limits)
    check_tokens(params.stop_token_ids, "stop_token_ids", limits)
    if (most := limits.max_topk) is None:
        return params
    for name, value in (("top_k", params.top_k), ("logprobs", params.logprobs)):
        if value is not None and value > most:
            raise InputError(
                f"{name}={value} is above max_topk={most}, which bounds on-device sampling. "
                f"Use {name}={most} or less, or load the model with max_topk={value}."
            )
    return params if (params.top_k or 0) > 0 else params.model_copy(update={"top_k": most})


def under_grammar(params: SamplingParams, field: str) -> SamplingParams:
    """Returns `params` for a reply whose end a grammar decides, which `field` has asked for."""
    for name in ("min_tokens", "ignore_eos"):
        if getattr(params, name):
            raise InputError(f"{name} must be left out, since {field} decides where the reply ends.")
    return params.model_copy(update={"min_tokens": 0})  # in place of the checkpoint's


def check_first_token_only(params: SamplingParams) -> SamplingParams:
    if (params.max_tokens or 1) > 1:
        raise InputError(
            f"max_tokens={params.max_tokens} needs token generation, but role='prefill' gives only a prompt's first "
            "token. Ask for 1, or load the model with role='both'."
        )
    return params.model_copy(update={"max_tokens": 1})
