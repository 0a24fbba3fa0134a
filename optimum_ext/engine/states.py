"""The slots of recurrent layers' states, and the snapshots of them that the prefix cache keeps."""

from collections.abc import Container, Sequence

from .executor import MOST_SAVES, Limits
from .pages import PagePool
from .request import Key, Request

_SNAPSHOT_INTERVAL = 1024  # tokens, within a prompt
# A chat's next turn may differ from this prompt in so many of its last tokens, as when a template opens the reasoning.
_UNSETTLED_TOKENS = 8


class StateSlots:
    """Gives each request slots for its states: the one at `computed`, and one for each position that a step saves.

    A state can't be cut back, so a step reads one slot and writes others. A failed step or a rejected draft token then
    leaves the older state whole. A snapshot is a state at the end of a full page, cached under that page's key.
    """

    def __init__(self, limits: Limits, pinned_pages: Container[Key]) -> None:
        self._limits, self._size, self._pinned_pages = limits, limits.page_size, pinned_pages
        self.pinned: set[Key] = set()
        self.pool = PagePool(limits.states, limits.reserved_states, self.pinned)

    def longest_hit(self, keys: Sequence[Key], only_pinned: bool) -> int:
        """The most leading pages that a snapshot lets a sequence with these keys skip."""
        held = self.pinned if only_pinned else self.pool
        return next((count for count in range(len(keys), 0, -1) if keys[count - 1] in held), 0)

    def reserve(self, request: Request, end: int, drafts: int = 0) -> bool:
        """Take the slots for a step up to `end` and for the drafts after it, and for snapshots if some are to spare."""
        self.release_after(request, request.launched)
        needed = range(end, end + drafts + 1)
        if self.pool.free < len(needed):  # states that are held only for a rewind give way
            self._release(request, [position for position in request.states if position < request.computed])
        if self.pool.free < len(needed):
            return False
        request.states |= {position: self.pool.take() for position in needed}
        if self._limits.prefix_caching and request.launched < request.prompt_length:
            held = self._limits.states - self.pool.free
            spare = min(MOST_SAVES - 1, self._limits.reserved_states - self._limits.max_batch_size - held)
            wanted = [position for position in self._snapshots(request) if request.launched < position < end]
            request.states |= {position: self.pool.take() for position in wanted[: max(spare, 0)]}
        return True

    def settle(self, request: Request, position: int) -> None:
        """Cache a request's snapshots up to `position`, which it will never go back past, and free older states."""
        for at in sorted(request.states) if self._limits.prefix_caching else ():
            if at <= position and at % self._size == 0 and at // self._size <= request.published:
                self._cache(request, at)
        last = max((at for at in request.states if at <= position), default=0)
        self._release(request, [at for at in request.states if at < last])

    def release_after(self, request: Request, position: int) -> None:
        self._release(request, [at for at in request.states if at > position])

    def _snapshots(self, request: Request) -> list[int]:
        """The positions in a prompt that are worth a snapshot, the most useful first."""
        last, interval = request.prompt_length - 1, max(_SNAPSHOT_INTERVAL // self._size, 1) * self._size
        ends = [length - length % self._size for length in (last - _UNSETTLED_TOKENS, last)]
        return list(dict.fromkeys((*ends, request.branch, *range(last - last % interval, 0, -interval))))

    def _cache(self, request: Request, position: int) -> None:
        # A pinned page's key has no salt, so a snapshot under it would show other clients where a prompt branched.
        if (key := request.keys[position // self._size - 1]) in self.pool or key in self._pinned_pages:
            return
        if position > request.prompt_length:  # one for every page would push all others out
            if request.snapshot:
                self.pool.uncache(request.snapshot)
            request.snapshot = key
        elif position not in self._snapshots(request):
            return
        self.pool.cache(request.states[position], key)

    def _release(self, request: Request, positions: list[int]) -> None:
        self.pool.release([request.states.pop(position) for position in sorted(positions, reverse=True)])
