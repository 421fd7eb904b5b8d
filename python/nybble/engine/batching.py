"""From sequences on the host to the `Batch` of one step, whose indices travel as one array."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.layers import Batch, Cache
from nybble.layers.batch import PAGE_TOKENS

_ROWS = np.arange(PAGE_TOKENS, dtype=np.int32)


class Segment(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]  # enough for them all
    state_slot: int

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class BatchShape(NamedTuple):
    """All that a captured graph fixes."""

    tokens: int  # with the padding
    sequences: int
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
        indices = np.full(sum(self.sizes) - self.table_width + len(used[-1]), -1, np.int32)
        tokens, positions, cache_slots, outputs, offsets, lengths, state_slots, table = self._split(indices)
        first = offsets[0] = 0
        for i, (segment, pages) in enumerate(zip(segments, used, strict=True)):
            own, (page, row) = slice(first, first + len(segment.tokens)), divmod(segment.start, PAGE_TOKENS)
            slots = np.array(pages[page:], np.int32)[:, None] * PAGE_TOKENS + _ROWS
            tokens[own], positions[own] = segment.tokens, np.arange(segment.start, segment.end, dtype=np.int32)
            cache_slots[own] = slots.ravel()[row : row + len(segment.tokens)]
            table[i * self.table_width : i * self.table_width + len(pages)] = pages
            first = offsets[i + 1] = own.stop
            lengths[i], state_slots[i] = segment.end, segment.state_slot
        outputs[:] = np.arange(self.tokens) if self.all_logits else offsets[1:] - 1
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
