"""A group of layers' KV pages: the pool with its prefix cache, and which of its pages a request needs."""

from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from hashlib import blake2b
from itertools import takewhile

from .executor import Limits
from .images import ImageRun, overlapping
from .request import Key, Request


def extend_keys(
    keys: list[Key],
    tokens: Sequence[int],
    count: int,
    page_size: int,
    is_long: bool,
    salt: str | None = None,
    public: Container[Key] = (),
    images: Sequence[ImageRun] = (),
    adapter: bytes = b"",
) -> list[Key]:
    """Add to a sequence's page keys until it has `count`. The hash is cryptographic, so no prompt can collide.

    A salt changes every key but the `public` ones, so that only sequences with that salt find those pages.
    `adapter` is the digest of the sequence's LoRA adapter.
    """
    for index in range(len(keys), count):
        page = array("i", tokens[index * page_size : (index + 1) * page_size]).tobytes()
        if images:
            page += b"".join(each.digest for each in overlapping(images, index * page_size, (index + 1) * page_size))
        key = blake2b((keys[-1] if keys else bytes([is_long]) + adapter) + page, digest_size=20).digest()
        if salt is not None and key not in public:
            key = blake2b(key + salt.encode(errors="surrogatepass"), digest_size=20, person=b"salted").digest()
        keys.append(key)
    return keys


class PagePool:
    """Reference-counted pages. Each is held by requests or a pin, or is idle in the prefix cache, or is blank.

    Blank pages are handed out first, the one freed last first, so that memory which was never needed is never touched.
    After them comes the page that has been idle for longest. A page beyond the `reserved` ones takes more memory, so it
    is handed out only when none is idle.
    """

    def __init__(self, total: int, reserved: int, pinned: set[Key]) -> None:
        self._total, self._reserved, self._pinned = total, reserved, pinned
        self._pages: dict[Key, int] = {}
        self._ever_taken = self.evictions = 0
        self.reset()

    def __contains__(self, key: Key) -> bool:
        return key in self._pages

    def reset(self) -> None:
        """Drop every request's references, even after an interrupted change. Cached pages and pins stay."""
        self._keys = {page: key for key, page in self._pages.items()}
        self._holders = {self._pages[key]: 1 for key in self._pinned}
        self._idle = OrderedDict.fromkeys(page for page in reversed(self._keys) if page not in self._holders)
        self._blank = [page for page in range(self._ever_taken, 0, -1) if page not in self._keys]

    @property
    def free(self) -> int:
        return self._total - len(self._holders)

    def take(self) -> int:
        next_blank = self._blank[-1] if self._blank else self._ever_taken + 1
        if next_blank > self._reserved and self._idle:
            page = self._idle.popitem(last=False)[0]
            del self._pages[self._keys.pop(page)]
            self.evictions += 1
        elif self._blank:
            page = self._blank.pop()
        else:
            page = self._ever_taken = next_blank
        self._holders[page] = 1
        return page

    def share(self, keys: Iterable[Key]) -> list[int]:
        """Take a reference to each key's cached page."""
        pages = [self._pages[key] for key in keys]
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page but 0, last to first, so that a prefix's end is evicted before its start."""
        for page in filter(None, reversed(pages)):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def cache(self, page: int, key: Key) -> None:
        """Put a held page, which is full and is never written again, in the prefix cache, unless its key is there."""
        if page and self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def uncache(self, key: Key) -> None:
        """Take a key out of the prefix cache, unless it is pinned. Requests that hold its page keep it."""
        if key in self._pages and key not in self._pinned:
            del self._keys[page := self._pages.pop(key)]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)


class PageGroup:
    """What a request needs in layers with full attention: a page for every token, taken for the whole prompt at once.

    Another kind of cache overrides these methods. The request's table is `request.pages[index]`.
    """

    def __init__(self, index: int, pool: PagePool, limits: Limits) -> None:
        self.pool, self._index, self._limits = pool, index, limits

    def peak(self, length: int) -> int:
        """The most pages that a sequence needs at once, on its way to this length."""
        return self._limits.pages_for(length)

    def longest_hit(self, keys: Sequence[Key]) -> int:
        """The most leading pages that the prefix cache lets a sequence with these keys skip."""
        return len(list(takewhile(self.pool.__contains__, keys)))

    def new_table(self, hit: Sequence[Key], start: int) -> list[int]:
        """The table of a request that runs from position `start`, with the cached pages that it needs of its hit."""
        return self.pool.share(hit)

    def make_room(self, request: Request, end: int) -> bool:
        """Whether the pool can pay for a step up to position `end`."""
        return self._missing(request, end) <= self.pool.free

    def grow(self, request: Request, end: int) -> None:
        """Take the pages that `make_room` has found."""
        request.pages[self._index] += [self.pool.take() for _ in range(self._missing(request, end))]

    def trim(self, request: Request) -> None:
        """Free what the request no longer needs, now that it has computed more."""

    def can_rewind(self, request: Request, position: int) -> bool:
        """Whether the request still holds what it needs to run again from an earlier position."""
        return True

    def _missing(self, request: Request, end: int) -> int:
        return self._limits.pages_for(max(end, request.length)) - len(request.pages[self._index])


class WindowedGroup(PageGroup):
    """What a request needs in sliding layers: the pages of its window and of the step being run.

    A table begins with a 0 for each page before those. The window is that of `computed`, not of `launched`, since a
    step that fails is run again.
    """

    def __init__(self, index: int, pool: PagePool, limits: Limits, pinned: set[Key]) -> None:
        super().__init__(index, pool, limits)
        self._window, self._pinned = limits.windows[index], pinned
        self._most, self._most_of_all = limits.most_held_in(self._window), limits.most_in(self._window)
        # A chunk and the window before it, when they begin in a page's last slot.
        self._peak = 1 + limits.pages_for(self._window + limits.chunk - 2)

    def peak(self, length: int) -> int:
        return min(super().peak(length), self._peak)

    def longest_hit(self, keys: Sequence[Key]) -> int:
        count = len(keys)
        for index in reversed(range(count)):
            if index < self._first_seen(count * self._limits.page_size):
                break
            if keys[index] not in self.pool:
                count = index
        return count

    def new_table(self, hit: Sequence[Key], start: int) -> list[int]:
        first = self._first_seen(start)
        return [0] * first + self.pool.share(hit[first:])

    def make_room(self, request: Request, end: int) -> bool:
        first, count = self._first_seen(request.computed), self._limits.pages_for(end)
        if count - first > self._most:
            return False
        # Pages that are held only for a rewind give way to those of the step.
        self._free_before(request, min(first, count - min(self._most, self._limits.pages - len(self._pinned))))
        if not request.capacity:  # starting with no room for its later chunks would only get it preempted
            end = min(request.length, (first + self._peak) * self._limits.page_size)
        held = self._limits.pages - self.pool.free - len(self._pinned)
        return self._missing(request, end) <= min(self.pool.free, self._most_of_all - held)

    def trim(self, request: Request) -> None:
        self._free_before(request, self._first_seen(request.computed - request.rewind_margin))

    def can_rewind(self, request: Request, position: int) -> bool:
        first = self._first_seen(position)
        return request.pages[self._index][first : first + 1] != [0]

    def _missing(self, request: Request, end: int) -> int:
        return self._limits.pages_for(end) - len(request.pages[self._index])

    def _first_seen(self, position: int) -> int:
        """The index of the first page that the token at this position attends to."""
        return max(position - self._window + 1, 0) // self._limits.page_size

    def _free_before(self, request: Request, index: int) -> None:
        table, freed = request.pages[self._index], []
        while index > 0 and table[index - 1]:
            index -= 1
            freed.append(table[index])
            table[index] = 0
        self.pool.release(freed)
