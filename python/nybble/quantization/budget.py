"""Spending a budget of bits: which matrices get eight in place of four.

Matrices of one role, in one third of the model's depth, form a set. Each set is rounded alone, and the divergence that
this causes is measured. The sets that cost most for their size are widened first.
"""

import re
from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from nybble.checkpoint.compressed import Scheme
from nybble.layers import Architecture, Linear, Tensor, find
from nybble.quantization.comparison import divergences
from nybble.quantization.gptq import round_to_nearest
from nybble.quantization.grids import Grid
from nybble.quantization.layerwise import Layerwise, copied, rows_of
from nybble.quantization.matrices import Matrix
from nybble.quantization.sequences import Chunk, Sample, with_caches
from nybble.reference.types import Floats

_DEPTHS = 3
_ORIGINAL = -1  # in place of a set's number
_SEQUENCES, _LENGTH = 8, 96  # of the sample, on which each set is tried
MOST_TOKENS = _SEQUENCES * _LENGTH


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
    losses = _losses(model, sets, chosen, Grid(narrow), [ids[:_LENGTH] for ids in sample[:_SEQUENCES]], advance)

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
    """The mean divergence with each set rounded. A set's activations part from the original's at its first matrix."""
    architecture, chunk = model.architecture, Chunk(model, sample)
    carries = {_ORIGINAL: chunk.entering()}
    rounded_head = None
    if architecture.head in chosen:
        with model.loaded(architecture.lm_head):
            (rounded_head,) = _rounded(model, architecture.lm_head, chosen, grid)
        if architecture.head == architecture.embedding:
            carries[len(sets) - 1] = chunk.entering(rounded_head)
    for layer in architecture.layers:
        present = find(Linear, layer)
        own = {i: here for i, linears in enumerate(sets) if (here := [each for each in linears if each in present])}
        carries |= {i: copied(carries[_ORIGINAL]) for i in own if i not in carries}
        untouched = [i for i in carries if i not in own]
        for linears, runs in [([], untouched), *((linears, [i]) for i, linears in own.items())]:
            with model.loaded(layer):
                for linear in linears:
                    _rounded(model, linear, chosen, grid)
                for i in runs:
                    carries[i] = model.run(layer, carries[i], with_caches(chunk.batch, chunk.caches_of(layer)))
        advance(1)

    model.trim()
    head = model.put(model.arrays[architecture.head.name])

    def logits(i: int) -> Floats:
        own_head = rounded_head if i != _ORIGINAL and sets[i] == [architecture.lm_head] else head
        carry = copied(carries.get(i, carries[_ORIGINAL]))
        return np.asarray(model.logits(model.head_input(carry, chunk.batch), own_head))

    expected = logits(_ORIGINAL)
    return [float(divergences(expected, logits(i)).mean()) for i in range(len(sets))]


def _rounded(model: Layerwise, linear: Linear, chosen: set[Tensor], grid: Grid) -> list[Matrix]:
    """Rounds the chosen parts of a loaded `Linear`, and gives its matrices."""
    with model.editing(linear) as matrices:
        for part, rows in rows_of(linear, matrices[0]).items():
            for matrix in matrices if part in chosen else ():
                round_to_nearest(matrix[rows], grid)
    return matrices
