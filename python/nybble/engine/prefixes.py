"""The prefix cache: full pages of earlier requests, in a tree in which a path spells a prefix.

A recurrent state cannot be rewound, so a model that has one can resume only at a node where a copy of it was saved.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

from nybble.engine.pools import Pool
from nybble.layers.batch import PAGE_TOKENS


@dataclass(eq=False, slots=True)
class Node:
    key: tuple["Node | str", bytes]  # its parent, or at the root the salt; and its own tokens
    page: int
    users: int = 0


class PrefixCache:
    """It owns its nodes' pages and saved states. What no request uses stays until memory is short."""

    def __init__(self, pages: Pool, states: Pool) -> None:
        self._pages, self._states = pages, states
        self._nodes: dict[tuple[Node | str, bytes], Node] = {}
        # Least recently used first. Who uses a node uses its parent, and lets go of that later, so the first is a leaf.
        self._unused = OrderedDict[Node, None]()
        self._saved = OrderedDict[Node, int]()  # the slot of the state after the node's last token

    @property
    def evictable_bytes(self) -> int:
        return len(self._unused) * self._pages.entry_bytes + len(self._saved) * self._states.entry_bytes

    def match(self, salt: str, tokens: "array[int]") -> list[Node]:
        """The longest path that `tokens` begin with. It leaves out the last token, whose logits are needed."""
        path: list[Node] = []
        while (len(path) + 1) * PAGE_TOKENS < len(tokens) and (node := self._nodes.get(_key(salt, tokens, path))):
            path.append(node)
        return path

    def resumable(self, path: list[Node]) -> list[Node]:
        """As much of `path` as a sequence can go on from."""
        if not self._states.entry_bytes:
            return path
        return path[: max((i + 1 for i, node in enumerate(path) if node in self._saved), default=0)]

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

    def save_state(self, node: Node, slot: int) -> None:
        """It takes over the slot."""
        self._saved[node] = slot

    def restore_state(self, node: Node, slot: int) -> None:
        self._states.copy([slot], [self._saved[node]])
        self._saved.move_to_end(node)

    def evict_state(self) -> bool:
        """Whether there was one."""
        if not self._saved:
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
        return bool(nodes)

    def clear(self) -> None:
        """Of all but the pages that requests are using."""
        self.evict_pages(len(self._unused))
        while self.evict_state():
            pass


def _key(salt: str, tokens: "array[int]", path: list[Node]) -> tuple[Node | str, bytes]:
    start = len(path) * PAGE_TOKENS
    return path[-1] if path else salt, tokens[start : start + PAGE_TOKENS].tobytes()
