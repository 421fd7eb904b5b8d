"""Measuring decode speed, by the wall clock and through the public `Context`."""

import statistics
import time
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from nybble.engine.context import Context
from nybble.layers import Architecture, Attention, Experts, LatentAttention, find
from nybble.layers.compressed import CompressedAttention, IndexedLatentAttention, LightningIndexer
from nybble.layers.sparse_attention import MeanIndexer


def bytes_per_token(architecture: Architecture, position: int, low_bit_bytes: Mapping[str, int] | None = None) -> int:
    """The least that a step must read: the weights, and the keys and values before `position`.

    All are in 16 bits but the matrices of `low_bit_bytes`. Of the experts, only those that one token meets count.
    """
    read = [t for t in architecture.tensors() if t not in architecture.tables or t == architecture.head]
    sizes = {tensor: (low_bit_bytes or {}).get(tensor.name, 2 * prod(tensor.shape)) for tensor in read}
    for mlp in find(Experts, architecture):
        sizes |= {stack: sizes[stack] * mlp.router.top_k // stack.shape[0] for stack in (*mlp.gate_up, mlp.down)}
    mixers = find(Attention, architecture)
    cached = sum(2 * each.kv_heads * each.head_dim * each.attended(position) for each in mixers)
    cached += sum(position // each.ratio * each.head_dim for each in find(MeanIndexer, architecture))
    for latent in find(LatentAttention, architecture):
        rows = latent.attended(position) if isinstance(latent, IndexedLatentAttention) else position
        cached += rows * latent.down.shape[0]
    cached += sum(each.head_dim * each.attended(position) for each in find(CompressedAttention, architecture))
    keys = [indexer.compressor for indexer in find(LightningIndexer, architecture)]
    cached += sum(position // each.ratio * each.dim for each in keys)
    return sum(sizes.values()) + 2 * cached


def tokens_per_second(start: Context, tokens: int, *, runs: int = 7, **sampling: Any) -> float:
    """The median of `runs` calls of `decode` on copies of `start`, after one to warm up."""

    def run() -> float:
        context = start.copy()
        context.step(0)  # waits for the copy
        began = time.perf_counter()
        count = len(context.decode(tokens, stop_tokens=(), **sampling))
        return count / (time.perf_counter() - began)

    run()
    return statistics.median(run() for _ in range(runs))


def tokens_per_joule(start: Context, tokens: int, joules: Callable[[], float | None], **sampling: Any) -> float | None:
    """Over two seconds, since the card's counter moves only about ten times a second. Copying `start` is included."""
    before, count, end = joules(), 0, time.perf_counter() + 2
    while before is not None and time.perf_counter() < end:
        count += len(start.copy().decode(tokens, stop_tokens=(), **sampling))
    after = joules()
    return count / (after - before) if before is not None and after is not None and after > before else None
