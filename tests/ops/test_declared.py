"""Every op that the native module declares, in every framework. A new op fails here until it has a case."""

import ml_dtypes
import numpy as np
import pytest
import torch

from nybble import _core
from nybble.dispatch import call
from nybble.dispatch.declared import OPS
from nybble.ops.attention import arguments as attention_arguments
from nybble.ops.conv import causal_conv_arguments
from nybble.ops.linear import arguments, packed_arguments
from nybble.ops.moe import grouped_arguments, moe_arguments
from nybble.ops.recurrent import delta_rule_arguments
from nybble.ops.routing import route_arguments
from support import (
    cases_calibration,
    cases_hyper,
    cases_listed,
    cases_ngram,
    cases_paged,
    cases_pools,
    cases_rows,
    cases_sampling,
    compression,
    draws,
    experts,
    sequences,
)
from support.cases import Case, joined
from support.frameworks import ALL, Foreign, NumPy, Torch, error, in_each, normal, product
from support.weights import random_stored, random_weight

N, K = 24, 256
# These need peers, and tests/collectives has them in every framework.
COLLECTIVES = {"all_reduce", "all_reduce_norm", "sharded_rms_norm", "sharded_rms_norm_pair", "all_gather", "all_argmax"}
COLLECTIVES |= {"all_reduce_hyper_mix"}
NAMES = [name for name in OPS if name not in COLLECTIVES]
LAYOUTS = [layout.name for layout in _core.layouts()]


def decoded(layout):
    return lambda data, factors: call("dequantize", [data, factors], (LAYOUTS.index(layout), N, K, 0, 0))[0]


def nvfp4_fields(stored):
    pairs = stored.arguments["codes"]
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(N, K)
    return codes, stored.arguments["scales"].reshape(N, K // _core.layouts()[LAYOUTS.index("e2m1_e4m3_16")].columns, -1)


def linear():
    x, bias, (w, values) = normal(5, K), normal(N, seed=1), random_weight("gptq-act-order", N, K)
    return Case(*arguments(x, w, bias, None, None, 2), product(x, values) + bias.astype(np.float64), tolerance=5e-3)


def packed_linear():
    (x, x_values), (w, values) = experts.random_packed("nvfp4", 5, K, "128x4"), random_weight("nvfp4", N, K)
    return Case(*packed_arguments(x, w, None, None, None, "float32", None), x_values @ values.T, tolerance=5e-3)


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


def route():
    logits, options = normal(5, N), {"scoring": "sigmoid", "bias": normal(N, seed=1)}
    expected = experts.expected_route(logits, 3, **options)
    return Case(*route_arguments(logits, 3, **options), joined(*expected), joined, 1e-6)


def moe_sort():
    ids = experts.random_routing(5, 7, 3)[0] - 1
    return Case([ids], (5,), joined(*experts.expected_sort(ids, 5)), joined)


def moe_combine():
    arrays = [normal(7, N), *experts.random_routing(5, 8, 3)]
    return Case(arrays, (2,), experts.expected_combine(*arrays), tolerance=1e-6)


def sigmoid_gate():
    arrays = [normal(5, N), normal(5, 4, seed=1), normal(4, seed=2)]
    addend = normal(5, N, seed=3)
    return Case([*arrays, addend], (1,), experts.expected_gate(*arrays) + addend.astype(float), tolerance=5e-3)


def grouped_linear():
    x, (w, values), offsets = normal(5, K), experts.random_stack("gptq-act-order", 3, N, K), np.int32([0, 2, 2, 5])
    options = {"gather": np.int32([4, 0, 1, 1, 3, 2]), "activation": "swiglu", "limit": 2}
    arguments = grouped_arguments(x, w, offsets, out_dtype="float32", **options)
    return Case(*arguments, experts.expected_grouped(x, values, offsets, **options), tolerance=5e-3)


def moe():
    layer = experts.random_layer(5, K, 32, gate_up=("nvfp4", "mxfp4")).packed("nvfp4", "128x4")
    options = {"limit": 2, "input_scales": (None, np.float32([1e-3, 2e-3, 3e-3]))}
    return Case(*moe_arguments(*layer.arguments, **options), layer.expected(**options), tolerance=5e-3)


CASES = {
    case.__name__: case
    for case in (
        *(linear, dequantize, row_peaks, quantize, pack, unpack, attention, delta_rule, causal_conv),
        *(packed_linear, route, moe_sort, moe_combine, sigmoid_gate, grouped_linear, moe),
    )
}
for family in (cases_rows, cases_paged, cases_listed, cases_pools, cases_hyper, cases_sampling, draws, cases_ngram):
    CASES |= family.CASES
CASES |= compression.CASES | cases_calibration.CASES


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
@pytest.mark.parametrize("name", NAMES)
def test_op(framework, name):
    check(framework, name, call)


@in_each(["torch"])
@pytest.mark.parametrize("name", NAMES)
def test_op_under_torch_compile(framework, name):
    torch.compiler.reset()
    check(framework, name, torch.compile(call, fullgraph=True, backend="aot_eager"))


@in_each(["torch-gpu"])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("pack", "unpack", "ngram_ids")])
def test_op_replays_in_a_graph(framework, name):
    def replayed(name, arrays, integers):
        """The capture sees only zeros, and the inputs and states arrive afterwards."""
        places, outputs = [torch.zeros_like(array) for array in arrays], []
        call(name, places, integers)
        replay = framework.capture(torch.cuda.Stream(), lambda: outputs.extend(call(name, places, integers)))
        for _ in range(2):
            for place, array in zip(places, arrays, strict=True):
                place.copy_(array)
            torch.cuda.synchronize(), replay(), torch.cuda.synchronize()
        return outputs

    check(framework, name, replayed)


@in_each(["torch-gpu", "cupy", "jax-gpu"])
def test_frameworks_agree_bit_for_bit_on_a_gpu(framework):
    case, peer = linear(), Torch("cuda")
    (y,) = call("linear", [framework.put(array) for array in case.arrays], case.integers)
    out = peer.poisoned(5, N, dtype=np.float32)
    call("linear", [Foreign(peer.put(array)) for array in case.arrays], case.integers, out=Foreign(out), stream=0)
    assert framework.get(y).tobytes() == peer.get(out).tobytes()


@pytest.mark.parametrize("name", NAMES)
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
