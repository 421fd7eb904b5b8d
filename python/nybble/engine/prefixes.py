"""The prefix cache: full pages of earlier requests, in a tree in which a path spells a prefix.

A recurrent state cannot be rewound, so a model that has one can resume only at a node where a copy of it was saved.
Likewise a model with sliding windows can resume only after a run of nodes that still have their window pages.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from nybble.engine.pools import Pool, Window
from nybble.layers.batch import PAGE_TOKENS


@dataclass(eq=False, slots=True)
class Node:
    key: tuple["Node | str", bytes]  # its parent, or at the root the salt; and its own tokens
    page: int
    users: int = 0
    window_page: int = -1
    window_users: int = 0
    keeps_window: bool = False  # also once nobody uses it, since a later request is likely to resume near here


class PrefixCache:
    """It owns its nodes' pages and saved states. What no request uses stays until memory is short."""

    def __init__(self, pages: Pool, window_pages: Pool, states: Pool, window: Window | None) -> None:
        self._pages, self._window_pages, self._states, self._window = pages, window_pages, states, window
        self._nodes: dict[tuple[Node | str, bytes], Node] = {}
        # Least recently used first. Who uses a node uses its parent, and lets go of that later, so the first is a leaf.
        self._unused = OrderedDict[Node, None]()
        self._saved = OrderedDict[Node, int]()  # the slot of the state after the node's last token
        self._unused_windows = OrderedDict[Node, None]()

    @property
    def evictable_bytes(self) -> int:
        kept = (self._unused, self._pages), (self._unused_windows, self._window_pages), (self._saved, self._states)
        return sum(len(nodes) * pool.entry_bytes for nodes, pool in kept)

    def match(self, salt: str, tokens: "array[int]") -> list[Node]:
        """The longest path that `tokens` begin with. It leaves out the last token, whose logits are needed."""
        path: list[Node] = []
        while (len(path) + 1) * PAGE_TOKENS < len(tokens) and (node := self._nodes.get(_key(salt, tokens, path))):
            path.append(node)
        return path

    def resumable(self, path: list[Node]) -> list[Node]:
        """As much of `path` as a sequence can go on from."""
        if not (self._states.entry_bytes or self._window):
            return path
        longest = whole_from = 0
        for count, node in enumerate(path, 1):
            whole_from = count if node.window_page < 0 else whole_from
            has_window = not self._window or whole_from <= self._window.first_page(count * PAGE_TOKENS)
            if has_window and (node in self._saved or not self._states.entry_bytes):
                longest = count
        return path[:longest]

    def acquire(self, path: list[Node]) -> None:
        for node in path:
            node.users += 1
            self._unused.pop(node, None)

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if not node.users:
                self._unused[node] = None

    def extend(self, salt: str, tokens: "array[int]", path: list[Node], pages: list[int], length: int) -> None:
        """Lengthen an acquired `path` to the full pages of ``tokens[:length]``. A new node takes over its page."""
        while (len(path) + 1) * PAGE_TOKENS <= length:
            key = _key(salt, tokens, path)
            path.append(self._nodes.setdefault(key, Node(key, pages[len(path)])))
            self.acquire(path[-1:])

    def acquire_window(self, node: Node) -> None:
        node.window_users += 1
        self._unused_windows.pop(node, None)

    def release_window(self, node: Node, keep: bool) -> None:
        node.window_users -= 1
        node.keeps_window |= keep
        if not node.window_users:
            self._unused_windows[node] = None
            if not node.keeps_window:
                self._drop_windows([node])

    def save_state(self, node: Node, slot: int) -> None:
        """It takes over the slot."""
        self._saved[node] = slot

    def restore_state(self, node: Node, slot: int) -> None:
        self._states.copy([slot], [self._saved[node]])
        self._saved.move_to_end(node)

    def evict_state(self, keep: int = 0) -> bool:
        """Whether there was one, besides the latest `keep`."""
        if len(self._saved) <= keep:
            return False
        self._states.give_back([self._saved.popitem(last=False)[1]])
        return True

    def evict_pages(self, count: int) -> bool:
        """Whether there were any."""
        nodes = [self._unused.popitem(last=False)[0] for _ in range(min(count, len(self._unused)))]
        for node in nodes:
            del self._nodes[node.key]
        self._states.give_back([self._saved.pop(node) for node in nodes if node in self._saved])
        self._pages.give_back([node.page for node in nodes])
        self._drop_windows([node for node in nodes if node.window_page >= 0])
        return bool(nodes)

    def evict_windows(self, count: int) -> bool:
        """Only the window pages of so many nodes, which requests may be using. Whether there were any."""
        self._drop_windows(nodes := list(islice(self._unused_windows, count)))
        return bool(nodes)

    def clear(self) -> None:
        """Of all but the pages that requests are using."""
        self.evict_pages(len(self._unused))
        self.evict_windows(len(self._unused_windows))
        while self.evict_state():
            pass

    def _drop_windows(self, nodes: list[Node]) -> None:
        self._window_pages.give_back([node.window_page for node in nodes])
        for node in nodes:
            del self._unused_windows[node]
            node.window_page, node.keeps_window = -1, False


def _key(salt: str, tokens: "array[int]", path: list[Node]) -> tuple[Node | str, bytes]:
    start = len(path) * PAGE_TOKENS
    return path[-1] if path else salt, tokens[start : start + PAGE_TOKENS].tobytes()
