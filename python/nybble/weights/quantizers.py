"""From floats to a `Weight`, by the kernels of cuda/weights/quantize.h."""

import numpy as np

from nybble import frameworks
from nybble.dispatch import call
from nybble.frameworks import Array
from nybble.weights import arguments, fp8, integers, marks, minifloats
from nybble.weights.fields import Host, Kind, round_up
from nybble.weights.packing import Meta, choose_layout
from nybble.weights.weight import Weight

_KINDS = {
    "nvfp4": minifloats.NVFP4,
    "fp4": minifloats.FP4._replace(group=32),
    "mxfp4": minifloats.MXFP4,
    "mxfp8": minifloats.MXFP8,
    "fp8": fp8.FP8,
    "int4": integers.integer_kind("int4", 4, 128, "bfloat16"),
    "int8": integers.integer_kind("int8", 8, 128, "bfloat16"),
}
_GROUP_MULTIPLES = {"fp4": minifloats.FP4_GROUP_MULTIPLE} | dict.fromkeys(("int4", "int8"), integers.GROUP_MULTIPLE)
_E2M1_MAX, _E4M3_MAX, _FP16_MAX = 6, 448, 65504
# Above these, a scale or a code that is rounded up would make infinity.
_LIMITS = {"fp4": float(_E2M1_MAX * _FP16_MAX)}
_LIMIT = 2.0**126


def quantize(matrix: Array, format: str, *, group_size: int | None = None) -> Weight:
    """Round a matrix to a low-bit format, on the device where it is. Every device gives the same bytes.

    Args:
        matrix: ``[N, K]``, or ``[E, N, K]`` for experts: bfloat16, float16 or float32, and finite.
        format: "nvfp4", "fp4" (float16 scales), "mxfp4", "mxfp8", "fp8" (a scale for each row), "int4" or "int8".
        group_size: Columns that share a scale, or -1 for whole rows. "fp4" takes multiples of 16 and defaults to 32;
            "int4" and "int8" take multiples of 32 and default to 128. The other formats have no choice.
    """
    kind = _kind(format, group_size)
    arguments.check_dtype("matrix", matrix, arguments.FLOATS)
    shape = frameworks.shape(matrix)
    arguments.check_matrices("matrix", shape)
    arguments.check_columns("matrix", shape[-1], kind.packing, format)
    source: Array = frameworks.to_numpy(matrix) if frameworks.cuda_device(matrix) is None else matrix
    if frameworks.kind(source) == "torch":
        source = source.detach()  # or autograd would keep a Parameter alive for as long as its Weight

    peaks = frameworks.to_numpy(call("row_peaks", [source], [])[0])
    arguments.refuse("matrix", np.isinf(peaks), "NaN or infinity in the row")
    if peaks.max() > (limit := _LIMITS.get(format, _LIMIT)):
        raise ValueError(f"matrix reaches {peaks.max():g}, but {format} holds at most {limit:g}")
    multipliers = frameworks.like(_multipliers(format, peaks), source)
    meta = Meta(kind, shape, choose_layout(kind))
    data, factors = call("quantize", [source, multipliers], [meta.layout, kind.group or round_up(shape[-1], 128)])
    factors = frameworks.like(marks.marked(frameworks.to_numpy(factors), meta.mark), source)
    return Weight._assemble(meta, (data, factors)).to(matrix)


def _kind(format: str, group_size: int | None) -> Kind:
    kind = _KINDS[arguments.choice("format", format, _KINDS)]
    if group_size is None:
        return kind
    if format in _GROUP_MULTIPLES:
        return kind._replace(group=arguments.read_group_size(group_size, _GROUP_MULTIPLES[format]))
    if group_size != (kind.group or -1):
        raise ValueError(f"group_size is {group_size!r}, but {format} always has {kind.group or -1}")
    return kind


def _multipliers(format: str, peaks: Host) -> Host:
    """They bring the largest value of an NVFP4 matrix, or of an FP8 row, to the largest that the format holds."""
    if format == "nvfp4":
        ratios = np.broadcast_to(peaks.max(axis=-1, keepdims=True) / np.float32(_E2M1_MAX * _E4M3_MAX), peaks.shape)
    elif format == "fp8":
        ratios = peaks / np.float32(_E4M3_MAX)
    else:
        return np.ones_like(peaks)
    return np.ascontiguousarray(np.maximum(ratios, np.finfo(np.float32).tiny))
