"""From sequences on the host to the `Batch` of one step, whose indices travel as one array."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.layers import Batch, Cache
from nybble.layers.batch import PAGE_TOKENS


class Segment(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]  # enough for them all
    state_slot: int

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Drawn(NamedTuple):
    """Tokens that are on the device already, for some rows of a decode step."""

    row: int  # of the first
    tokens: Array


class BatchShape(NamedTuple):
    """All that a captured graph fixes."""

    tokens: int  # with the padding
    sequences: int  # likewise
    table_width: int
    all_logits: bool  # or only those of each sequence's last token

    @property
    def sizes(self) -> list[int]:
        """Of the index arrays, in the order of the fields of `Batch`."""
        tokens, count = self.tokens, self.sequences
        return [
            tokens,
            tokens,
            tokens,
            tokens if self.all_logits else count,
            count + 1,
            count,
            count,
            count * self.table_width,
        ]

    def pack(self, segments: Sequence[Segment]) -> NDArray[np.int32]:
        """The indices of a step. They end with the last page that is in use, since a page table can be long."""
        used = [segment.pages[: -(-segment.end // PAGE_TOKENS)] for segment in segments]
        count, width = len(segments), self.table_width
        indices = np.full(sum(self.sizes[:-1]) + (count - 1) * width + len(used[-1]), -1, np.int32)
        tokens, positions, cache_slots, outputs, offsets, lengths, state_slots, table = self._split(indices)

        ids, pages = array("i"), array("i")
        for segment, own in zip(segments, used, strict=True):
            ids.extend(segment.tokens)
            pages.extend(own)
        columns = [(len(s.tokens), s.start, s.state_slot) for s in segments]
        counts, starts, state_slots[:count] = np.array(columns).T
        offsets[0], offsets[1 : count + 1], offsets[count + 1 :] = 0, counts.cumsum(), len(ids)
        lengths[:count], lengths[count:] = starts + counts, 0

        rows, page_counts = np.arange(count) * width, np.array([len(own) for own in used])
        table[_runs(rows, page_counts)] = pages
        tokens[: len(ids)], positions[: len(ids)] = ids, _runs(starts, counts)
        page, row = np.divmod(positions[: len(ids)], PAGE_TOKENS)
        cache_slots[: len(ids)] = table[rows.repeat(counts) + page] * PAGE_TOKENS + row
        if self.all_logits:
            outputs[:] = np.arange(self.tokens)
        else:
            outputs[:count] = offsets[1 : count + 1] - 1
        return indices

    def batch(self, indices: Array, caches: Mapping[Cache, Array], dtype: str, wide_dtype: str) -> Batch:
        """Views of `indices`, which has room for all that `pack` could give."""
        tokens, positions, cache_slots, outputs, offsets, lengths, state_slots, table = self._split(indices)
        table = table.reshape(self.sequences, self.table_width)
        return Batch(
            tokens, positions, cache_slots, outputs, offsets, lengths, state_slots, table, caches, dtype, wide_dtype
        )

    def _split(self, indices: Array) -> list[Array]:
        return [indices[start:end] for start, end in pairwise(accumulate(self.sizes, initial=0))]


def _runs(starts: NDArray[np.intp], counts: NDArray[np.intp]) -> NDArray[np.intp]:
    """The ranges from each start, end to end."""
    ends = counts.cumsum()
    runs: NDArray[np.intp] = np.arange(ends[-1]) + (starts - ends + counts).repeat(counts)
    return runs
