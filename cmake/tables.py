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
    alignas(16) static constexpr char kValues[] = {values};
    return reinterpret_cast<const int8_t*>(kValues);
  }}
  NYBBLE_HOST_DEVICE static const uint32_t* bf16_pairs() {{
    alignas(4) static constexpr char kPairs[] = {pairs};
    return reinterpret_cast<const uint32_t*>(kPairs);
  }}{extra}
}};
"""

PICKS = """
  NYBBLE_HOST_DEVICE static const uint64_t* palettes() {{
    static constexpr uint64_t kPalettes[] = {{{bf16:#x}, {fp16:#x}, {bf16:#x}, {fp16:#x}}};
    return kPalettes;
  }}
  NYBBLE_HOST_DEVICE static const uint32_t* picks(bool fp16) {{
    alignas(16) static constexpr char kPicks[] = {picks};
    return reinterpret_cast<const uint32_t*>(kPicks) + fp16 * {words};
  }}"""


def literal(array: np.ndarray) -> str:
    """Its bytes as a string. That is one token, where lists of numbers would add seconds to each file's compilation."""
    return '"' + "".join(f"\\{byte:o}" for byte in array.tobytes()) + '"'


def palette_and_picks(halves: np.ndarray) -> tuple[int, np.ndarray]:
    """The up to eight distinct bytes of some 16-bit values, and for each value two nibbles that pick its own."""
    palette, indices = np.unique(halves.ravel().view(np.uint8), return_inverse=True)
    assert len(palette) <= 8
    return int.from_bytes(palette.tobytes(), "little"), (indices[::2] | indices[1::2] << 4).astype(np.uint8).view("<u4")


def bf16_bits(values: np.ndarray) -> np.ndarray:
    return (values.astype("<f4").view("<u4") >> 16).astype("<u2")


def picked(values: np.ndarray) -> str:
    bf16, bf16_picks = palette_and_picks(bf16_bits(values))
    fp16, fp16_picks = palette_and_picks(values.astype("<f2"))
    picks = literal(np.concatenate([bf16_picks, fp16_picks]))
    return PICKS.format(bf16=bf16, fp16=fp16, words=len(bf16_picks), picks=picks)


def table(name: str, vectors: ArrayLike, unit: float = 1.0) -> str:
    vectors = np.asarray(vectors).astype(int)
    assert (vectors.astype(np.int8) == vectors).all()
    entries, width = vectors.shape
    extra = picked(vectors * unit) if entries >= 1024 else ""
    values, pairs = literal(vectors.astype(np.int8)), literal(bf16_bits(vectors * unit))
    return TABLE.format(name=name, entries=entries, width=width, unit=unit, values=values, pairs=pairs, extra=extra)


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
    table("Iq1", np.concatenate([8 * np.asarray(grid(quants.IQ1_S)) + shift for shift in (1, -1)]), 1 / 8),
    table("Ternary", np.resize(combinations((-1, 0, 1), 4), (128, 4))),
]
header = '#pragma once\n\n#include "portable.h"\n\nnamespace nybble::tables {{\n{}\n}}\n'
Path(sys.argv[1]).write_text(header.format("".join(tables)))
