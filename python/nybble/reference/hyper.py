"""Hyper-connections, in float32. A residual is `[M, n, D]`: n streams for each token."""

import numpy as np

from nybble.reference.activations import sigmoid, silu
from nybble.reference.norms import rms_norm
from nybble.reference.rounding import rounded
from nybble.reference.types import Floats

_ONE = np.ones(1, np.float32)


def inject(residual: Floats, y: Floats, logits: Floats) -> Floats:
    """Add a block's result ``y [M, D]`` to each stream."""
    return residual + 2 * sigmoid(logits / residual.shape[1])[..., None] * y[:, None]


def hyper_gates(
    residual: Floats, norm_weight: Floats, down: Floats, up: Floats, *, eps: float, dtype: str = "float32"
) -> tuple[Floats, Floats, Floats]:
    """The gates before their sigmoid, the logits of the rows of `down` that `up` has no columns for, and the normed
    streams. The matmuls' inputs are rounded to `dtype`."""
    tokens, streams, width = residual.shape
    normed = rounded(rms_norm(residual, norm_weight.reshape(-1, width), eps=eps, offset=1.0), dtype)
    low, logits = np.split(normed.reshape(tokens, streams * width) @ down.T, [up.shape[1]], axis=-1)
    gates = rounded(silu(low / streams), dtype) @ up.T
    return gates.reshape(residual.shape), logits, normed


def mix_streams(normed: Floats, gates: Floats) -> Floats:
    """The block's input."""
    x: Floats = (sigmoid(gates) * normed).mean(axis=1)
    return x


def recombine(residual: Floats, y: Floats, post: Floats, comb: Floats) -> Floats:
    """Stream j becomes ``post[j] * y`` plus the sum over i of ``comb[i, j] * residual[i]``."""
    mixed: Floats = post[..., None] * y[:, None] + comb.swapaxes(1, 2) @ residual
    return mixed


def sinkhorn(logits: Floats, iterations: int, eps: float) -> Floats:
    """Positive matrices whose columns sum to about 1, and whose rows come nearer to that with each iteration."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    comb: Floats = np.add(powers / powers.sum(axis=-1, keepdims=True), eps)
    for axis in [-2, *[-1, -2] * (iterations - 1)]:
        comb /= comb.sum(axis=axis, keepdims=True) + eps
    return comb


def mhc(
    residual: Floats,
    weight: Floats,
    base: Floats,
    scale: Floats,
    norm_weight: Floats,
    *,
    iterations: int,
    eps: float,
    rms_eps: float,
    norm_eps: float,
    post_scale: float,
    dtype: str = "float32",
) -> tuple[Floats, Floats, Floats]:
    """The block's input, `post` and `comb`. Only the first sees the residual rounded to `dtype`."""
    tokens, n, width = residual.shape
    products = rms_norm(residual.reshape(tokens, n * width), _ONE, eps=rms_eps) @ weight.T
    pre, post, comb = np.split(products * np.repeat(scale, [n, n, n * n]) + base, [n, 2 * n], axis=-1)
    mixed = ((sigmoid(pre) + eps)[..., None] * rounded(residual, dtype)).sum(axis=1)
    x = rms_norm(mixed, norm_weight, eps=norm_eps)
    return x, post_scale * sigmoid(post), sinkhorn(comb.reshape(tokens, n, n), iterations, eps)
