"""Who gets the pools' memory when it is short."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from nybble.engine.memory import size_text
from nybble.engine.pools import Pool
from nybble.engine.prefixes import PrefixCache
from nybble.layers.batch import PAGE_TOKENS

_AHEAD_BYTES = 32 << 20  # since mapping memory for each page would hold up the steps


class Allocator:
    """Keeps both pools within one limit, at the cost of the prefix cache. Its callers hold the backend's lock."""

    def __init__(self, pages: Pool, states: Pool, limit: int | None) -> None:
        self.pages, self.states, self.limit = pages, states, limit
        self.prefixes = PrefixCache(pages, states)
        self._budget: float = limit or math.inf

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

    @contextmanager
    def busy(self, spare: float) -> Iterator[None]:
        """While requests come and go, the pools keep what they have. Without a limit they may grow by `spare` bytes."""
        self._budget = self.limit or self.pages.nbytes + self.states.nbytes + spare
        ahead = 0 if self.limit else _AHEAD_BYTES
        with self.pages.keeping(ahead), self.states.keeping(ahead):
            yield

    def take(self, pool: Pool, count: int, purpose: str, *, can_wait: bool = False) -> list[int]:
        """Raises `MemoryError`. A caller that cannot wait for others to end is bound only by the limit."""
        try:
            return self._take(pool, count, purpose, self._budget if can_wait else self.limit or math.inf)
        except MemoryError:
            if not can_wait and self.limit and pool.nbytes_after(count) + self._other(pool).nbytes > self.limit:
                raise MemoryError(f"cache_memory is {size_text(self.limit)}, and has no room for {purpose}") from None
            raise

    def _take(self, pool: Pool, count: int, purpose: str, budget: float) -> list[int]:
        other = self._other(pool)
        while True:
            try:
                if (needed := pool.nbytes_after(count)) > pool.nbytes and needed + other.nbytes > budget:
                    raise MemoryError
                return pool.take(count, purpose)
            except MemoryError:
                if not (other.trim() or self._evict(pool, count)):
                    raise

    def _evict(self, pool: Pool, count: int) -> bool:
        """From the pool itself if possible, since the other one can give back only its end."""
        if pool is self.pages:
            return self.prefixes.evict_pages(count) or self.prefixes.evict_state()
        worth = -(-self.states.entry_bytes // max(self.pages.entry_bytes, 1))
        return self.prefixes.evict_state() or self.prefixes.evict_pages(max(worth, 1))

    def _other(self, pool: Pool) -> Pool:
        return self.states if pool is self.pages else self.pages
