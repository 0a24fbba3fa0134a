"""Gives each request its pages in every group: new ones, and those of a cached prefix."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, takewhile

from .adapters import digest_of
from .executor import Limits, Want
from .pages import PageGroup, PagePool, WindowedGroup, extend_keys
from .request import Key, Request
from .states import StateSlots


class Allocator:
    """The pools of all page groups, as the scheduler sees them: a request's next step can be paid for, or can't.

    Only full pages are shared, and a request's last token is always computed, so no shared page is ever written.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self._size = limits, limits.page_size
        self.pinned: set[Key] = set()  # each has a page in every pool
        self.pools = [PagePool(limits.pages, limits.reserved_in(window), self.pinned) for window in limits.windows]
        self._full_groups = [PageGroup(index, pool, limits) for index, pool in enumerate(self.pools)]
        self._groups = [
            WindowedGroup(index, self.pools[index], limits, self.pinned) if window else self._full_groups[index]
            for index, window in enumerate(limits.windows)
        ]
        self._trims = any(limits.windows)
        self.states = StateSlots(limits, self.pinned) if limits.states else None
        self.all_pools = self.pools + ([self.states.pool] if self.states else [])

    @property
    def free(self) -> int:
        return min(pool.free for pool in self.pools)

    def allocate(self, request: Request) -> bool:
        """Give a request the pages for its next step, or none. One that has no pages yet skips what is cached."""
        if request.length <= request.capacity and not self.states:
            return True
        return self.grow(request, request.step_end(self._limits)) if request.pages else self._start(request)

    def grow(self, request: Request, end: int, drafts: int = 0) -> bool:
        """Give a request that has pages what a step up to position `end` and these drafts needs, or no more pages."""
        groups = self._groups_for(request.keeps_all_pages) if end + drafts > request.capacity else []
        if not all(group.make_room(request, end + drafts) for group in groups):
            return False
        if self.states and not self.states.reserve(request, end, drafts):
            return False
        if groups:
            for group in groups:
                group.grow(request, end + drafts)
            request.capacity = min(map(len, request.pages)) * self._size
        return True

    def advance(self, request: Request) -> None:
        """After `computed` has grown: cache the pages that the request has filled, and free those that it is past."""
        # A rewind into a cached page goes back to its start, for which no state is held.
        settled = request.computed - (request.rewindable if self.states else 0)
        if self._limits.prefix_caching and (full := settled // self._size) > request.published:
            keys = self._keys(request, full)
            for pool, table in zip(self.pools, request.pages, strict=True):
                for index in range(request.published, full):
                    pool.cache(table[index], keys[index])
            request.published = full
        if self._trims and request.pages:
            for group in self._groups_for(request.keeps_all_pages):
                group.trim(request)
        if self.states:
            self.states.settle(request, settled)

    def release(self, request: Request) -> None:
        for pool, table in zip(self.pools, request.pages, strict=False):
            pool.release(table)
        if self.states:
            self.states.release_after(request, 0)
        request.forget_pages()

    def rewind(self, request: Request, position: int) -> None:
        """Have a request run again from this position, or from before it if it no longer holds the KV for that."""
        position = min(position, request.computed)
        index = position // self._size
        del request.keys[index:]
        if index < request.published:  # a page that may be shared can't be written
            for pool, table in zip(self.pools, request.pages, strict=True):
                pool.release(table[index:])
                del table[index:]
            request.published = index
            request.capacity = position = index * self._size
        request.computed = request.launched = position
        groups = self._groups_for(request.keeps_all_pages)
        lacks_state = self.states and position not in request.states
        if lacks_state or not request.capacity or not all(group.can_rewind(request, position) for group in groups):
            self.release(request)
        elif self.states:
            self.states.release_after(request, position)

    def uncache(self, request: Request) -> None:
        """Take a failed request's prefix out of the cache, with the pages that have already left its window."""
        for pool in self.all_pools:
            for key in request.keys[: request.published]:
                pool.uncache(key)

    def pin(self, key: Key, write: Callable[[list[int]], None]) -> None:
        """Hold a page in every group for good. `write` fills them."""
        for pool in self.all_pools:
            pool.uncache(key)  # a request that failed may have spoiled its page
        write(pages := [pool.take() for pool in self.pools])
        for pool, page in zip(self.pools, pages, strict=True):
            pool.cache(page, key)
        self.pinned.add(key)

    def pin_state(self, key: Key, write: Callable[[int], None]) -> None:
        """Hold a snapshot for good, at the end of a pinned page. `write` fills its slot."""
        assert self.states is not None
        write(slot := self.states.pool.take())
        self.states.pool.cache(slot, key)
        self.states.pinned.add(key)

    def first_missing(self, request: Request) -> Key | None:
        """The key of the next page that a request has to compute, if that page could be shared."""
        if not self._limits.prefix_caching or request.want is Want.ALL_LOGITS or request.skip_prefix_cache:
            return None
        index = request.computed // self._size if request.pages else len(self._longest_hit(request))
        return self._keys(request, index + 1)[index] if index < self._shareable(request.tokens) else None

    def peak(self, length: int, keeps_all_pages: bool) -> int:
        """The most pages that a sequence needs at once in any group, on its way to this length."""
        return max(group.peak(length) for group in self._groups_for(keeps_all_pages))

    def max_kv_length(
        self,
        prompt: Sequence[int],
        shares: bool = True,
        least_total: int = 0,
        keeps_all_pages: bool = False,
        adapter: bytes = b"",
    ) -> int:
        """The most tokens that a sequence with this prompt could run, with the pools to itself but for the pins."""
        unpinned, threshold = self._limits.pages - len(self.pinned), self._limits.reencode_beyond
        if self._trims and self.peak(sys.maxsize, keeps_all_pages) <= unpinned:
            return sys.maxsize

        def held(is_long: bool) -> int:
            count = self._shareable(prompt) if self.pinned and shares else 0
            keys = extend_keys([], prompt, count, self._size, is_long, adapter=adapter)
            if self.states:
                del keys[self.states.longest_hit(keys, only_pinned=True) :]
            return (unpinned + len(self.pinned.intersection(keys))) * self._size

        if threshold is not None and max(len(prompt), least_total) > threshold:
            return held(True)
        short = held(False)
        return short if threshold is None or short < threshold else max(held(True), threshold)

    def _groups_for(self, keeps_all_pages: bool) -> list[PageGroup]:
        return self._full_groups if keeps_all_pages else self._groups

    def _start(self, request: Request) -> bool:
        is_received = request.is_long in (request.received or ())  # the stepper writes it before anything reads it
        hit = self._longest_hit(request, with_state=not is_received)
        if self.states and is_received and not self.states.pool.free:
            return False
        start = request.prompt_length if is_received else len(hit) * self._size
        request.pages = [group.new_table(hit, start) for group in self._groups_for(request.keeps_all_pages)]
        request.computed = request.launched = start
        if self.states:
            request.branch = len(self._longest_hit(request, with_state=False)) * self._size
            slots = [self.states.pool.take()] if is_received else self.states.pool.share(hit[-1:])
            request.states = dict(zip([start], slots, strict=False))
        if not self.grow(request, request.step_end(self._limits)):
            self.release(request)
            return False
        request.published = len(hit)
        request.reuses_kv = is_received or not self.pinned.issuperset(hit)
        if request.cached_tokens is None:
            request.cached_tokens = len(hit) * self._size
        return True

    def _longest_hit(self, request: Request, with_state: bool = True) -> list[Key]:
        """The keys of the longest prefix that every group can skip."""
        if request.want is Want.ALL_LOGITS or not (self._limits.prefix_caching or self.pinned):
            return []
        count = self._shareable(request.tokens)
        keys = self._keys(request, count)[:count]
        if request.skip_prefix_cache:
            keys = list(takewhile(self.pinned.__contains__, keys))
        # A windowed group may hit one length and miss a shorter one, so they shorten it in turn until all agree.
        hits: list[Callable[[list[Key]], int]] = [
            each.longest_hit for each in self._groups_for(request.keeps_all_pages)
        ]
        if self.states and with_state:
            hits.append(partial(self.states.longest_hit, only_pinned=request.skip_prefix_cache))
        turns, agreeing = cycle(hits), 0
        while agreeing < len(hits):
            count = next(turns)(keys)
            agreeing = agreeing + 1 if count == len(keys) else 1
            del keys[count:]
        return keys

    def _shareable(self, tokens: Sequence[int]) -> int:
        return (len(tokens) - 1) // self._size

    def _keys(self, request: Request, count: int) -> list[Key]:
        others = request.is_long, request.params.cache_salt, self.pinned, request.images, digest_of(request.adapter)
        return extend_keys(request.keys, request.tokens, count, self._size, *others)
