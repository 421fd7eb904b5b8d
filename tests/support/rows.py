"""What norms, SwiGLU and the quantizing of activations should give, and checks of a device against that."""

from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from ml_dtypes import float8_e4m3fn as E4M3
from ml_dtypes import float8_e8m0fnu as E8M0

import nybble
from nybble.ops import activations, norms
from support.errors import refused
from support.experts import E2M1_VALUES, E4M3_VALUES, F16, F32, expected_rounding, nearest, tiled
from support.experts import expected_swiglu as expected_gated
from support.frameworks import normal
from support.kernels import check_rounded_once, run_kernels
from support.sequences import exact

QUANTIZINGS = {
    "fp8-static": {"format": "fp8", "scale": np.array(0.011, F32)},
    "fp8-rows": {"format": "fp8"},
    "fp8-128": {"format": "fp8", "group_size": 128},
    "fp8-64-capped-columns": {"format": "fp8", "group_size": 64, "scale_limit": 0.004, "scale_layout": "columns"},
    "fp8-128-exponents": {"format": "fp8", "group_size": 128, "scale_layout": "exponents"},
    "int8-static": {"format": "int8", "scale": np.float32([0.02])},
    "int8-rows-powers": {"format": "int8", "power_of_two": True},
    "int8-64": {"format": "int8", "group_size": 64},
    "q8_1": {"format": "q8_1"},
    "mxfp8": {"format": "mxfp8"},
    "mxfp8-tiles": {"format": "mxfp8", "scale_layout": "128x4"},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4-static-tiles": {"format": "nvfp4", "scale": np.float32([0.003]), "scale_layout": "128x4"},
}


def run_on(device, module, function, *arguments, gap=0, **options):
    """A public function of `module`, with its op sent to `device`."""
    with mock.patch.object(module, "call", lambda *op, **_: run_kernels(device, *op, gap=gap)):
        return function(*arguments, **options)


def varied(*shape, dtype, seed=0):
    """Runs of 24 columns, which straddle every kind of group, differ in size by up to a thousand times."""
    sizes = np.exp2(np.random.default_rng(seed + 100).uniform(-7, 3, (*shape[:-1], shape[-1] // 24 + 1)))
    return (normal(*shape, dtype=F32, seed=seed) * sizes.repeat(24, -1)[..., : shape[-1]]).astype(dtype)


def expected_norm(x, weight=None, *, eps=1e-6, offset=0.0, gate=None, gate_activation="silu"):
    y = F.rms_norm(exact(x), x.shape[-1:], None if weight is None else exact(weight) + offset, eps)
    return (y if gate is None else y * getattr(F, gate_activation)(exact(gate))).numpy()


def expected_sum(x, residual):
    return (x.astype(float) + residual.astype(float)).astype(F32).astype(residual.dtype)


def check_norm(device, x, weight=None, *, residual=None, out_dtype=None, gap=0, **options):
    y = run_on(device, norms, nybble.rms_norm, x, weight, residual=residual, out_dtype=out_dtype, gap=gap, **options)
    total = x if residual is None else expected_sum(x, residual)
    if residual is not None:
        y, residual = y
        assert residual.tobytes() == total.tobytes()
    assert y.dtype == (out_dtype or x.dtype)
    check_rounded_once(y, expected_norm(total, weight, **options))


def expected_sandwich(x, residual, *, post_weight=None, scale=None, weight=None, **options):
    """y and the residual, before they are rounded."""
    branch = 0 if x is None else x.astype(float) if post_weight is None else expected_norm(x, post_weight, **options)
    total = (residual.astype(float) + branch) * (1 if scale is None else scale.astype(float))
    return total if weight is None else expected_norm(total, weight, **options), total


def expected_gather(table, ids, scale=1):
    rows = [table[i] if i in range(len(table)) else np.zeros(table.shape[1]) for i in ids.tolist()]
    return np.array([row.astype(float) for row in rows]).reshape(len(ids), table.shape[1]) * scale


def expected_swiglu(x, up=None, *, order="gate_up", limit=None, row_weights=None, counts=None):
    h = np.concatenate([part.astype(float) for part in (x, up) if part is not None], -1)
    rows = h.reshape(int(np.prod(h.shape[:-1])), h.shape[-1])
    y = expected_gated(rows, order, limit).reshape(*h.shape[:-1], h.shape[-1] // 2)
    if row_weights is not None:
        y *= row_weights.astype(float)[..., None]
    for e, count in enumerate([] if counts is None else counts.tolist()):
        y[e, max(count, 0) :] = 0
    return y


def swiglu(device, *arrays, **options):
    return run_on(device, activations, nybble.swiglu, *arrays, **options)


def quantize(device, x, **options):
    return run_on(device, activations, nybble.quantize_activations, x, **options)


def check_swiglu(device, *arrays, gap=0, **options):
    y = swiglu(device, *arrays, gap=gap, **options)
    assert y.dtype == arrays[0].dtype
    check_rounded_once(y, expected_swiglu(*arrays, **options), slack=1e-11)  # the oracle's tanh cancels far below zero
    return y


def check_fused(device, *arrays, quantizing, **options):
    h, fused = check_swiglu(device, *arrays, **options), swiglu(device, *arrays, **options, **quantizing)
    for ours, theirs in zip(fused._arrays, check_quantize(device, h, **quantizing)._arrays, strict=True):
        assert ours is theirs is None or (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes())


def check_quantize(device, x, **options):
    result = quantize(device, x, **options)
    check_quantized(result, x, **options)
    return result


def check_quantized(result, x, format, scale_layout="rows", **options):
    """Codes are compared by their values, so that a zero may have either sign."""
    assert (result.format, result.scale_layout) == (format, scale_layout)
    assert (result.global_scale is None) == (format != "nvfp4")
    assert result.codes.dtype == ("int8" if format == "int8" else "uint8")
    check = {"q8_1": _check_q8_1, "mxfp8": _check_blocks, "nvfp4": _check_blocks}.get(format, _check_scaled)
    check(result, x.astype(F32), **options)


def _usable(scale):
    return np.float32([scale.item() if 2.0**-100 <= scale.item() <= 2.0**100 else 1])


def _check_scaled(result, x, scale=None, group_size=None, power_of_two=False, scale_limit=None):
    k, layout = x.shape[-1], result.scale_layout
    top, floor = np.float32([448, 1 / (448 * 512)] if result.format == "fp8" else [127, 2.0**-23])
    if scale is None:
        scales = np.maximum.reduceat(np.abs(x), np.arange(0, k, group_size or k), -1) / top
        scales = np.maximum(np.minimum(scales, np.float32(scale_limit or np.inf)), floor)
        powers = np.exp2(np.arange(-126, 128.0)).astype(F32)
        if power_of_two or layout == "exponents":
            scales = powers[np.searchsorted(powers, scales)]
        z = x * (1 / scales[..., np.arange(k) // (group_size or k)])
        if layout == "exponents":
            codes = np.searchsorted(powers, scales) + 1 << np.arange(scales.shape[-1]) % 4 * 8
            scales = np.add.reduceat(codes, np.arange(0, codes.shape[-1], 4), -1).astype(np.int32)
        scales = scales.swapaxes(-1, -2) if layout != "rows" else scales if group_size else scales[..., 0]
    else:
        scales = _usable(scale)
        z = x * (1 / scales)
    np.testing.assert_array_equal(result.scales, scales, strict=True)
    if result.format == "fp8":
        np.testing.assert_array_equal(E4M3_VALUES[result.codes], nearest(z, E4M3_VALUES[:127]), strict=True)
    else:
        np.testing.assert_array_equal(result.codes, nearest(z, np.arange(128.0)).astype(np.int8), strict=True)


def _check_q8_1(result, x):
    assert (result.codes.shape, result.scales.shape) == ((*x.shape[:-1], x.shape[-1] // 32 * 36), (0,))
    blocks = np.ascontiguousarray(result.codes).reshape(-1).view([("d", F16), ("sum", F16), ("codes", "i1", 32)])
    x = torch.tensor(x).reshape(len(blocks), 32)
    steps = (x.abs().amax(1, keepdim=True) / 127).clamp(max=65504)
    z = (x * torch.where(steps > 0, 1 / steps, 0)).double()
    np.testing.assert_array_equal(blocks["d"], steps[:, 0].half())
    np.testing.assert_array_equal(blocks["codes"], z.sign() * (z.abs() + 0.5).floor().clamp(max=127))
    sums, magnitudes = (part.double().sum(1).numpy() for part in (x, x.abs()))
    check_rounded_once(blocks["sum"], sums.clip(-65504, 65504), slack=1e-6 * magnitudes)


def float_fields(result):
    """Every field of `result` that could hold an infinity or a NaN, as floats."""
    if result.format == "q8_1":
        return [np.ascontiguousarray(result.codes.reshape(-1, 36)[:, :4]).view(F16)]
    kinds = {"fp8": (E4M3, None), "int8": (None, None), "mxfp8": (E4M3, E8M0), "nvfp4": (None, E4M3)}[result.format]
    if result.scale_layout == "exponents":
        kinds = kinds[0], E8M0
    fields = zip(result._arrays, (*kinds, None), strict=True)
    return [(np.ascontiguousarray(x).view(kind) if kind else x).astype(F32) for x, kind in fields if x is not None]


def block_values(result):
    """The values that "mxfp8" or "nvfp4" stands for, and its scales in rows."""
    codes, is_fp4 = result.codes, result.format == "nvfp4"
    k, group = codes.shape[-1] * (1 + is_fp4), 16 if is_fp4 else 32
    scales, groups = result.scales, -(-k // group)
    if result.scale_layout == "128x4":
        r, c = np.indices((codes.shape[-2], groups))
        scales = scales.reshape(*scales.shape[:-2], scales.shape[-2] * scales.shape[-1])
        scales = scales[..., 512 * (r // 128 * -(-groups // 4) + c // 4) + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4]
    assert (scales.shape, scales.dtype) == ((*codes.shape[:-1], groups), np.uint8)
    columns = np.arange(k)
    if not is_fp4:
        return E4M3_VALUES[codes] * np.exp2(scales - 127.0)[..., columns // group], scales
    levels = E2M1_VALUES[codes[..., columns // 2] >> columns % 2 * 4 & 15]
    return levels * E4M3_VALUES[scales][..., columns // group] * result.global_scale.astype(float)[..., None], scales


def _check_blocks(result, x, scale=None):
    (values, scales), k = block_values(result), x.shape[-1]
    expected = expected_rounding(x.reshape(-1, k), result.format, None if scale is None else scale.item())
    np.testing.assert_array_equal(values, expected.reshape(x.shape), strict=True)
    if result.format == "mxfp8":
        least = np.maximum.reduceat(np.abs(x), np.arange(0, k, 32), -1) / np.float32(448)
        np.testing.assert_array_equal(scales, np.searchsorted(np.exp2(np.arange(-126, 128.0)), least) + 1)
    else:
        peaks = np.abs(x).max(-1)
        own = np.where(peaks < 2.0**-100, np.float32(1), peaks / np.float32(2688))
        np.testing.assert_array_equal(result.global_scale, own if scale is None else _usable(scale), strict=True)
    if result.scale_layout == "128x4":
        for index in np.ndindex(x.shape[:-2]):
            np.testing.assert_array_equal(result.scales[index], tiled(scales[index], 0), strict=True)


def check_refusals(function, good, wrong_values, wrong_types):
    for kind, cases in (ValueError, wrong_values), (TypeError, wrong_types):
        for change, message in cases:
            with refused(message, kind):
                function(**good | change)
