"""What `forward` and `generate` give and take as `past_key_values`."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..errors import InputError, UnsupportedSettingError


@dataclass
class TokenCache:
    """The tokens that a batch has been fed so far. Their KV stays in the engine, which computes it again if need be.

    As with transformers' caches, a call that is given one extends it in place.
    """

    ids: Tensor  # [batch, length], on the host
    mask: Tensor  # [batch, length], False at padding

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.ids.shape[1]

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` tokens. A negative number drops that many from the end."""
        self.ids, self.mask = self.ids[:, :max_length], self.mask[:, :max_length]

    def reset(self) -> None:
        """Forget every token."""
        self.ids = torch.zeros(0, 0, dtype=torch.long, device="cpu")
        self.mask = self.ids.bool()


def extended(cache: Any, ids: Tensor, mask: Tensor) -> TokenCache:
    """A cache of these tokens, which is the given one if that is ours."""
    if not isinstance(cache, TokenCache):
        return TokenCache(ids.clone(), mask.clone())
    cache.ids, cache.mask = ids.clone(), mask.clone()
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
