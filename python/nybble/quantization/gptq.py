"""Rounding a matrix so that its outputs change least: GPTQ (arXiv:2210.17323), with fixed scales and in static order.

With X the inputs in the original model and Y those in the quantized one, Q is to minimize |X W' - Y Q'|. So a matrix
also makes up for the errors of those before it, as in GPTAQ (arXiv:2504.02692) and Qronos (arXiv:2505.11695).
"""

from dataclasses import dataclass

import numpy as np

from nybble.quantization.grids import Grid, Packed
from nybble.reference.types import Floats

_WEIGHTS_AT_ONCE = 1 << 24  # rows do not depend on each other, so a large matrix is rounded in slices
_LARGEST = 2.0**126  # above it, a weight that is rounded up could be infinite
_BLOCK, _RUN = 256, 16  # columns whose errors are passed on together
_LEAST_DAMPING, _DAMPING = 0.01, 1.0  # of a column's energy; the second is times columns / tokens
_PRIOR_TOKENS = 32  # with so many, a column's own energy counts as much as the median's
_LOUDEST = 1e4  # the most energy that a column keeps, in medians
_CORRECTION = 0.4  # of the change that would best undo the inputs' drift in the sample. All of it overfits


@dataclass
class Moments:
    """What rounding needs to know of a matrix's inputs."""

    gram: Floats  # Y'Y
    drift: Floats  # Y'(X - Y)
    tokens: float

    @classmethod
    def of(cls, original: Floats, quantized: Floats) -> "Moments":
        return cls(quantized.T @ quantized, quantized.T @ (original - quantized), len(quantized))


def round_to_nearest(matrix: Floats, grid: Grid) -> Packed:
    """With searched scales. The matrix may be of any float type."""
    multiplier, parts = grid.multiplier(peak(matrix)), []
    for rows in _slices(matrix):
        columns = rows.T.astype(np.float32, order="C") / multiplier
        scales = grid.search(columns, np.ones(len(columns), np.float32))
        levels = grid.nearest(columns.reshape(len(scales), -1, len(rows)) / scales[:, None])
        parts.append(grid.pack(levels.reshape(columns.shape), scales, multiplier))
    return Packed(*map(np.concatenate, zip(*parts, strict=True)))


def round_in_place(matrix: Floats, grid: Grid, moments: Moments) -> Packed:
    """Leaves the quantized values in `matrix`."""
    gram, gains = _damped(moments)
    order = np.argsort(gram.diagonal(), kind="stable")  # the most active column is last, and is rounded first
    restore = np.argsort(order)
    gram = gram[np.ix_(order, order)]
    factor: Floats = np.linalg.cholesky(gram)
    del gram
    importance = np.square(factor.diagonal())[restore]  # what an error costs once later columns have absorbed some
    groups = order // (grid.group_size or len(order))
    multiplier, parts = grid.multiplier(peak(matrix)), []
    for rows in _slices(matrix):
        columns = np.divide(rows.T, multiplier, order="C")
        drift = gains * (moments.drift @ (gains * columns))
        target = columns[order] + _CORRECTION * _solve(factor, drift[order])
        scales = grid.search(target[restore], importance)
        levels = _round_columns(target, scales[groups], factor, grid)[restore]
        rows[:] = (levels.reshape(len(scales), -1, len(rows)) * scales[:, None]).reshape(levels.shape).T * multiplier
        parts.append(grid.pack(levels, scales, multiplier))
    return Packed(*map(np.concatenate, zip(*parts, strict=True)))


def _damped(moments: Moments) -> tuple[Floats, Floats]:
    """The Gram matrix of the inputs times some gains, made positive definite, and those gains, ``[K, 1]``.

    A few columns can have a million times the energy of the rest, which would then be bent to absorb their errors
    through chance correlations. So the gains turn these down, and each column is damped by a share of its own energy.
    Damping grows as tokens get fewer, and without any the result is that of rounding to nearest.
    """
    energy, tokens = moments.gram.diagonal().astype(np.float64), max(moments.tokens, 1)
    median = np.median(energy[energy > 0]) if energy.any() else 1
    gains = (np.maximum(median, energy / _LOUDEST) ** -0.5).astype(np.float32)[:, None]
    gram = moments.gram * gains
    gram *= gains.T
    share = _LEAST_DAMPING + _DAMPING * len(gram) / tokens
    gram[np.diag_indices_from(gram)] += share * (gram.diagonal() + _PRIOR_TOKENS / tokens) + _LEAST_DAMPING
    return gram, gains


def _solve(factor: Floats, b: Floats) -> Floats:
    """Turns `b` into the x of ``factor @ factor.T @ x = b``. NumPy has no triangular solver."""
    blocks = [slice(start, start + _BLOCK // 4) for start in range(0, len(b), _BLOCK // 4)]
    inverses = [np.linalg.inv(factor[block, block]) for block in blocks]
    for block, inverse in zip(blocks, inverses, strict=True):
        b[block] = inverse @ (b[block] - factor[block, : block.start] @ b[: block.start])
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        b[block] = inverse.T @ (b[block] - factor[block.stop :, block].T @ b[block.stop :])
    return b


def _round_columns(target: Floats, scales: Floats, factor: Floats, grid: Grid) -> Floats:
    """The levels, from the last column to the first. Each absorbs what it can of the errors so far.

    With H = L L', the loss is the sum over j of |sum over i >= j of L[i, j] error[i]|^2, and column j is rounded so as
    to make term j least. This is GPTQ's result, without its inverse of H.
    """
    levels, errors, pivots = np.empty_like(target), np.empty_like(target), factor.diagonal()

    def round_range(start: int, stop: int, wanted: Floats, steps: tuple[int, ...]) -> None:
        """`wanted` has taken in the errors from `stop` on. Those within the range are passed on in ever fewer rows."""
        for first in reversed(range(start, stop, steps[0])):
            last = min(first + steps[0], stop)
            own = factor[last:stop, first:last].T / pivots[first:last, None] @ errors[last:stop]
            own += wanted[first - start : last - start]
            if steps[0] > 1:
                round_range(first, last, own, steps[1:])
            else:
                levels[first] = grid.nearest(own[0] / scales[first])
                errors[first] = target[first] - levels[first] * scales[first]

    round_range(0, len(target), target, (_BLOCK, _RUN, 1))
    return levels


def peak(matrix: Floats) -> float:
    largest = float(np.max([np.abs(rows.astype(np.float32, copy=False)).max() for rows in _slices(matrix)]))
    if not largest <= _LARGEST:
        raise ValueError(f"matrix holds NaN, infinity or a value above {_LARGEST:g}")
    return largest


def _slices(matrix: Floats) -> list[Floats]:
    step = max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1)
    return [matrix[start : start + step] for start in range(0, len(matrix), step)]
