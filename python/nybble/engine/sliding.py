"""A running request's pages of the pool for sliding windows."""

from nybble.engine.allocator import Allocator
from nybble.engine.pools import Window
from nybble.engine.prefixes import Node
from nybble.layers.batch import PAGE_TOKENS


class SlidingPages:
    """It lets go of each page that the window has passed.

    The prefix cache owns the full ones while they are in use, so other requests can share them. Afterwards it keeps
    only the request's last window, and the windows before the lengths in `resumed_at`.
    """

    def __init__(self, memory: Allocator, window: Window, path: list[Node]) -> None:
        """For a request that resumes after `path`."""
        self._memory, self._window, self._first = memory, window, window.first_page(len(path) * PAGE_TOKENS)
        self.table = [-1] * self._first + [node.window_page for node in path[self._first :]]
        self.resumed_at = list[int]()
        self._owners = {i: path[i] for i in range(self._first, len(path))}
        self._offered = len(path)
        for node in self._owners.values():
            memory.prefixes.acquire_window(node)

    def take(self, length: int, purpose: str, may_exceed: bool) -> None:
        """For so many tokens, as far as one step can reach. Raises `MemoryError`."""
        missing = min(-(-length // PAGE_TOKENS), self._first + self._window.most_pages) - len(self.table)
        if missing > 0:
            self.table += self._memory.take(self._memory.window_pages, missing, purpose, may_exceed=may_exceed)

    def share(self, path: list[Node]) -> None:
        """The nodes that have no window page take over the request's."""
        for i in range(max(self._offered, self._first), len(path)):
            if path[i].window_page < 0:
                path[i].window_page, self._owners[i] = self.table[i], path[i]
                self._memory.prefixes.acquire_window(path[i])
        self._offered = len(path)

    def slide(self, length: int) -> None:
        for i in range(self._first, self._window.first_page(length)):
            self._let_go(i, keep=any(self._window.first_page(at) <= i < at // PAGE_TOKENS for at in self.resumed_at))
            self._first = i + 1

    def release(self) -> None:
        for i in range(self._first, len(self.table)):
            self._let_go(i, keep=True)

    def _let_go(self, index: int, keep: bool) -> None:
        page, self.table[index] = self.table[index], -1
        if owner := self._owners.pop(index, None):
            self._memory.prefixes.release_window(owner, keep)
        else:
            self._memory.window_pages.give_back([page])
