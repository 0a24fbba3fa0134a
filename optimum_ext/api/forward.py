"""transformers' `forward`: logits for a batch's tokens, with a loss and a cache to continue from."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..engine.admission import check_params, check_prompt
from ..engine.core import EngineCore
from ..engine.executor import Want
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from ..runner.assets import plain
from .inputs import PaddedBatch, matrix
from .token_cache import TokenCache, as_output_field, extended, foreign_cache

_IGNORED_LABEL = -100


class Forward:
    """Runs `forward` calls. The rows of the latest one that continued a cache stay in the engine as paused requests,
    so that a loop which feeds one token at a time computes each token once. Their pages are lent while they wait.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._paused: list[Request] = []

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any,
        position_ids: Any,
        cache: Any,
        *,
        labels: Any = None,
        use_cache: bool | None = None,
        cache_position: Any = None,
        logits_to_keep: Any = None,
        return_dict: bool | None = None,
        num_items_in_batch: Any = None,
    ) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast  # late, as generating doesn't need it

        batch, start = _with_past(input_ids, attention_mask, cache)
        new_columns = list(range(start, batch.ids.shape[1]))
        if cache_position is not None and plain(cache_position) != new_columns:
            raise InputError(f"cache_position must count the new tokens from {start}. Leave it out.")
        # Only under these conditions does transformers read positions that start again as packed sequences.
        if position_ids is not None and attention_mask is None and cache is None and use_cache is False:
            sequences = batch.packed_sequences(position_ids)
        else:
            sequences = batch.sequences()
            if position_ids is not None:
                batch.check_positions(position_ids, start)
        kept = _kept_columns(logits_to_keep, len(new_columns))
        targets = None if labels is None else _targets(labels, batch.mask[:, start:], self._core.limits.vocabulary)

        is_step = cache is not None or logits_to_keep is not None
        wants_last_only = targets is None and kept.tolist() == [len(new_columns) - 1]
        if is_step and wants_last_only and len(sequences) == len(batch.ids) and batch.mask[:, -1].all():
            loss, logits = None, self._last_logits(batch.prompts(), continues=cache is not None)
        else:
            logits = _all_logits(self._core, batch, sequences)[:, start:]
            loss = None if targets is None else _loss(logits, targets, num_items_in_batch)
            logits = (
                logits if len(kept) == len(new_columns) and not torch.is_tensor(logits_to_keep) else logits[:, kept]
            )

        cache = None if use_cache is False and cache is None else extended(cache, batch.ids, batch.mask)
        tensors: dict[str, Any] = {"loss": None if loss is None else loss.to(batch.device)}
        tensors["logits"] = logits.contiguous().to(batch.device)
        output = CausalLMOutputWithPast(**tensors, **as_output_field(CausalLMOutputWithPast, cache))
        return output.to_tuple() if return_dict is False else output

    def reset(self) -> None:
        with self._core.lock:
            while self._paused:
                self._core.remove(self._paused.pop())

    def _last_logits(self, rows: list[list[int]], continues: bool) -> Tensor:
        """-> [batch, 1, vocabulary]"""
        core = self._core
        if not continues:
            requests = [self._new_request(tokens) for tokens in rows]
            with core.owning(requests):
                core.run(requests)
                return torch.stack([request.logits for request in requests])
        with core.lock:
            try:
                if [request.tokens for request in self._paused] == [tokens[:-1] for tokens in rows]:
                    for request, tokens in zip(self._paused, rows, strict=True):
                        core.resume(request, len(tokens) - 1, tokens[-1:], 1)
                else:
                    self.reset()
                    self._paused = [self._new_request(tokens) for tokens in rows]
                    core.add(self._paused)
                core.run(self._paused)
            except BaseException:
                self.reset()
                raise
            return torch.stack([request.logits for request in self._paused])

    def _new_request(self, tokens: list[int]) -> Request:
        check_prompt(tokens, False, self._core.limits)
        params = check_params(SamplingParams(temperature=0), self._core.limits)
        return Request(-1, tokens, params, math.inf, want=Want.LAST_LOGITS, pause_at=len(tokens) + 1)


def _with_past(input_ids: Any, attention_mask: Any, cache: Any) -> tuple[PaddedBatch, int]:
    """The cache's tokens followed by the new ones, and the column at which the new ones start."""
    if not isinstance(cache, TokenCache | None):
        raise foreign_cache(cache, "Pass None or an empty cache at first, and then what forward returned.")
    if cache is None or not cache.get_seq_length():
        return PaddedBatch.read(input_ids, attention_mask), 0
    new = PaddedBatch.read(input_ids, None)
    if len(new.ids) != len(cache.ids):
        raise InputError(f"input_ids has {len(new.ids)} rows, but past_key_values has {len(cache.ids)}.")
    mask = torch.cat((cache.mask, new.mask), dim=1) if attention_mask is None else attention_mask
    return PaddedBatch.read(torch.cat((cache.ids, new.ids), dim=1).to(new.device), mask), cache.get_seq_length()


def _kept_columns(logits_to_keep: Any, length: int) -> Tensor:
    """`logits_to_keep` is how many of the last columns, with 0 for all, or else the columns themselves."""
    columns, wanted = torch.arange(length, device="cpu"), plain(logits_to_keep)
    if wanted is None or (isinstance(wanted, int) and wanted >= 0):
        return columns[-(wanted or 0) :]
    if isinstance(wanted, list) and all(type(column) is int and -length <= column < length for column in wanted):
        return columns[wanted]
    raise InputError(f"logits_to_keep must be a count, or indices below {length}, not {wanted!r:.80}.")


def _targets(labels: Any, mask: Tensor, vocabulary: int) -> Tensor:
    """The label that each column's logits predict. Padding neither predicts nor is predicted."""
    labels = matrix(labels, "labels").cpu()
    if labels.shape != mask.shape or labels.is_floating_point():
        raise InputError(
            f"labels must be whole numbers in the shape of input_ids, {list(mask.shape)}, not {labels.dtype} in "
            f"{list(labels.shape)}."
        )
    targets = labels[:, 1:].long().masked_fill(~(mask[:, :-1] & mask[:, 1:]), _IGNORED_LABEL)
    if len(invalid := targets[(targets != _IGNORED_LABEL) & ((targets < 0) | (targets >= vocabulary))]):
        raise InputError(
            f"labels has {int(invalid[0])}, but a label is a token id from 0 to {vocabulary - 1}, or {_IGNORED_LABEL}."
        )
    return functional.pad(targets, (0, 1), value=_IGNORED_LABEL)


def _loss(logits: Tensor, targets: Tensor, num_items_in_batch: Any) -> Tensor:
    """The mean over the labels, or their sum divided by `num_items_in_batch` if that is given."""
    if num_items_in_batch is None:
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    if not isinstance(count := plain(num_items_in_batch), int | float) or not count > 0:
        raise InputError(f"num_items_in_batch must be a positive number, not {count!r:.80}.")
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / count


def _all_logits(core: EngineCore, batch: PaddedBatch, sequences: Sequence[tuple[int, Tensor]]) -> Tensor:
    """-> [batch, length, vocabulary], with zeros at padding. Each sequence is a row and some of its columns."""
    prompts = [batch.ids[row, columns].tolist() for row, columns in sequences]
    requests = [core.create(prompt, SamplingParams(), want=Want.ALL_LOGITS) for prompt in prompts]
    logits = torch.zeros(*batch.ids.shape, core.limits.vocabulary, dtype=torch.float32, device="cpu")
    with core.owning(requests):
        for (row, columns), request in zip(sequences, requests, strict=True):
            core.run([request])
            logits[row, columns] = torch.cat(request.logits) if len(request.logits) > 1 else request.logits[0]
            core.remove(request)
            request.logits, request.chunk_logits = None, {}
    return logits
