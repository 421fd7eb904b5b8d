"""The kernels of `hyper_mix` and `mhc` against float64, on each tier, emulated and real."""

import numpy as np
import pytest

from nybble.ops.hyper import hyper_mix_arguments, mhc_arguments
from support.experts import scattered
from support.frameworks import BF16
from support.hyper import HyperMix, Mhc
from support.kernels import both_dtypes, on_real_tiers, run_kernels
from support.pools import F16, F32
from support.sequences import LAYOUTS

each_op = pytest.mark.parametrize("Layer", [HyperMix, Mhc])
with_and_without_y = pytest.mark.parametrize("block", [True, False], ids=["y", "no-y"])


def run(device, layer):
    name, arguments = ("mhc", mhc_arguments) if isinstance(layer, Mhc) else ("hyper_mix", hyper_mix_arguments)
    return run_kernels(device, name, *arguments(*layer.arguments, **layer.options))


def check(device, layer):
    return layer.check(run(device, layer))


def bits(results):
    return [result.tobytes() for result in results]


def convert(layer, function):
    layer.arrays = [*map(function, layer.arrays)]
    layer.options |= {name: function(x) for name, x in layer.options.items() if isinstance(x, np.ndarray)}
    return layer


@each_op
@both_dtypes
@with_and_without_y
def test_dtypes(tier, Layer, dtype, block):
    check(tier, Layer(2, dtype=dtype, block=block))


@each_op
def test_numbers_of_tokens(tier, Layer):
    for tokens in (0, 1, 9) if tier.tier == "emulated" else (0, 1, 4, 5, 8, 9, 16, 17, 64, 65, 300):
        check(tier, Layer(tokens, 2, 24))


@pytest.mark.parametrize(("streams", "width", "rank"), [(1, 40, 8), (3, 13, 5), (8, 24, 33), (2, 300, 70)])
def test_hyper_mix_sizes(tier, streams, width, rank):
    check(tier, HyperMix(2 if tier.tier == "emulated" else 11, streams, width, rank, dtype=F16 if rank % 2 else BF16))


@pytest.mark.parametrize("inject", ["pair", None])
@with_and_without_y
def test_hyper_mix_injection_rows(tier, inject, block):
    check(tier, HyperMix(2, inject=inject, block=block))


@pytest.mark.parametrize(
    ("formats", "inject"),
    [
        (("fp8", None, "fp8-block"), "rows"),
        (("nvfp4", "bf16", "Q8_0"), "pair"),
        (("gptq-act-order", "fp8", "gptq-act-order"), "pair"),
    ],
    ids=["fp8", "mixed", "act-order"],
)
def test_hyper_mix_formats(tier, formats, inject):
    check(tier, HyperMix(2, rank=64, formats=formats, inject=inject))


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_hyper_mix_one_norm_for_all_streams_and_parameters_of_other_dtypes(tier, dtype):
    layer = HyperMix(2, eps=0.5)
    layer.arrays[1], layer.options["logits"] = layer.arrays[1][:32].astype(dtype), layer.options["logits"].astype(dtype)
    check(tier, layer)


def test_hyper_mix_gates_saturate(tier):
    layer = HyperMix(2)
    layer.arrays[1] *= 256
    layer.options["logits"][0] = [-np.inf, -1e4, 1e4, np.inf]
    x, _, residual = run(tier, layer)
    expected = layer.expected()
    np.testing.assert_allclose(residual.astype(float), expected[2], rtol=2**-7, atol=1e-6)
    # A gate is 0 or 1, and one near its threshold may fall either way.
    assert np.isfinite(x.astype(float)).all()
    assert np.isclose(x.astype(float), expected[0], rtol=2**-6).mean() > 0.9


@pytest.mark.parametrize(("streams", "width"), [(1, 40), (2, 1), (3, 13), (5, 24), (8, 24), (2, 1100)])
def test_mhc_sizes(tier, streams, width):
    check(tier, Mhc(2 if tier.tier == "emulated" else 11, streams, width, dtype=F16 if streams % 2 else BF16))


@pytest.mark.parametrize("iterations", [1, 2])
def test_mhc_options(tier, iterations):
    check(tier, Mhc(2, iterations=iterations, sinkhorn_eps=0.05, rms_eps=0.7, norm_eps=3.0, post_scale=1.5))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_mhc_parameters_of_other_dtypes(tier, dtype):
    layer = convert(Mhc(2), lambda x: x.astype(dtype) if x.dtype == F32 else x)
    layer.arrays[4] = layer.arrays[4].astype(F32)
    check(tier, layer)


def test_mhc_logits_beyond_the_range_of_exp(tier):
    layer = Mhc(2)
    layer.arrays[2][[0, 1, 4, 5, 8, 13, 18]] = -500, 500, -500, 500, 500, 500, -500
    check(tier, layer)


@each_op
def test_a_token_of_zeros_and_one_whose_squares_overflow_fp16(tier, Layer):
    layer = Layer(3, dtype=F16, block=False)
    layer.arrays[0][0], layer.arrays[0][1] = 0, layer.arrays[0][1] * 3000
    check(tier, layer)


@each_op
def test_any_strides(tier, Layer):
    check(tier, convert(Layer(2), scattered))
    for layout in ("aligned-slice", "heads-first", "backwards"):
        check(tier, convert(Layer(2), lambda x, layout=layout: LAYOUTS[layout](x) if x.ndim > 1 else x))


@each_op
def test_nan_stays_in_its_token(tier, Layer):
    layer = Layer(3)
    clean = check(tier, layer)
    layer.options["y"][1, 5] = np.nan
    results = run(tier, layer)
    assert np.isnan(results[0][1].astype(F32)).all()
    assert bits(result[::2] for result in results) == bits(result[::2] for result in clean)


@pytest.mark.parametrize(("tokens", "format"), [(1, "bf16"), (8, "fp8"), (70, "bf16")])
@on_real_tiers
def test_hyper_mix_at_the_size_of_a_model(tier, tokens, format):
    layer = HyperMix(tokens, 4, 2560, 320, formats=[format] * 3)
    assert bits(check(tier, layer)) == bits(run(tier, layer))


@pytest.mark.parametrize("tokens", [1, 4, 8, 16, 17, 200])
@on_real_tiers
def test_mhc_at_the_size_of_a_model(tier, tokens):
    layer = Mhc(tokens, 4, 4096)
    assert bits(check(tier, layer)) == bits(run(tier, layer))
