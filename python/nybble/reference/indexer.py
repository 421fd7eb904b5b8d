"""The indexer of sparse attention, for one request. A key stands for a group of tokens."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.reference.paged import Indices
from nybble.reference.types import Floats


class Request(NamedTuple):
    pages: Indices  # -1 for any that is out of range
    page_size: int
    page_rows: int
    ratio: int

    def token_slots(self, positions: Indices) -> Indices:
        pages = self.pages[positions // self.page_size]
        return np.where(pages < 0, -1, pages * self.page_size + positions % self.page_size)

    def group_slots(self, groups: Indices) -> Indices:
        pages = self.pages[((groups + 1) * self.ratio - 1) // self.page_size]
        return np.where(pages < 0, -1, pages * self.page_rows + groups % self.page_rows)

    def keys(self, cache: NDArray[Any], groups: int) -> tuple[Floats, NDArray[np.bool_]]:
        """Those of the first groups, and whether each exists."""
        slots, keys = self.group_slots(np.arange(groups)), np.zeros((groups, cache.shape[-1]), np.float32)
        keys[slots >= 0] = cache[np.divmod(slots[slots >= 0], self.page_rows)]
        return keys, slots >= 0


def best_groups(q: Floats, weights: Floats, keys: Floats, exists: NDArray[np.bool_], k: int) -> Indices:
    """In ascending order. Ties go to the earlier group, and missing keys come last."""
    scores = (np.fmax(keys @ q.T, 0) * weights).sum(axis=1)
    return np.sort(np.lexsort((-scores, ~exists))[:k])
