"""The accounts of the KV pool."""


class PagePool:
    """Hands out the page freed last first, so that memory which was never needed is never touched."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._returned: list[int] = []
        self._ever_taken = 0

    @property
    def free(self) -> int:
        return self.total - self._ever_taken + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        if self._ever_taken == self.total:
            raise IndexError("the pool has no free page")
        self._ever_taken += 1
        return self._ever_taken

    def give_back(self, pages: list[int]) -> None:
        self._returned += reversed(pages)
