"""Inputs and float64 oracles for the ops on paged caches, and checks of a device against them."""

import cmath
import math
from itertools import zip_longest

import numpy as np
import pytest
import torch

import nybble
from nybble.dispatch.declared import OPS
from nybble.frameworks.numpy import view
from nybble.ops import paged
from support.experts import E4M3_VALUES, F16, F32, nearest
from support.frameworks import BF16, normal
from support.kernels import check_rounded_once, check_rows
from support.rows import expected_norm, run_on, varied
from support.sequences import LAYOUTS, exact

TOLERANCES = {BF16: 5e-3, F16: 1e-3, F32: 1e-5}


def rotary_table(positions, width, dtype=F32):
    angles = np.outer(np.arange(positions), 1e3 ** -np.linspace(0, 1, width // 2))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(dtype)


def _places(tokens, positions, slots):
    rng = np.random.default_rng(0)
    return rng.integers(0, positions, tokens, np.int32), rng.permutation(slots)[:tokens].astype(np.int32)


def rotary_frequencies(width, dtype=F32):
    return (1e6 ** -np.linspace(0, 1, width // 2)).astype(dtype)


def _turns(rotary, position):
    if rotary.ndim == 1:
        return np.array([cmath.rect(1, position * frequency) for frequency in rotary.astype(float).tolist()])
    return np.array([1, 1j]) @ rotary[position].astype(float).reshape(2, rotary.shape[1] // 2)


def in_one_buffer(keys, values, axis):
    """The two caches as the halves of one array, with an axis of size 2 at `axis`."""
    return np.moveaxis(np.stack([keys, values], axis), axis, 0)


def heads_first(cache):
    return np.ascontiguousarray(cache.swapaxes(1, 2)).swapaxes(1, 2)


CACHE_LAYOUTS = {
    "heads-first": lambda *caches: map(heads_first, caches),
    "by-page": lambda *caches: in_one_buffer(*caches, 1),
    "by-head": lambda *caches: in_one_buffer(*caches, 3),
    "unlike": lambda keys, values: (LAYOUTS["aligned-slice"](keys), LAYOUTS["backwards"](heads_first(values))),
}
each_cache_layout = pytest.mark.parametrize("layout", CACHE_LAYOUTS.values(), ids=CACHE_LAYOUTS)
each_index = pytest.mark.parametrize("index", [np.int32, np.int64])


def with_caches(inputs, layout):
    keys, values = layout(inputs["key_cache"], inputs["value_cache"])
    return inputs | {"key_cache": keys, "value_cache": values}


def changed(inputs, change, *names):
    return inputs | {name: change(inputs[name]) for name in names}


def out_of_range(index, limit):
    """Four indices, of which those in int64 would be valid if they were cut to 32 bits."""
    return np.array([-1, limit, np.iinfo(index).min + 1, 2**32 + 1 if index is np.int64 else 2**31 - 1], index)


def rope_inputs(tokens, dim, width, *, heads=3, kv_heads=2, page_size=4, dtype=BF16):
    """The arguments of `qk_norm_rope_cache` by name, with both weights."""
    pages = tokens // page_size + 2
    positions, slots = _places(tokens, 50, pages * page_size)
    q, k, v = (varied(tokens, count, dim, dtype=dtype, seed=i) for i, count in enumerate([heads, kv_heads, kv_heads]))
    keys, values = normal(2, pages, page_size, kv_heads, dim, dtype=dtype, seed=3)
    q_weight, k_weight = normal(2, dim, dtype=dtype, seed=4) / dtype.type(4)
    arrays = {"q": q, "k": k, "v": v, "positions": positions, "rotary": rotary_table(50, width), "slots": slots}
    return arrays | {
        "key_cache": keys,
        "value_cache": values,
        "q_weight": q_weight,
        "k_weight": k_weight,
        "offset": 1.0,
    }


def expected_rope(q, k, v, positions, rotary, slots, key_cache, value_cache, q_weight=None, k_weight=None, **options):
    """The queries, the caches, and which rows of the caches were written."""
    rotary_scale, (beta, period) = options.pop("rotary_scale", 1), options.pop("query_temperature", (0, 1))

    def prepared(x, weight, position):
        x = (x if weight is None else expected_norm(x, weight, **options).astype(F32).astype(x.dtype)).astype(float)
        half = len(turns := _turns(rotary, position))
        turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * turns * rotary_scale
        return np.hstack([turned.real, turned.imag, x[:, 2 * half :]])

    y, keys, values = np.zeros(q.shape), key_cache.astype(float), value_cache.astype(float)
    written = np.zeros(keys.shape[:2], bool)
    for t, (position, slot) in enumerate(zip_longest(positions.tolist(), slots.tolist(), fillvalue=-1)):
        if position in range(len(rotary) if rotary.ndim == 2 else 2**31 - 1):
            y[t] = prepared(q[t], q_weight, position) * (1 + beta * math.log(1 + position // period))
            if slot in range(written.size):
                at = divmod(slot, keys.shape[1])
                keys[at], values[at], written[at] = prepared(k[t], k_weight, position), v[t], True
    return y, keys, values, written


def check_heads(y, expected, tolerance):
    assert y.shape == expected.shape
    if expected.any():
        check_rows(y, expected, tolerance)
    else:
        assert not y.any()


def check_rope(device, inputs, gap=0):
    q, keys, values = run_on(device, paged, nybble.qk_norm_rope_cache, gap=gap, **inputs)
    *expected, written = expected_rope(**inputs)
    assert q.dtype == inputs["q"].dtype
    check_heads(q, expected[0], TOLERANCES[q.dtype])
    check_heads(keys[written], expected[1][written], TOLERANCES[q.dtype])
    np.testing.assert_array_equal(keys[~written].astype(float), expected[1][~written])
    np.testing.assert_array_equal(values.astype(float), expected[2])


def attention_inputs(lengths, queries=1, *, dim=32, kv_heads=2, group=3, page_size=16, spare=1, dtype=BF16):
    """The arguments of `paged_attention` by name. Pages are shuffled, and all that is past a length is NaN. `queries`
    is one number for every request, or a list."""
    counts, rng = [-(-length // page_size) for length in lengths], np.random.default_rng(0)
    free = rng.permutation(np.arange(1, sum(counts) + 1)).tolist()
    table = np.zeros((len(lengths), max(counts, default=0) + spare), np.int32)
    keys, values = np.full((2, len(free) + 1, page_size, kv_heads, dim), np.nan, dtype)
    for row, length, count in zip(table, lengths, counts, strict=True):
        row[:count], free = free[:count], free[count:]
        tokens = np.arange(length)
        for cache in keys, values:
            cache[row[tokens // page_size], tokens % page_size] = rng.standard_normal((length, kv_heads, dim), F32)
    ragged = {"offsets": np.cumsum([0, *queries], dtype=np.int32)} if isinstance(queries, list) else {}
    q = 2 * normal(sum(queries) if ragged else queries * len(lengths), kv_heads * group, dim, dtype=F32, seed=1)
    arrays = {"key_cache": keys, "value_cache": values, "page_table": table, "lengths": np.int32(lengths)}
    return {"q": q.astype(dtype), **arrays, **ragged}


def expected_attention(q, key_cache, value_cache, page_table, lengths, offsets=None, scale=None, gate=None, **options):
    window, sinks, cap = options.get("window", 2**31), options.get("sinks"), options.get("soft_cap")
    y, (pages, size) = np.zeros(q.shape), key_cache.shape[:2]
    offsets = np.linspace(0, len(q), len(lengths) + 1).round() if offsets is None else offsets
    bounds = [min(max(int(offset), 0), len(q)) for offset in offsets]
    for n, row in enumerate(page_table):
        start, stop, length = *bounds[n : n + 2], min(int(lengths[n]), len(row) * size)
        tokens = np.array(
            [t for t in range(max(length - stop + start + 1 - window, 0), length) if 0 <= row[t // size] < pages], int
        )
        if start < stop and len(tokens):
            k, v = (exact(cache[row[tokens // size], tokens % size]) for cache in (key_cache, value_cache))
            ages = np.arange(start - stop, 0)[:, None] + length - tokens
            mask = torch.tensor((ages >= 0) & (ages < window))
            by_group = exact(q[start:stop]).unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)
            scores = by_group.flatten(1, 2) @ k.permute(1, 2, 0) * (q.shape[2] ** -0.5 if scale is None else scale)
            scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(
                ~mask.repeat(by_group.shape[1], 1), -np.inf
            )
            if sinks is not None:
                scores = torch.cat(
                    [scores, exact(sinks).repeat_interleave(stop - start).reshape(len(scores), -1, 1)], -1
                )
            weights = scores.softmax(-1).nan_to_num()[..., : len(tokens)]
            y[start:stop] = (weights @ v.transpose(0, 1)).reshape(q.shape[1], stop - start, -1).transpose(0, 1)
    return y if gate is None else y * exact(gate).sigmoid().numpy()


def is_tiled(inputs):
    """Whether the call takes the tiled kernel, which is the one that needs no scratch."""
    arrays, integers = paged.attention_arguments(**inputs)
    return not np.prod(OPS["paged_attention"].plan([*map(view, arrays)], integers)[-1][0])


def check_attention(device, inputs, gap=0, *, tiled=False):
    """`tiled` is the kernel that the test means to run, so that a change of the choice leaves neither untested."""
    assert not len(inputs["q"]) or is_tiled(inputs) == tiled
    y = run_on(device, paged, nybble.paged_attention, gap=gap, **inputs)
    assert y.dtype == inputs["q"].dtype
    check_heads(y, expected_attention(**inputs), TOLERANCES[y.dtype])
    return y


def latent_inputs(tokens, *, heads=2, dim=512, width=64, page_size=16, padding=0, dtype=BF16):
    """The arguments of `mla_cache_insert` by name. The cache starts with random bytes."""
    pages, per_token = tokens // page_size + 2, dim + width + -(-(dim - width) // 512) * 8
    positions, slots = _places(tokens, 50, pages * page_size)
    q, kv = varied(tokens, heads, dim, dtype=dtype), varied(tokens, dim, dtype=dtype, seed=1)
    cache = np.random.default_rng(2).integers(0, 256, (pages, page_size * per_token + padding), np.uint8)
    arrays = {"q": q, "kv": kv, "positions": positions, "rotary": rotary_table(50, width), "slots": slots}
    return arrays | {"cache": cache, "page_size": page_size}


def expected_latents(q, kv, positions, rotary, slots, cache, page_size, heads=None, eps=1e-6):
    """The queries, and by slot the values of the codes, the scales' bytes and the rotated values."""
    n = q.shape[2] - rotary.shape[1]

    def turned(x, position):
        return (np.ascontiguousarray(x[..., n:], float).view(complex) * _turns(rotary, position)).view(float)

    y, normalized, tokens = np.zeros((len(q), heads or q.shape[1], q.shape[2])), expected_norm(q, eps=eps), {}
    for t, position in enumerate(positions.tolist()):
        if position in range(len(rotary)):
            y[t, : q.shape[1]] = np.hstack([normalized[t, :, :n], turned(normalized[t], position)])
            if t < len(slots) and int(slots[t]) in range(len(cache) * page_size):
                groups = kv[t, :n].astype(float).reshape(n // 64, 64)
                powers = np.ceil(np.log2(np.maximum(np.abs(groups).max(1, keepdims=True), 1e-4) / 448))
                levels = nearest(groups / 2**powers, E4M3_VALUES[:127]).ravel()
                tokens[int(slots[t])] = (
                    levels,
                    np.pad(powers[:, 0] + 127, (0, -len(groups) % 8)),
                    turned(kv[t], position),
                )
    return y, tokens


def read_latent(cache, slot, inputs):
    """What `expected_latents` gives for a slot, and the index of its bytes."""
    (page, row), width = divmod(slot, inputs["page_size"]), inputs["rotary"].shape[1]
    n = inputs["kv"].shape[1] - width
    size, count = n + 2 * width, -(-n // 512) * 8
    at = (
        page,
        np.concatenate([size * row + np.arange(size), size * inputs["page_size"] + count * row + np.arange(count)]),
    )
    data = cache[at]
    return (E4M3_VALUES[data[:n]], data[size:], data[n:size].view(inputs["kv"].dtype)), at


def check_latents(device, inputs, gap=0):
    q, cache = run_on(device, paged, nybble.mla_cache_insert, gap=gap, **inputs)
    (y, tokens), rest = expected_latents(**inputs), inputs["cache"].copy()
    assert q.dtype == inputs["q"].dtype
    check_rounded_once(q, y, slack=1e-6 * np.abs(y).max(-1, keepdims=True))
    for slot, expected in tokens.items():
        (levels, scales, turned), at = read_latent(cache, slot, inputs)
        assert (levels == expected[0]).all()
        assert (scales == expected[1]).all()
        check_rounded_once(turned, expected[2], slack=1e-6 * np.abs(expected[2]).max(initial=0))
        rest[at] = cache[at]
    np.testing.assert_array_equal(cache, rest)
