"""What the lazy mappings of tensors have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Tensors(Mapping[str, _Value]):
    """A mapping that answers questions about names without touching a tensor."""

    _entries: dict[str, Any]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def length(self, name: str) -> int | None:
        """Of a tensor's first axis, if `piece` can read a run of that without the rest."""
        return None

    def piece(self, name: str, rows: slice) -> _Value:
        raise NotImplementedError


@contextmanager
def naming(tensor: str) -> Iterator[None]:
    """An importer's errors name its arguments. From a file, a wrong dtype is a wrong value like any other."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"tensor {tensor}: {error}") from None
