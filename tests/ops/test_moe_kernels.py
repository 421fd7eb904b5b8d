"""The kernels of `moe` and `grouped_linear` against float64, on each tier, emulated and real.

NVFP4 and bf16 weights are exact in bfloat16, and so leave the tolerance to the activations.
"""

from dataclasses import replace
from functools import partial
from itertools import product as combinations

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import nybble
from nybble.dispatch.declared import OPS
from nybble.ops.moe import grouped_arguments, moe_arguments
from support import kernels
from support.experts import (
    BAD_SCALES,
    F16,
    F32,
    INPUT_FORMATS,
    SCALE_KINDS,
    TOLERANCE,
    expected_grouped,
    given_scales,
    random_gated,
    random_layer,
    random_routing,
    random_stack,
    scattered,
)
from support.frameworks import BF16, Torch, error, normal
from support.kernels import both_dtypes, on_real_tiers, run_kernels
from support.tiers import REAL, native
from support.weights import E4M3, FORMATS, k_multiple

DIRECT, SORTED = PATHS = 1, 2
ORDERS = ["gate_up", "up_gate", "interleaved"]
# Around each width of a job (16, 48 or 96 tokens on sm_90a, and else 16 or 64) and each round of 32 that it leaves in.
ROW_GROUPS = [[0, 1, 15, 16, 17], [31, 32, 33], [48, 0, 49], [64, 65], [95, 96, 97], [127, 128, 129], [300, 0]]
ROW_COUNTS = sorted(set().union(*ROW_GROUPS))
check_rows = partial(kernels.check_rows, tolerance=TOLERANCE)

EMULATED = ["bf16", "nvfp4", "fp8-block", "gptq-act-order", "Q6_K", "IQ3_S"]
TIERS_AND_FORMATS = [
    *combinations(["emulated-90", "emulated-80"], EMULATED),
    *(pytest.param(*pair, marks=pytest.mark.gpu) for pair in combinations(REAL, FORMATS)),
]


def moe(device, layer, *, gap=0, **options):
    return run_kernels(device, "moe", *moe_arguments(*layer.arguments, **options), gap=gap)[0]


def grouped_linear(device, x, w, offsets, *, gap=0, **options):
    return run_kernels(device, "grouped_linear", *grouped_arguments(x, w, offsets, **options), gap=gap)[0]


def check_moe(device, layer, paths=PATHS, *, gap=0, chunk=0, out_dtype=None, **options):
    check = layer.on(device).checker(**options)
    for path in paths:
        check(moe(device, layer, path=path, gap=gap, chunk=chunk, out_dtype=out_dtype, **options))


def check_grouped(device, x, stack, offsets, *, gap=0, out_dtype=None, **options):
    y = grouped_linear(device, x, stack[0], offsets, gap=gap, out_dtype=out_dtype, **options)
    check_rows(y, expected_grouped(x, stack[1], offsets, **options))


def is_emulated(device):
    return device.tier == "emulated"


def layer_for(device, **options):
    """One job for each expert when emulated. On a GPU several, over several blocks of columns."""
    return random_layer(*((5, 112, 48) if is_emulated(device) else (70, 400, 272)), **options)


def offsets_of(counts):
    return np.cumsum([0, *counts], dtype=np.int32)


def with_counts(layer, counts):
    """One expert for each token."""
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts), dtype=np.int32), counts))
    return layer._replace(ids=ids[:, None], weights=layer.weights[:, :1])


@pytest.mark.parametrize(("tier", "name"), TIERS_AND_FORMATS, indirect=["tier"])
def test_every_format(tier, name):
    """One GEMM at a time has the format, so that the tolerance is that of one GEMM."""
    emulated = is_emulated(tier)
    k = -(-(150 if emulated else 600) // k_multiple(name)) * k_multiple(name)
    tokens, other, experts = (6, 104, 2) if emulated else (200, 264, 3)
    runs = [(DIRECT, 6), (SORTED, 6)] if emulated else [(DIRECT, 16), (SORTED, 16), (SORTED, 50), (SORTED, 200)]
    first = partial(random_layer, tokens, k, other, experts=experts, gate_up=name, down="bf16")
    second = partial(random_layer, tokens, other, k, experts=experts, gate_up="bf16", down=name)
    for make, dtype in [(first, F16), (second, BF16)] if emulated else combinations([first, second], [BF16, F16]):
        layer = make(dtype=dtype)
        expected = layer.expected()
        for path, m in runs:
            check_rows(moe(tier, layer.tokens(slice(m)), path=path, out_dtype=F32), expected[:m])


@on_real_tiers
@both_dtypes
def test_the_path_is_chosen_for_any_number_of_tokens(tier, dtype):
    layer = random_layer(2100, 528, 272, experts=16, top_k=4, dtype=dtype)
    expected = layer.expected()
    for m in [1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 200, 513, 2100]:
        check_rows(moe(tier, layer.tokens(slice(m))), expected[:m])


@pytest.mark.parametrize("counts", ROW_GROUPS, ids=str)
def test_rows_of_an_expert(tier, counts):
    layer = random_layer(sum(counts), 48, 32, experts=len(counts), gate_up="bf16")
    check_moe(tier, with_counts(layer, counts), [SORTED])


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("exponent", [-20, 20])
def test_fp4_weights_with_few_tokens_far_from_one(tier, name, exponent):
    """The SwiGLU squares their size, and the direct kernel multiplies by codes that are 2^126 too small."""
    if native(tier) != BF16 or (is_emulated(tier) and name not in EMULATED):
        pytest.skip("this tier has no bfloat16, or not this format")
    layer = random_layer(3, 288, 160, experts=3, gate_up=name, down=name, dtype=BF16)
    check_moe(tier, layer._replace(x=(layer.x.astype(F32) * 2.0**exponent).astype(BF16)), [DIRECT])


@on_real_tiers
@pytest.mark.parametrize("empty", [0, 15, 100])  # the search for jobs takes 32 experts at a time
def test_all_numbers_of_rows_at_once(tier, empty):
    counts = [*ROW_COUNTS[:5], *[0] * empty, *ROW_COUNTS[5:]]
    layer = with_counts(random_layer(sum(counts), 272, 144, experts=len(counts), gate_up="bf16"), counts)
    check_moe(tier, layer)
    check_moe(tier, layer, [SORTED], input_format="fp8", expert_format="fp8")
    check_grouped(tier, layer.x, (layer.gate_up, layer.gate_up_values), offsets_of(counts))


@pytest.mark.parametrize(
    ("order", "width"),
    [*combinations(ORDERS, [40, 37]), ("interleaved_8", 8), ("interleaved_8", 72)],  # 37 ends inside a tile of rows
)
def test_orders_and_limit(tier, order, width):
    layer = random_layer(*((5, 112) if is_emulated(tier) else (70, 400)), width, down="bf16")
    check_moe(tier, layer, order=order, limit=0.7)
    assert error(layer.expected(order=order), layer.expected(order=order, limit=0.7)) > 0.3


@pytest.mark.parametrize(
    "pair", [("nvfp4", "nvfp4"), ("Q6_K", "IQ3_S"), ("gptq-act-order",) * 2, ("bf16", "gptq-act-order")], ids="+".join
)
def test_gate_and_up_apart(tier, pair):
    tokens, width = (4, 45) if is_emulated(tier) else (70, 301)
    check_moe(tier, random_layer(tokens, 256, width, experts=2, gate_up=pair, down="fp8-block", dtype=F16), limit=1.5)


@pytest.mark.parametrize(("hidden", "width"), [(1, 1), (7, 3), (77, 9), (72, 96), (130, 129), (264, 8)])
def test_awkward_widths(tier, hidden, width):
    layer = random_layer(4, hidden, width, experts=2, gate_up="fp8-block", down="bf16", dtype=F16)
    check_moe(tier, layer)


@on_real_tiers
@pytest.mark.parametrize(("hidden", "width", "name"), [(2880, 96, "mxfp4"), (96, 2880, "mxfp4"), (2880, 160, "nvfp4")])
def test_long_rows(tier, hidden, width, name):
    layer = random_layer(150, hidden, width, gate_up=name, down=name)
    check_moe(tier, layer, [SORTED], order="interleaved")
    check_moe(tier, layer.tokens(slice(3)), order="interleaved")


def test_strides(tier):
    layer = layer_for(tier)
    x, ids, weights = (scattered(array) for array in (layer.x, layer.ids.astype(np.int64), layer.weights.astype(BF16)))
    check_moe(tier, layer._replace(x=x, ids=ids, weights=weights), gap=3)
    x, ids, weights = np.pad(layer.x, [(0, 0), (8, 16)])[:, 8:-16], layer.ids.T.copy().T, layer.weights.astype(F16)
    check_moe(tier, layer._replace(x=x, ids=ids, weights=weights[::-1]), gap=8)


def test_rows_of_x_that_repeat_or_go_backwards(tier):
    layer = layer_for(tier, experts=2)
    for x in (layer.x[::-1], np.broadcast_to(layer.x[0], layer.x.shape)):
        check_moe(tier, layer._replace(x=x))


@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, F32), (BF16, F16), (F16, BF16)], ids=str)
def test_out_dtypes(tier, dtype, out_dtype):
    check_moe(tier, layer_for(tier, experts=2, dtype=dtype), out_dtype=out_dtype, gap=1)


@pytest.mark.parametrize(
    ("dtype", "bad"), [(np.int32, [-1, 3, -(2**31), 2**31 - 1]), (np.int64, [2**32, 2**32 + 1, 2 - 2**32, -1])]
)
def test_ids_out_of_range_add_nothing(tier, dtype, bad):
    layer = random_layer(4, 112, 48)
    ids = np.array([[0, bad[0]], bad[1:3], [bad[3], 2], [1, 1]], dtype)
    check_moe(tier, layer._replace(ids=ids, weights=np.where((ids >= 0) & (ids < 3), layer.weights, np.nan)))


@pytest.mark.parametrize("options", [{}, {"input_format": "nvfp4", "expert_format": "fp8"}], ids=["plain", "rounded"])
def test_nothing_to_do(tier, options):
    layer = random_layer(3, 112, 48)
    for path in (0, *PATHS):
        assert moe(tier, layer.tokens(slice(0)), path=path, **options).shape == (0, 112)
        y = moe(tier, layer._replace(ids=np.full_like(layer.ids, -1)), path=path, **options)
        np.testing.assert_array_equal(y.astype(F32), 0)


def test_all_routes_to_the_last_expert(tier):
    layer = layer_for(tier, experts=8)
    check_moe(tier, layer._replace(ids=np.full_like(layer.ids, 7)))


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (17, 16), (513, 3)])
def test_numbers_of_experts(tier, experts, top_k):
    tokens = 2 if is_emulated(tier) else 90
    layer = random_layer(tokens, 40, 24, experts=experts, top_k=top_k, gate_up="bf16", down="bf16")
    layer.ids[-1, -1] = experts - 1
    check_moe(tier, layer)


@on_real_tiers
def test_the_most_experts_for_a_token(tier):
    check_moe(tier, random_layer(9, 136, 72, experts=40, top_k=32, gate_up="bf16", down="bf16"))


def test_chunks(tier):
    layer = layer_for(tier, experts=2)
    layer = layer._replace(x=scattered(layer.x), ids=layer.ids.astype(np.int64))
    check_moe(tier, layer, chunk=len(layer.x) // 2 + 1, gap=1, out_dtype=F32)


def test_a_sum_beyond_fp16_is_scaled_before_it_is_narrowed(tier):
    def constant(n, k):
        codes, scales = np.full((1, n, k // 2), 0x77, np.uint8), np.full((1, n, k // 16), 448, E4M3)
        return nybble.Weight.from_nvfp4(codes, scales, 1e-4), np.full((1, n, k), 6 * 448e-4)

    (gate_up, first), (down, second) = constant(64, 64), constant(64, 32)
    layer = random_layer(2, 64, 32, experts=1, top_k=1)._replace(x=np.ones((2, 64), F16))
    check_moe(tier, layer._replace(gate_up=gate_up, down=down, gate_up_values=first, down_values=second))


def check_input_format(device, format, kind, dtype):
    experts = len(BAD_SCALES) if kind == "bad" else 3
    options = {"input_format": format, "input_scales": given_scales(format, kind, experts)}
    layer = layer_for(device, experts=experts, dtype=dtype)
    layer.ids.flat[:experts], layer.ids[-1, -1] = np.arange(experts), -1
    layer.x[1, 16:48], layer.x[2, :16] = 0, 1e-4
    check_moe(device, layer, **options)


@pytest.mark.parametrize(("kind", "dtype"), [*((kind, BF16) for kind in SCALE_KINDS), ("own", F16)], ids=str)
def test_fp8_input(tier, kind, dtype):
    check_input_format(tier, "fp8", kind, dtype)


@both_dtypes
def test_mxfp8_input(tier, dtype):
    check_input_format(tier, "mxfp8", "own", dtype)


@pytest.mark.parametrize(("kind", "dtype"), [*((kind, BF16) for kind in SCALE_KINDS), ("each", F16)], ids=str)
def test_nvfp4_input(fp4_tier, kind, dtype):
    check_input_format(fp4_tier, "nvfp4", kind, dtype)


@pytest.mark.parametrize("kind", ["own", "each"])
@pytest.mark.parametrize("order", [*ORDERS, "interleaved_8"])
def test_nvfp4_input_over_several_blocks(fp4_tier, order, kind):
    sizes = (4, 144, 144) if is_emulated(fp4_tier) else (300, 1040, 400)
    options = {"input_format": "nvfp4", "input_scales": given_scales("nvfp4", kind, 2), "order": order, "limit": 2}
    check_moe(fp4_tier, random_layer(*sizes, experts=2, top_k=1), [SORTED], **options)


def test_nvfp4_input_with_any_number_of_rows(fp4_tier):
    counts = [129, 0, 17] if is_emulated(fp4_tier) else ROW_COUNTS
    layer = with_counts(random_layer(sum(counts), 48, 32, experts=len(counts)), counts)
    check_moe(fp4_tier, layer, [SORTED], input_format="nvfp4", input_scales=given_scales("nvfp4", "one", 1))


@pytest.mark.parametrize(
    ("gate_up", "down", "hidden", "width"),
    [
        ("bf16", "bf16", 77, 37),
        ("nvfp4", "bf16", 112, 37),
        ("bf16", "nvfp4", 77, 48),
        (("nvfp4", "nvfp4"), "nvfp4", 112, 48),
        (("nvfp4", "bf16"), "nvfp4", 112, 48),
        ("exact-act-order", "exact-act-order", 136, 136),
    ],
    ids=str,
)
def test_nvfp4_input_for_other_weights(fp4_tier, gate_up, down, hidden, width):
    layer = random_layer(5 if is_emulated(fp4_tier) else 70, hidden, width, experts=2, gate_up=gate_up, down=down)
    check_moe(fp4_tier, layer, input_format="nvfp4", input_scales=given_scales("nvfp4", "each", 2))


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_a_short_last_group(tier, format):
    layer = random_layer(5, 77, 37, experts=2, gate_up="bf16", down="bf16")
    check_moe(tier, layer._replace(x=scattered(layer.x)), input_format=format)


@pytest.mark.parametrize("format", INPUT_FORMATS)
def test_a_row_of_zeros_gives_zeros(fp4_tier, format):
    layer = random_layer(5, 112, 48, experts=2)
    layer.x[1] = 0
    check_moe(fp4_tier, layer, input_format=format, expert_format="fp8", paths=[0])


@pytest.mark.parametrize(
    ("format", "kind"),
    [(None, "own"), ("mxfp8", "own"), *combinations(["fp8", "nvfp4"], ["own", "one"])],
)
def test_nan_reaches_its_token_and_no_other(fp4_tier, format, kind):
    layer = random_layer(5, 112, 48, experts=2)
    options = {"input_format": format, "input_scales": given_scales(format, kind, 2), "limit": 3}
    others = np.arange(5) != 1
    check = layer.tokens(others).on(fp4_tier).checker(**options)
    layer.x[1, 111] = np.nan
    for path in PATHS:
        y = moe(fp4_tier, layer, path=path, **options)
        assert np.isnan(y[1].astype(F32)).all()
        check(y[others])


@pytest.mark.parametrize(("format", "layout"), [("fp8", "rows"), *combinations(["mxfp8", "nvfp4"], ["rows", "128x4"])])
def test_packed_input(fp4_tier, format, layout):
    layer = random_layer(170, 144, 48, experts=2)
    if is_emulated(fp4_tier):
        layer.ids[np.arange(170) % 33 != 0] = -1
    layer = layer.packed(format, layout)
    check_moe(fp4_tier, layer, [SORTED])
    options = {} if format == "mxfp8" else {"input_scales": given_scales(format, "h-only", 2)}
    scales = layer.x.scales.ravel() if layout == "128x4" else scattered(layer.x.scales)
    layer = layer._replace(x=replace(layer.x, codes=scattered(layer.x.codes), scales=scales))
    check_moe(fp4_tier, layer, [SORTED], chunk=90, out_dtype=F32, **options)
    check_moe(fp4_tier, random_layer(4, 144, 48, experts=2).packed(format, layout), [DIRECT], **options)


def test_packed_input_with_one_scale_or_none(fp4_tier):
    layer = random_layer(4, 112, 48, experts=2)
    fp8, fp4 = layer.packed("fp8"), layer.packed("nvfp4")
    values = fp8.x_values / fp8.x.scales[:, None] * fp8.x.scales[0]
    check_moe(fp4_tier, fp8._replace(x=replace(fp8.x, scales=np.array(fp8.x.scales[0])), x_values=values), [0])
    check_moe(fp4_tier, fp8._replace(x=replace(fp8.x, scales=fp8.x.scales[:, None])), [0])
    # Five off the exponent of each block's scale, or gate x up would be beyond fp16.
    small, values = replace(fp4.x, scales=fp4.x.scales - (5 << 3)), fp4.x_values / fp4.x.global_scale / 2**5
    for scale in (None, np.zeros(1, F32), np.array(np.inf, F32)):
        unscaled = fp4._replace(x=replace(small, global_scale=scale), x_values=values)
        check_moe(fp4_tier, unscaled, [SORTED])


@pytest.mark.parametrize(("hidden", "dtype"), [(77, F16), (128, BF16), (400, BF16)], ids=str)
def test_fp8_experts(tier, hidden, dtype):
    layer = random_layer(8 if is_emulated(tier) else 300, hidden, 48, experts=2, gate_up="bf16", dtype=dtype)
    layer.ids[1, 0] = -1
    check_moe(tier, layer, [0], expert_format="fp8", gap=1)


def test_all_options_at_once(fp4_tier):
    layer = random_layer(*((8, 144, 48) if is_emulated(fp4_tier) else (700, 528, 272)), experts=2)
    options = {"order": "up_gate", "limit": 2, "input_scales": given_scales("nvfp4", "h-only", 2)}
    chunk = len(layer.x) // 2 + 1
    check_moe(fp4_tier, layer.packed("nvfp4", "128x4"), [0], expert_format="fp8", chunk=chunk, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"expert_format": "fp8"}, {"input_format": "nvfp4", "input_scales": (np.ones(288, F32),) * 2}],
    ids=["plain", "fp8-experts", "nvfp4-input"],
)
@pytest.mark.parametrize("names", ["nvfp4", ("gptq-act-order", "Q6_K")], ids=str)
def test_scratch_stays_under_a_gigabyte(names, options):
    def described(shape, dtype):
        return nybble._core.View.from_address(0, shape, dtype, 0)

    def stack(name, n, k):
        small = random_stack(name, 1, 8, k)[0]
        data, _, *order = (described(array.shape, array.dtype.name) for array in small._arrays)
        arrays = described((288, n // 8, *data.shape[2:]), "uint8"), described((288, n, 2), "float32"), *order
        return nybble.Weight._assemble(small._meta._replace(shape=(288, n, k)), arrays)

    gate_up = stack(names, 4096, 4096) if isinstance(names, str) else [stack(name, 2048, 4096) for name in names]
    down = stack(names if isinstance(names, str) else names[0], 4096, 2048)
    for tokens in (1, 8192, 2**20):
        routing = described((tokens, 16), "int32"), described((tokens, 16), "float32")
        arrays, integers = moe_arguments(described((tokens, 4096), "bfloat16"), *routing, gate_up, down, **options)
        arrays = [described(array.shape, "float32") if isinstance(array, np.ndarray) else array for array in arrays]
        _, ((scratch,), _) = OPS["moe"].plan(arrays, integers)
        assert 0 < scratch < 1e9


@pytest.mark.parametrize(("tier", "name"), TIERS_AND_FORMATS, indirect=["tier"])
def test_grouped_linear_in_every_format(tier, name):
    emulated = is_emulated(tier)
    k = -(-(150 if emulated else 600) // k_multiple(name)) * k_multiple(name)
    stack, counts = (random_stack(name, 2, 77, k), [3, 9]) if emulated else (random_gated(name, 3, 264, k), [1, 0, 140])
    check_grouped(tier, normal(sum(counts), k), stack, offsets_of(counts))


@pytest.mark.parametrize("counts", ROW_GROUPS[:-1], ids=str)
def test_grouped_linear_gathers(tier, counts):
    x, gather = normal(50, 48, dtype=F16), np.random.default_rng(0).integers(-2, 52, sum(counts), np.int32)
    gather[-2:] = -(2**31), 2**31 - 1
    check_grouped(tier, x, random_stack("nvfp4", len(counts), 24, 48), offsets_of(counts), gather=gather)


@pytest.mark.parametrize(
    ("names", "width", "options"),
    [
        *(("nvfp4", width, {"order": order}) for width, order in combinations([136, 37], ORDERS)),
        *((name, 136, {"order": "interleaved_8"}) for name in ("nvfp4", "bf16", "gptq-act-order")),
        (("nvfp4", "nvfp4"), 37, {}),
        (("bf16", "gptq-act-order"), 37, {}),
    ],
    ids=str,
)
def test_grouped_linear_with_swiglu(tier, names, width, options):
    stack, x = random_gated(names, 2, width, 144), scattered(normal(9, 144, dtype=F16))
    gather, offsets = np.int32([8, 1, -1, 3, 3, 0, 9, 2, 4, 5]), np.int32([1, 4, 8])
    check_grouped(tier, x, stack, offsets, gather=gather, activation="swiglu", limit=0.7, gap=1, **options)


@pytest.mark.parametrize(("n", "k", "gap", "dtype"), [(1, 1, 0, F32), (261, 77, 0, F16), (264, 72, 8, F32)], ids=str)
def test_grouped_linear_with_awkward_sizes(tier, n, k, gap, dtype):
    check_grouped(tier, normal(20, k), random_stack("bf16", 2, n, k), offsets_of([3, 17]), gap=gap, out_dtype=dtype)


@pytest.mark.parametrize("offsets", [[3, 5, 5, 9], [-(2**31), -1, 4, 2**31 - 1], [2, 30, 40, 50]], ids=str)
def test_rows_of_no_expert_are_zeros(tier, offsets):
    check_grouped(tier, normal(12, 48), random_stack("nvfp4", 3, 24, 48), np.int32(offsets))


def test_grouped_linear_with_nothing_to_do(tier):
    w, x, none = random_stack("nvfp4", 3, 24, 48)[0], normal(5, 48), np.zeros(4, np.int32)
    assert grouped_linear(tier, x[:0], w, none).shape == (0, 24)
    assert grouped_linear(tier, x, w, none, gather=none[:0]).shape == (0, 24)
    np.testing.assert_array_equal(grouped_linear(tier, x, w, none).astype(F32), 0)
    np.testing.assert_array_equal(grouped_linear(tier, x[:0], w, offsets_of([1, 1, 2]), gather=none).astype(F32), 0)


def test_offsets_that_decrease_write_nothing_else(tier):
    """`run_kernels` checks the gaps, and the emulator's guard pages or memcheck the rest."""
    w, x = random_stack("nvfp4", 4, 24, 48)[0], normal(20, 48)
    for offsets in ([0, 20, 0, 20, 0], [20, 15, 10, 5, 0], [0, 2**31 - 1, -(2**31), 7, 20]):
        assert grouped_linear(tier, x, w, np.int32(offsets), gap=8).shape == (20, 24)


@on_real_tiers
@pytest.mark.parametrize("options", [{}, {"input_format": "nvfp4", "expert_format": "fp8"}], ids=["plain", "rounded"])
def test_bits_repeat(tier, options):
    layer = random_layer(2100, 528, 272, experts=16, top_k=4)
    for m in (1, 16, 2100):
        assert len({moe(tier, layer.tokens(slice(m)), **options).tobytes() for _ in range(4)}) == 1


def on_gpu(layer):
    cuda = Torch("cuda")
    return *cuda.put_all(layer.arguments[:3]), cuda.weight(layer.gate_up), cuda.weight(layer.down)


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_is_replayed_with_new_routing(gpu, tokens):
    cuda, layer = Torch("cuda"), random_layer(tokens, 528, 272, experts=16, top_k=4, dtype=native(gpu))
    arguments, (stream, _) = on_gpu(layer), cuda.new_stream()
    out = nybble.moe(*arguments)
    replay = cuda.capture(stream, lambda: nybble.moe(*arguments, out=out))
    nybble.moe(*(array.repeat(20, 1) for array in arguments[:3]), *arguments[3:])  # which needs more scratch
    for seed, used in enumerate([16, 1, 16, 3], 1):
        ids, weights = random_routing(tokens, 16, 4, seed)
        ids %= used
        ids[0, seed - 1] = -1
        layer = layer._replace(x=normal(tokens, 528, seed=seed, dtype=native(gpu)), ids=ids, weights=weights)
        for tensor, array in zip(arguments[:3], layer.arguments, strict=False):
            tensor.copy_(cuda.put(array))
        out.fill_(torch.nan)
        torch.cuda.synchronize()
        replay()
        layer.checker()(cuda.get(out))


def test_weights_beyond_32_bits(gpu):
    if gpu.memory()[0] < 10e9:
        pytest.skip("needs 10 GB of free GPU memory")
    layer, experts = random_layer(40, 2048, 1024, experts=2, dtype=native(gpu)), 2048
    x, ids, weights, *stacks = on_gpu(layer)
    sources = (torch.arange(experts, device=x.device) == experts - 1).long()  # only the last is like expert 1
    gate_up, down = tree_map_only(torch.Tensor, lambda array: array.index_select(0, sources), stacks)
    assert down.nbytes > 2**31
    assert gate_up.nbytes > 2**32
    results = [nybble.moe(x[:m], ids[:m] * (experts - 1), weights[:m], gate_up, down).float().cpu() for m in (1, 40)]
    del gate_up, down
    torch.cuda.empty_cache()
    expected = layer.expected()
    for y in results:
        check_rows(y.numpy(), expected[: len(y)])


def test_tokens_beyond_32_bits(any_gpu):
    if any_gpu.memory()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    layer, copies = random_layer(41, 4096, 64, experts=2, top_k=1), 13000
    *arrays, gate_up, down = on_gpu(layer)
    x, ids, weights = (array.repeat(copies, 1) for array in arrays)
    assert x.numel() > 2**31
    samples = nybble.moe(x, ids, weights, gate_up, down).view(copies, 41, -1)[999::1000].float().cpu().numpy()
    offsets = torch.tensor([0, 41, len(x)], dtype=torch.int32, device=x.device)
    last = nybble.grouped_linear(x, gate_up, offsets)[-41:].float().cpu().numpy()
    del x
    torch.cuda.empty_cache()
    check_rows(samples, np.broadcast_to(layer.expected(), samples.shape))
    check_rows(last, expected_grouped(layer.x, layer.gate_up_values, [0, 0, 41]))
