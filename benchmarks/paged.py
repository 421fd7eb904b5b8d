"""The ops on paged caches in bf16, with shuffled pages of 16: TB/s at large sizes, and beside torch at 1 and 8 tokens.

Run from the repository's root: python -m benchmarks.paged

benchmarks/compiled.py says how the figures are taken. For attention, TB/s counts only the cache.
"""

from functools import partial

import torch
from benchmarks import compiled
from benchmarks.compiled import Row, normal, size_of
from benchmarks.rows import e4m3, peaks, rms
from torch import Tensor

import nybble

PAGE, LONG = 16, 8192
# Query heads, key heads, head size and rotary width of Qwen3.5-0.8B and of Qwen3-8B.
SHAPES = [(8, 2, 256, 64), (32, 8, 128, 128)]
LATENT_HEADS, LATENT, TURNING = 64, 512, 64
CODES, TOKEN_BYTES, SCALE_BYTES = LATENT - TURNING, LATENT + TURNING, 8


def shuffled(count: int) -> Tensor:
    return torch.randperm(count, device=compiled.DEVICE)


def places(tokens: int, width: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """Positions, a rotary table, slots, and the number of pages. A few tokens are of as many requests."""
    pages, angles = max(tokens // PAGE, 8), normal(max(tokens, 1024), width // 2, dtype=torch.float32)
    slots = shuffled(pages)[:, None] * PAGE + torch.arange(PAGE if tokens > pages else 1, device=compiled.DEVICE)
    positions = torch.arange(tokens, device=compiled.DEVICE)
    return positions, torch.cat([angles.cos(), angles.sin()], 1), slots.flatten()[:tokens], pages


def rope(tokens: int, heads: int, kv_heads: int, dim: int, width: int) -> Row:
    def split(qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.split([heads, kv_heads, kv_heads], 1)

    def ours(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        return nybble.qk_norm_rope_cache(*split(qkv), *others, q_weight=q_weight, k_weight=k_weight, offset=1.0)

    def formula(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        (q, k, v), (positions, rotary, slots, keys, values) = split(qkv), others
        cos, sin = rotary[positions, None].chunk(2, -1)

        def prepared(x: Tensor, weight: Tensor) -> Tensor:
            y = (rms(x) * (1 + weight.float())).to(x.dtype).float()
            a, b = y[..., :width].chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, y[..., width:]], -1).to(x.dtype)

        keys[slots // PAGE, slots % PAGE], values[slots // PAGE, slots % PAGE] = prepared(k, k_weight), v
        return prepared(q, q_weight), keys, values

    *where, pages = places(tokens, width)
    qkv, caches = normal(tokens, heads + 2 * kv_heads, dim), [normal(pages, PAGE, kv_heads, dim) for _ in "kv"]
    return Row(ours, formula, (qkv, normal(dim), normal(dim), *where, *caches), 2 * qkv.nbytes + 4 * width * tokens)


def latents(tokens: int, heads: int = LATENT_HEADS) -> Row:
    def formula(q: Tensor, kv: Tensor, positions: Tensor, rotary: Tensor, slots: Tensor, cache: Tensor) -> tuple:
        cos, sin = rotary[positions, None].chunk(2, -1)

        def turned(x: Tensor) -> Tensor:
            a, b = x[..., CODES::2], x[..., CODES + 1 :: 2]
            return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

        y, groups = rms(q), kv[:, :CODES].float().view(tokens, -1, 64)
        exponents = (peaks(groups).clamp(min=1e-4) / 448).log2().ceil()
        codes = e4m3(groups * torch.exp2(-exponents)).view(torch.uint8).flatten(1)
        halves = turned(kv[:, None].float())[:, 0].to(kv.dtype).view(torch.int16)
        kept = torch.stack([halves & 255, halves >> 8 & 255], -1).flatten(1).to(torch.uint8)
        scales = torch.nn.functional.pad(exponents[..., 0] + 127, (0, 1)).to(torch.uint8)
        row, steps = slots[:, None] % PAGE, torch.arange(TOKEN_BYTES, device=q.device)
        at = torch.cat([row * TOKEN_BYTES + steps, PAGE * TOKEN_BYTES + row * SCALE_BYTES + steps[:SCALE_BYTES]], 1)
        cache[slots[:, None] // PAGE, at] = torch.cat([codes, kept, scales], 1)
        return torch.cat([y[..., :CODES], turned(y)], -1).to(q.dtype), cache

    *where, pages = places(tokens, TURNING)
    q, kv = normal(tokens, heads, LATENT), normal(tokens, LATENT)
    cache = q.new_zeros((pages, PAGE * (TOKEN_BYTES + SCALE_BYTES)), dtype=torch.uint8)
    nbytes = 2 * q.nbytes + kv.nbytes + (TOKEN_BYTES + SCALE_BYTES + 4 * TURNING) * tokens
    return Row(partial(nybble.mla_cache_insert, page_size=PAGE), formula, (q, kv, *where, cache), nbytes)


def attention(requests: int, length: int, heads: int, kv_heads: int, dim: int, queries: int = 1) -> Row:
    def formula(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
        scores = (q.view(requests, kv_heads, -1, dim) @ k.mT).float() * dim**-0.5
        seen = torch.arange(length, device=q.device) < lengths[:, None, None, None]
        return (scores.masked_fill(~seen, -torch.inf).softmax(-1).to(q.dtype) @ v).reshape(q.shape)

    table = shuffled(requests * length // PAGE).int().view(requests, -1)
    caches = [normal(table.numel(), PAGE, kv_heads, dim) for _ in "kv"]
    inputs = normal(requests * queries, heads, dim), *caches, table, table.new_full((requests,), length)
    return Row(nybble.paged_attention, formula if queries == 1 else None, inputs, size_of(caches))


def mla(requests: int, length: int, heads: int, *, fp8: bool = False, queries: int = 1) -> Row:
    """DeepSeek-V3's latents in 16 bits, or DeepSeek-V4's in FP8, in pages of 64."""
    table = shuffled(requests * length // 64).int().view(requests, -1)
    dim, options = (LATENT, {"page_size": 64, "rotary_dim": TURNING}) if fp8 else (LATENT + TURNING, {})
    cache = normal(table.numel(), 64, dim)
    if fp8:
        kv, (positions, rotary, *_) = cache.view(-1, dim), places(requests * length, TURNING)
        cache = cache.new_zeros((table.numel(), 64 * (TOKEN_BYTES + SCALE_BYTES)), dtype=torch.uint8)
        nybble.mla_cache_insert(kv[:, None], kv, positions, rotary, positions, cache, page_size=64)
    ours = partial(nybble.mla_attention, scale=0.07, value_dim=LATENT, **options)
    return Row(
        ours,
        None,
        (normal(requests * queries, heads, dim), cache, table, table.new_full((requests,), length)),
        cache.nbytes,
    )


def head_linear(tokens: int, heads: int, outputs: int, inputs: int) -> Row:
    def formula(x: Tensor, w: Tensor) -> Tensor:
        return torch.einsum("thk,hnk->thn", x, w)

    x, w = normal(tokens, heads, inputs), normal(heads, outputs, inputs)
    return Row(nybble.head_linear, formula, (x, w), x.nbytes + w.nbytes + x.nbytes // inputs * outputs)


def named(heads: int, kv_heads: int, dim: int, _: int) -> str:
    return f"{heads} / {kv_heads} heads of {dim}"


def inserts(tokens: int) -> compiled.Rows:
    ropes = [(f"qk_norm_rope_cache, {named(*s)}, T = {tokens}", partial(rope, tokens, *s)) for s in SHAPES]
    return [*ropes, (f"mla_cache_insert, {LATENT_HEADS} heads, T = {tokens}", partial(latents, tokens))]


def attentions(requests: int, length: int, queries: int = 1) -> compiled.Rows:
    batch = f"{requests} x {length}" + (f", {queries} queries" if queries > 1 else "")
    return [
        (f"paged_attention, {named(*s)}, {batch}", partial(attention, requests, length, *s[:3], queries))
        for s in SHAPES
    ]


def projections(tokens: int) -> compiled.Rows:
    """DeepSeek-V3's two, and the groups of DeepSeek-V4's output."""
    shapes = (128, 512, 128), (128, 128, 512), (8, 1024, 4096)
    return [
        (f"head_linear, {h} x {n} x {k}, T = {tokens}", partial(head_linear, tokens, h, n, k)) for h, n, k in shapes
    ]


SMALL = [*inserts(1), *inserts(8), *attentions(1, 4096), *attentions(8, 4096), *projections(1), *projections(64)]
LARGE = [
    *attentions(1, 131072),
    *attentions(64, 4096),
    *attentions(1, 131072, 5),
    *attentions(64, 4096, 5),
    ("mla_attention, 16 heads, 64 x 4096", partial(mla, 64, 4096, 16)),
    ("mla_attention, 16 heads, FP8, 64 x 4096", partial(mla, 64, 4096, 16, fp8=True)),
    ("mla_attention, 16 heads, 1 x 131072", partial(mla, 1, 131072, 16)),
    ("mla_attention, 128 heads, 64 x 4096", partial(mla, 64, 4096, 128)),
    ("mla_attention, 128 heads, a prompt of 4096", partial(mla, 1, 4096, 128, queries=4096)),
    *inserts(LONG),
    *projections(2048),
    (f"mla_cache_insert, 8 heads, T = {LONG}", partial(latents, LONG, 8)),
]

if __name__ == "__main__":
    compiled.main(__doc__, SMALL, LARGE)
