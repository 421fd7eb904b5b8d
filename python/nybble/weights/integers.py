"""scale * (code - zero point), in the packings of AWQ, GPTQ and compressed-tensors."""

from collections.abc import Sequence

import numpy as np

from nybble._checks import integer
from nybble.frameworks import Array
from nybble.runtime.dtypes import dtype_named
from nybble.weights import arguments
from nybble.weights.arguments import FLOATS, WORDS, check_matrices, check_shape, on_host
from nybble.weights.fields import (
    Export,
    Fields,
    Host,
    Kind,
    as_records,
    ceil_div,
    from_records,
    join_nibbles,
    ones,
    padded,
    round_up,
    split_nibbles,
)

GROUP_MULTIPLE = 32
_FLOAT_ZEROS = "int4_zeros_32"
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight outputs lies


def read_awq(qweight: Array, qzeros: Array, scales: Array, group_size: int | None = None) -> Fields:
    words, zero_words = on_host("qweight", qweight, WORDS), on_host("qzeros", qzeros, WORDS)
    values = _read_scales(scales, "groups, N")
    check_matrices("qweight", words.shape, "K, N/8")
    *stack, groups, rows = values.shape
    because = f"AWQ's gemm layout with scales of shape {values.shape}"
    check_shape("qweight", words, (*stack, words.shape[-2], ceil_div(rows, 8)), because)
    check_shape("qzeros", zero_words, (*stack, groups, ceil_div(rows, 8)), because)
    codes, zeros = (_split(array, 4, rows, _AWQ_NIBBLES).mT for array in (words, zero_words))
    return _fields("awq", 4, codes, values.mT, zeros, None, group_size)


def write_awq(fields: Fields) -> Export:
    scales, zeros = _scales_and_zeros(fields)
    qweight, qzeros = (_join(array.mT, 4, _AWQ_NIBBLES) for array in (fields.codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.mT, **_grouping(fields)}


def read_gptq(
    qweight: Array,
    qzeros: Array | None,
    scales: Array,
    g_idx: Array | None = None,
    bits: int = 4,
    group_size: int | None = None,
    version: int = 1,
) -> Fields:
    bits, version = _read_bits(bits), integer("version", version, 1, 2)
    words, values = on_host("qweight", qweight, WORDS), _read_scales(scales, "groups, N")
    check_matrices("qweight", words.shape, "K * bits/32, N")
    *stack, groups, rows = values.shape
    because = f"{bits}-bit GPTQ with scales of shape {values.shape}"
    check_shape("qweight", words, (*stack, words.shape[-2], rows), because)
    zeros = None
    if qzeros is not None:
        zero_words = on_host("qzeros", qzeros, WORDS).view(np.uint32)
        check_shape("qzeros", zero_words, (*stack, groups, ceil_div(rows * bits, 32)), because)
        zeros = _split(zero_words + _zero_offset(bits, version), bits, rows).mT
    codes = _split(words.mT, bits, words.shape[-2] * 32 // bits)
    return _fields("gptq", bits, codes, values.mT, zeros, g_idx, group_size, version)


def write_gptq(fields: Fields) -> Export:
    bits, version = _bits_of(fields.kind), fields.kind.version
    scales, zeros = _scales_and_zeros(fields)
    qzeros = (_join(zeros.mT, bits).view(np.uint32) - _zero_offset(bits, version)).view(np.int32)
    export = {"qweight": _join(fields.codes, bits).mT, "qzeros": qzeros, "scales": scales.mT}
    return {**export, **_grouping(fields), "bits": bits, "version": version}


def read_packed(
    packed: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    *,
    bits: int,
    group_size: int | None = None,
    columns: int | None = None,
) -> Fields:
    bits = _read_bits(bits)
    words, values = on_host("packed", packed, WORDS), _read_scales(scales, "N, groups")
    check_matrices("packed", words.shape, "N, K * bits/32")
    *stack, rows, groups = values.shape
    columns = words.shape[-1] * 32 // bits if columns is None else integer("columns", columns, 1)
    because = f"{bits} bits, K = {columns} and scales of shape {values.shape}"
    check_shape("packed", words, (*stack, rows, ceil_div(columns * bits, 32)), because)
    zeros = None if zero_points is None else on_host("zero_points", zero_points, (*WORDS, "float16"))
    if zeros is not None and zeros.dtype == np.float16:
        if bits != 4 or values.dtype != np.float16:
            raise ValueError(f"float16 zero_points need 4 bits and float16 scales, but got {bits} and {values.dtype}")
        check_shape("zero_points", arguments.finite("zero_points", zeros), values.shape, because)
    elif zeros is not None:
        check_shape("zero_points", zeros, (*stack, ceil_div(rows * bits, 32), groups), because)
        zeros = _split(zeros.mT, bits, rows).mT
    return _fields(f"int{bits}", bits, _split(words, bits, columns), values, zeros, g_idx, group_size)


def write_packed(fields: Fields) -> Export:
    bits = _bits_of(fields.kind)
    scales, zeros = _scales_and_zeros(fields)
    export = {"packed": _join(fields.codes, bits), "scales": scales}
    if zeros.dtype == np.float16:
        export["zero_points"] = zeros
    elif (zeros != 1 << bits - 1).any():
        export["zero_points"] = _join(zeros.mT, bits).mT
    return {**export, **_grouping(fields), "bits": bits, "columns": fields.shape[-1]}


def pack_signed(values: Host, bits: int) -> Host:
    """int8 values along the last axis, as the words of `read_packed`."""
    return _join(values.view(np.uint8) + np.uint8(1 << bits - 1), bits)


def integer_kind(format: str, bits: int, group: int, scale_dtype: str, version: int = 0) -> Kind:
    layout = f"int{bits}_fp32_32" if group and scale_dtype == "float32" else f"int{bits}_32"
    return Kind(format, layout, group, 32 // bits if format == "gptq" else 1, scale_dtype, version)


def _fields(
    format: str,
    bits: int,
    codes: Host,
    scales: Host,
    zeros: Host | None,
    g_idx: Array | None,
    group_size: int | None,
    version: int = 0,
) -> Fields:
    """From [..., N, K] codes, and [..., N, groups] scales and zero points."""
    groups = _read_g_idx(g_idx, codes.shape, scales.shape[-1])
    if groups is None:
        group = arguments.find_group_size(group_size, codes.shape[-1], scales.shape[-1], GROUP_MULTIPLE)
    else:
        largest = int(np.bincount(groups).max())
        size = round_up(largest, GROUP_MULTIPLE) if group_size is None else group_size
        if largest > (group := arguments.read_group_size(size, GROUP_MULTIPLE)):
            raise ValueError(f"g_idx puts {largest} columns in one of several groups, but group_size is {group_size}")
    kind = integer_kind(format, bits, group, scales.dtype.name, version)
    if zeros is not None and zeros.dtype == np.float16:
        records = np.concatenate([as_records(scales), as_records(zeros)], axis=-1)
        return Fields(kind._replace(layout=_FLOAT_ZEROS), codes.shape, codes, records, ones(codes.shape), groups)
    scales, multipliers = scales.astype(np.float32), ones(codes.shape)
    zeros = np.full(scales.shape, 1 << bits - 1, np.uint8) if zeros is None else zeros
    if not group:  # as a multiplier, a row's only scale keeps all its bits in the smallest layout
        scales, multipliers = multipliers[..., None], scales[..., 0]
    if "fp32" in kind.layout:
        records = np.concatenate([as_records(scales), zeros[..., None]], axis=-1)
    else:
        records = as_records(scales.view(np.uint32) | zeros)
    return Fields(kind, codes.shape, codes, records, multipliers, groups)


def _scales_and_zeros(fields: Fields) -> tuple[Host, Host]:
    if fields.kind.layout == _FLOAT_ZEROS:
        return from_records(fields.records[..., :2], "float16"), from_records(fields.records[..., 2:], "float16")
    words = from_records(fields.records[..., :4], "uint32")
    if "fp32" in fields.kind.layout:
        return words.view(np.float32), fields.records[..., 4]
    scales = (words & 0xFFFFFF00).view(np.float32) * fields.multipliers[..., None]  # one of the two is 1
    return scales.astype(dtype_named(fields.kind.scale_dtype)), fields.records[..., 0]


def _grouping(fields: Fields) -> Export:
    return {"group_size": fields.kind.group or -1} | ({} if fields.g_idx is None else {"g_idx": fields.g_idx})


def _read_scales(scales: Array, axes: str) -> Host:
    values = on_host("scales", scales, FLOATS)
    check_matrices("scales", values.shape, axes)
    return arguments.finite("scales", values)


def _read_bits(bits: object) -> int:
    if (value := integer("bits", bits, 1)) not in (4, 8):
        raise ValueError(f"bits is {value}, but must be 4 or 8")
    return value


def _bits_of(kind: Kind) -> int:
    return 4 if kind.layout.startswith("int4") else 8


def _read_g_idx(g_idx: Array | None, shape: tuple[int, ...], groups: int) -> Host | None:
    if g_idx is None:
        return None
    array = on_host("g_idx", g_idx, ("int32", "int64"))
    if array.shape != (*shape[:-2], shape[-1]):
        check_shape("g_idx", array, shape[-1:], f"a weight of shape {shape}")
    first: Host = array.reshape(-1, shape[-1])[0]
    if (array != first).any():
        raise ValueError("g_idx differs between the matrices, but a stack has one order; make a Weight of each")
    if first.min() < 0 or first.max() >= groups:
        raise ValueError(f"g_idx runs from {first.min()} to {first.max()}, but scales has {groups} groups")
    return first.astype(np.int32) if first.any() else None  # some writers leave it all zero to mean in order


def _zero_offset(bits: int, version: int) -> np.uint32:
    """Version 1 subtracts one from each zero point, but from the whole word at once: a 0 borrows from its neighbor."""
    return np.uint32(0xFFFFFFFF // (2**bits - 1) if version == 1 else 0)


def _split(words: Host, bits: int, count: int, places: Sequence[int] | None = None) -> Host:
    """The first `count` fields along the last axis. A word's field i lies at places[i], counted from the low bits."""
    fields = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        fields = split_nibbles(fields)
    if places:
        fields = fields.reshape(*words.shape, -1).take(places, axis=-1).reshape(fields.shape)
    return fields[..., :count]


def _join(fields: Host, bits: int, places: Sequence[int] | None = None) -> Host:
    fields = padded(fields, round_up(fields.shape[-1], 32 // bits))
    if places:
        fields = fields.reshape(*fields.shape[:-1], -1, 8).take(np.argsort(places), axis=-1).reshape(fields.shape)
    return np.ascontiguousarray(join_nibbles(fields) if bits == 4 else fields).view(np.int32)
