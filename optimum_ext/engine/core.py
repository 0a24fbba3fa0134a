"""The engine's thread-safe core, on token ids. `generate`, `forward` and the public Engine all run on it."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import InputError
from .adapters import LoadedAdapter, digest_of
from .admission import TOO_LONG, check_first_token_only, check_params, check_prompt, check_tokens, image_fields
from .executor import Executor, Limits, Timeline, Want
from .pages import extend_keys
from .request import DraftHead, Request
from .sampling_params import SamplingParams
from .stepper import Stepper


def closed() -> Exception:
    """The error for any use of a model after `close`."""
    return InputError("This model is closed. Load it again.")


@dataclass(frozen=True)
class Stats:
    free_pages: int
    """Pages that no request or pin holds, cached ones included, in the page group that has the fewest."""
    total_pages: int
    pinned_pages: int
    preemptions: int
    evictions: int
    """Cached pages that were given to other tokens."""
    draft_tokens: int
    accepted_tokens: int
    expert_assignments: int
    """Assignments of prompt tokens to experts, in all layers. They are counted only under a capacity factor."""
    dropped_assignments: int

    @property
    def dropped_share(self) -> float:
        return self.dropped_assignments / max(self.expert_assignments, 1)


class EngineCore:
    """Admits requests and steps them. Several threads may have requests here at once, and a step advances them all."""

    def __init__(self, executor: Executor, limits: Limits, timeline: Timeline | None = None) -> None:
        self.limits, self.timeline = limits, timeline or Timeline()
        self.lock = threading.RLock()
        self._stepper = Stepper(executor, limits, self.timeline)
        self._allocator, self._scheduler = self._stepper.allocator, self._stepper.scheduler
        self._ids = itertools.count()

    @property
    def executor(self) -> Executor:
        """The model. Asking for it raises once the core is closed."""
        return self._stepper.executor

    @property
    def stats(self) -> Stats:
        stepper, allocator = self._stepper, self._allocator
        with self.lock:
            self._recover()
            evictions = sum(pool.evictions for pool in allocator.pools)
            pages = allocator.free, self.limits.pages, len(allocator.pinned), self._scheduler.preemptions, evictions
            return Stats(*pages, stepper.draft_tokens, stepper.accepted_tokens, stepper.assignments, stepper.dropped)

    @property
    def admitted(self) -> list[Request]:
        """The requests that are no longer queued."""
        with self.lock:
            return self._scheduler.admitted

    def add_draft_head(self, head: DraftHead) -> None:
        self._stepper.draft_head = head

    def create(self, prompt: Sequence[int], params: SamplingParams, **fields: Any) -> Request:
        """Make a checked Request with these other `fields`, for `add`. With ALL_LOGITS it generates nothing."""
        limits, generates = self.limits, self.limits.generates and fields.get("want") is not Want.ALL_LOGITS
        check_prompt(prompt, generates, limits, params.max_tokens)
        fields |= image_fields(fields.get("images", ()), len(prompt), limits)
        if limits.prefill_only:
            params = check_first_token_only(params)
        max_length = min(limits.sequence_length, len(prompt) + (params.max_tokens or limits.sequence_length))
        return Request(-1, list(prompt), check_params(params, limits), max_length, **fields)

    def add(self, requests: Sequence[Request]) -> None:
        """Queue all the requests, or none if the pool could never hold one of them."""
        with self.lock:
            self.fit(requests)
            for request in requests:
                request.id = next(self._ids)
                self._scheduler.add(request)

    def fit(self, requests: Sequence[Request]) -> None:
        """Refuse a request that the pool could never hold, or shorten it to fit if it has no max_tokens."""
        with self.lock:
            _ = self.executor  # raises if closed
            for request in requests:
                shares, keeps_all = request.want is not Want.ALL_LOGITS, request.keeps_all_pages
                others = request.least_total, keeps_all, digest_of(request.adapter)
                limit = self._allocator.max_kv_length(request.tokens, shares, *others)
                if request.params.max_tokens is None and request.max_length < math.inf:
                    request.max_length = min(request.max_length, limit + 1)
                self._check_room(_final_length(request), limit, keeps_all)

    def longest(self, prompt: Sequence[int]) -> int:
        """The length that a sequence with this prompt is sure to have room for."""
        with self.lock:
            return min(self.limits.sequence_length, self._allocator.max_kv_length(prompt))

    def step(self) -> None:
        with self.timeline.span("step"):
            self._mutate(self._stepper.step)

    def run(self, requests: Iterable[Request], length: float = math.inf, raises: bool = True) -> None:
        """Step until each request has ended, has paused or has `length` new tokens."""
        for request in requests:
            while not self._has_stopped(request, length):
                self.step()
            if request.error and raises:
                raise request.error

    def append(self, request: Request, token: int) -> None:
        """Give a paused request the token that its caller has chosen."""
        self._mutate(lambda: self._stepper.append(request, token))

    def fail(self, request: Request, error: Exception) -> None:
        self._mutate(lambda: self._stepper.fail(request, error))

    def resume(self, request: Request, position: int, tokens: Sequence[int], count: int) -> None:
        """Replace a paused request's tokens from `position` on, and have it pause again after `count` more."""

        def change() -> None:
            request.tokens[position:] = tokens
            self._allocator.rewind(request, min(position, len(request.tokens) - 1))
            request.logits, request.pause_at = None, len(request.tokens) + count
            # The next call may take those back and a page more, and a rewind goes to the start of a cached page.
            request.rewind_margin = count + 2 * self.limits.page_size
            request.rewindable = count - 1

        with self.lock:
            self._mutate(self._stepper.drain)
            self.check_resumable([*request.tokens[:position], *tokens], len(tokens), count)
            self._mutate(change)

    def check_resumable(self, tokens: Sequence[int], new: int, count: int) -> None:
        """Raise unless a sequence, whose last `new` tokens are yet to be checked, can run on for `count` more."""
        check_tokens(tokens[len(tokens) - new :], "The input", self.limits)
        if (held := len(tokens) + count - 1) > self.limits.sequence_length:
            raise InputError(
                f"The sequence has {held} tokens, but sequence_length={self.limits.sequence_length}. "
                f"Load the model with a sequence_length of {held} or more."
            )
        self._check_room(held, self._allocator.max_kv_length(tokens))

    def remove(self, request: Request) -> None:
        self._mutate(lambda: self._stepper.remove(request))

    @contextmanager
    def owning(self, requests: Sequence[Request]) -> Iterator[None]:
        """Add the requests for the length of a `with` block, and remove them however it ends."""
        try:
            self.add(requests)
            yield
        finally:
            for request in requests:
                self.remove(request)

    def compute_kv(self, tokens: Sequence[int], adapter: LoadedAdapter | None = None) -> dict[bool, Any]:
        """Compute a prefix's KV, keyed by `Request.is_long`: under LongRoPE there is one for each side."""
        threshold, kv = self.limits.reencode_beyond, {}
        for total in {len(tokens), max(len(tokens), 0 if threshold is None else threshold + 1)}:
            request = self.create(tokens, SamplingParams(), pause_at=len(tokens) + 1, least_total=total)
            request.max_length, request.keeps_all_pages, request.adapter = math.inf, True, adapter
            with self.lock, self.owning([request]):
                self.run([request])
                kv[request.is_long] = self.read_kv(request)
        return kv

    def read_kv(self, request: Request) -> Any:
        """A copy of the prompt's KV, from a request that `keeps_all_pages` and has computed its prompt."""
        with self.lock:
            state = request.states[request.prompt_length] if self.limits.states else 0
            kv, head = self.executor.read_kv(request.pages, request.prompt_length, state), self._stepper.draft_head
            return {**kv, **head.read_kv(request)} if head else kv

    def pinnable(self, length: int) -> int:
        """How much of a prefix can be pinned: its full pages, as far as a prompt could share them."""
        return min(length, self.limits.max_context_length - 1) // self.limits.page_size * self.limits.page_size

    def pin(self, tokens: Sequence[int], kv: Mapping[bool, Any], adapter: bytes = b"") -> int:
        """Hold a prefix's `pinnable` tokens for good, and return their number. A state in `kv` is at their end."""
        limits, pinned, threshold = self.limits, self._allocator.pinned, self.limits.reencode_beyond
        count, states = self.pinnable(len(tokens)) // limits.page_size, self._allocator.states
        variants = [is_long for is_long in kv if not is_long or limits.sequence_length > (threshold or 0)]
        pages = [
            (key, kv[is_long], index)
            for is_long in variants
            for index, key in enumerate(extend_keys([], tokens, count, limits.page_size, is_long, adapter=adapter))
        ]

        def change() -> None:
            for key, source, index in pages:
                if key not in pinned:
                    self._allocator.pin(key, partial(self._stepper.write_kv, source, index))
                if states and index == count - 1 and key not in states.pinned:
                    self._allocator.pin_state(key, partial(executor.write_state, source))

        with self.lock:
            executor = self.executor
            self._recover()
            self._check_room_to_pin(sum(key not in pinned for key, _, _ in pages))
            if states:
                self._check_room_for_snapshots(
                    sum(at == count - 1 and key not in states.pinned for key, _, at in pages)
                )
            self._mutate(change)
        return count * limits.page_size if variants else 0

    def close(self, why: Callable[[], Exception] = closed) -> None:
        """Drop the executor. Any further use raises the error that `why` makes."""
        with self.lock:
            self._stepper.close(why)

    def _check_room(self, length: int, limit: int, keeps_all_pages: bool = False) -> None:
        if length > limit:
            total, pinned = self.limits.pages, len(self._allocator.pinned)
            beside = f" beside the {pinned} pages that are pinned" if pinned else ""
            peak = self._allocator.peak(length, keeps_all_pages)
            enough = min(total + self.limits.pages_for(length - limit), pinned + peak)
            raise InputError(
                f"{TOO_LONG}: with its answer it needs KV for {length} tokens, but pa_num_blocks={total} holds "
                f"{limit}{beside}. Ask for fewer, or use pa_num_blocks={enough}."
            )

    def _check_room_to_pin(self, count: int) -> None:
        allocator, total = self._allocator, self.limits.pages
        unpinned = total - len(allocator.pinned)
        if count >= unpinned:
            raise InputError(
                f"The prefix needs {count} pages, and a request one more, but pa_num_blocks={total} has "
                f"{unpinned} that aren't pinned. Use pa_num_blocks={total - unpinned + count + 1} or more."
            )
        peaks = [allocator.peak(_final_length(each), each.keeps_all_pages) for each in self._scheduler.requests]
        if count and count > min(allocator.free, unpinned - max(peaks, default=0)):
            raise InputError(
                f"The prefix needs {count} pages, which requests that haven't ended need too. "
                f"Load it before adding them, or use a pa_num_blocks above {total}."
            )

    def _check_room_for_snapshots(self, count: int) -> None:
        """A request needs two slots, for the state that a step reads and the one that it writes."""
        states = self._allocator.states
        assert states is not None
        if count and count > min(states.pool.free, self.limits.states - len(states.pinned) - 2):
            raise InputError(
                f"The prefix needs a slot for its recurrent state, but other prefixes and requests need all "
                f"{self.limits.states}. Load it before adding requests, or use a larger max_batch_size."
            )

    def _mutate(self, change: Callable[[], None]) -> None:
        """Change the scheduler's or the pools' state. If Ctrl-C cuts that short, the next caller recovers first."""
        with self.lock:
            self._recover()
            self._stepper.dirty = True
            change()
            self._stepper.dirty = False

    def _recover(self) -> None:
        if self._stepper.dirty:
            self._stepper.recover()
            self._stepper.dirty = False

    def _has_stopped(self, request: Request, length: float) -> bool:
        with self.lock:  # another thread's step may be halfway through it
            self._recover()
            is_long_enough = len(request.tokens) - request.prompt_length >= length
            return request not in self._scheduler or request.is_paused or is_long_enough


def _final_length(request: Request) -> int:
    """The tokens that a request will have run when it ends or, if it has no end, when it next pauses."""
    end = request.pause_at if request.max_length == math.inf else request.max_length
    # The last token that it generates is never run.
    return len(request.tokens) if request.want is Want.ALL_LOGITS else max(request.prompt_length, int(end) - 1)
