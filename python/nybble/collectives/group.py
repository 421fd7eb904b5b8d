"""The ranks, as far as the host can reach them."""

import secrets
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from nybble._checks import show

T = TypeVar("T")


class Group(Protocol):
    rank: int
    size: int
    process_group: Any  # of torch.distributed, or None

    def gather(self, item: T, timeout: float | None = None) -> list[T]:
        """Every rank's item, in the order of the ranks. Without a timeout in seconds, the group's own applies."""


def group_from(group: object, gpu: int | None) -> Group:
    distributed: Any = sys.modules.get("torch.distributed")
    if isinstance(group, getattr(distributed, "ProcessGroup", ())):
        from nybble.collectives.process_group import TorchGroup

        return TorchGroup(group, gpu)
    if not callable(group):
        raise TypeError(
            f"Communicator: group is {show(group)}, but must be a process group that this rank is in, such as "
            "torch.distributed.group.WORLD after init_process_group, or a function that gathers every rank's object"
        )
    return CallableGroup(group)


class CallableGroup:
    """A rank learns its number from the place at which its own token comes back."""

    process_group = None

    def __init__(self, all_gather: Callable[[Any], Any]) -> None:
        self._all_gather = all_gather
        tokens = all_gather(token := secrets.token_hex(16))
        if not isinstance(tokens, (list, tuple)) or tokens.count(token) != 1:
            raise ValueError(
                f"Communicator: group returned {show(tokens)}, but must return a list with each rank's object once"
            )
        self.rank, self.size = tokens.index(token), len(tokens)

    def gather(self, item: T, timeout: float | None = None) -> list[T]:
        """It waits for as long as the function does."""
        items = list(self._all_gather(item))
        if len(items) != self.size:
            raise RuntimeError(f"the group returned {len(items)} objects, but it has {self.size} ranks")
        return items
