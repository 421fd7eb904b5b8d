"""Mixtures of experts, in float32."""

import numpy as np
from numpy.typing import NDArray

from nybble.reference import activations
from nybble.reference.types import Floats


def route(
    logits: Floats, top_k: int, *, sigmoid: bool = False, renormalize: bool = True, bias: Floats | None = None
) -> tuple[NDArray[np.int32], Floats]:
    """The best `top_k` experts of each row, best first, and their scores. `bias` changes the choice alone."""
    if sigmoid:
        scores = activations.sigmoid(logits)
    else:
        scores = np.exp(logits - np.fmax.reduce(logits, axis=-1, keepdims=True))
        scores /= scores.sum(axis=-1, keepdims=True)
    keys = logits if bias is None else scores + bias
    ids = np.argsort(-keys, axis=-1, kind="stable")[..., :top_k]  # NaN sorts last
    weights = np.take_along_axis(scores, ids, axis=-1)
    if renormalize:
        total = weights.sum(axis=-1, keepdims=True)
        weights = np.divide(weights, total, out=np.zeros_like(weights), where=total != 0)
    return ids.astype(np.int32), weights
