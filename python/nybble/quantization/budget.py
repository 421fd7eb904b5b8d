"""Spending a budget of bits: which matrices get eight in place of four.

Matrices of one role, in one third of the model's depth, form a set. Each set is rounded alone, and the divergence that
this causes is measured. The sets that cost most for their size are widened first.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from math import prod

import numpy as np

from nybble.checkpoint.compressed import Scheme
from nybble.layers import Architecture, Linear, Tensor, find
from nybble.quantization.calibration import Sample
from nybble.quantization.comparison import divergences
from nybble.quantization.gptq import round_to_nearest
from nybble.quantization.grids import Grid
from nybble.quantization.layerwise import Layerwise, Sequences, rows_of
from nybble.reference.types import Floats
from nybble.weights import dequantize

_DEPTHS = 3
_SEQUENCES, _LENGTH = 8, 96  # of the sample, on which each set is tried


def spare_bits(bits: float, tensors: Sequence[Tensor], narrow: Scheme) -> float:
    """What is left of a mean of `bits` for each weight, if all are narrow."""
    least, count = sum(narrow.bits(tensor.shape) for tensor in tensors), sum(prod(tensor.shape) for tensor in tensors)
    if not least <= bits * count:
        raise ValueError(f"--bits is {bits:g}, but {narrow.format} alone takes {np.ceil(100 * least / count) / 100:g}")
    return bits * count - least


def widened(
    model: Layerwise,
    tensors: Sequence[Tensor],
    schemes: tuple[Scheme, Scheme],
    bits: float,
    sample: Sample,
    advance: Callable[[int], None],
) -> list[str]:
    """The names of the tensors that get the second scheme. `advance` counts the layers."""
    (narrow, wide), chosen = schemes, set(tensors)
    sets = _sets(model.architecture, chosen)
    losses = _losses(model, sets, chosen, Grid.of(narrow), [ids[:_LENGTH] for ids in sample[:_SEQUENCES]], advance)

    def cost(linear: Linear) -> int:
        return sum(wide.bits(part.shape) - narrow.bits(part.shape) for part in linear.parts if part in chosen)

    def spend(order: list[int]) -> tuple[float, list[str]]:
        """The divergence that is saved, and on which tensors. A `Linear` is widened whole, and stays one GEMM."""
        spare, saved, names = spare_bits(bits, tensors, narrow), 0.0, []
        for rate, linear in ((rates[i], each) for i in order for each in sets[i]):
            if cost(linear) <= spare:
                spare, saved = spare - cost(linear), saved + rate * cost(linear)
                names += [part.name for part in linear.parts if part in chosen]
        return saved, names

    rates = [loss / sum(map(cost, linears)) for loss, linears in zip(losses, sets, strict=True)]
    order = sorted(range(len(sets)), key=lambda i: -rates[i])
    # The head is so large that a few better buys could crowd it out, so it is also tried first.
    return max(spend(order), spend(sorted(order, key=lambda i: sets[i] != [model.architecture.lm_head])))[1]


def _sets(architecture: Architecture, chosen: set[Tensor]) -> list[list[Linear]]:
    sets: dict[tuple[str, int], list[Linear]] = {}
    for i, layer in enumerate(architecture.layers):
        for linear in dict.fromkeys(find(Linear, layer)):
            if not chosen.isdisjoint(linear.parts):
                role = re.sub(r"\.\d+\.", ".", linear.parts[0].name)
                sets.setdefault((role, _DEPTHS * i // len(architecture.layers)), []).append(linear)
    return [*sets.values(), *([[architecture.lm_head]] if architecture.head in chosen else [])]


def _losses(
    model: Layerwise,
    sets: list[list[Linear]],
    chosen: set[Tensor],
    grid: Grid,
    sample: Sample,
    advance: Callable[[int], None],
) -> list[float]:
    """The mean divergence with each set rounded. A set's stream parts from the original's at its first matrix."""
    architecture, tokens = model.architecture, list(chain(*sample))
    original, streams = model.embed(tokens), dict[int, Floats]()
    head = _rounded(model.arrays[architecture.head.name], grid) if architecture.head in chosen else None
    if head is not None and architecture.head == architecture.embedding:
        streams[len(sets) - 1] = model.embed(tokens, head)
    for layer in architecture.layers:
        own = find(Linear, layer)
        streams |= {i: original.copy() for i, linears in enumerate(sets) if linears[0] in own}
        with model.loaded(layer):
            for linears, stream in [([], original), *((sets[i], stream) for i, stream in streams.items())]:
                with _rounding([linear for linear in linears if linear in own], chosen, grid):
                    model.run(layer, stream, Sequences([layer], list(map(len, sample))).append(sample))
        advance(1)
    expected = model.logits(original)
    heads = [head if linears == [architecture.lm_head] else None for linears in sets]
    return [
        float(divergences(expected, model.logits(streams.get(i, original), heads[i])).mean()) for i in range(len(sets))
    ]


@contextmanager
def _rounding(linears: list[Linear], chosen: set[Tensor], grid: Grid) -> Iterator[None]:
    originals = [linear.weights for linear in linears]
    for linear in linears:
        linear.weights = [linear.weight.copy()]
        for part, rows in rows_of(linear).items():
            for matrix in linear.weight.reshape(-1, *linear.weight.shape[-2:]) if part in chosen else ():
                matrix[rows] = _rounded(matrix[rows], grid)
    yield
    for linear, weights in zip(linears, originals, strict=True):
        linear.weights = weights


def _rounded(matrix: Floats, grid: Grid) -> Floats:
    return np.asarray(dequantize(grid.weight(round_to_nearest(matrix, grid), matrix.shape[1])))
