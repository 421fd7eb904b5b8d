"""Who gets the pools' memory when it is short."""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from nybble.engine.memory import size_text
from nybble.engine.pools import Pool, Window
from nybble.engine.prefixes import PrefixCache
from nybble.frameworks import Array
from nybble.layers.batch import PAGE_TOKENS, Cache

_STATES_BEFORE_DRAFTS = 8


class DraftCache:
    """The pages of an MTP head. No reply depends on them, so the thread that uses them takes them back when short."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.pages, self.length = pool, list[int](), 0

    def clear(self) -> None:
        self.pool.give_back(self.pages)
        self.pages, self.length = [], 0


class Allocator:
    """Keeps the pools within one budget, at the cost of the prefix cache. Its callers hold the backend's lock.

    The budget is the user's `limit`. Without one it is a `share` of the device's memory, which leaves room for
    everything else, and which only a sequence that could not run otherwise may exceed.
    """

    def __init__(
        self, pools: Sequence[Pool], window: Window | None, limit: int | None, share: Callable[[int], float]
    ) -> None:
        """`pools` are those of `caches_by_pool`. `share` is told how many bytes they have already."""
        self.pools, self.window, self.limit, self._share = list(pools), window, limit, share
        self.pages, self.window_pages, self.states = pools
        self.prefixes = PrefixCache(self.pages, self.window_pages, self.states, window)
        self._budget: float = limit or math.inf
        self._is_exceeded = False
        self._drafts: DraftCache | None = None
        self._drafting_thread = 0

    def of_one_among(self, ranks: int, pools: Sequence[Pool]) -> "Allocator":
        """One like this for other pools, beside which the device has those of further ranks."""
        share = self._share
        return Allocator(pools, self.window, self.limit, lambda held: share(ranks * held) / ranks)

    def add_draft_cache(self, pool: Pool) -> DraftCache:
        self.pools.append(pool)
        self._drafts = DraftCache(pool)
        return self._drafts

    @property
    def arrays(self) -> dict[Cache, Array]:
        return self.pages.arrays | self.window_pages.arrays | self.states.arrays

    @property
    def usage(self) -> float:
        """The share of the memory for requests that running requests and contexts hold."""
        used = sum(pool.used * pool.entry_bytes for pool in self.pools)
        return min(max(used - self.prefixes.evictable_bytes, 0) / max(self._budget, 1), 1.0)

    @property
    def most_tokens(self) -> int:
        """Of a sequence that has the pools to itself."""
        fits_window = not self.window or self.window.most_pages <= self.window_pages.limit
        pages = min(self.pages.limit, self.pages.limit if fits_window else self.window_pages.limit)
        lengths = range(PAGE_TOKENS, (pages + 1) * PAGE_TOKENS, PAGE_TOKENS)
        return (bisect_right(lengths, self.limit, key=self.bytes_for) if self.limit else pages) * PAGE_TOKENS

    def bytes_for(self, tokens: int) -> int:
        pages = -(-tokens // PAGE_TOKENS)
        sliding = min(pages, self.window.most_pages) if self.window else 0
        return pages * self.pages.entry_bytes + sliding * self.window_pages.entry_bytes + self.states.entry_bytes

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """While requests come and go, the pools keep what they have. This needs no lock."""
        self._budget = self.limit or self._share(self.nbytes)
        with ExitStack() as stack:
            for pool in self.pools:
                stack.enter_context(pool.keeping(grows_ahead=not self.limit))
            yield

    def take(self, pool: Pool, count: int, purpose: str, *, may_exceed: bool = True) -> list[int]:
        """Raises `MemoryError`."""
        try:
            return self._take(pool, count, purpose, self._budget)
        except MemoryError:
            if self._drafts and self._drafts.pages and self._drafting_thread == threading.get_ident():
                self._drafts.clear()
                return self.take(pool, count, purpose, may_exceed=may_exceed)
            if self.limit and self.nbytes - pool.nbytes + pool.nbytes_after(count) > self.limit:
                raise MemoryError(f"cache_memory is {size_text(self.limit)}, and has no room for {purpose}") from None
            if self.limit or not may_exceed:
                raise
        self._is_exceeded = True
        return pool.take(count, purpose)

    def take_for_drafts(self, pool: Pool, count: int) -> list[int]:
        """Raises `MemoryError`. A hit in the prefix cache is worth more, so it loses only the oldest of many states.

        Without a `limit`, the MTP head's few pages do not count.
        """
        self._drafting_thread = threading.get_ident()
        while self.nbytes - pool.nbytes + pool.nbytes_after(count) > max(self._budget, self.nbytes):
            if pool is not self.states and not self.limit:
                break
            if any(other.trim() for other in self.pools if other is not pool):
                continue
            if not (pool is self.states and self.prefixes.evict_state(keep=_STATES_BEFORE_DRAFTS)):
                raise MemoryError("too little memory for drafts")
        return pool.take(count, "drafts")

    def reclaim(self) -> bool:
        """Give back all that no sequence uses, and say if there was anything."""
        before = self.nbytes
        self.prefixes.clear()
        for pool in self.pools:
            pool.trim()
        return self.nbytes < before

    def return_excess(self) -> None:
        """When a request has ended, since the prefix cache must not keep what was lent beyond the budget."""
        if self._is_exceeded:
            self._is_exceeded = False
            self.reclaim()

    def _take(self, pool: Pool, count: int, purpose: str, budget: float) -> list[int]:
        while True:
            growth = pool.nbytes_after(count) - pool.nbytes
            excess = min(growth, self.nbytes + growth - budget)
            try:
                if excess > 0:
                    raise MemoryError
                return pool.take(count, purpose)
            except MemoryError:  # which may also be the device's
                missing = math.ceil(excess / pool.entry_bytes) if excess > 0 else count
                if not (any(other.trim() for other in self.pools if other is not pool) or self._evict(pool, missing)):
                    raise

    def _evict(self, pool: Pool, count: int) -> bool:
        """From the pool itself if possible, since another one can give back only its end."""
        prefixes = self.prefixes
        if pool is not self.states:
            return prefixes.evict_pages(count) or prefixes.evict_windows(count) or prefixes.evict_state()
        worth = max(-(-self.states.entry_bytes // max(self.pages.entry_bytes, 1)), 1)
        return prefixes.evict_state() or prefixes.evict_pages(worth) or prefixes.evict_windows(worth)
