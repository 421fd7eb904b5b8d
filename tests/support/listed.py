"""Inputs of `mla_attention` and `sparse_attention`, and their results by torch's attention in float64."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import nybble
from nybble.ops import listed
from support.frameworks import BF16, normal
from support.paged import TOLERANCES, attention_inputs, check_heads, exact, run_on


def random_slots(tokens, count, limit):
    """Each row has gaps, and the later ones end earlier. Slot 0 is never taken."""
    rng = np.random.default_rng(3)
    slots = rng.integers(1, limit, (tokens, count), dtype=np.int32)
    slots[rng.random(slots.shape) < 0.1] = limit
    slots[np.arange(count) >= np.linspace(count, 0, tokens)[:, None]] = -1
    return slots


def sparse_inputs(tokens=3, count=70, *, dim=32, kv_heads=2, group=3, dtype=BF16):
    keys, values = (normal(9, 12, kv_heads, dim, dtype=dtype, seed=seed) for seed in (4, 5))
    keys[0, 0] = values[0, 0] = np.nan
    q = normal(tokens, kv_heads * group, dim, dtype=dtype) * dtype.type(2)
    return {"q": q, "key_cache": keys, "value_cache": values, "slots": random_slots(tokens, count, 9 * 12)}


def mla_inputs(lengths, queries=1, *, heads=3, dim=32, rope=8, extra=0, dtype=BF16, **pages):
    inputs = attention_inputs(lengths, queries, dim=dim + rope, kv_heads=1, group=heads, dtype=dtype, **pages)
    q, cache, _ = inputs.pop("q"), inputs.pop("key_cache")[:, :, 0], inputs.pop("value_cache")
    inputs |= {"q": q[..., :dim], "cache": cache, "scale": (dim + rope) ** -0.5} | (
        {"q_rope": q[..., dim:]} if rope else {}
    )
    if extra:
        inputs["extra_cache"] = normal(30, 4, dim + rope, dtype=dtype, seed=6)
        inputs["extra_slots"] = random_slots(len(q), extra, 30 * 4)
    return inputs


def _rows(cache, slots):
    return [cache[divmod(slot, cache.shape[1])] for slot in slots.tolist() if 0 <= slot < len(cache) * cache.shape[1]]


def _attend(q, keys, values, scale, sinks=None):
    """One token. A sink is a key of zeros whose mask adds its score."""
    if not keys:
        return 0
    k, v = (exact(np.stack([*rows, np.zeros_like(rows[0])])).transpose(0, 1)[None] for rows in (keys, values))
    mask = torch.zeros(len(q), 1, len(keys) + 1, dtype=torch.float64)
    mask[:, 0, -1] = -np.inf if sinks is None else exact(sinks)
    return scaled_dot_product_attention(exact(q)[None, :, None], k, v, mask, scale=scale, enable_gqa=True)[
        0, :, 0
    ].numpy()


def expected_sparse(q, key_cache, value_cache, slots, scale=None, gate=None):
    y = np.zeros(q.shape)
    for token, own in enumerate(slots):
        y[token] = _attend(q[token], _rows(key_cache, own), _rows(value_cache, own), scale)
    return y if gate is None else y * exact(gate).sigmoid().numpy()


def expected_mla(q, cache, page_table, lengths, scale, offsets=None, window=2**31, sinks=None, **options):
    value_dim, size = options.get("value_dim", q.shape[2]), cache.shape[1]
    y, whole = np.zeros((*q.shape[:2], value_dim)), np.concatenate([q, options.get("q_rope", q[..., :0])], -1)
    bounds = np.arange(len(lengths) + 1) * (len(q) // len(lengths)) if offsets is None else offsets
    for n, pages in enumerate(page_table.astype(int)):
        for token in range(bounds[n], bounds[n + 1]):
            end = lengths[n] - (bounds[n + 1] - 1 - token)
            seen = np.arange(max(int(end) - window, 0), end)
            keys = _rows(cache, pages[seen // size] * size + seen % size)
            if "extra_cache" in options:
                keys += _rows(options["extra_cache"], options["extra_slots"][token])
            keys = [key[None] for key in keys]
            y[token] = _attend(whole[token], keys, [key[:, :value_dim] for key in keys], scale, sinks)
    return y


def check_mla(device, inputs, gap=0, *, expected=None):
    y = run_on(device, listed, nybble.mla_attention, gap=gap, **inputs)
    assert y.dtype == inputs["q"].dtype
    check_heads(y, expected_mla(**inputs) if expected is None else expected, TOLERANCES[y.dtype])


def check_sparse(device, inputs, gap=0):
    y = run_on(device, listed, nybble.sparse_attention, gap=gap, **inputs)
    assert y.dtype == inputs["q"].dtype
    check_heads(y, expected_sparse(**inputs), TOLERANCES[y.dtype])
