"""Random mixtures of experts, and what they should compute, in float64."""

from functools import cache
from itertools import product as combinations
from typing import NamedTuple

import numpy as np
import torch

import nybble
from support.frameworks import BF16, error, normal
from support.kernels import check_rows
from support.weights import E2M1, E4M3, random_stored, random_weight

TOLERANCE = 5e-3
F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
INPUT_FORMATS = ["fp8", "mxfp8", "nvfp4"]
BAD_SCALES = np.float32([0, 1e-42, np.inf, np.nan, -0.01, 2.0**-101, 2.0**101])

E2M1_VALUES = np.arange(16, dtype=np.uint8).view(E2M1).astype(F32)
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(F32)


@cache
def random_stack(name, experts, n, k, seed=0):
    """An `[E, N, K]` Weight and its values. "exact-act-order" has scales that are powers of two."""
    if name == "bf16":
        values = (normal(experts, n, k, dtype=F32, seed=seed) / k**0.5).astype(BF16)
        return nybble.Weight.from_dense(values), values.astype(F32)
    if "act-order" not in name:
        weights, values = zip(*(random_weight(name, n, k, 1000 * seed + e) for e in range(experts)), strict=True)
        return nybble.Weight.concat(weights, -3), np.stack(values)
    # The experts of a stack share their order of columns.
    stored = random_stored(name.replace("exact", "gptq"), experts * n, k, seed)
    values, scales = stored.values, stored.arguments["scales"]
    if name.startswith("exact"):
        stored.arguments["scales"] = powers = np.exp2(np.round(np.log2(scales.astype(float)))).astype(F16)
        values = np.round(values / scales[stored.arguments["g_idx"]].T) * powers[stored.arguments["g_idx"]].T
    whole = stored.weight()
    weight = nybble.Weight.concat([whole.slice(0, e * n, e * n + n) for e in range(experts)], -3)
    return weight, values.reshape(experts, n, k)


def random_gated(names, experts, width, k):
    """One stack with the rows of gate and up, or for two names a pair, and the values of all rows."""
    if isinstance(names, str):
        return random_stack(names, experts, 2 * width, k, 1)
    weights, values = zip(*(random_stack(name, experts, width, k, 2 + i) for i, name in enumerate(names)), strict=True)
    return weights, np.concatenate(values, 1)


def random_routing(tokens, experts, top_k, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.random((tokens, experts)).argsort(1)[:, :top_k]
    return ids.astype(np.int32), rng.uniform(0.2, 1, (tokens, top_k)).astype(F32)


def scattered(array):
    """The same values, unaligned and with gaps along every axis."""
    wide = np.full([2 * size + 1 for size in array.shape], 100, array.dtype)
    view = wide[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def nearest(x, levels):
    """Saturates, and gives a tie to the even code."""
    middles = (levels[1:] + levels[:-1]) / 2
    below, above = (np.searchsorted(middles, np.abs(x), side) for side in ("left", "right"))
    return np.copysign(levels[np.where(below % 2, above, below)], x)


def _e4m3(x):
    return nearest(x, E4M3_VALUES[:127])


def _peaks(x, group):
    """Of the group that each element is in."""
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], group), axis=1)
    return peaks[:, np.arange(x.shape[1]) // group]


def _scaled_to(x, top, group):
    peaks = _peaks(x, group)
    return np.where(peaks < 2.0**-100, F32.type(1), peaks / F32.type(top))


def expected_rounding(x, format, scale=None):
    """The values that `format` makes of the rows of `x`, scales and all."""
    if format is None:
        return x.astype(float)
    x = x.astype(F32)
    if format == "mxfp8":
        powers = np.exp2(np.arange(-126, 128.0)).astype(F32)
        scales = powers[np.searchsorted(powers, _peaks(x, 32) / F32.type(448))]
        return _e4m3(x / scales) * scales.astype(float)
    if format == "q8_1":
        steps = _peaks(x, 32) / F32.type(127)
        z = (x * (F32.type(1) / np.maximum(steps, F32.type(1e-38)))).astype(float)
        return np.sign(z) * np.floor(np.abs(z) + 0.5) * steps.astype(F16)
    if scale is None:
        scale = _scaled_to(x, {"fp8": 448, "int8": 127, "nvfp4": 2688}[format], x.shape[1])
    else:
        scale = np.array(scale if 2.0**-100 <= scale <= 2.0**100 else 1, F32)
    z = x * (F32.type(1) / scale)
    if format == "fp8":
        return _e4m3(z) * scale.astype(float)
    if format == "int8":
        return z.clip(-127, 127).round() * scale.astype(float)
    steps = _e4m3(_peaks(z, 16) / F32.type(6))
    return nearest(z / np.maximum(steps, E4M3_VALUES[1]), E2M1_VALUES[:8]) * steps * scale.astype(float)


def expected_swiglu(h, order="gate_up", limit=None, activation="swiglu", biases=(0, 0)):
    half, limit = h.shape[1] // 2, limit or np.inf
    gate, up = {
        "gate_up": (h[:, :half], h[:, half:]),
        "up_gate": (h[:, half:], h[:, :half]),
        "interleaved": (h[:, 0::2], h[:, 1::2]),
        "interleaved_8": (h[:, np.arange(2 * half) % 16 < 8], h[:, np.arange(2 * half) % 16 >= 8]),
    }[order]
    gate, up = (gate + biases[0]).clip(None, limit), (up + biases[1]).clip(-limit, limit)
    if activation == "geglu":
        return torch.nn.functional.gelu(torch.from_numpy(gate), approximate="tanh").numpy() * up
    slope, shift = (1.702, 1) if activation == "swiglu_oai" else (1, 0)
    return gate * (1 + np.tanh(slope * gate / 2)) / 2 * (up + shift)


def expected_grouped(x, values, offsets, *, gather=None, activation=None, **options):
    sources = np.arange(len(x)) if gather is None else gather
    rows = np.concatenate([x.astype(float), np.zeros((1, x.shape[1]))])
    rows = rows[np.where((sources < 0) | (sources >= len(x)), -1, sources)]
    owners = np.searchsorted(offsets, np.arange(len(rows)), "right") - 1
    y = np.zeros((len(rows), values.shape[1]))
    for e in set(owners) & set(range(len(values))):
        y[owners == e] = rows[owners == e] @ values[e].T.astype(float)
    return expected_swiglu(y, **options) if activation else y


def expected_route(
    logits, top_k, *, scoring="softmax", renormalize=True, bias=None, scales=None, groups=1, top_groups=1
):
    logits = logits.astype(float)
    softmax = np.exp(logits - logits.max(1, keepdims=True))
    scores = softmax / softmax.sum(1, keepdims=True) if scoring == "softmax" else np.exp(-np.logaddexp(0, -logits))
    scores = np.sqrt(np.logaddexp(0, logits)) if scoring == "sqrt_softplus" else scores
    keys, ids = logits if bias is None else scores + bias.astype(float), []
    for row, worth in zip(keys.tolist(), (scores if bias is None else keys).tolist(), strict=True):
        runs = sorted(np.split(np.arange(len(row)), groups), key=lambda run: -sum(sorted(worth[e] for e in run)[-2:]))
        ids.append(sorted(sorted(np.concatenate(runs[:top_groups])), key=lambda e: -row[e])[:top_k])
    weights = np.take_along_axis(scores, np.array(ids), 1)
    weights = weights / weights.sum(1, keepdims=True) if renormalize else weights
    return np.array(ids, np.int32), weights if scales is None else weights * scales.astype(float)[ids]


def expected_sort(ids, experts):
    routes = sorted((e, t, j) for t, row in enumerate(ids.tolist()) for j, e in enumerate(row) if 0 <= e < experts)
    sources, positions = np.full(ids.size, -1, np.int32), np.full(ids.shape, -1, np.int32)
    for row, (_, t, j) in enumerate(routes):
        sources[row], positions[t, j] = t, row
    counts = np.bincount(np.array([e for e, _, _ in routes], int), minlength=experts)
    return np.cumsum([0, *counts], dtype=np.int32), sources, positions


def expected_combine(y, positions, weights):
    valid = (positions >= 0) & (positions < len(y))
    return np.einsum("tj,tjd->td", np.where(valid, weights.astype(float), 0), y.astype(float)[positions * valid])


def expected_gate(y, x, w=None):
    logits = x.astype(float) if w is None else np.einsum("tk,k->t", x.astype(float), w.astype(float).ravel())
    return y.astype(float) * np.exp(-np.logaddexp(0, -logits)).reshape(-1, 1)


def tiled(scales, padding=0xFF):
    """The "128x4" layout, byte by byte. The padding is NaN in E4M3 and in E8M0."""
    rows, columns = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4) * 4
    r, c = np.indices(scales.shape)
    tiles = np.full(rows * columns, padding, np.uint8)
    tiles[512 * (r // 128 * (columns // 4) + c // 4) + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4] = scales
    return tiles.reshape(rows, columns)


def random_packed(format, tokens, k, scale_layout="rows", seed=0):
    """Activations of about unit size, and their values."""
    rng = np.random.default_rng(seed)
    if format == "nvfp4":
        nibbles, scales = rng.integers(0, 16, (tokens, k), np.uint8), rng.uniform(20, 448, (tokens, -(-k // 16)))
        scales.flat[1::3] *= -1
        codes, scales, global_scale = (
            nibbles[:, ::2] | nibbles[:, 1::2] << 4,
            scales.astype(E4M3),
            np.array(1.3e-3, F32),
        )
        values = E2M1_VALUES[nibbles] * scales.astype(float)[:, np.arange(k) // 16] * global_scale
        scales = scales.view(np.uint8)
    elif format in ("int8", "q8_1"):
        codes, global_scale = rng.integers(-127, 128, (tokens, k), np.int8), None
        scales = rng.uniform(0.005, 0.015, (tokens, 1 if format == "int8" else k // 32)).astype(F16)
        values = codes * scales.astype(float).repeat(k // scales.shape[1], 1)
        if format == "q8_1":  # the GEMMs have no use for a block's sum
            header = np.stack([scales, scales * np.nan], -1).view(np.int8)
            codes, scales = np.concatenate([header, codes.reshape(tokens, -1, 32)], -1).reshape(tokens, -1), scales[:0]
        scales = scales.astype(F32)
    else:
        codes, global_scale = (100 * normal(tokens, k, dtype=F32, seed=seed)).clip(-448, 448).astype(E4M3), None
        if format == "mxfp8":
            scales = rng.integers(119, 122, (tokens, -(-k // 32)), np.uint8)
            values = codes.astype(float) * np.exp2(scales - 127.0)[:, np.arange(k) // 32]
        else:
            scales = rng.uniform(0.005, 0.015, tokens).astype(F32)
            values = codes.astype(float) * scales[:, None]
    scales = scales if scale_layout == "rows" else tiled(scales)
    return nybble.Activations(format, codes.view(np.uint8), scales, global_scale, scale_layout), values


class Layer(NamedTuple):
    """The arguments of `moe`, and then the values of those that are packed."""

    x: object
    ids: np.ndarray
    weights: np.ndarray
    gate_up: object
    down: object
    gate_up_values: np.ndarray
    down_values: np.ndarray
    x_values: np.ndarray | None = None
    packed_dtype: np.dtype = BF16  # of what lies between the GEMMs, if x is packed

    @property
    def arguments(self):
        return self[:5]

    def on(self, device):
        """In float16, if the device has nothing else."""
        if device.kernels.has_bf16:
            return self
        x = self.x if self.x_values is not None else self.x.astype(F32).astype(np.float16)
        return self._replace(x=x, packed_dtype=np.dtype(np.float16))

    def tokens(self, rows):
        return self._replace(x=self.x[rows], ids=self.ids[rows], weights=self.weights[rows])

    def packed(self, format, scale_layout="rows"):
        x, values = random_packed(format, *self.x.shape, scale_layout)
        return self._replace(x=x, x_values=values)

    def expected(
        self,
        *,
        order="gate_up",
        limit=None,
        input_format=None,
        input_scales=None,
        expert_format=None,
        activation="swiglu",
        biases=None,
        addend=None,
        nudges=(0, 0),
    ):
        """The GEMMs' results are rounded only where a low-bit format follows. `nudges` move them first, by these
        fractions of their rows' sizes."""
        is_packed = self.x_values is not None
        dtype, input_format = (self.packed_dtype, self.x.format) if is_packed else (self.x.dtype, input_format)

        def result(values, nudge):
            values = values + nudge * np.sqrt(np.mean(values**2, axis=1, keepdims=True))
            return values.astype(F32).astype(dtype) if input_format or expert_format else values

        out = np.zeros((len(self.ids), self.down_values.shape[1])) if addend is None else addend.astype(float)
        for e in set(self.ids.ravel().tolist()) & set(range(len(self.down_values))):
            tokens, slots = np.nonzero(self.ids == e)
            for_x, for_h = (s if s is None else s.flat[e % s.size] for s in input_scales or (None, None))
            x = self.x_values[tokens] if is_packed else expected_rounding(self.x[tokens], input_format, for_x)
            *own, down_bias = [bias[e].astype(float) for bias in biases] if biases else (0, 0, 0)
            h = expected_swiglu(x @ self.gate_up_values[e].T.astype(float), order, limit, activation, own)
            h = result(h, nudges[0])
            y = result(expected_rounding(h, input_format, for_h) @ self.down_values[e].T.astype(float), nudges[1])
            if expert_format:
                scales = _scaled_to(y.astype(F32), 448, 128)
                y = _e4m3(y.astype(F32) * (1 / scales)) * scales
            np.add.at(out, tokens, self.weights[tokens, slots, None].astype(float) * (y.astype(float) + down_bias))
        return out

    def checker(self, **options):
        """Gives a function that compares a result with the oracle's.

        A low-bit format makes a whole step of the last bit of a float32 sum that falls on a tie. The oracle finds the
        few tokens near one by nudging its own sums, and those only have to be near. That needs weights that are exact
        in the dtype of x.
        """
        expected = self.expected(**options)
        sizes, sure = np.linalg.norm(expected, axis=1), np.ones(len(expected), bool)
        if self.x_values is not None or options.get("input_format") or options.get("expert_format"):
            for nudges in combinations([-3e-6, 3e-6], repeat=2):
                sure &= np.linalg.norm(self.expected(**options, nudges=nudges) - expected, axis=1) <= TOLERANCE * sizes
            assert sure[sizes > 0].mean() >= 0.6
            plain = self._replace(x=self.x if self.x_values is None else self.x_values, x_values=None)
            unrounded = plain.expected(**{name: options[name] for name in options.keys() & {"order", "limit"}})
            assert error(unrounded, expected) > 3 * TOLERANCE

        def check(y):
            check_rows(y[sure], expected[sure], TOLERANCE)
            assert (np.linalg.norm(y.astype(float) - expected, axis=1) <= 0.25 * sizes).all()

        return check


def random_layer(tokens, hidden, width, *, experts=3, top_k=2, gate_up="nvfp4", down="nvfp4", dtype=BF16, seed=0):
    first, second = random_gated(gate_up, experts, width, hidden), random_stack(down, experts, hidden, width, 4)
    routing = random_routing(tokens, experts, top_k, seed)
    return Layer(normal(tokens, hidden, dtype=dtype, seed=seed), *routing, first[0], second[0], first[1], second[1])


def given_scales(format, kind, experts):
    """`input_scales` for activations of about unit size. The smallest of "each" makes the largest ones saturate."""
    unit = 1 / 448 if format == "fp8" else 1 / 2688
    one, each = np.array(5.3 * unit, F32), np.geomspace(1.7 * unit, 23 * unit, experts, dtype=F32)
    bad = np.resize(BAD_SCALES, experts)
    return {
        "own": None,
        "one": (one, np.array([9.1 * unit], F32)),
        "each": (scattered(each), each[::-1]),
        "x-only": (each, None),
        "h-only": (None, each),
        "bad": (bad, np.roll(bad, 1)),
        "one-bad": (np.array(0, F32), np.array([np.inf], F32)),
    }[kind]


SCALE_KINDS = ["own", "one", "each", "x-only", "h-only", "bad", "one-bad"]
