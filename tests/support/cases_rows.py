"""The cases of norms, activations and gathers for tests/ops/test_declared.py."""

import numpy as np

import nybble
from nybble.dispatch.options import float_bits
from nybble.ops.activations import swiglu_arguments
from nybble.ops.gather import gather_arguments
from nybble.ops.norms import rms_norm_arguments, sandwich_arguments
from support import rows
from support.cases import Case, joined
from support.experts import F32, expected_rounding, expected_swiglu
from support.frameworks import normal
from support.weights import random_weight


def rms_norm():
    x, weight, options = normal(5, 3, 24), normal(24, seed=1), {"offset": 1.0, "gate": normal(5, 3, 24, seed=2)}
    return Case(*rms_norm_arguments(x, weight, **options)[1:], rows.expected_norm(x, weight, **options), tolerance=5e-3)


def add_rms_norm():
    x, weight, residual = normal(5, 72), normal(72, seed=1), normal(5, 72, dtype=F32, seed=2)
    total = rows.expected_sum(x, residual)
    expected = joined(rows.expected_norm(total, weight), total)
    return Case(*rms_norm_arguments(x, weight, residual=residual)[1:], expected, joined, 5e-3)


def sandwich_norm():
    x, residual = normal(5, 72), normal(5, 72, dtype=F32, seed=1)
    options = {"post_weight": normal(72, seed=2), "scale": np.float32([0.75]), "weight": normal(72, seed=3)}
    expected = joined(*rows.expected_sandwich(x, residual, **options))
    return Case(*sandwich_arguments(x, residual, **options), expected, joined, 5e-3)


def geglu():
    x = normal(5, 48)
    return Case(*swiglu_arguments(x), expected_swiglu(x.astype(float), activation="geglu"), tolerance=5e-3)


def soft_cap():
    x = normal(5, 50, dtype=F32)
    return Case([x], [float_bits(1.5)], 1.5 * np.tanh(x.astype(float) / 1.5), tolerance=1e-6)


def swiglu():
    x, options = normal(3, 4, 48), {"limit": 1.5, "row_weights": normal(3, 4, seed=1), "counts": np.int32([4, 0, 2])}
    return Case(*swiglu_arguments(x, **options), rows.expected_swiglu(x, **options), tolerance=5e-3)


def quantize_activations():
    def values(*arrays):
        return rows.block_values(nybble.Activations("nvfp4", *arrays))[0]

    x, none = normal(5, 80), float_bits(np.inf)
    return Case([x], (4, none, 0, 0, 2, 0, 0, 0, none, 0), expected_rounding(x, "nvfp4"), values)


def gather_rows():
    table, ids = normal(9, 72), np.int32([8, -1, 3, 3, 9, 0])
    arguments = gather_arguments(table, ids, scale=-0.5, out_dtype="float32")[1:]
    return Case(*arguments, rows.expected_gather(table, ids, -0.5))


def gather_weight_rows():
    (w, values), ids = random_weight("gptq-act-order", 24, 256), np.int32([23, -1, 3, 3, 24, 0])
    return Case(*gather_arguments(w, ids, scale=4)[1:], rows.expected_gather(values, ids, 4), tolerance=1e-7)


CASES = {
    case.__name__: case
    for case in (
        rms_norm,
        add_rms_norm,
        sandwich_norm,
        geglu,
        soft_cap,
        swiglu,
        quantize_activations,
        gather_rows,
        gather_weight_rows,
    )
}
