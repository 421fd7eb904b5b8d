"""Writes the header of codebooks, with the values that the gguf package holds."""

import itertools
import sys
from pathlib import Path

import numpy as np
from gguf import quants
from numpy.typing import ArrayLike

TABLE = """
struct {name} {{
  static constexpr int kEntries = {entries}, kWidth = {width};
  static constexpr float kUnit = {unit}f;
  NYBBLE_HOST_DEVICE static const int8_t* values() {{
    alignas(16) static constexpr int8_t kValues[] = {{{values}}};
    return kValues;
  }}
}};
"""


def table(name: str, vectors: ArrayLike, unit: float = 1.0) -> str:
    vectors = np.asarray(vectors).astype(int)
    entries, width = vectors.shape
    return TABLE.format(name=name, entries=entries, width=width, unit=unit, values=",".join(map(str, vectors.flat)))


def grid(kind: type) -> ArrayLike:
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape)


def combinations(levels: ArrayLike, width: int) -> ArrayLike:
    """Every vector of these levels. The first place is the lowest digit of the index."""
    return [vector[::-1] for vector in itertools.product(levels, repeat=width)]


# The units let every type's scale be d * (2u + 1).
tables = [
    table("Iq4", combinations(quants.IQ4_NL.kvalues, 2)),
    table("Iq3S", grid(quants.IQ3_S)),
    table("Iq3Xxs", grid(quants.IQ3_XXS), 1 / 4),
    table("Iq2S", grid(quants.IQ2_S), 1 / 8),
    table("Iq2Xs", grid(quants.IQ2_XS), 1 / 8),
    table("Iq2Xxs", grid(quants.IQ2_XXS), 1 / 8),
    table("Iq1", grid(quants.IQ1_S)),
    table("Ternary", np.resize(combinations((-1, 0, 1), 4), (128, 4))),
]
header = '#pragma once\n\n#include "portable.h"\n\nnamespace nybble::tables {{\n{}\n}}\n'
Path(sys.argv[1]).write_text(header.format("".join(tables)))
