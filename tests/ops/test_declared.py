"""Every op that the native module declares, in every framework. A new op fails here until it has a case."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch

from nybble import _core
from nybble.ops.attention import arguments as attention_arguments
from nybble.ops.declared import OPS
from nybble.ops.dispatch import call
from nybble.ops.linear import arguments
from nybble.ops.recurrent import causal_conv_arguments, delta_rule_arguments
from support import sequences
from support.frameworks import ALL, Foreign, NumPy, Torch, error, in_each, normal, product
from support.weights import random_stored, random_weight

N, K = 24, 256
LAYOUTS = [layout.name for layout in _core.layouts()]


class Case(NamedTuple):
    arrays: list
    integers: tuple
    expected: np.ndarray
    meaning: Callable = lambda output: output  # the outputs -> what is compared with `expected`
    tolerance: float = 0
    runs_on_gpu: bool = True


def decoded(layout):
    return lambda data, factors: call("dequantize", [data, factors], (LAYOUTS.index(layout), N, K, 0, 0))[0]


def joined(*arrays):
    return np.concatenate([array.astype(np.float64).ravel() for array in arrays])


def nvfp4_fields(stored):
    pairs = stored.arguments["codes"]
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(N, K)
    return codes, stored.arguments["scales"].reshape(N, K // _core.layouts()[LAYOUTS.index("e2m1_e4m3_16")].columns, -1)


def linear():
    x, bias, (w, values) = normal(5, K), normal(N, seed=1), random_weight("gptq-act-order", N, K)
    return Case(*arguments(x, w, bias, None, None, 2), product(x, values) + bias.astype(np.float64), tolerance=5e-3)


def dequantize():
    w, values = random_weight("mxfp4", N, K)
    return Case(list(w._native), (*w._integers, 0), values)


def row_peaks():
    matrices = normal(2, N, K)
    return Case([matrices], (), np.abs(matrices.astype(np.float32)).max(-1))


def quantize():
    matrix, layout = normal(N, K, dtype=np.float32), "e4m3_fp32_128"
    expected = (matrix * 64).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 64
    return Case([matrix, np.full(N, 1 / 64, np.float32)], (LAYOUTS.index(layout), K), expected, decoded(layout))


def pack():
    stored, layout = random_stored("nvfp4", N, K), "e2m1_e4m3_16"
    arrays = [*nvfp4_fields(stored), np.full(N, stored.arguments["global_scale"])]
    return Case(arrays, (LAYOUTS.index(layout),), stored.values, decoded(layout), 1e-7, runs_on_gpu=False)


def unpack():
    stored = random_stored("nvfp4", N, K)
    w = stored.weight()
    return Case(list(w._native), w._integers, joined(*nvfp4_fields(stored)), joined, runs_on_gpu=False)


def attention():
    arrays, options = sequences.attention_inputs(5, 9, 24), {"gate": normal(5, 6, 24, seed=3), "scale": 0.1}
    return Case(
        *attention_arguments(*arrays, **options), sequences.expected_attention(*arrays, **options), tolerance=5e-3
    )


def delta_rule():
    *inputs, state = sequences.delta_inputs(9, 24, 16)
    arrays, integers = delta_rule_arguments(*inputs, normalize=True)
    expected = sequences.expected_delta_rule(*inputs, state, normalize=True)
    return Case([*arrays, state], integers, joined(*expected), joined, 1e-2)


def causal_conv():
    x, weight, state = sequences.conv_inputs(9, 24)
    arrays, integers = causal_conv_arguments(x, weight, activation="silu")
    expected = sequences.expected_causal_conv(x, weight, state, activation="silu")
    return Case([*arrays, state], integers, joined(*expected), joined, 5e-3)


CASES = {
    case.__name__: case
    for case in (linear, dequantize, row_peaks, quantize, pack, unpack, attention, delta_rule, causal_conv)
}


def check(framework, name, run):
    case = CASES[name]()
    arrays = [framework.put(array) for array in case.arrays]
    if framework.on_gpu and not case.runs_on_gpu:
        with pytest.raises((ValueError, RuntimeError), match="on the host"):
            framework.get(run(name, arrays, case.integers)[0])
        return
    outputs = [framework.get(output) for output in run(name, arrays, case.integers)]
    assert error(case.meaning(*outputs), case.expected) <= case.tolerance
    for output, of_numpy in zip(outputs, call(name, case.arrays, case.integers), strict=True):
        assert output.dtype == of_numpy.dtype
        assert error(output, of_numpy) <= (case.tolerance if framework.on_gpu else 0)
    for array, original in zip(arrays[: len(arrays) - OPS[name].states], case.arrays, strict=False):
        assert framework.get(array).tobytes() == original.tobytes()


@in_each(ALL)
@pytest.mark.parametrize("name", OPS)
def test_op(framework, name):
    check(framework, name, call)


@in_each(["torch"])
@pytest.mark.parametrize("name", OPS)
def test_op_under_torch_compile(framework, name):
    torch.compiler.reset()
    check(framework, name, torch.compile(call, fullgraph=True, backend="aot_eager"))


@in_each(["torch-gpu", "cupy", "jax-gpu"])
def test_frameworks_agree_bit_for_bit_on_a_gpu(framework):
    case, peer = linear(), Torch("cuda")
    (y,) = call("linear", [framework.put(array) for array in case.arrays], case.integers)
    out = peer.poisoned(5, N, dtype=np.float32)
    call("linear", [Foreign(peer.put(array)) for array in case.arrays], case.integers, out=Foreign(out), stream=0)
    assert framework.get(y).tobytes() == peer.get(out).tobytes()


@pytest.mark.parametrize("name", OPS)
def test_op_in_a_thread_that_flushes_subnormals(name):
    def flushing(*arguments):
        assert torch.set_flush_denormal(True)
        try:
            outputs = call(*arguments)
            assert torch.tensor(1e-40).mul(1.5).item() == 0  # the caller's mode is back
        finally:
            torch.set_flush_denormal(False)
        return outputs

    check(NumPy(), name, flushing)
