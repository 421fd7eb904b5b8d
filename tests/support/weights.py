"""Random weights in every stored format, with their values from gguf, ml_dtypes and plain arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np

from nybble.weights import Weight

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble of a word


class Stored(NamedTuple):
    """The arguments of an importer, and the matrix that they mean."""

    importer: Callable
    arguments: dict
    values: np.ndarray

    def weight(self):
        return self.importer(**self.arguments)


def to_words(fields, bits, order=None):
    """Fields along the last axis, from the low bits of each int32 up."""
    per_word = 32 // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % per_word)]).reshape(len(fields), -1, per_word)
    words = np.zeros(fields.shape[:2], np.uint32)
    for place, i in enumerate(order or range(per_word)):
        words |= fields[..., i].astype(np.uint32) << place * bits
    return words.view(np.int32)


def _spread(scales, k, group):
    return scales.astype(np.float32)[:, np.arange(k) // group]


def _scales(rng, n, k, group, spread, dtype):
    """Such that codes with this root mean square make rows of norm about 1."""
    return (rng.uniform(0.5, 1.5, (n, -(-k // group))) / (spread * k**0.5)).astype(dtype)


def _e2m1(rng, n, k):
    codes = rng.integers(0, 16, (n, k), np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, np.arange(16, dtype=np.uint8).view(E2M1).astype(np.float32)[codes]


def _e4m3(rng, n, k):
    codes = rng.integers(0, 0x7F, (n, k), np.uint8) | rng.integers(0, 2, (n, k), np.uint8) << 7
    return codes, np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)[codes]


def _dense(rng, n, k, dtype):
    matrix = (rng.standard_normal((n, k), np.float32) / k**0.5).astype(dtype)
    return Stored(Weight.from_dense, {"matrix": matrix}, matrix.astype(np.float32))


def _nvfp4(rng, n, k):
    codes, values = _e2m1(rng, n, k)
    scales, global_scale = rng.uniform(20, 448, (n, k // 16)).astype(E4M3), np.float32(rng.uniform(1, 2) / 1e3 / k**0.5)
    scales.view(np.uint8).flat[2::5] |= 0x80  # E4M3 has a sign, though quantizers leave it clear
    arguments = {"codes": codes, "scales": scales.view(np.uint8), "global_scale": np.array(global_scale)}
    return Stored(Weight.from_nvfp4, arguments, values * _spread(scales, k, 16) * global_scale)


def _fp4(rng, n, k, group):
    (codes, values), scales = _e2m1(rng, n, k), _scales(rng, n, k, group, 3, np.float16)
    arguments = {"codes": codes, "scales": scales, "group_size": group}
    return Stored(Weight.from_fp4, arguments, values * _spread(scales, k, group))


def _mx(rng, n, k, importer, elements, spread):
    codes, values = elements(rng, n, k)
    scales = (rng.integers(-2, 2, (n, k // 32)) + 127 - round(np.log2(spread * k**0.5))).astype(np.uint8)
    values = values * _spread(scales.view(ml_dtypes.float8_e8m0fnu), k, 32)
    return Stored(importer, {"codes": codes, "scales": scales}, values)


def _fp8(rng, n, k, per):
    codes, values = _e4m3(rng, n, k)
    if per == "block":
        scales = _scales(rng, -(-n // 128), k, 128, 100, np.float32)
        values = values * _spread(scales, k, 128)[np.arange(n) // 128]
        return Stored(Weight.from_fp8, {"codes": codes, "scales": scales, "block_size": [128, 128]}, values)
    scales = _scales(rng, n, k, k, 100, np.float32)
    scales = scales if per == "row" else np.array(scales[0, 0])
    return Stored(Weight.from_fp8, {"codes": codes, "scales": scales}, values * scales)


def _integers(rng, n, k, packing, bits=4, group=128, dtype=np.float16, zeros=True, shuffled=False, version=1):
    size, middle = group if group > 0 else k, 1 << bits - 1
    codes, scales = rng.integers(0, 2 * middle, (n, k), np.uint8), _scales(rng, n, k, size, 0.7 * middle, dtype)
    points = rng.integers(0, 2 * middle, scales.shape) if zeros else np.full(scales.shape, middle)
    g_idx = np.arange(k, dtype=np.int32) // size
    g_idx = rng.permutation(g_idx) if shuffled else g_idx
    values = (codes - points.astype(np.float32)[:, g_idx]) * scales.astype(np.float32)[:, g_idx]
    options = {"group_size": group} | ({"g_idx": g_idx} if shuffled else {})
    if packing == "awq":
        words = {"qweight": to_words(codes.T, 4, AWQ_ORDER), "qzeros": to_words(points.T, 4, AWQ_ORDER)}
        return Stored(Weight.from_awq, {**words, "scales": scales.T, **options}, values)
    if packing == "gptq":
        less = {4: 0x11111111, 8: 0x01010101}[bits] if version == 1 else 0
        words = {"qweight": to_words(codes, bits).T, "qzeros": to_words(points.T, bits) - np.int32(less)}
        options |= {"bits": bits, "version": version}
        return Stored(Weight.from_gptq, {**words, "scales": scales.T, **options}, values)
    options |= {"bits": bits, "columns": k} | ({"zero_points": to_words(points.T, bits).T} if zeros else {})
    return Stored(Weight.from_integers, {"packed": to_words(codes, bits), "scales": scales, **options}, values)


# The bytes where a block has its fp16 numbers, if not just the first two.
_HALVES = {
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
}


def _set_scales(name, blocks, rng, size):
    """Give random blocks finite scales of about this size."""
    d = (rng.uniform(0.5, 1.5, (len(blocks), 2)) * size).astype(np.float16)
    if name == "MXFP4":
        blocks[:, 0] = rng.integers(-2, 2, len(blocks)) + 127 + round(np.log2(size))
    elif name == "NVFP4":
        blocks[:, :4] = (rng.uniform(0.5, 1.5, (len(blocks), 4)) * size).astype(E4M3).view(np.uint8)
    elif name == "IQ1_M":
        for i in range(4):
            blocks[:, 49 + 2 * i] = blocks[:, 49 + 2 * i] & 15 | (d[:, 0].view(np.uint16) >> 4 * i & 15) << 4
    else:
        signed = d * rng.choice(np.float16([-1, 1]), (len(blocks), 1))
        if name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"):  # minimums that center the codes, as real ones do
            signed[:, 1] *= {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}[name]
        for i, byte in enumerate(_HALVES.get(name, (0,))):
            blocks[:, byte : byte + 2] = signed[:, i : i + 1].view(np.uint8)
    return blocks


def _gguf(rng, n, k, name):
    kind = gguf.GGMLQuantizationType[name]
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    sample = gguf.quants.dequantize(_set_scales(name, rng.integers(0, 256, (16, size), np.uint8), rng, 1), kind)
    blocks = rng.integers(0, 256, (n * k // columns, size), np.uint8)
    blocks = _set_scales(name, blocks, rng, 1 / (np.sqrt(np.mean(sample**2)) * k**0.5)).reshape(n, -1)
    if name == "TQ1_0":  # 256 bytes spell 243 numbers, so let the encoder choose
        blocks = gguf.quants.quantize(gguf.quants.dequantize(blocks, kind), kind)
    return Stored(partial(Weight.from_gguf, type=name), {"blocks": blocks}, gguf.quants.dequantize(blocks, kind))


def _newest_gguf(rng, n, k, name):
    """The gguf package reads neither of these. A block is an fp16 and 16 bytes of codes, lowest bits first."""
    bits, levels = {"Q1_0": (1, [-1, 1]), "Q2_0": (2, [-1, 0, 1, 2])}[name]
    codes, scales = rng.integers(0, 1 << bits, (n, k), np.uint8), _scales(rng, n, k, 128 // bits, 1, np.float16)
    parts = scales[..., None].view(np.uint8), to_words(codes, bits).view(np.uint8).reshape(n, -1, 16)
    values = np.float32(levels)[codes] * _spread(scales, k, 128 // bits)
    return Stored(partial(Weight.from_gguf, type=name), {"blocks": np.concatenate(parts, -1).reshape(n, -1)}, values)


def _float_zeros(rng, n, k):
    codes, scales = rng.integers(0, 16, (n, k), np.uint8), _scales(rng, n, k, 64, 5, np.float16)
    points = rng.uniform(5, 10, scales.shape).astype(np.float16)
    arguments = {"packed": to_words(codes, 4), "scales": scales, "zero_points": points}
    values = (codes - _spread(points, k, 64)) * _spread(scales, k, 64)
    return Stored(Weight.from_integers, arguments | {"group_size": 64, "bits": 4, "columns": k}, values)


def _gguf_entry(name, layout=None):
    return partial(_gguf, name=name), layout or name.lower(), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0]


_packed, _awq, _gptq = (partial(_integers, packing=packing) for packing in ("packed", "awq", "gptq"))
_NAMESAKES = "Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S"

# name: (maker, run-time layout, what K must be a multiple of). A name starts with the Weight's format.
_FORMATS = {
    "bf16": (partial(_dense, dtype=BF16), "bf16", 1),
    "fp16": (partial(_dense, dtype=np.float16), "fp16", 1),
    "fp32": (partial(_dense, dtype=np.float32), "fp32", 1),
    "nvfp4": (_nvfp4, "e2m1_e4m3_16", 16),
    "fp4": (partial(_fp4, group=16), "e2m1_fp16_16", 2),
    "fp4-g96": (partial(_fp4, group=96), "e2m1_fp16_16", 2),
    "fp4-g384": (partial(_fp4, group=384), "e2m1_fp16_128", 2),
    "mxfp4": (partial(_mx, importer=Weight.from_mxfp4, elements=_e2m1, spread=3), "e2m1_e8m0_32", 32),
    "mxfp8": (partial(_mx, importer=Weight.from_mxfp8, elements=_e4m3, spread=100), "e4m3_e8m0_32", 32),
    "fp8": (partial(_fp8, per="row"), "e4m3_fp32_128", 1),
    "fp8-tensor": (partial(_fp8, per="tensor"), "e4m3_fp32_128", 1),
    "fp8-block": (partial(_fp8, per="block"), "e4m3_fp32_128", 1),
    "int4": (partial(_packed, dtype=BF16, zeros=False), "int4_128", 1),
    "int4-g32": (partial(_packed, group=32), "int4_32", 1),
    "int4-fp32": (partial(_packed, group=64, dtype=np.float32, zeros=False), "int4_fp32_32", 1),
    "int4-fp32-g256": (partial(_packed, group=256, dtype=np.float32), "int4_fp32_128", 1),
    "int4-channel": (partial(_packed, group=-1, dtype=np.float32), "int4_128", 1),
    "int4-float-zeros": (_float_zeros, "int4_zeros_32", 1),
    "int8": (partial(_packed, bits=8, dtype=BF16, zeros=False), "int8_32", 1),
    "int8-fp32": (partial(_packed, bits=8, group=64, dtype=np.float32), "int8_fp32_32", 1),
    "awq": (_awq, "int4_128", 1),
    "gptq": (_gptq, "int4_128", 8),
    "gptq-8bit-v2": (partial(_gptq, bits=8, version=2), "int8_32", 4),
    "gptq-act-order": (partial(_gptq, shuffled=True), "int4_128", 8),
    "gptq-act-order-g32": (partial(_gptq, group=32, shuffled=True), "int4_32", 8),
    "Q1_0": (partial(_newest_gguf, name="Q1_0"), "q1_0", 128),
    "Q2_0": (partial(_newest_gguf, name="Q2_0"), "q2_0", 64),
    "Q4_0": _gguf_entry("Q4_0", "int4_32"),
    "Q8_0": _gguf_entry("Q8_0", "int8_32"),
    "MXFP4": _gguf_entry("MXFP4", "e2m1_e8m0_32"),
    "NVFP4": _gguf_entry("NVFP4", "e2m1_e4m3_16"),
    **{name: _gguf_entry(name) for name in [*_NAMESAKES.split(), "TQ1_0", "TQ2_0"]},
}
FORMATS = list(_FORMATS)
GGUF_FORMATS = [name for name in FORMATS if name.isupper()]
NEWEST_GGUF = ["Q1_0", "Q2_0"]  # which the gguf package can neither write nor decode
OLDER_GGUF = [name for name in GGUF_FORMATS if name not in NEWEST_GGUF]
QUANTIZED = ["nvfp4", "fp4", "mxfp4", "mxfp8", "fp8", "int4", "int8"]  # what nybble.quantize writes


def layout_of(name):
    return _FORMATS[name][1]


def k_multiple(name):
    return _FORMATS[name][2]


def random_stored(name, n, k, seed=0):
    return _FORMATS[name][0](np.random.default_rng(seed), n, k)


def random_weight(name, n, k, seed=0):
    """A Weight of NumPy arrays, whose rows have a norm of about 1, and its float32 values."""
    stored = random_stored(name, n, k, seed)
    return stored.weight(), stored.values


def hard_matrix(n, k, seed=0):
    """Floats for the quantizers. The first rows have zeros, an outlier, ties, and sizes that make scales subnormal."""
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((n, k), np.float32)
    matrix[0] = 0
    matrix[1, : k // 2] = -0.0
    matrix[2, 5] = -3000
    matrix[3] = rng.integers(-24, 25, k) / 4
    matrix[4:8] *= np.float32([[1e-3], [1e-6], [1e-37], [1e-42]])
    return matrix
