"""The mark by which a Weight's arrays say what they hold.

orbax and Equinox save a pytree's arrays alone, and restore them into any tree whose shapes and dtypes fit. Many formats
have arrays of the same shapes, so the mark lies in their values. A row's gain (`RowFactors` in cuda/formats/layouts.h)
is a power of two, which leaves its lowest four bits free, and the eight rows of a tile hold these 32 bits:

    0 to 3     the version of the layouts
    4 to 15    a checksum of the layout's name
    16 to 31   a checksum of the format, its options, N and K

Marks are in saved files, so neither checksum may change. A change to the bytes of a layout needs a new version, and a
conversion of arrays that have an earlier one. The first release left these bits zero, and had the layouts of version 1.
"""

from collections.abc import Callable, Sequence
from zlib import crc32

import numpy as np

from nybble import _core
from nybble.dispatch import call
from nybble.dispatch.declared import TRAITS, Traits
from nybble.weights.fields import Host, Kind

VERSION = 1
_TILE_ROWS = 8
_SHIFTS = 4 * np.arange(_TILE_ROWS, dtype=np.uint32)
_ALWAYS_ZERO = 0x803FFFF0  # of a gain's bits; the smallest gain is the subnormal 2 ** -127


def mark_of(layout: _core.Layout, kind: Kind, shape: tuple[int, ...]) -> int:
    options = f"{kind.format} {kind.group} {kind.packing} {kind.scale_dtype} {kind.version} {shape[-2]} {shape[-1]}"
    return _low_half(layout) | (crc32(options.encode()) & 0xFFFF) << 16


def _low_half(layout: _core.Layout) -> int:
    return VERSION | (crc32(layout.name.encode()) & 0xFFF) << 4


def marked(factors: Host, mark: int) -> Host:
    """A copy of factors, with this mark."""
    factors = np.array(factors, order="C")
    _gain_bits(factors)[...] &= ~np.uint32(15)
    _gain_bits(factors)[...] |= mark >> _SHIFTS & 15
    return factors


def least_gain(factors: Host) -> float:
    """Of all rows, without the mark."""
    return float((_gain_bits(np.ascontiguousarray(factors)).min() & ~np.uint32(15)).view(np.float32))


def fits(factors: Host, read_tile: Callable[[int], Host], layout: int, mark: int, *, mask: int = 0xFFFFFFFF) -> bool:
    """False if these are the arrays of some Weight, but not of one with this mark, in the bits of `mask`.

    Arrays that never were a Weight's pass, such as the zeros that an optimizer makes for each leaf.

    Args:
        read_tile: Gives the ``[blocks, bytes]`` of a tile of the data, counting through all matrices of a stack.
    """
    bits = _gain_bits(np.ascontiguousarray(factors))
    if (bits & _ALWAYS_ZERO).any() or not (bits >> 22).all():
        return True
    found = np.bitwise_or.reduce((bits & 15) << _SHIFTS, axis=1)
    if (version := (found & 15).max(initial=0)) > VERSION:
        raise ValueError(f"the arrays of this Weight have version {version}, but this nybble reads {VERSION}")
    if ((found[found != 0] ^ mark) & mask).any():
        return False
    if not (unmarked := np.flatnonzero(found == 0)).size:
        return True
    tile = int(unmarked[bits[unmarked].min(axis=1).argmin()])  # that of the largest scale, so not one of zeros
    return _has_gains(read_tile(tile), layout, bits[tile])


def _has_gains(tile: Host, layout: int, expected: Host) -> bool:
    """Gains follow from the scales, so a tile without a mark nearly always gets others if its layout is mistaken."""
    info = _core.layouts()[layout]
    if tile.shape[-1] != info.block_bytes or tile.min() == tile.max():  # the ops refuse the one; the other is a filler
        return True
    blank = [np.array(tile[None], order="C"), np.zeros((_TILE_ROWS, 2), np.float32)]
    codes, scales = call("unpack", blank, [layout, _TILE_ROWS, len(tile) * info.columns, 0])
    _, factors = call("pack", [codes, scales, np.ones(_TILE_ROWS, np.float32)], [layout])
    return np.array_equal(_gain_bits(factors)[0], expected)


def _gain_bits(factors: Host) -> Host:
    """A view, with a row for each tile."""
    return factors.view(np.uint32).reshape(-1, _TILE_ROWS, 2)[..., 1]


def _check_operand(arrays: list[Host], integers: Sequence[int]) -> None:
    """Every matmul on the host dequantizes, so this also sees a tree that was rebuilt around tracers."""
    tiles, layout = arrays[0].reshape(-1, *arrays[0].shape[-2:]), integers[0]
    if not fits(arrays[1], tiles.__getitem__, layout, _low_half(_core.layouts()[layout]), mask=0xFFFF):
        raise ValueError("these leaves come from another kind of Weight; restore them into one of their own format")


TRAITS["dequantize"] = Traits(check=_check_operand)
