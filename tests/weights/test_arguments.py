"""What the importers and the methods of a Weight refuse."""

from math import prod

import ml_dtypes
import numpy as np
import pytest

import nybble
from nybble import Weight
from support.errors import refused
from support.weights import FORMATS, GGUF_FORMATS, random_stored, random_weight

NOT_GGUF = [name for name in FORMATS if name not in GGUF_FORMATS]


def arrays_of(stored):
    return {key: value for key, value in stored.arguments.items() if isinstance(value, np.ndarray) and value.ndim}


@pytest.mark.parametrize("name", FORMATS)
def test_each_array_must_be_an_array_of_its_dtype(name):
    stored = random_stored(name, 16, 512)
    for key, array in arrays_of(stored).items():
        for wrong, found in [(np.zeros(array.shape, np.int16), "int16"), (array.tolist(), "a list")]:
            with refused(f"^{key} is {found}", TypeError):
                stored.importer(**stored.arguments | {key: wrong})


@pytest.mark.parametrize("name", FORMATS)
def test_each_array_must_have_its_shape(name):
    stored = random_stored(name, 256, 768)
    arrays = arrays_of(stored)
    for key, array in arrays.items():
        wrong = [array[None, None, None], array[:0]]
        if len(arrays) > 1:  # then the others tell what it must be
            wrong += [array[: len(array) // 2]] + ([array.T] if array.ndim == 2 and array.shape[1] > 1 else [])
        for other in wrong:
            with refused("has (shape|[0-9]+ groups)"):
                stored.importer(**stored.arguments | {key: other})


@pytest.mark.parametrize("name", [name for name in NOT_GGUF if name not in ("bf16", "fp16", "fp32")])
def test_scales_must_be_finite(name):
    stored = random_stored(name, 16, 512)
    for bad in [0xFF] if stored.arguments["scales"].dtype == np.uint8 else [np.nan, np.inf, -np.inf]:
        scales = stored.arguments["scales"].copy()
        scales.flat[-1] = bad
        with refused("scales holds NaN"):
            stored.importer(**stored.arguments | {"scales": scales})


@pytest.mark.parametrize("name", [name for name in GGUF_FORMATS if name != "NVFP4"])
def test_gguf_scales_must_be_finite(name):
    stored = random_stored(name, 4, 256)
    stored.arguments["blocks"][2] = 0xFF
    with refused(r"blocks holds a scale of NaN.* in the row at \[2\]"):
        stored.weight()


def filled(shape, dtype, value=0):
    return np.full(prod(shape), value, dtype).reshape(shape)


@pytest.mark.parametrize(
    ("name", "changes", "kind", "message"),
    [
        ("nvfp4", {"global_scale": float("inf")}, ValueError, "global_scale holds NaN or infinity"),
        ("nvfp4", {"global_scale": 1e300}, ValueError, "global_scale holds NaN or infinity"),
        ("nvfp4", {"global_scale": -(10**400)}, ValueError, "global_scale holds NaN or infinity"),
        ("nvfp4", {"global_scale": np.True_}, TypeError, "global_scale is bool"),
        ("nvfp4", {"global_scale": None}, TypeError, "global_scale is a NoneType"),
        ("nvfp4", {"global_scale": np.ones(3)}, ValueError, r"global_scale has shape \(3,\)"),
        ("nvfp4", {"scale_layout": "swizzled"}, ValueError, "scale_layout is 'swizzled', but must be rows or 128x4"),
        ("nvfp4", {"scale_layout": "128x4"}, ValueError, r"scales has shape \(8, 16\), but needs \(128, 16\)"),
        ("nvfp4", {"codes": filled((8, 12), np.uint8)}, ValueError, "K = 24, but nvfp4 needs a multiple of 16"),
        ("nvfp4", {"codes": filled((8, 256), ml_dtypes.float4_e2m1fn)}, TypeError, "codes is float4_e2m1fn"),
        ("nvfp4", {"scales": filled((8, 16), np.float32)}, TypeError, "scales is float32"),
        ("mxfp4", {"scales": filled((8, 8), ml_dtypes.float8_e4m3fn)}, TypeError, "scales is float8_e4m3fn"),
        ("mxfp8", {"codes": filled((8, 256), np.uint8, 0x7F)}, ValueError, r"codes holds NaN at \[0, 0\]"),
        ("fp8", {"codes": filled((8, 256), np.uint8, 0xFF)}, ValueError, "codes holds NaN"),
        ("fp8", {"codes": filled((8, 256), ml_dtypes.float8_e4m3fnuz)}, TypeError, "codes is float8_e4m3fnuz"),
        ("fp8", {"codes": filled((8, 256), ml_dtypes.float8_e5m2)}, TypeError, "codes is float8_e5m2"),
        ("fp8-block", {"block_size": 128}, TypeError, "block_size is 128"),
        ("fp8-block", {"block_size": (0, 128)}, ValueError, "block_size is 0"),
        ("fp8-block", {"block_size": (128, 64)}, ValueError, "multiple of 128"),
        ("fp4", {"group_size": 8}, ValueError, "group_size is 8, but must be a multiple of 16"),
        ("fp4", {"group_size": 32}, ValueError, "scales has 16 groups"),
        ("fp4-g96", {"group_size": None}, ValueError, "several sizes fit; pass group_size"),
        ("awq", {"group_size": 16}, ValueError, "group_size is 16, but must be a multiple of 32"),
        ("gptq", {"bits": 3}, ValueError, "bits is 3, but must be 4 or 8"),
        ("gptq", {"version": 3}, ValueError, "version is 3"),
        ("gptq", {"g_idx": np.arange(256) // 64}, ValueError, "g_idx runs from 0 to 3, but scales has 2 groups"),
        ("gptq", {"g_idx": np.arange(256) // 128 - 1}, ValueError, "g_idx runs from -1"),
        ("gptq", {"g_idx": np.arange(256) // 200}, ValueError, "g_idx puts 200 columns in one"),
        ("int4", {"columns": 200}, ValueError, "packed has shape"),
        ("Q4_K", {"type": "Q4_K_M"}, ValueError, "type is 'Q4_K_M', but must be"),
        ("Q4_K", {"type": "Q8_K"}, ValueError, "type is 'Q8_K'"),
        ("Q4_K", {"type": 12}, ValueError, "type is 12"),
        ("Q4_K", {"type": "Q6_K"}, ValueError, "rows of 144 bytes, but Q6_K needs a multiple of 210"),
        ("Q4_K", {"type": "F16", "scale": 2.0}, ValueError, "only quantized types take one"),
    ],
)
def test_bad_options(name, changes, kind, message):
    stored = random_stored(name, 8, 256)
    with refused(message, kind):
        stored.importer(**stored.arguments | changes)


def test_a_stack_has_one_order_of_columns():
    parts = [arrays_of(random_stored("gptq-act-order", 8, 256, seed)) for seed in (0, 1)]
    with refused("g_idx differs between the matrices"):
        Weight.from_gptq(**{key: np.stack([part[key] for part in parts]) for key in parts[0]})


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda w: Weight(), TypeError, "a Weight comes from"),
        (lambda w: nybble.dequantize(np.ones((2, 2))), TypeError, "weight is a ndarray"),
        (lambda w: nybble.quantize(w, "int4"), TypeError, "matrix is a Weight"),
        (lambda w: w.to("cuda"), TypeError, "x is 'cuda', but must be an array"),
        (lambda w: w.slice(2, 0, 1), ValueError, "axis is 2"),
        (lambda w: w.slice(0, -1, 1), ValueError, "start is -1"),
        (lambda w: w.slice(0, 3, 3), ValueError, "stop is 3"),
        (lambda w: w.slice(0, 0, 9), ValueError, "stop is 9"),
        (lambda w: w.slice(0, 0.0, 1), TypeError, "start is 0.0"),
        (lambda w: Weight.concat([]), ValueError, "weights is empty"),
        (lambda w: Weight.concat(w), TypeError, "must be a list of Weights"),
        (lambda w: Weight.concat([w, np.ones((8, 256))]), TypeError, "must be a list of Weights"),
        (lambda w: Weight.concat([w, w], axis=-1), ValueError, "axis is that of the columns"),
        (lambda w: Weight.concat([w, w.slice(0, 0, 4)], axis=-3), ValueError, r"weights\[1\] has shape"),
        (lambda w: w.export(scale_layout="128x4"), ValueError, "but the weight is int4"),
        (lambda w: w.export(scale_layout="tiles"), ValueError, "scale_layout is 'tiles'"),
        (lambda w: Weight.from_export([w]), TypeError, "export is a list"),
        (lambda w: Weight.from_export({}), ValueError, "format is None"),
        (lambda w: Weight.from_export(w.export() | {"format": "awq"}), ValueError, "do not make awq"),
        (lambda w: Weight.from_export(w.export() | {"format": "int8"}), ValueError, "its arrays hold int4"),
        (lambda w: Weight.from_export(w.export() | {"shape": [8, 128]}), ValueError, r"of shape \(8, 256\)"),
        (lambda w: Weight.from_export(w.export() | {"extra": 1}), ValueError, "extra"),
    ],
)
def test_misuse(misuse, kind, message):
    weight, _ = random_weight("int4", 8, 256)
    with refused(message, kind):
        misuse(weight)


def test_an_export_cannot_name_two_gguf_types():
    export = random_weight("Q4_0", 8, 256)[0].export()
    with refused("export says Q4_0 .* its arrays hold IQ4_NL"):
        Weight.from_export(export | {"type": "IQ4_NL"})


@pytest.mark.parametrize("attribute", ["shape", "format", "nbytes", "other"])
def test_a_weight_is_immutable(attribute):
    with pytest.raises(AttributeError):
        setattr(random_weight("int4", 8, 256)[0], attribute, 1)
