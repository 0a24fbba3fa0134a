"""The prompts of a call of `generate`: the default one, healed ones, and negative ones for guidance."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from ..errors import InputError
from .generation_options import GenerationOptions
from .inputs import PaddedBatch, matrix
from .token_cache import TokenCache, foreign_cache


def read_prompts(input_ids: Any, attention_mask: Any, options: GenerationOptions, device: torch.device) -> PaddedBatch:
    """With no input, each prompt is the BOS token."""
    if input_ids is None and options.bos_token_id is not None:
        rows = 1 if attention_mask is None else len(matrix(attention_mask, "attention_mask"))
        return PaddedBatch.read(torch.full((rows, 1), options.bos_token_id, device=device), attention_mask)
    padding = None if options.pad_token_id in options.eos_token_id else options.pad_token_id
    return PaddedBatch.read(input_ids, attention_mask, padding)


def check_cache(cache: Any, batch: PaddedBatch) -> None:
    """`generate` is given whole sequences, so a cache can only spare it work, and it needs nothing from one."""
    if cache is None:
        return
    if not isinstance(cache, TokenCache):
        raise foreign_cache(cache, "Leave it out, and load the model with is_prefix_caching=True to reuse a prefix.")
    if cache.get_seq_length() >= batch.ids.shape[1]:
        raise InputError(
            f"past_key_values holds {cache.get_seq_length()} tokens, but input_ids has only {batch.ids.shape[1]}. "
            "Give the whole sequence, with the new tokens at its end."
        )


def heal(batch: PaddedBatch, generate: Callable[..., Any], tokenizer: Any) -> PaddedBatch:
    """Apply transformers' token healing to each prompt alone. `generate` is the model's."""
    if tokenizer is None or tokenizer.bos_token_id is None or tokenizer.pad_token_id is None:
        raise InputError("token_healing needs a tokenizer that has a bos_token and a pad_token. Pass tokenizer=.")
    model: Any = SimpleNamespace(
        generate=partial(generate, token_healing=False, num_return_sequences=1, return_dict_in_generate=False)
    )
    prompts: list[Any] = [torch.tensor([prompt], device="cpu") for prompt in batch.prompts()]
    healed = [transformers.GenerationMixin.heal_tokens(model, prompt, tokenizer)[0].tolist() for prompt in prompts]
    return PaddedBatch.left_padded(healed, tokenizer.pad_token_id, batch.ids.shape[1], batch.device)


def negative_prompts(batch: PaddedBatch, options: GenerationOptions, ids: Any, attention_mask: Any) -> list[list[int]]:
    """One for each sequence that is generated, or none without guidance. The default is the prompt's last token."""
    if options.guidance_scale == 1:
        return []
    if ids is None:
        prompts = [prompt[-1:] for prompt in batch.prompts()]
    else:
        try:
            prompts = PaddedBatch.read(ids, attention_mask).prompts()
        except InputError as cause:
            raise InputError(f"negative_prompt_ids can't be read as input_ids are: {cause}") from cause
    sequences = len(batch.ids) * options.num_return_sequences
    if len(prompts) not in (1, len(batch.ids), sequences):
        raise InputError(
            f"negative_prompt_ids has {len(prompts)} rows, but input_ids has {len(batch.ids)}. Give one, or one each."
        )
    return [prompt for prompt in prompts for _ in range(sequences // len(prompts))]
