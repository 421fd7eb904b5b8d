"""From sequences on the host to the `Batch` of one step, whose indices travel as one array."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice, pairwise
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks import Array
from nybble.layers import Batch, Cache
from nybble.layers.batch import MOST_HISTORY, PAGE_TOKENS, Pages


class Segment(NamedTuple):
    """One sequence's part of a step."""

    tokens: Sequence[int]
    start: int  # the position of the first
    pages: list[int]  # enough for them all
    state_slot: int
    checkpoint: tuple[int, int] | None = None  # one of the tokens, from 0, and a slot that also gets the state after it
    window_pages: list[int] | None = None  # like `pages`, in the pool of sliding windows; -1 for those left behind
    rotary_offset: int = 0  # added to the positions of a sequence that has outgrown LongRoPE's short length
    snapshots: Sequence[int] = ()  # of a lone segment with drafts: `Batch.snapshots`
    history: Sequence[int] = ()  # up to MOST_HISTORY tokens before `start`

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def history_of(tokens: Sequence[int], start: int) -> Sequence[int]:
    return tokens[start - MOST_HISTORY if start > MOST_HISTORY else 0 : start]


def rotary_offset(length: int, short_length: int) -> int:
    """Of a sequence of this length. LongRoPE's table has the rows for long sequences after those for short ones."""
    return short_length if length > short_length else 0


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
    has_window_pages: bool = False  # without those, all layers use the one page table
    has_snapshots: bool = False
    has_token_lengths: bool = False
    history: tuple[int, ...] = ()  # the architecture's

    @classmethod
    def of(cls, segments: Sequence[Segment], all_logits: bool) -> "BatchShape":
        """Without any padding."""
        tokens, starts, _, _, checkpoints, windows, _, snapshots, _ = zip(*segments, strict=True)
        counts = list(map(len, tokens))
        width = -(-max(map(add, starts, counts)) // PAGE_TOKENS)
        return cls(sum(counts), len(segments), width, all_logits, any(checkpoints), any(windows), any(snapshots))

    @property
    def sizes(self) -> list[int]:
        """Of the index arrays, in the order in which `batch` reads them."""
        tokens, count = self.tokens, self.sequences
        outputs, checkpoints = tokens if self.all_logits else count, 2 * count * self.has_checkpoints
        pages = [tokens, count * self.table_width] * (1 + self.has_window_pages)
        drafts = tokens * self.has_snapshots, tokens * self.has_token_lengths
        return [
            tokens,
            tokens,
            outputs,
            count + 1,
            count,
            count,
            checkpoints,
            *drafts,
            count * len(self.history),
            *pages,
        ]

    def pack(self, segments: Sequence[Segment]) -> NDArray[np.int32]:
        """The indices of a step. They end with the last page that is in use, since a page table can be long."""
        tokens, starts, tables, state_slots, checkpoints, windows, rotary_offsets, snapshots, histories = zip(
            *segments, strict=True
        )
        counts = list(map(len, tokens))
        offsets, lengths = list(accumulate(counts, initial=0)), list(map(add, starts, counts))
        ids, is_decode = array("i"), max(counts) == 1
        for own in tokens:
            ids += array("i", own)
        firsts = list(map(add, starts, rotary_offsets))
        columns: list[Sequence[int]] = [
            ids,
            firsts if is_decode else _runs(zip(firsts, counts, strict=True)),
            range(self.tokens) if self.all_logits else [end - 1 for end in offsets[1:]],
            offsets,
            lengths,
            state_slots,
            [i for pair in checkpoints for i in pair or (-1, -1)] if self.has_checkpoints else [],
            snapshots[0],
            range(starts[0] + 1, lengths[0] + 1) if self.has_token_lengths else [],
            [i for own in histories for i in (*self.history, *own)[len(own) :]] if self.history else [],
        ]
        indices, paddings = array("i"), (-1, -1, -1, offsets[-1], 0, -1, -1, -1, 0, 0)
        for column, size, padding in zip(columns, self.sizes, paddings, strict=False):
            indices += array("i", column) + array("i", [padding]) * (size - len(column))
        no_pages = array("i", [-1]) * self.table_width
        for pool in (tables, windows) if self.has_window_pages else (tables,):
            indices += _slots_of_decode(starts, pool) if is_decode else _slots(starts, lengths, pool)
            indices += array("i", [-1]) * (self.tokens - len(ids))
            for length, pages in zip(lengths, pool, strict=True):
                used = -(-length // PAGE_TOKENS)
                indices.fromlist(pages[:used])
                indices += no_pages[used:]
            end = len(indices) - self.table_width + used
            indices += no_pages * (self.sequences - len(segments))
        return np.frombuffer(indices, np.int32, end)

    def batch(self, indices: Array, caches: Mapping[Cache, Array], dtype: str, wide_dtype: str) -> Batch:
        """Views of `indices`, which has room for all that `pack` could give."""
        views = (indices[start:end] for start, end in pairwise(accumulate(self.sizes, initial=0)))
        tokens, positions, outputs, offsets, lengths, state_slots, checkpoints = islice(views, 7)
        snapshots, ends, history = islice(views, 3)
        pools = [Pages(slots, next(views).reshape(self.sequences, self.table_width)) for slots in views]
        return Batch(
            *(tokens, positions, outputs, offsets, lengths, state_slots),
            checkpoints.reshape(self.sequences, 2) if self.has_checkpoints else None,
            *(pools[0], pools[-1], caches, dtype, wide_dtype),
            snapshots=snapshots[None] if self.has_snapshots else None,
            token_lengths=ends if self.has_token_lengths else None,
            history=history.reshape(self.sequences, -1) if self.history else None,
        )


def _runs(runs: Iterable[tuple[int, int]]) -> "array[int]":
    """The numbers of each run, given its first and its length."""
    return array("i", b"".join(np.arange(first, first + count, dtype=np.int32).tobytes() for first, count in runs))


def _slots(starts: Sequence[int], ends: Sequence[int], tables: Sequence[list[int]]) -> "array[int]":
    """The cache slot of each token."""
    slots, rows = array("i"), np.arange(PAGE_TOKENS, dtype=np.int32)
    for start, end, pages in zip(starts, ends, tables, strict=True):
        own = np.array(pages[start // PAGE_TOKENS : -(-end // PAGE_TOKENS)], np.int32)[:, None] * PAGE_TOKENS + rows
        slots.frombytes(own.ravel()[start % PAGE_TOKENS :][: end - start].tobytes())
    return slots


def _slots_of_decode(starts: Sequence[int], tables: Sequence[list[int]]) -> "array[int]":
    """The same for one token of each sequence, in a tenth of the time."""
    pairs = zip(starts, tables, strict=True)
    return array("i", [pages[start // PAGE_TOKENS] * PAGE_TOKENS + start % PAGE_TOKENS for start, pages in pairs])
