"""The indexer of sparse attention, which chooses the keys that each query attends to."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble._checks import integer
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Shape, Traits
from nybble.dispatch.options import checked, choice, given
from nybble.frameworks import Array
from nybble.reference.indexer import Request, best_groups

_RESULTS = ("groups", "tokens", "tokens_and_tail")
_MOST = 2**20


def select_keys(
    q: Array,
    key_cache: Array,
    page_table: Array,
    lengths: Array,
    k: int | None,
    *,
    weights: Array | None = None,
    offsets: Array | None = None,
    ratio: int = 1,
    page_size: int | None = None,
    result: str = "groups",
    out: Array | None = None,
    stream: Any = None,
) -> Array:
    """Choose for each query the ``k`` groups of tokens with the highest ``sum over heads of weight * relu(q . key)``.

    A group has ``ratio`` tokens and one key, and a query sees the groups that are complete with its own token. The
    result is int32 ``[T, K]``: cache slots in the order of their positions, and then -1. Ties go to the earlier group.

    Args:
        q: ``[T, heads, dim]`` in bfloat16 or float16, or on the CPU also float32. On a GPU there are at most 64 heads,
            and ``dim`` is a multiple of 8 up to 256.
        key_cache: ``[pages, B, dim]``, of the same dtype. Group ``g`` lies in row ``g % B`` of its last token's page.
        page_table, lengths, offsets: As for `paged_attention`; lengths count tokens. What lies in a page out of range
            ranks last, and has the slot -1.
        k: None lists all groups, with room for as many as ``page_table`` has. Only the shapes of ``q`` and
            ``key_cache`` then matter, and their heads and dimensions are free.
        weights: ``[T, heads]`` of any float type, by default ones.
        page_size: The tokens of a page, at most and by default ``B * ratio``.
        result: ``"groups"`` gives ``k`` slots ``page * B + row`` of their keys. ``"tokens"`` gives ``k * ratio`` slots
            ``page * page_size + row`` of their tokens. ``"tokens_and_tail"`` has ``ratio - 1`` more, for the tokens of
            the unfinished group.
        out, stream: As for `linear`.
    """
    options = {"weights": weights, "offsets": offsets, "ratio": ratio, "page_size": page_size, "result": result}
    arrays, integers = select_arguments(q, key_cache, page_table, lengths, k, **options)
    return call("select_keys", arrays, integers, out=out, stream=stream)[0]


def select_arguments(
    q: Array,
    key_cache: Array,
    page_table: Array,
    lengths: Array,
    k: object,
    *,
    weights: Array | None = None,
    offsets: Array | None = None,
    ratio: object = 1,
    page_size: object = None,
    result: object = "groups",
) -> tuple[list[Array], tuple[int, ...]]:
    """The arrays and integers of the native op."""
    op = "select_keys"
    arrays = checked(op, q=q, key_cache=key_cache, page_table=page_table, lengths=lengths)
    ragged, weighted = given(op, offsets=offsets), given(op, weights=weights)
    return arrays + ragged + weighted, (
        0 if k is None else integer(f"{op}: k", k, 1, _MOST),
        integer(f"{op}: ratio", ratio, 1, _MOST),
        0 if page_size is None else integer(f"{op}: page_size", page_size, 1, _MOST),
        *(choice(f"{op}: result", result, _RESULTS), len(ragged), len(weighted)),
    )


def _sizes(shapes: list[Shape], integers: Sequence[int]) -> list[tuple[Shape, str]]:
    (q, cache, table), (k, ratio, page_size, result) = shapes[:3], integers[:4]
    groups = k or table[-1] * (page_size or cache[1] * ratio) // ratio
    return [((q[0], (groups, groups * ratio, (groups + 1) * ratio - 1)[result]), "int32")]


def _select_keys(arrays: list[NDArray[Any]], integers: Sequence[int]) -> tuple[NDArray[Any]]:
    (k, ratio, page_size, result, is_ragged, is_weighted), rest = integers, iter(arrays)
    q, cache, table, lengths = islice(rest, 4)
    offsets = next(rest) if is_ragged else np.arange(len(table) + 1) * (len(q) // max(len(table), 1))
    weights = next(rest).astype(np.float32) if is_weighted else np.ones(q.shape[:2], np.float32)
    page_size = page_size or cache.shape[1] * ratio
    slots = np.full(_sizes([q.shape, cache.shape, table.shape], integers)[0][0], -1, np.int32)
    for pages, stated, (first, end) in zip(table, lengths, pairwise(offsets.clip(0, len(q)).tolist()), strict=True):
        request = Request(np.where(pages < len(cache), pages, -1), page_size, cache.shape[1], ratio)
        length = min(int(stated), len(pages) * page_size)
        if 0 < k < length // ratio:
            keys, exists = request.keys(cache, length // ratio)
        for t in range(max(first, end - length), end):
            seen = length - (end - 1 - t)
            count = seen // ratio
            groups = np.arange(count)
            if 0 < k < count:
                groups = best_groups(q[t].astype(np.float32), weights[t], keys[:count], exists[:count], k)
            if _RESULTS[result] == "groups":
                own = request.group_slots(groups)
            else:
                tail = np.arange(count * ratio, 0 if _RESULTS[result] == "tokens" else seen)
                own = request.token_slots(np.append(groups[:, None] * ratio + np.arange(ratio), tail))
            slots[t, : len(own)] = own
    return (slots,)


TRAITS["select_keys"] = Traits(sizes=_sizes, reference=_select_keys)
