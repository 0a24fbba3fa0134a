"""Reading the inputs of `generate` and `forward`: padded batches, position ids and `past_key_values`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import Cache

from ..engine.images import ImageRun
from ..errors import InputError, UnsupportedSettingError
from .generation_options import GenerationOptions

Images = Sequence[Sequence[ImageRun]]  # of each of a call's prompts
FindImages = Callable[[Sequence[Sequence[int]]], Images]  # takes those prompts


@dataclass(frozen=True)
class PaddedBatch:
    ids: Tensor  # [batch, length], int64, on the host
    mask: Tensor  # [batch, length], bool
    device: torch.device  # where the caller's tensors were, and results go

    @classmethod
    def read(cls, input_ids: Any, attention_mask: Any, padding: int | None = None) -> "PaddedBatch":
        """Validate a call's tensors. Without a mask, every token counts except `padding`."""
        if input_ids is None:
            raise InputError("There is no prompt: give input_ids, as in `model.generate(**tokenizer(text, ...))`.")
        ids = matrix(input_ids, "input_ids")
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            raise InputError(f"input_ids must hold whole numbers, not {ids.dtype}.")
        if not len(ids):
            raise InputError("input_ids has no rows.")
        if attention_mask is None:
            mask = torch.ones_like(ids) if padding is None else ids != padding
        else:
            mask = matrix(attention_mask, "attention_mask")
            if mask.shape != ids.shape:
                raise InputError(f"attention_mask has the shape {list(mask.shape)}, but input_ids {list(ids.shape)}.")
            if ((mask != 0) & (mask != 1)).any():
                raise InputError("attention_mask must hold only 0 and 1.")
        return cls(ids.cpu().long(), mask.cpu().bool(), ids.device)

    def prompts(self) -> list[list[int]]:
        return [ids[mask].tolist() for ids, mask in zip(self.ids, self.mask, strict=True)]

    def check_positions(self, position_ids: Any, start: int = 0) -> None:
        """Refuse positions other than those that the tokens get anyway. They are for the columns from `start` on."""
        given, mask = matrix(position_ids, "position_ids").cpu(), self.mask[:, start:]
        fits = given.shape[1] == mask.shape[1] and len(given) in (1, len(mask))
        if not fits or (given != self.mask.cumsum(1)[:, start:] - 1)[mask].any():
            raise InputError(
                "position_ids must count each row's tokens from 0, without its padding. Leave them out, and give an "
                "attention_mask by its keyword."
            )

    def sequences(self) -> list[tuple[int, Tensor]]:
        """Each row, with the columns that hold its tokens."""
        return [(row, mask.nonzero()[:, 0]) for row, mask in enumerate(self.mask)]

    def packed_sequences(self, position_ids: Any) -> list[tuple[int, Tensor]]:
        """Each sequence's row and columns, in an unpadded batch where a position of 0 starts another sequence."""
        given = matrix(position_ids, "position_ids").cpu()
        if given.shape[1] != self.ids.shape[1] or len(given) not in (1, len(self.ids)):
            raise InputError(f"position_ids has the shape {list(given.shape)}, but input_ids {list(self.ids.shape)}.")
        sequences, every_column = [], torch.arange(given.shape[1], device="cpu")
        for row, positions in enumerate(given.expand_as(self.ids)):
            starts = [column for column in (positions == 0).nonzero()[:, 0].tolist() if column]
            for columns in every_column.tensor_split(starts):
                if (positions[columns] != every_column[: len(columns)]).any():
                    raise InputError(f"position_ids of row {row} must count each sequence's tokens from 0.")
                sequences.append((row, columns))
        return sequences

    def slot_inputs(self, position_ids: Any) -> list[tuple[int, list[int]]]:
        """Each row's first position and tokens in a stateful step: the positions that count up to its highest."""
        if position_ids is None:
            raise InputError("With seq_ids, forward needs position_ids, which say where in its slot each token goes.")
        given = matrix(position_ids, "position_ids").cpu()
        if given.shape != self.ids.shape or given.is_floating_point():
            raise InputError(
                f"position_ids must be whole numbers in the shape of input_ids, {list(self.ids.shape)}, not "
                f"{given.dtype} in {list(given.shape)}."
            )
        runs = []
        for row, (tokens, row_positions, mask) in enumerate(zip(self.prompts(), given, self.mask, strict=True)):
            positions = row_positions[mask].tolist()
            first = last = positions.index(max(positions)) if positions else 0
            if positions == [1, 0]:
                raise InputError(f"Either of the position_ids [1, 0] of row {row} may be padding. Add attention_mask.")
            if 0 in positions and positions[positions.index(0) :] in ([0], [0, 1]) and max(positions) == 1:
                first = last = len(positions) - 1  # a very short prompt, padded on the left with ones
            while first and positions[first - 1] == positions[first] - 1 >= 0:
                first -= 1
            padding = {*positions[:first], *positions[last + 1 :]}
            if not positions or positions[first] < 0 or padding - {-1, 0, 1, positions[last]}:
                raise InputError(
                    f"position_ids of row {row} must count up by one from 0 or more, with 0, 1 or the last position at "
                    f"padding, not {positions!r:.80}."
                )
            runs.append((positions[first], tokens[first : last + 1]))
        return runs


def matrix(value: Any, name: str) -> Tensor:
    """Read the argument `name` as a tensor of two dimensions."""
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise InputError(
            f"{name} must be a tensor, or rows of one length, of shape [batch, length]: {cause}."
        ) from cause
    if tensor.dim() != 2:
        raise InputError(f"{name} must have the shape [batch, length], not {list(tensor.shape)}.")
    return tensor


def read_prompts(input_ids: Any, attention_mask: Any, options: GenerationOptions, device: torch.device) -> PaddedBatch:
    """Read the prompts of `generate`. With no input, each is the BOS token."""
    if input_ids is None and options.bos_token_id is not None:
        rows = 1 if attention_mask is None else len(matrix(attention_mask, "attention_mask"))
        return PaddedBatch.read(torch.full((rows, 1), options.bos_token_id, device=device), attention_mask)
    padding = None if options.pad_token_id in options.eos_token_id else options.pad_token_id
    return PaddedBatch.read(input_ids, attention_mask, padding)


def check_cache(cache: Any, batch: PaddedBatch) -> None:
    """Refuse a cache that doesn't fit the prompts. `generate` gets whole sequences, so it reads nothing from one."""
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
    width = max(batch.ids.shape[1] if len(healed) > 1 else 0, *map(len, healed))  # so that no row's columns move
    ids = torch.tensor([[tokenizer.pad_token_id] * (width - len(row)) + row for row in healed], device="cpu")
    mask = torch.tensor([[False] * (width - len(row)) + [True] * len(row) for row in healed], device="cpu")
    return PaddedBatch(ids, mask, batch.device)


def negative_prompts(batch: PaddedBatch, options: GenerationOptions, ids: Any, attention_mask: Any) -> list[list[int]]:
    """A negative prompt for each sequence, by default its prompt's last token. There are none without guidance."""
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


@dataclass
class TokenCache:
    """The tokens that a batch has been fed so far. Their KV stays in the engine, which computes it again if need be.

    As with transformers' caches, a call that is given one extends it in place.
    """

    ids: Tensor  # [batch, length], on the host
    mask: Tensor  # [batch, length], False at padding
    images: Images = ()  # of each row

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.ids.shape[1]

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` tokens. A negative number drops that many from the end."""
        self.ids, self.mask = self.ids[:, :max_length], self.mask[:, :max_length]
        rows = list(zip(self.images, self.mask.sum(1).tolist(), strict=False))
        if any(run.start < length < run.end for runs, length in rows for run in runs):
            raise InputError("crop can't cut an image's tokens. Keep all of them, or none.")
        self.images = [[run for run in runs if run.end <= length] or () for runs, length in rows]

    def reset(self) -> None:
        """Forget every token."""
        self.ids = torch.zeros(0, 0, dtype=torch.long, device="cpu")
        self.mask, self.images = self.ids.bool(), ()


def extended(cache: Any, ids: Tensor, mask: Tensor, images: Images) -> TokenCache:
    """A cache of these tokens, which is the given one if that is ours."""
    if not isinstance(cache, TokenCache):
        return TokenCache(ids.clone(), mask.clone(), images)
    cache.ids, cache.mask, cache.images = ids.clone(), mask.clone(), images
    return cache


def pop_cache(keywords: dict[str, Any]) -> Any:
    """Take the cache out of a call's keywords. Later versions of transformers name it `cache`."""
    old, new = keywords.pop("past_key_values", None), keywords.pop("cache", None)
    if old is not None and new is not None:
        raise InputError("The cache is given twice, as past_key_values and as cache. Give it once.")
    cache = new if old is None else old
    if isinstance(cache, Cache) and not cache.get_seq_length():
        _take_over(cache)
    return cache


def _take_over(cache: Any) -> None:
    """Turn an empty cache of transformers' into ours, in place.

    A caller may keep passing the object that it made, and never look at the one that is returned. If that object
    stayed empty, each step would lose the tokens before it.
    """
    vars(cache).clear()
    cache.__class__ = TokenCache
    cache.reset()


def as_output_field(output_class: Any, cache: TokenCache | None) -> dict[str, Any]:
    """The keyword that puts a cache into one of transformers' output classes, in the installed version."""
    return {field.name: cache for field in fields(output_class) if field.name in ("past_key_values", "cache")}


def foreign_cache(cache: Any, advice: str) -> UnsupportedSettingError:
    return UnsupportedSettingError(
        f"past_key_values is a {type(cache).__name__}, but the compiled graphs neither read nor fill transformers' "
        f"caches. {advice}"
    )
