"""Which pages a request holds: new ones, and those that it shares with others who began alike."""

from collections.abc import Sequence
from itertools import takewhile

from .executor import Limits, Want
from .pages import Key, PagePool, extend_keys
from .request import Request


class Allocator:
    """Only full pages are shared, and a request's last token is always computed, so no shared page is written."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._size = limits, limits.page_size
        self.pool = PagePool(limits.pages, limits.reserved_pages)

    def pages_for(self, length: float) -> int:
        return int(-(-length // self._size))

    def grow(self, request: Request, length: int) -> bool:
        """Give it pages for so many tokens, or none. One that starts afresh skips what is cached."""
        pool = self.pool
        if self.pages_for(length) <= len(request.pages):
            return True
        cached = [] if request.pages else self._cached(request)
        pool.share(cached)
        if (needed := self.pages_for(length) - len(request.pages) - len(cached)) > pool.free:
            pool.give_back(cached)
            return False
        if not request.pages:
            request.offered = len(cached)
            request.has_borrowed = any(key not in pool.pinned for key in request.keys[: len(cached)])
            request.computed = request.launched = len(cached) * self._size
            if request.cached_tokens is None:
                request.cached_tokens = request.computed
            if request.is_long in (request.received or ()):  # the stepper writes it before anything reads it
                request.computed = request.launched = request.prompt_length
                request.has_borrowed = True
        request.pages += cached + [pool.take() for _ in range(needed)]
        return True

    def release(self, request: Request) -> None:
        self.pool.give_back(request.pages)
        self.disown(request)

    def disown(self, request: Request) -> None:
        """Leave it with no pages, without telling the pool."""
        request.pages, request.drafts = [], []
        request.computed = request.launched = request.offered = 0

    def rewind(self, request: Request, length: int) -> None:
        """Its tokens from this position on have changed, or must run again."""
        length = min(length, request.computed)
        if (whole := length // self._size) < request.offered:
            self.pool.give_back(request.pages[whole:])
            request.pages, request.offered, length = request.pages[:whole], whole, whole * self._size
        del request.keys[whole:]
        request.computed = request.launched = length

    def offer(self, request: Request) -> None:
        """Cache the pages that it has filled."""
        if self._limits.prefix_caching and (full := request.computed // self._size) > request.offered:
            keys = self._keys(request, full)
            for index in range(request.offered, full):
                self.pool.cache(request.pages[index], keys[index])
            request.offered = full

    def first_missing(self, request: Request) -> Key | None:
        """The key of the first page that it would have to compute, if that is one that could be shared."""
        if not self._limits.prefix_caching or request.want is Want.ALL_LOGITS or request.skip_prefix_cache:
            return None
        index = request.computed // self._size if request.pages else len(self._cached(request))
        return self._keys(request, index + 1)[index] if index < self._shareable(request.tokens) else None

    def reach(self, prompt: Sequence[int], shares: bool = True, least_total: int = 0) -> int:
        """The most tokens whose KV a sequence that begins so could hold, with the pool to itself but for the pins."""
        pool, threshold = self.pool, self._limits.reencode_beyond

        def held(is_long: bool) -> int:
            count = self._shareable(prompt) if pool.pinned and shares else 0
            keys = extend_keys([], prompt, count, self._size, is_long)
            return (pool.total - len(pool.pinned) + len(pool.pinned.intersection(keys))) * self._size

        if threshold is not None and max(len(prompt), least_total) > threshold:
            return held(True)
        short = held(False)
        return short if threshold is None or short < threshold else max(held(True), threshold)

    def _cached(self, request: Request) -> list[int]:
        if request.want is Want.ALL_LOGITS or not (self._limits.prefix_caching or self.pool.pinned):
            return []
        count = self._shareable(request.tokens)
        keys = self._keys(request, count)[:count]
        return self.pool.find(takewhile(self.pool.pinned.__contains__, keys) if request.skip_prefix_cache else keys)

    def _shareable(self, tokens: Sequence[int]) -> int:
        return (len(tokens) - 1) // self._size

    def _keys(self, request: Request, count: int) -> list[Key]:
        salt, pinned = request.params.cache_salt, self.pool.pinned
        return extend_keys(request.keys, request.tokens, count, self._size, request.is_long, salt, pinned)
