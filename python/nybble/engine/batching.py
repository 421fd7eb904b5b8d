"""From sequences on the host to the `Batch` of one step, whose indices travel as one array."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import add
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
    pages: list[int]  # enough for them all
    state_slot: int
    checkpoint: tuple[int, int] | None = None  # one of the tokens, from 0, and a slot that also gets the state after it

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
    has_checkpoints: bool

    @classmethod
    def of(cls, segments: Sequence[Segment], all_logits: bool) -> "BatchShape":
        """Without any padding."""
        tokens, starts, _, _, checkpoints = zip(*segments, strict=True)
        counts = list(map(len, tokens))
        width = -(-max(map(add, starts, counts)) // PAGE_TOKENS)
        return cls(sum(counts), len(segments), width, all_logits, any(checkpoints))

    @property
    def sizes(self) -> list[int]:
        """Of the index arrays, in the order of the fields of `Batch`."""
        tokens, count = self.tokens, self.sequences
        outputs, checkpoints = tokens if self.all_logits else count, 2 * count * self.has_checkpoints
        return [tokens, tokens, tokens, outputs, count + 1, count, count, checkpoints, count * self.table_width]

    def pack(self, segments: Sequence[Segment]) -> NDArray[np.int32]:
        """The indices of a step. They end with the last page that is in use, since a page table can be long."""
        tokens, starts, tables, state_slots, checkpoints = zip(*segments, strict=True)
        counts = list(map(len, tokens))
        offsets, lengths = list(accumulate(counts, initial=0)), list(map(add, starts, counts))
        ids = array("i")
        for own in tokens:
            ids.extend(own)
        columns: list[Sequence[int]] = [
            ids,
            *(_places_of_decode(starts, tables) if max(counts) == 1 else _places(starts, lengths, tables)),
            range(self.tokens) if self.all_logits else [end - 1 for end in offsets[1:]],
            offsets,
            lengths,
            state_slots,
            [i for pair in checkpoints for i in pair or (-1, -1)] if self.has_checkpoints else [],
        ]
        indices, paddings = array("i"), (-1, -1, -1, -1, offsets[-1], 0, -1, -1)
        for column, size, padding in zip(columns, self.sizes, paddings, strict=False):
            indices += array("i", column) + array("i", [padding]) * (size - len(column))
        no_pages = array("i", [-1]) * self.table_width
        for length, pages in zip(lengths, tables, strict=True):
            used = -(-length // PAGE_TOKENS)
            indices.fromlist(pages[:used])
            indices += no_pages[used:]
        return np.frombuffer(indices, np.int32, len(indices) - self.table_width + used)

    def batch(self, indices: Array, caches: Mapping[Cache, Array], dtype: str, wide_dtype: str) -> Batch:
        """Views of `indices`, which has room for all that `pack` could give."""
        views = (indices[start:end] for start, end in pairwise(accumulate(self.sizes, initial=0)))
        tokens, positions, cache_slots, outputs, offsets, lengths, state_slots, checkpoints, table = views
        return Batch(
            *(tokens, positions, cache_slots, outputs, offsets, lengths, state_slots),
            checkpoints.reshape(self.sequences, 2) if self.has_checkpoints else None,
            table.reshape(self.sequences, self.table_width),
            *(caches, dtype, wide_dtype),
        )


def _places(starts: Sequence[int], ends: Sequence[int], tables: Sequence[list[int]]) -> list[Sequence[int]]:
    """The position of each token, and its cache slot."""
    positions, slots = array("i"), array("i")
    for start, end, pages in zip(starts, ends, tables, strict=True):
        positions.frombytes(np.arange(start, end, dtype=np.int32).tobytes())
        for first in range(start - start % PAGE_TOKENS, end, PAGE_TOKENS):
            shift = pages[first // PAGE_TOKENS] * PAGE_TOKENS - first
            run = np.arange(max(first, start) + shift, min(first + PAGE_TOKENS, end) + shift, dtype=np.int32)
            slots.frombytes(run.tobytes())
    return [positions, slots]


def _places_of_decode(starts: Sequence[int], tables: Sequence[list[int]]) -> list[Sequence[int]]:
    """The same for one token of each sequence, in a tenth of the time."""
    pairs = zip(starts, tables, strict=True)
    return [starts, [pages[start // PAGE_TOKENS] * PAGE_TOKENS + start % PAGE_TOKENS for start, pages in pairs]]
