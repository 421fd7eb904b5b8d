"""Where each GGUF type keeps the codes and the scales of a block."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from nybble.weights.bitfields import Field, Piece, bits
from nybble.weights.fields import Host

_TWIST = 16  # the bit of a codebook's code where its signs or its shift begin


@dataclass(frozen=True)
class BlockType:
    layout: str
    columns: int
    size: int  # in bytes
    codes: "Field | Trits"
    scales: list[Field]  # the members of the layout's struct, each with its values for all of the block's records
    group: int = 128  # columns to a record
    halves: int = 1  # how many of the first members are fp16 numbers


class Trits:
    """TQ1_0's codes. A byte is a fraction whose base-3 digits are codes; four of those make an index."""

    dtype = "u4"
    _RUNS = ((0, 32, 5), (32, 16, 5), (48, 4, 4))  # first byte, bytes, digits in each

    def __init__(self) -> None:
        self._bytes = np.concatenate([np.tile(first + np.arange(n), digits) for first, n, digits in self._RUNS])
        self._digits = np.concatenate([np.arange(digits).repeat(n) for _, n, digits in self._RUNS])

    def read(self, blocks: Host) -> Host:
        fractions = blocks.take(self._bytes, axis=1) * (3**self._digits).astype(np.uint8)
        trits = (fractions.astype(np.uint16) * 3 >> 8).reshape(len(blocks), -1, 4)
        return np.asarray(sum(trits[..., i] * 3**i for i in range(4)), self.dtype)

    def write(self, blocks: Host, values: Host) -> None:
        trits = (values[..., None] // np.array([1, 3, 9, 27], self.dtype) % 3).reshape(len(blocks), -1)
        numbers = np.zeros((len(blocks), 52), self.dtype)
        for digit in range(5):
            chosen = self._digits == digit
            numbers[:, self._bytes[chosen]] += trits[:, chosen] * 3 ** (4 - digit)
        blocks[:, :52] = (numbers * 256 + 242) // 243


def _byte(pieces: list[Piece], bias: int = 0) -> Field:
    up, down = np.uint8(bias % 256), np.uint8(-bias % 256)
    return Field("u1", pieces, lambda x: x + up, lambda x: x + down) if bias else Field("u1", pieces)


def _bytes(first: int, count: int, bias: int = 0) -> Field:
    return _byte(bits(8 * (first + np.arange(count)), 8), bias)


def _half(byte: int, records: int = 2) -> Field:
    return Field("u2", bits([8 * byte] * records, 16))


def _half_over(zero: int) -> Field:
    """The fp16 at the start of a block, as a word of ZeroPoints."""
    return replace(
        _half(0, 1),
        after_reading=lambda x: x.view(np.float16).astype(np.float32).view(np.uint32) | zero,
        before_writing=lambda x: (x ^ zero).view(np.float32).astype(np.float16).view(np.uint16),
    )


def _nibbles(addresses: Host, width: int = 4) -> Field:
    return _byte(bits(addresses[::2], width) + bits(addresses[1::2], width, 4))


def _woven(first: int, count: int, width: int, run: int, to: int = 0) -> list[Piece]:
    """Runs of bytes that hold as many consecutive values in their lowest `width` bits, then in the next, and so on."""
    e, depth = np.arange(count), 8 // width
    return bits(8 * (first + e // (run * depth) * run + e % run) + e // run % depth * width, width, to)


def _stream(first: int, count: int, width: int, to: int = 0) -> list[Piece]:
    return bits(8 * first + width * np.arange(count), width, to)


def _with_parity(dtype: str, pieces: list[Piece], places: ArrayLike) -> Field:
    """Eight signs at these bits of a value, of which seven are stored: the last makes the minus signs even."""
    *stored, last = np.asarray(places).tolist()
    mask = sum(1 << place for place in stored)
    return Field(
        dtype,
        pieces,
        lambda x: (x | (np.bitwise_count(x & mask) & 1).astype(dtype) << last).view(np.uint32),
        lambda x: x.view(dtype),
    )


def _simple_types() -> dict[str, BlockType]:
    def nibbles(first: int) -> list[Piece]:
        return _woven(first, 32, 4, 16)

    d, m = _half(0, 1), _half(2, 1)
    # ggml's unsigned E4M3 ignores the sign bit, but only after it has taken the byte 0x7F for zero.
    unsigned = replace(
        _bytes(0, 4),
        after_reading=lambda x: (x & 0x7F) * (x != 0x7F),
        before_writing=lambda x: np.where(x == 0x7F, 0xFF, x),
    )
    return {
        "Q1_0": BlockType("q1_0", 128, 18, _byte(_stream(2, 128, 1)), [d]),
        "Q2_0": BlockType("q2_0", 64, 18, _byte(_stream(2, 64, 2)), [d], 64),
        "Q4_0": BlockType("int4_32", 32, 18, _byte(nibbles(2)), [_half_over(8)], 32),
        "Q4_1": BlockType("q4_1", 32, 20, _byte(nibbles(4)), [d, m], 32, halves=2),
        "Q5_0": BlockType("q5_0", 32, 22, _byte(nibbles(6) + _stream(2, 32, 1, 4)), [d], 32),
        "Q5_1": BlockType("q5_1", 32, 24, _byte(nibbles(8) + _stream(4, 32, 1, 4)), [d, m], 32, halves=2),
        "Q8_0": BlockType("int8_32", 32, 34, _bytes(2, 32, bias=128), [_half_over(128)], 32),
        "IQ4_NL": BlockType("iq4_nl", 32, 18, _byte(nibbles(2)), [d], 32),
        "MXFP4": BlockType("e2m1_e8m0_32", 32, 17, _byte(nibbles(1)), [_bytes(0, 1)], 32, halves=0),
        "NVFP4": BlockType("e2m1_e4m3_16", 64, 36, _byte(_woven(4, 64, 4, 8)), [unsigned], 16, halves=0),
    }


def _nested_types() -> dict[str, BlockType]:
    def plane(first: int, width: int, to: int = 0) -> list[Piece]:
        return _woven(first, 256, width, 32, to)

    # Q4_K's 6-bit scales and minimums: the first four of each lie in a byte, the others in its spare bits and a nibble.
    def six_bits(own: int, nibble: int, to: int) -> list[Piece]:
        whole, shared = 8 * (own + np.arange(4)), 8 * (12 + np.arange(4)) + nibble
        return bits([whole, shared], 4, to) + bits([whole + 4, whole + 6], 2, to + 4)

    k_scales = [_half(0), _half(2), Field("u2", six_bits(4, 0, 0) + six_bits(8, 4, 8))]
    q3_scales = _byte(_woven(96, 16, 4, 8) + _woven(104, 16, 2, 4, 4), bias=-32)
    xs_scales = _byte(_stream(4, 8, 4) + _stream(2, 8, 2, 4), bias=-32)
    q6_codes = _byte(_woven(0, 256, 4, 64) + plane(128, 2, 4))
    return {
        "Q2_K": BlockType("q2_k", 256, 84, _byte(plane(16, 2)), [_half(80), _half(82), _bytes(0, 16)], halves=2),
        "Q3_K": BlockType("q3_k", 256, 110, _byte(plane(32, 2) + plane(0, 1, 2)), [_half(108), q3_scales]),
        "Q4_K": BlockType("q4_k", 256, 144, _byte(plane(16, 4)), k_scales, halves=2),
        "Q5_K": BlockType("q5_k", 256, 176, _byte(plane(48, 4) + plane(16, 1, 4)), k_scales, halves=2),
        "Q6_K": BlockType("q6_k", 256, 210, q6_codes, [_half(208), _bytes(192, 16)]),
        "IQ4_XS": BlockType("iq4_xs", 256, 136, _byte(_woven(8, 256, 4, 16)), [_half(0), xs_scales]),
        "TQ1_0": BlockType("tq1_0", 256, 54, Trits(), [_half(52)]),
        "TQ2_0": BlockType("tq2_0", 256, 66, _byte(plane(0, 2)), [_half(64)]),
    }


def _codebook_types() -> dict[str, BlockType]:
    v, j = np.arange(32), np.arange(8)  # a block's runs of 8 columns, and of 32
    run, place = v // 4, v % 4
    d, eight_signs = _half(0), _TWIST + np.arange(8)

    iq2_xxs = bits(16 + 64 * run + 8 * place, 8) + bits(48 + 64 * run + 7 * place, 7, _TWIST)
    iq2_xs = bits(16 + 16 * v, 9) + bits(25 + 16 * v, 7, _TWIST)
    iq2_s = _stream(2, 32, 8) + _stream(66, 32, 2, 8) + _stream(34, 32, 8, _TWIST)
    # Eight signs span two of IQ3_XXS's codes, so those are read as one 64-bit value.
    signs = 8 * 66 + 32 * run + 7 * place
    iq3_xxs = bits(16 + 16 * v, 8) + bits(signs, 4, _TWIST) + bits(24 + 16 * v, 8, 32) + bits(signs + 4, 3, 32 + _TWIST)
    iq3_xxs_signs = _TWIST + j % 4 + j // 4 * 32
    iq3_s = _stream(2, 64, 8) + _stream(66, 64, 1, 8) + _stream(74, 64, 4, _TWIST)
    iq1_s = _stream(2, 32, 8) + bits(8 * 34 + 16 * run + 3 * place, 3, 8) + bits(8 * 34 + 16 * run + 15, 1, _TWIST)
    iq1_m = _stream(0, 32, 8) + bits(8 * 32 + 4 * v, 3, 8) + bits(8 * 32 + 4 * v + 3, 1, _TWIST)
    iq1_m_d = Field("u2", [piece for i in range(4) for piece in bits([8 * 48 + 16 * i + 12] * 2, 4, 4 * i)])
    parts = {
        "IQ2_XXS": (66, _with_parity("u4", iq2_xxs, eight_signs), d, _nibbles(48 + 64 * j + 28)),
        "IQ2_XS": (74, _with_parity("u4", iq2_xs, eight_signs), d, _bytes(66, 8)),
        "IQ2_S": (82, Field("u4", iq2_s), d, _bytes(74, 8)),
        "IQ3_XXS": (98, _with_parity("u8", iq3_xxs, iq3_xxs_signs), d, _nibbles(8 * 66 + 32 * j + 28)),
        "IQ3_S": (110, Field("u4", iq3_s), d, _bytes(106, 4)),
        "IQ1_S": (50, Field("u4", iq1_s), d, _nibbles(8 * 34 + 16 * j + 12, 3)),
        "IQ1_M": (56, Field("u4", iq1_m), iq1_m_d, _nibbles((8 * 48 + 16 * run + 3 * place)[:16], 3)),
    }
    return {name: BlockType(name.lower(), 256, size, codes, scales) for name, (size, codes, *scales) in parts.items()}


@cache
def block_types() -> dict[str, BlockType]:
    return _simple_types() | _nested_types() | _codebook_types()
