"""Rounding a matrix so that its outputs change least: GPTQ (arXiv:2210.17323), with fixed scales and in static order.

With X the inputs in the original model and Y those in the quantized one, Q is to minimize |X W' - Y Q'|. So a matrix
also makes up for the errors of those before it, as in GPTAQ (arXiv:2504.02692) and Qronos (arXiv:2505.11695).

Matrices are on either device, and vectors on the host.
"""

from dataclasses import dataclass

import numpy as np

from nybble.ops import calibration as ops
from nybble.quantization.grids import Grid, Packed
from nybble.quantization.matrices import Matrix, apply
from nybble.reference.types import Floats

_WEIGHTS_AT_ONCE = 1 << 24  # rows do not depend on each other, so a large matrix is rounded in slices
_LARGEST = 2.0**126  # above it, a weight that is rounded up could be infinite
_LEAST_DAMPING, _DAMPING = 0.01, 1.0  # of a column's energy; the second is times columns / tokens
_PRIOR_TOKENS = 32  # with so many, a column's own energy counts as much as the median's
_LOUDEST = 1e4  # the most energy that a column keeps, in medians
_CORRECTION = 0.4  # of the change that would best undo the inputs' drift in the sample. All of it overfits


class UnfitInputsError(ValueError):
    """A matrix cannot be calibrated on its inputs, and could not in another run."""


@dataclass
class Moments:
    """What rounding needs to know of a matrix's inputs."""

    gram: Matrix  # Y'Y
    drift: Matrix  # Y'(X - Y)
    tokens: float

    @classmethod
    def of(cls, original: Matrix, quantized: Matrix) -> "Moments":
        return cls(quantized.T @ quantized, quantized.T @ (original - quantized), len(quantized))


def round_to_nearest(matrix: Matrix, grid: Grid) -> None:
    """In place, with searched scales."""
    multiplier, width = grid.multiplier(peak(matrix)), matrix.shape[1]
    size = grid.group_size or width
    for rows in _slices(matrix):
        columns = np.divide(rows.T, multiplier, order="C")
        scales = apply(ops.search_scales, columns, np.ones((width, 1), np.float32), grid.format, size)
        steps = scales[np.arange(width) // size]
        rows[:] = (apply(ops.round_columns, columns, steps, grid.format) * steps).T * multiplier


def round_in_place(matrix: Matrix, grid: Grid, moments: Moments) -> Packed:
    """Leaves the quantized values in `matrix`."""
    if not np.isfinite([_largest(moments.gram), _largest(moments.drift)]).all():
        raise UnfitInputsError("its inputs overflow")
    gram, gains = _damped(moments)
    order = np.argsort(gram.diagonal(), kind="stable")  # the most active column is last, and is rounded first
    restore = np.argsort(order)
    gram = gram[order][:, order]
    factor = apply(ops.cholesky, gram)
    del gram
    importance = np.square(factor.diagonal())[
        restore, None
    ]  # what an error costs once later columns have absorbed some
    if not (importance > 0).all():
        raise UnfitInputsError("the moments of its inputs are singular")
    multiplier, size, parts = grid.multiplier(peak(matrix)), grid.group_size or len(order), []
    for rows in _slices(matrix):
        columns = np.divide(rows.T, multiplier, order="C")
        drift = gains * (moments.drift @ (gains * columns))
        target = columns[order] + _CORRECTION * apply(ops.cholesky_solve, drift[order], factor)
        scales = apply(ops.search_scales, target[restore], importance, grid.format, size)
        levels = apply(ops.round_columns, target, scales[order // size], grid.format, factor)[restore]
        rows[:] = (levels * scales[np.arange(len(order)) // size]).T * multiplier
        parts.append(grid.pack(np.asarray(levels.T), np.asarray(scales.T), multiplier))
    return Packed(*map(np.concatenate, zip(*parts, strict=True)))


def _damped(moments: Moments) -> tuple[Matrix, Floats]:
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
    share, diagonal = _LEAST_DAMPING + _DAMPING * len(gram) / tokens, gram.diagonal()
    np.fill_diagonal(gram, diagonal + (share * (diagonal + _PRIOR_TOKENS / tokens) + _LEAST_DAMPING))
    return gram, gains


def peak(matrix: Matrix) -> float:
    if not (largest := _largest(matrix)) <= _LARGEST:
        raise ValueError(f"matrix holds NaN, infinity or a value above {_LARGEST:g}")
    return largest


def _largest(matrix: Matrix) -> float:
    return float(np.asarray(apply(ops.row_peaks, matrix)).max())


def _slices(matrix: Matrix) -> list[Matrix]:
    step = max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1)
    return [matrix[start : start + step] for start in range(0, len(matrix), step)]
