"""Inputs for `select_keys`, and what it should give, one query at a time."""

import numpy as np

from support.frameworks import BF16


def select_inputs(lengths, queries, k, *, heads=4, dim=32, ratio=4, page_size=16, dtype=BF16, seed=0):
    """Small integers, so that every device gets the very same scores, of which many are equal.

    Pages are shuffled, and what is no complete group's key is NaN.
    """
    rng, rows, width = np.random.default_rng(seed), -(-page_size // ratio), -(-max(lengths) // page_size) + 1
    table = rng.permutation(len(lengths) * width).reshape(-1, width).astype(np.int32)
    cache = np.full((table.size, rows, dim), np.nan, dtype)
    for pages, length in zip(table, lengths, strict=True):
        groups = np.arange(length // ratio)
        cache[pages[(groups * ratio + ratio - 1) // page_size], groups % rows] = rng.integers(-2, 3, (len(groups), dim))
    return {
        "q": rng.integers(-2, 3, (sum(queries), heads, dim)).astype(dtype),
        "key_cache": cache,
        "page_table": table,
        "lengths": np.int32(lengths),
        "k": k,
        "weights": rng.integers(-2, 4, (sum(queries), heads)).astype(np.float32),
        "offsets": np.cumsum([0, *queries], dtype=np.int32),
        "ratio": ratio,
        "page_size": page_size,
    }


def expected_slots(q, key_cache, page_table, lengths, k, weights, offsets, ratio, page_size, result="groups"):
    rows, most = key_cache.shape[1], k or page_table.shape[1] * page_size // ratio
    columns = {"groups": most, "tokens": most * ratio, "tokens_and_tail": most * ratio + ratio - 1}[result]
    slots = np.full((len(q), columns), -1, np.int32)
    for pages, length, first, end in zip(page_table.tolist(), lengths, offsets, offsets[1:], strict=False):
        places = [(pages[(g * ratio + ratio - 1) // page_size], g % rows) for g in range(length // ratio)]
        keys = np.float64([key_cache[place] for place in places]).reshape(len(places), key_cache.shape[2])
        for t in range(first, end):
            seen = max(length - (end - 1 - t), 0)
            groups = range(seen // ratio)
            if k:
                scores = np.maximum(keys @ q[t].astype(float).T, 0) @ (
                    np.ones(q.shape[1]) if weights is None else weights[t]
                )
                groups = sorted(sorted(groups, key=(-scores).__getitem__)[:k])
            tokens = [g * ratio + i for g in groups for i in range(ratio)]
            tokens += range(seen - seen % ratio, seen) if result == "tokens_and_tail" else []
            own = [pages[i // page_size] * page_size + i % page_size for i in tokens]
            own = [places[g][0] * rows + places[g][1] for g in groups] if result == "groups" else own
            slots[t, : len(own)] = own
    return slots
