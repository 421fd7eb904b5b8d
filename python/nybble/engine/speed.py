"""Measuring decode speed, by the wall clock and through the public `Context`."""

import statistics
import time
from collections.abc import Callable
from math import prod
from typing import Any

from nybble.engine.context import Context
from nybble.models.description import Architecture, Attention


def bytes_per_token(architecture: Architecture, position: int) -> int:
    """The least that a step must read in 16 bits: the weights, and the keys and values before `position`."""
    weights = sum(prod(tensor.shape) for tensor in architecture.tensors())
    if architecture.head != architecture.embedding:
        weights -= prod(architecture.embedding.shape)
    mixers = [layer.mixer for layer in architecture.layers if isinstance(layer.mixer, Attention)]
    return 2 * (weights + position * sum(2 * mixer.kv_heads * mixer.head_dim for mixer in mixers))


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
