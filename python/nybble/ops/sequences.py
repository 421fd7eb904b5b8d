"""What the ops over sequences of tokens share."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble._checks import number
from nybble.dispatch import adapter_of
from nybble.dispatch.options import checked, float_bits, float_from
from nybble.frameworks import Array
from nybble.reference.recurrent import Batch
from nybble.reference.types import Floats

_DEFAULT_SCALE = -1
_LARGEST_SCALE = 1e30


def scale_bits(op: str, scale: object) -> int:
    return _DEFAULT_SCALE if scale is None else float_bits(number(f"{op}: scale", scale, 0, _LARGEST_SCALE))


def scale_from(bits: int, dim: int) -> float:
    return float(dim**-0.5) if bits == _DEFAULT_SCALE else float_from(bits)


def as_batch(array: NDArray[Any], rank: int) -> Floats:
    """A float32 copy with a batch axis, of an array that has `rank` other axes."""
    return (array[None] if array.ndim == rank else array).astype(np.float32)


def new_states(
    op: str,
    x: Array,
    batch: tuple[int, ...],
    shape: tuple[int, ...],
    stream: Any,
    offsets: Array | None,
    **pooled: Array | None,
) -> Array:
    """Zeros for each sequence. The shapes come from unchecked arrays; if they are wrong, the op says so first."""
    if any(array is not None for array in pooled.values()):
        raise ValueError(f"{op}: state is None, but slots, accepted, drafts and checkpoints need one")
    if stream is not None:
        raise ValueError(f"{op}: stream= needs a state that is ready on that stream; pass one of zeros")
    if offsets is not None:
        batch = tuple(max(size - 1, 0) for size in frameworks.shape(*checked(op, offsets=offsets))[:1])
    return adapter_of(x, op).zeros(x, (*(batch or (1,)), *shape))


def read_batch(arrays: Iterator[NDArray[Any]], present: Sequence[int], tokens: tuple[int, ...], pool: int) -> Batch:
    """Takes the offsets, slots, accepted and checkpoints that are `present`. `tokens` is ``(T,)`` or ``(batch, T)``."""
    offsets, slots, accepted, checkpoints = (next(arrays).astype(np.int64) if has else None for has in present)
    if slots is None:
        slots = np.arange(len(offsets) - 1 if offsets is not None else tokens[0] if len(tokens) > 1 else pool)
    if offsets is None:
        offsets = np.arange(len(slots) + 1) * (prod(tokens) // max(len(slots), 1))
    return Batch(offsets, slots, accepted, checkpoints)
