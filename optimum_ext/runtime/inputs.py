"""From a padded batch, as transformers' calls take it, to each row's own tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError


@dataclass(frozen=True)
class PaddedBatch:
    ids: Tensor  # [batch, length], int64, on the host
    mask: Tensor  # [batch, length], bool
    device: torch.device  # where the caller's tensors were, and results go

    @classmethod
    def read(cls, input_ids: Any, attention_mask: Any, padding: int | None = None) -> "PaddedBatch":
        """Without a mask, every token counts except `padding`."""
        if input_ids is None:
            raise InputError("There is no prompt: give input_ids, as in `model.generate(**tokenizer(text, ...))`.")
        ids = _matrix(input_ids, "input_ids")
        if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
            raise InputError(f"input_ids must hold whole numbers, not {ids.dtype}.")
        if not len(ids):
            raise InputError("input_ids has no rows.")
        if attention_mask is None:
            mask = torch.ones_like(ids) if padding is None else ids != padding
        else:
            mask = _matrix(attention_mask, "attention_mask")
            if mask.shape != ids.shape:
                raise InputError(f"attention_mask has the shape {list(mask.shape)}, but input_ids {list(ids.shape)}.")
            if ((mask != 0) & (mask != 1)).any():
                raise InputError("attention_mask must hold only 0 and 1.")
        return cls(ids.cpu().long(), mask.cpu().bool(), ids.device)

    def prompts(self) -> list[list[int]]:
        return [ids[mask].tolist() for ids, mask in zip(self.ids, self.mask, strict=True)]

    def check_positions(self, position_ids: Any) -> None:
        given = _matrix(position_ids, "position_ids").cpu()
        fits = given.shape[1] == self.ids.shape[1] and len(given) in (1, len(self.ids))
        if not fits or (given != self.mask.cumsum(1) - 1)[self.mask].any():
            raise InputError("position_ids must count each row's own tokens from 0. Leave them out.")

    def repeated(self, times: int) -> "PaddedBatch":
        return PaddedBatch(self.ids.repeat_interleave(times, 0), self.mask.repeat_interleave(times, 0), self.device)


def _matrix(value: Any, name: str) -> Tensor:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise InputError(
            f"{name} must be a tensor, or rows of one length, of shape [batch, length]: {cause}."
        ) from cause
    if tensor.dim() != 2:
        raise InputError(f"{name} must have the shape [batch, length], not {list(tensor.shape)}.")
    return tensor
