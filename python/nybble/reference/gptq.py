"""The parts of GPTQ that go column by column. `factor` is the lower Cholesky factor of the inputs' Gram matrix."""

import numpy as np

from nybble.reference.grids import nearest
from nybble.reference.types import Floats

_BLOCK, _RUN = 256, 16  # columns whose errors are passed on together


def cholesky(h: Floats) -> Floats:
    """NaN, unless `h` is positive definite."""
    try:
        factor: Floats = np.linalg.cholesky(h)
    except np.linalg.LinAlgError:
        return np.full_like(h, np.nan)
    return factor


def cholesky_solve(b: Floats, factor: Floats) -> Floats:
    """The x of ``factor @ factor.T @ x = b``. NumPy has no triangular solver."""
    x, blocks = b.copy(), [slice(start, start + _BLOCK // 4) for start in range(0, len(b), _BLOCK // 4)]
    inverses = [np.linalg.inv(factor[block, block]) for block in blocks]
    for block, inverse in zip(blocks, inverses, strict=True):
        x[block] = inverse @ (x[block] - factor[block, : block.start] @ x[: block.start])
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        x[block] = inverse.T @ (x[block] - factor[block.stop :, block].T @ x[block.stop :])
    return x


def round_columns(format: str, weights: Floats, scales: Floats, factor: Floats) -> Floats:
    """The levels of ``[K, N]`` weights, from the last input to the first. Each absorbs some of the errors so far.

    With H = L L', the loss is the sum over j of |sum over i >= j of L[i, j] error[i]|^2, and column j is rounded so as
    to make term j least. This is GPTQ's result, without its inverse of H.
    """
    levels, errors, pivots = np.empty_like(weights), np.empty_like(weights), factor.diagonal()

    def round_range(start: int, stop: int, wanted: Floats, steps: tuple[int, ...]) -> None:
        """`wanted` has taken in the errors from `stop` on. Those within the range are passed on in ever fewer rows."""
        for first in reversed(range(start, stop, steps[0])):
            last = min(first + steps[0], stop)
            own = factor[last:stop, first:last].T / pivots[first:last, None] @ errors[last:stop]
            own += wanted[first - start : last - start]
            if steps[0] > 1:
                round_range(first, last, own, steps[1:])
            else:
                levels[first] = nearest(format, own[0] / scales[first])
                errors[first] = weights[first] - levels[first] * scales[first]

    round_range(0, len(weights), weights, (_BLOCK, _RUN, 1))
    return levels
