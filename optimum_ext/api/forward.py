"""`forward`: transformers' form, with logits, a loss and a cache, and optimum-neuron's stateful step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..engine.adapters import LoadedAdapter
from ..engine.admission import check_params, check_prompt, image_fields
from ..engine.core import EngineCore
from ..engine.executor import Want
from ..engine.images import ImageRun
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError, UnsupportedSettingError
from ..runner.assets import plain
from .generation import new_seed
from .inputs import (
    FindImages,
    Images,
    PaddedBatch,
    TokenCache,
    as_output_field,
    extended,
    foreign_cache,
    matrix,
    pop_cache,
)

Adapters = list[LoadedAdapter | None]  # one for each row

_IGNORED_LABEL = -100
_OPTIONS = (
    "labels",
    "use_cache",
    "cache_position",
    "logits_to_keep",
    "return_dict",
    "num_items_in_batch",
    "adapter_names",
)


class Forward:
    """Runs `forward` calls. The rows of the latest one that continued a cache stay in the engine as paused requests,
    so that a loop which feeds one token at a time computes each token once. Other requests may take their pages.
    """

    def __init__(
        self, core: EngineCore, output_logits: bool, find_adapters: Callable[[Any, int, str], Adapters]
    ) -> None:
        self._core, self._slots, self._find_adapters = core, _Slots(core, output_logits), find_adapters
        self._paused: list[Request] = []

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any,
        position_ids: Any,
        seq_ids: Any,
        sampling_params: Any,
        find_images: FindImages | None,
        others: Any,
    ) -> Any:
        others.pop("token_type_ids", None)  # some tokenizers add them, and no architecture here reads them
        cache, options = pop_cache(others), {name: others.pop(name, None) for name in _OPTIONS}
        for name, value in others.items():
            if value is not None and value is not False:
                raise UnsupportedSettingError(
                    f"forward doesn't support {name}. The compiled graphs take only token ids and give only logits."
                )
        if seq_ids is None:
            if sampling_params is not None:
                raise InputError("sampling_params are for a stateful step, which needs seq_ids and position_ids too.")
            return self._as_transformers(input_ids, attention_mask, position_ids, cache, find_images, **options)
        refused = cache, find_images, options["labels"], options["logits_to_keep"], options["adapter_names"]
        if any(each is not None for each in refused):
            raise InputError(
                "With seq_ids, forward takes no images, labels, logits_to_keep, past_key_values or adapter_names."
            )
        return self._slots.step(PaddedBatch.read(input_ids, attention_mask), position_ids, seq_ids, sampling_params)

    def reset(self) -> None:
        """Give back the pages of every slot and every paused request."""
        self._slots.reset()
        self._remove_paused()

    def _as_transformers(
        self,
        input_ids: Any,
        attention_mask: Any,
        position_ids: Any,
        cache: Any,
        find_images: FindImages | None,
        *,
        labels: Any,
        use_cache: bool | None,
        cache_position: Any,
        logits_to_keep: Any,
        return_dict: bool | None,
        num_items_in_batch: Any,
        adapter_names: Any,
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
        wanted = _wanted_columns(logits_to_keep, len(new_columns))
        targets = None if labels is None else _targets(labels, batch.mask[:, start:], self._core.limits.vocabulary)

        images: Images = cache.images if start else ()  # which the cache's tokens came with
        if find_images and start:
            raise InputError("forward takes images only in its first call. Give the whole sequence, with no cache.")
        if find_images:
            images = find_images([batch.ids[row, columns].tolist() for row, columns in sequences])
        images = [runs or () for runs in images] if any(images) else [()] * len(sequences)

        adapters = self._find_adapters(adapter_names, len(batch.ids), "adapter_names")

        is_step = cache is not None or logits_to_keep is not None
        wants_last_only = targets is None and wanted.tolist() == [len(new_columns) - 1]
        if is_step and wants_last_only and len(sequences) == len(batch.ids) and batch.mask[:, -1].all():
            loss, logits = None, self._last_logits(batch.prompts(), images, adapters, continues=cache is not None)
        else:
            logits = _all_logits(self._core, batch, sequences, images, adapters)[:, start:]
            loss = None if targets is None else _loss(logits, targets, num_items_in_batch)
            if len(wanted) != len(new_columns) or torch.is_tensor(logits_to_keep):
                logits = logits[:, wanted]

        cache = None if use_cache is False and cache is None else extended(cache, batch.ids, batch.mask, images)
        tensors: dict[str, Any] = {"loss": None if loss is None else loss.to(batch.device)}
        tensors["logits"] = logits.contiguous().to(batch.device)
        output = CausalLMOutputWithPast(**tensors, **as_output_field(CausalLMOutputWithPast, cache))
        return output.to_tuple() if return_dict is False else output

    def _remove_paused(self) -> None:
        with self._core.lock:
            while self._paused:
                self._core.remove(self._paused.pop())

    def _last_logits(self, rows: list[list[int]], images: Images, adapters: Adapters, continues: bool) -> Tensor:
        """Each row's last logits, [batch, 1, vocabulary]. With `continues` its request is paused for the next call."""
        core = self._core
        if not continues:
            requests = list(map(self._new_request, rows, images, adapters))
            with core.owning(requests):
                core.run(requests)
                return torch.stack([request.logits for request in requests])
        with core.lock:
            try:
                held = [(request.tokens, request.images, request.adapter) for request in self._paused]
                if held == [(tokens[:-1], *others) for tokens, *others in zip(rows, images, adapters, strict=True)]:
                    for request, tokens in zip(self._paused, rows, strict=True):
                        core.resume(request, len(tokens) - 1, tokens[-1:], 1)
                else:
                    self._remove_paused()
                    self._paused = list(map(self._new_request, rows, images, adapters))
                    core.add(self._paused)
                core.run(self._paused)
            except BaseException:
                self._remove_paused()
                raise
            return torch.stack([request.logits for request in self._paused])

    def _new_request(self, tokens: list[int], images: Sequence[ImageRun], adapter: LoadedAdapter | None) -> Request:
        check_prompt(tokens, False, self._core.limits)
        params = check_params(SamplingParams(temperature=0), self._core.limits)
        return Request(
            -1,
            tokens,
            params,
            math.inf,
            want=Want.LAST_LOGITS,
            pause_at=len(tokens) + 1,
            adapter=adapter,
            **image_fields(images, len(tokens), self._core.limits),
        )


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


def _wanted_columns(logits_to_keep: Any, length: int) -> Tensor:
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
    """The mean loss over the labels, or their sum divided by `num_items_in_batch` if that is given."""
    if num_items_in_batch is None:
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    if not isinstance(count := plain(num_items_in_batch), int | float) or not count > 0:
        raise InputError(f"num_items_in_batch must be a positive number, not {count!r:.80}.")
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / count


def _all_logits(
    core: EngineCore, batch: PaddedBatch, sequences: Sequence[tuple[int, Tensor]], images: Images, adapters: Adapters
) -> Tensor:
    """The logits, [batch, length, vocabulary], with zeros at padding. A sequence is a row and some of its columns."""
    prompts = [batch.ids[row, columns].tolist() for row, columns in sequences]
    requests = [
        core.create(prompt, SamplingParams(), want=Want.ALL_LOGITS, images=runs, adapter=adapters[row])
        for prompt, runs, (row, _) in zip(prompts, images, sequences, strict=True)
    ]
    logits = torch.zeros(*batch.ids.shape, core.limits.vocabulary, dtype=torch.float32, device="cpu")
    with core.owning(requests):
        for (row, columns), request in zip(sequences, requests, strict=True):
            core.run([request])
            logits[row, columns] = torch.cat(request.logits) if len(request.logits) > 1 else request.logits[0]
            core.remove(request)
            request.logits, request.chunk_logits = None, {}
    return logits


class _Slots:
    """optimum-neuron's stateful step, on sequences that the caller numbers and feeds. Each is a paused request."""

    def __init__(self, core: EngineCore, output_logits: bool) -> None:
        self._core = core
        on_device = Want.TOKEN_AND_LOGITS if output_logits else Want.TOKEN
        self._want = Want.LAST_LOGITS if core.limits.max_topk is None else on_device
        self._slots: dict[int, tuple[Request, int]] = {}  # with how many tokens it has been fed

    def step(self, batch: PaddedBatch, position_ids: Any, seq_ids: Any, sampling_params: Any) -> Any:
        core, rows = self._core, len(batch.ids)
        slots, feeds = self._read_slots(seq_ids, rows), batch.slot_inputs(position_ids)
        with core.lock:
            arguments = zip(slots, feeds, self._read_params(sampling_params, rows), strict=True)
            prepared = [self._prepare(slot, *feed, params) for slot, feed, params in arguments]
            for slot, (start, tokens), fresh in zip(slots, feeds, prepared, strict=True):
                if start == 0:
                    self._free(slot)
                request = self._slots.get(slot, (fresh,))[0]
                self._slots[slot] = request, start + len(tokens)
                request.params, request.seed = fresh.params, fresh.seed
                core.resume(request, start, tokens, 1)
                if request is fresh:
                    core.add([request])
            requests = [self._slots[slot][0] for slot in slots]
            core.run(requests, raises=False)
            for slot in [slot for slot, (request, _) in self._slots.items() if request.error]:
                self._free(slot)
            core.run(requests)
            sampled = torch.tensor([request.tokens[-1] for request in requests], device="cpu").to(batch.device)
            if self._want is Want.TOKEN:
                return sampled
            logits = torch.stack([request.logits for request in requests]).to(batch.device)
        return logits if self._want is Want.LAST_LOGITS else (sampled, logits)

    def reset(self) -> None:
        with self._core.lock:
            for slot in list(self._slots):
                self._free(slot)

    def _free(self, slot: int) -> None:
        if slot in self._slots:
            self._core.remove(self._slots[slot][0])
            del self._slots[slot]

    def _prepare(self, slot: int, start: int, tokens: list[int], params: SamplingParams) -> Request:
        """Check a row and make a request for it, changing nothing. A slot in use takes only its parameters and seed."""
        known, fed = (self._slots[slot][0].tokens, self._slots[slot][1]) if slot in self._slots else ([], 0)
        if start > fed:
            raise InputError(
                f"Slot {slot} holds {fed} tokens, so position {start} doesn't follow them. Encode its context first, "
                "with positions from 0."
            )
        if start == 0:
            check_prompt(tokens, False, self._core.limits)
        self._core.check_resumable(known[:start] + tokens, len(tokens), 1)
        seed = new_seed() if params.temperature else 0
        return Request(-1, list(tokens), check_params(params, self._core.limits), math.inf, seed=seed, want=self._want)

    def _read_slots(self, seq_ids: Any, rows: int) -> list[int]:
        slots, count = plain(seq_ids), self._core.limits.max_batch_size
        fits = isinstance(slots, list) and all(type(slot) is int and 0 <= slot < count for slot in slots)
        if not fits or not len(set(slots)) == len(slots) == rows:
            raise InputError(
                f"seq_ids must give each of the {rows} rows a different slot, from 0 to {count - 1} as "
                f"max_batch_size={count}, not {slots!r:.80}."
            )
        return slots

    def _read_params(self, sampling_params: Any, rows: int) -> list[SamplingParams]:
        if sampling_params is None:
            return [SamplingParams(temperature=0)] * rows
        table = matrix(sampling_params, "sampling_params")
        if table.shape != (rows, 3):
            raise InputError(
                f"sampling_params must hold top_k, top_p and temperature for each row, in the shape [{rows}, 3], "
                f"not {list(table.shape)}."
            )
        return [SamplingParams(top_k=k, top_p=p, temperature=t) for k, p, t in table.tolist()]
