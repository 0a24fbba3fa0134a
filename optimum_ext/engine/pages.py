"""The accounts of the KV pool, and the cache of prefixes that lives in it."""

import sys
from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from hashlib import blake2b

Key = bytes  # of a full page: a digest of its tokens and of all before them


def extend_keys(
    keys: list[Key],
    tokens: Sequence[int],
    count: int,
    page_size: int,
    is_long: bool,
    salt: str | None = None,
    public: Container[Key] = (),
) -> list[Key]:
    """Add to a sequence's keys until it has `count`. The digest is one that no prompt can be made to collide in.

    A salt changes every key but the `public` ones, so that only sequences with that salt find those pages.
    """
    for index in range(len(keys), count):
        page = array("i", tokens[index * page_size : (index + 1) * page_size]).tobytes()
        key = blake2b((keys[-1] if keys else bytes([is_long])) + page, digest_size=20).digest()
        if salt is not None and key not in public:
            key = blake2b(key + salt.encode(errors="surrogatepass"), digest_size=20, person=b"salted").digest()
        keys.append(key)
    return keys


class PagePool:
    """A page is held by some requests or by a pin, or is idle with a key to find it by, or is blank.

    Blank pages are handed out first, the one freed last first, so that memory which was never needed is never touched.
    After them comes the page that has been idle for longest. A page beyond the `reserved` ones takes more memory, so it
    is handed out only when none is idle.
    """

    def __init__(self, total: int, reserved: int = sys.maxsize) -> None:
        self.total, self._reserved = total, min(reserved, total)
        self.evictions = 0
        self.pinned: set[Key] = set()
        self._pages: dict[Key, int] = {}
        self._ever_taken = 0
        self.reset()

    def reset(self) -> None:
        """Forget who holds what, whatever state the accounts are in. Cached pages stay, and so do pins."""
        self._keys = {page: key for key, page in self._pages.items()}
        self._holders = {self._pages[key]: 1 for key in self.pinned}
        self._idle = OrderedDict.fromkeys(page for page in reversed(self._keys) if page not in self._holders)
        self._blank = [page for page in range(self._ever_taken, 0, -1) if page not in self._keys]

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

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

    def find(self, keys: Iterable[Key]) -> list[int]:
        """The cached pages of as many leading keys as have one."""
        found = []
        for key in keys:
            if key not in self._pages:
                break
            found.append(self._pages[key])
        return found

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def give_back(self, pages: Sequence[int]) -> None:
        """Last to first, so that a prefix loses its end before its beginning."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def cache(self, page: int, key: Key) -> None:
        """Offer a held page, which is full and is never written again. An earlier one with its key stays."""
        if self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def uncache(self, pages: Iterable[int]) -> None:
        """Of held pages, so that no one else comes to share them."""
        for page in pages:
            if page in self._keys and self._keys[page] not in self.pinned:
                del self._pages[self._keys.pop(page)]

    def forget(self, key: Key) -> None:
        """Whether its page is held or idle."""
        self.share(pages := self.find([key]))
        self.uncache(pages)
        self.give_back(pages)

    def pin(self, key: Key) -> None:
        if key not in self.pinned:
            self.share([self._pages[key]])
            self.pinned.add(key)
