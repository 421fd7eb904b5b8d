"""Who gets the pools' memory when it is short."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nybble.engine.memory import size_text
from nybble.engine.pools import Pool
from nybble.engine.prefixes import PrefixCache
from nybble.layers.batch import PAGE_TOKENS


class Allocator:
    """Keeps both pools within one budget, at the cost of the prefix cache. Its callers hold the backend's lock.

    The budget is the user's `limit`. Without one it is a `share` of the device's memory, which leaves room for
    everything else, and which only a sequence that could not run otherwise may exceed.
    """

    def __init__(self, pages: Pool, states: Pool, limit: int | None, share: Callable[[int], float]) -> None:
        """`share` is told how many bytes the pools have already."""
        self.pages, self.states, self.limit, self._share = pages, states, limit, share
        self.prefixes = PrefixCache(pages, states)
        self._budget: float = limit or math.inf
        self._is_exceeded = False

    @property
    def usage(self) -> float:
        """The share of the memory for requests that running requests and contexts hold."""
        used = sum(pool.used * pool.entry_bytes for pool in (self.pages, self.states))
        return min(max(used - self.prefixes.evictable_bytes, 0) / max(self._budget, 1), 1.0)

    @property
    def most_tokens(self) -> int:
        """Of a sequence that has the pools to itself."""
        if not self.pages.entry_bytes:
            return 0 if self.limit and self.limit < self.states.entry_bytes else self.pages.limit * PAGE_TOKENS
        fitting = (self.limit - self.states.entry_bytes) // self.pages.entry_bytes if self.limit else self.pages.limit
        return max(min(fitting, self.pages.limit), 0) * PAGE_TOKENS

    def bytes_for(self, tokens: int) -> int:
        return -(-tokens // PAGE_TOKENS) * self.pages.entry_bytes + self.states.entry_bytes

    @property
    def nbytes(self) -> int:
        return self.pages.nbytes + self.states.nbytes

    @contextmanager
    def busy(self) -> Iterator[None]:
        """While requests come and go, the pools keep what they have. This needs no lock."""
        self._budget = self.limit or self._share(self.nbytes)
        with self.pages.keeping(grows_ahead=not self.limit), self.states.keeping(grows_ahead=not self.limit):
            yield

    def take(self, pool: Pool, count: int, purpose: str, *, may_exceed: bool = True) -> list[int]:
        """Raises `MemoryError`."""
        try:
            return self._take(pool, count, purpose, self._budget)
        except MemoryError:
            if self.limit and pool.nbytes_after(count) + self._other(pool).nbytes > self.limit:
                raise MemoryError(f"cache_memory is {size_text(self.limit)}, and has no room for {purpose}") from None
            if self.limit or not may_exceed:
                raise
        self._is_exceeded = True
        return pool.take(count, purpose)

    def reclaim(self) -> bool:
        """Give back all that no sequence uses, and say if there was anything."""
        before = self.nbytes
        self.prefixes.clear()
        self.pages.trim()
        self.states.trim()
        return self.nbytes < before

    def return_excess(self) -> None:
        """When a request has ended, since the prefix cache must not keep what was lent beyond the budget."""
        if self._is_exceeded:
            self._is_exceeded = False
            self.reclaim()

    def _take(self, pool: Pool, count: int, purpose: str, budget: float) -> list[int]:
        other = self._other(pool)
        while True:
            needed = pool.nbytes_after(count)
            excess = min(needed - pool.nbytes, needed + other.nbytes - budget)
            try:
                if excess > 0:
                    raise MemoryError
                return pool.take(count, purpose)
            except MemoryError:  # which may also be the device's
                missing = math.ceil(excess / pool.entry_bytes) if excess > 0 else count
                if not (other.trim() or self._evict(pool, missing)):
                    raise

    def _evict(self, pool: Pool, count: int) -> bool:
        """From the pool itself if possible, since the other one can give back only its end."""
        if pool is self.pages:
            return self.prefixes.evict_pages(count) or self.prefixes.evict_state()
        worth = -(-self.states.entry_bytes // max(self.pages.entry_bytes, 1))
        return self.prefixes.evict_state() or self.prefixes.evict_pages(max(worth, 1))

    def _other(self, pool: Pool) -> Pool:
        return self.states if pool is self.pages else self.pages
