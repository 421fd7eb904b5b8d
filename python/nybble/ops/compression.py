"""Compressing a sequence's keys, so that a cache has one row for each group of tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer, number
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Traits
from nybble.dispatch.options import checked, eps_bits, flag, float_bits, float_from, given
from nybble.frameworks import Array
from nybble.reference import paged
from nybble.reference.compression import Groups
from nybble.reference.norms import rms_norm
from nybble.reference.recurrent import Batch

_OP = "compress_kv"
_LARGEST_GROUP, _LARGEST_FACTOR, _LONGEST = 2**20, 1e6, 2**30


def compress_kv(
    x: Array,
    cache: Array,
    state: Array,
    page_table: Array,
    lengths: Array,
    *,
    ratio: int,
    page_size: int = 64,
    gates: Array | None = None,
    position_bias: Array | None = None,
    overlap: bool = False,
    norm_weight: Array | None = None,
    eps: float = 1e-6,
    rotary: Array | None = None,
    rotary_scale: float = 1.0,
    adjacent_pairs: bool = False,
    offsets: Array | None = None,
    slots: Array | None = None,
    checkpoints: Array | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Array, Array]:
    """Pool each ``ratio`` tokens of N sequences into a row of a paged cache, and return ``(written, cache, state)``.

    Each column of a row is the mean of its tokens' values, weighted by the softmax of ``gates + position_bias``. The
    int32 ``written [T]`` is the slot, ``page * rows + row``, of the row that each token completed, or -1.

    Args:
        x: The new tokens, ``[T, dim]`` of any float type. On a GPU ``dim`` is at most 1024.
        cache: ``[pages, rows, dim]`` of any float type, with ``rows = max(page_size // ratio, 1)`` and a contiguous
            last axis. Group ``g`` goes to row ``g % rows`` of the page of its last token, if that is in range.
        state: float32 ``[slots, 1 + overlap, 3, dim]``, each slot contiguous: the running softmax of unfinished groups.
            It and the cache are updated in place, except in JAX. A sequence that starts at position 0 ignores it.
        page_table, lengths, offsets: As for `paged_attention`. Lengths count tokens, the new ones included.
        ratio, page_size: The tokens of a group and of a page. One divides the other.
        gates: Like ``x``, of any float type. By default they are zeros.
        position_bias: ``[ratio, dim]``, for each place in a group.
        overlap: ``x``, ``gates`` and ``position_bias`` have ``2 * dim`` columns. A row pools the first half of the
            previous group's tokens together with the second half of its own.
        norm_weight: ``[dim]``. The pooled row then goes through `rms_norm`, with ``eps``.
        rotary: ``[R/2]`` frequencies. The row then turns by the position of the group's first token.
        rotary_scale: Multiplies the dimensions that turn.
        adjacent_pairs: Adjacent pairs of the last R dimensions turn. By default ``i < R/2`` turns with ``i + R/2``.
        slots: ``[N]``, each sequence's slot of ``state``; by default sequence ``i`` has slot ``i``. One whose slot is
            out of range is skipped. Or ``[N, n]``: the first is read, and slot ``t`` gets the state after token ``t``.
        checkpoints: ``[N, 2]``, one of a sequence's new tokens, from 0, and a slot that also gets the state after it.
        out, stream: As for `linear`. ``out`` receives ``written``.
    """
    options: dict[str, Any] = {"gates": gates, "position_bias": position_bias, "norm_weight": norm_weight}
    options = {**options, "rotary": rotary, "offsets": offsets, "slots": slots, "checkpoints": checkpoints}
    arrays = checked(_OP, x=x, page_table=page_table, lengths=lengths) + given(_OP, **options)
    integers = (
        integer(f"{_OP}: ratio", ratio, 1, _LARGEST_GROUP),
        integer(f"{_OP}: page_size", page_size, 1, _LARGEST_GROUP),
        *(flag(f"{_OP}: overlap", overlap), flag(f"{_OP}: adjacent_pairs", adjacent_pairs), eps_bits(_OP, eps)),
        float_bits(number(f"{_OP}: rotary_scale", rotary_scale, 0, _LARGEST_FACTOR)),
        *(0 if array is None else 1 for array in options.values()),
    )
    written, cache, state = call(_OP, arrays + checked(_OP, cache=cache, state=state), integers, out=out, stream=stream)
    return written, cache, state


def _reference(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any], ...]:
    ratio, page_size, overlap, adjacent_pairs, eps, rotary_scale, *present = integers
    (x, table, lengths), rest, (cache, state) = arrays[:3], iter(arrays[3:]), arrays[-2:]
    gates, bias, weight, rotary = (next(rest).astype(np.float32) if has else None for has in present[:4])
    offsets, slots, checkpoints = (next(rest).astype(np.int64) if has else None for has in present[4:])
    if offsets is None:
        offsets = np.arange(len(table) + 1) * (len(x) // max(len(table), 1))
    batch = Batch(offsets, np.arange(len(table)) if slots is None else slots, None, checkpoints)
    written, (pages, rows, dim) = np.full(len(x), -1), cache.shape

    def finished(row: NDArray[Any], position: int) -> NDArray[Any]:
        row = row if weight is None else rms_norm(row, weight, eps=float_from(eps))
        if rotary is None:
            return row
        angles = paged.look_up(rotary, np.array([position]))[0][0, 0] * np.float32(float_from(rotary_scale))
        return (paged.turn_pairs if adjacent_pairs else paged.turn_halves)(row, angles)

    for i, span in batch.sequences(len(x)):
        end, own_slots = min(int(lengths[i]), _LONGEST), np.atleast_1d(batch.slots[i])
        if not span or (start := end - len(span)) < 0 or not 0 <= own_slots[0] < len(state):
            continue
        values = x[span.start : span.stop].astype(np.float32)
        scores = np.zeros_like(values) if gates is None else gates[span.start : span.stop]
        scores = scores if bias is None else scores + bias[np.arange(start, end) % ratio]
        values, scores = (each.reshape(len(span), 1 + overlap, dim) for each in (values, scores))
        groups = Groups(values, scores, start, ratio, state[own_slots[0]].copy())
        for group in range(start // ratio, end // ratio):
            last = (group + 1) * ratio - 1
            if last // page_size < table.shape[1] and 0 <= (page := int(table[i, last // page_size])) < pages:
                cache[page, group % rows] = finished(groups.row(group), group * ratio)
                written[span[last - start]] = page * rows + group % rows
        saved = list(enumerate(own_slots)) if batch.slots.ndim == 2 else [(len(span) - 1, own_slots[0])]
        for token, slot in saved if checkpoints is None else [checkpoints[i], *saved]:
            if 0 <= token < len(span) and 0 <= slot < len(state):
                state[slot] = groups.state_at(start + token + 1)
    return written, cache, state


TRAITS[_OP] = Traits(sizes=lambda shapes, _: [(shapes[0][:1], "int32")], reference=_reference)
