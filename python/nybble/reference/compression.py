"""Pooling groups of tokens, in float32.

A running softmax is ``[3, dim]``: for each column the highest score so far, and relative to that the sum of the
weights and the weighted sum of the values.
"""

from dataclasses import dataclass

import numpy as np

from nybble.reference.types import Floats


@dataclass(frozen=True)
class Groups:
    """The new tokens of one sequence. With overlap, the first half of a token's columns counts for the next group."""

    x: Floats  # [tokens, 1 + overlap, dim]
    scores: Floats  # likewise
    start: int  # the position of the first
    ratio: int
    state: Floats  # [1 + overlap, 3, dim]: the running softmax of the group that holds `start`, and of the next

    def row(self, group: int) -> Floats:
        _, total, weighted = self._running(group, (group + 1) * self.ratio)
        y: Floats = weighted / total
        return y

    def state_at(self, end: int) -> Floats:
        """After the tokens before position `end`."""
        return np.stack([self._running(end // self.ratio + ahead, end) for ahead in range(len(self.state))])

    def _running(self, group: int, end: int) -> Floats:
        overlap = len(self.state) - 1
        begin = max(group - overlap, 0) * self.ratio
        empty = np.array([[np.finfo(np.float32).min], [0], [0]], np.float32).repeat(self.x.shape[2], axis=1)
        peak, total, weighted = self.state[group - self.start // self.ratio] if begin < self.start else empty
        positions = np.arange(max(begin, self.start), end)
        own = positions - self.start, positions // self.ratio - group + overlap
        higher = np.vstack([peak, self.scores[own]]).max(axis=0)
        kept, weights = np.exp(peak - higher), np.exp(self.scores[own] - higher)
        return np.stack([higher, total * kept + weights.sum(0), weighted * kept + (weights * self.x[own]).sum(0)])
