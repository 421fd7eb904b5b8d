"""E2M1 or E4M3 codes with a scale for each short run of columns: NVFP4, FP4, MXFP4 and MXFP8."""

from math import prod

import numpy as np

from nybble.frameworks import Array
from nybble.weights import arguments
from nybble.weights.fields import (
    Export,
    Fields,
    Host,
    Kind,
    as_records,
    from_records,
    join_nibbles,
    ones,
    padded,
    round_up,
    shared_multipliers,
    split_nibbles,
)

NVFP4 = Kind("nvfp4", "e2m1_e4m3_16", group=16, packing=16)
MXFP4 = Kind("mxfp4", "e2m1_e8m0_32", group=32, packing=32)
MXFP8 = Kind("mxfp8", "e4m3_e8m0_32", group=32, packing=32)
FP4 = Kind("fp4", "e2m1_fp16_16", packing=2)
FP4_GROUP_MULTIPLE = 16
SCALE_LAYOUTS = ("rows", "128x4")

_PAIRS = ("uint8", "int8", "float4_e2m1fn_x2")


def read_nvfp4(codes: Array, scales: Array, global_scale: object, scale_layout: str = "rows") -> Fields:
    elements = _split_pairs(arguments.on_host("codes", codes, _PAIRS))
    records = _byte_records(NVFP4, elements, arguments.e4m3_bytes("scales", scales), scale_layout)
    scale = arguments.float_scales("global_scale", global_scale)
    multipliers = arguments.row_multipliers("global_scale", scale, elements.shape)
    return Fields(NVFP4, elements.shape, elements, records, multipliers)


def read_mxfp4(codes: Array, scales: Array, scale_layout: str = "rows") -> Fields:
    pairs, exponents = arguments.on_host("codes", codes, _PAIRS), arguments.e8m0_bytes("scales", scales)
    if pairs.ndim > 2 and pairs.shape == (*exponents.shape, 16) and scale_layout == "rows":  # gpt-oss's blocks
        pairs = pairs.reshape(*pairs.shape[:-2], pairs.shape[-2] * 16)
    elements = _split_pairs(pairs)
    records = _byte_records(MXFP4, elements, exponents, scale_layout)
    return Fields(MXFP4, elements.shape, elements, records, ones(elements.shape))


def read_mxfp8(codes: Array, scales: Array, scale_layout: str = "rows") -> Fields:
    elements = arguments.e4m3_bytes("codes", codes)
    arguments.check_matrices("codes", elements.shape)
    records = _byte_records(MXFP8, elements, arguments.e8m0_bytes("scales", scales), scale_layout)
    return Fields(MXFP8, elements.shape, elements, records, ones(elements.shape))


def read_fp4(codes: Array, scales: Array, group_size: int | None = None) -> Fields:
    elements = _split_pairs(arguments.on_host("codes", codes, _PAIRS))
    halves = arguments.finite("scales", arguments.on_host("scales", scales, ("float16",)))
    shape = elements.shape
    arguments.check_matrices("scales", halves.shape, "N, groups")
    arguments.check_shape("scales", halves, (*shape[:-1], halves.shape[-1]), f"a weight of shape {shape}")
    group = arguments.find_group_size(group_size, shape[-1], halves.shape[-1], FP4_GROUP_MULTIPLE)
    return Fields(FP4._replace(group=group), shape, elements, as_records(halves), ones(shape))


def write_scaled_by_bytes(fields: Fields, scale_layout: str = "rows") -> Export:
    scales = fields.records[..., 0]
    export = {
        "codes": fields.codes if fields.kind == MXFP8 else join_nibbles(fields.codes),
        "scales": scales if scale_layout == "rows" else _tiled(scales),
        "scale_layout": scale_layout,
    }
    return export | ({"global_scale": shared_multipliers(fields.multipliers)} if fields.kind == NVFP4 else {})


def write_fp4(fields: Fields) -> Export:
    scales = from_records(fields.records, "float16")
    return {"codes": join_nibbles(fields.codes), "scales": scales, "group_size": fields.kind.group or -1}


def _split_pairs(pairs: Host) -> Host:
    arguments.check_matrices("codes", pairs.shape, "N, K/2")
    return split_nibbles(pairs.view(np.uint8))


def _byte_records(kind: Kind, elements: Host, scales: Host, scale_layout: str) -> Host:
    *stack, rows, columns = elements.shape
    arguments.check_columns("codes", columns, kind.group, kind.format)
    groups = columns // kind.group
    if arguments.choice("scale_layout", scale_layout, SCALE_LAYOUTS) == "rows":
        because = f'a weight of shape {elements.shape} with scale_layout "rows"'
        arguments.check_shape("scales", scales, (*stack, rows, groups), because)
        return scales[..., None]
    whole = (*stack, round_up(rows, 128), round_up(groups, 4))
    if scales.size != prod(whole):  # producers give the buffer many shapes
        arguments.check_shape("scales", scales, whole, f'a weight of shape {elements.shape} with scale_layout "128x4"')
    tiles = scales.reshape(-1, whole[-1] // 4, 32, 4, 4)
    return tiles.swapaxes(1, 3).reshape(whole)[..., :rows, :groups, None]


def _tiled(scales: Host) -> Host:
    """Tiles of 128 rows by 4 scales, within which rows 32 apart are neighbors."""
    whole = padded(padded(scales, round_up(scales.shape[-1], 4)), round_up(scales.shape[-2], 128), axis=-2)
    return whole.reshape(-1, 4, 32, whole.shape[-1] // 4, 4).swapaxes(1, 3).reshape(whole.shape)
