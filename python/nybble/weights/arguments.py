"""The importers' checks of the arrays that they are given."""

import math
from collections.abc import Collection
from numbers import Real

import numpy as np

from nybble import frameworks
from nybble._checks import integer, show
from nybble.frameworks import Array
from nybble.frameworks.imports import IMPORTED
from nybble.weights.fields import Host, group_count, round_up

FLOATS = ("bfloat16", "float16", "float32")
WORDS = ("int32", "uint32")


def either(choices: Collection[object]) -> str:
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {show(value)}, but must be {either(choices)}")
    return value


def check_has_values(name: str, x: Array) -> None:
    if frameworks.is_traced(x):
        raise TypeError(f"{name} is traced by JAX, so its values are unknown; do this outside jit and other transforms")
    if getattr(x, "is_meta", False):
        raise ValueError(f"{name} is on the meta device, so it has no values; load them first")


def check_dtype(name: str, x: Array, dtypes: Collection[str]) -> str:
    if not frameworks.is_array(x):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be an array of {either(dtypes)}")
    if (dtype := frameworks.dtype_name(x)) not in dtypes:
        raise TypeError(f"{name} is {dtype}, but must be {either(dtypes)}")
    check_has_values(name, x)
    return dtype


def on_host(name: str, x: Array, dtypes: Collection[str]) -> Host:
    if check_dtype(name, x, dtypes) == "float4_e2m1fn_x2":  # torch's, which NumPy has no match for
        x = x.view(IMPORTED["torch"].uint8)
    return frameworks.to_numpy(x)


def check_matrices(name: str, shape: tuple[int, ...], axes: str = "N, K") -> None:
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"{name} has shape {shape}, but needs [{axes}] or [E, {axes}], none of them 0")


def check_shape(name: str, array: Host, shape: tuple[int, ...], because: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but needs {shape} for {because}")


def check_columns(name: str, columns: int, multiple: int, format: str) -> None:
    if columns % multiple:
        raise ValueError(f"{name} has K = {columns}, but {format} needs a multiple of {multiple}")


def refuse(name: str, bad: Host, what: str) -> None:
    """The kernels would read these values as numbers, or spread them over a whole row."""
    if bad.any():
        index = [int(i) for i in np.unravel_index(bad.argmax(), bad.shape)]
        raise ValueError(f"{name} holds {what}{f' at {index}' if index else ''}, but must be finite")


def finite(name: str, array: Host) -> Host:
    refuse(name, ~np.isfinite(array.astype(np.float32, copy=False)), "NaN or infinity")
    return array


def e4m3_bytes(name: str, x: Array) -> Host:
    codes = on_host(name, x, ("float8_e4m3fn", "uint8")).view(np.uint8)
    refuse(name, codes & 0x7F == 0x7F, "NaN")
    return codes


def e8m0_bytes(name: str, x: Array) -> Host:
    codes = on_host(name, x, ("float8_e8m0fnu", "uint8")).view(np.uint8)
    refuse(name, codes == 0xFF, "NaN")
    return codes


def float_scales(name: str, x: object) -> Host:
    """A number or an array of floats, as float32."""
    if isinstance(x, Real) and not isinstance(x, bool):
        x = np.array(math.inf if isinstance(x, int) and x.bit_length() > 128 else float(x))
    elif isinstance(x, np.generic):  # such as an element of a bfloat16 array
        x = np.array(x)
    with np.errstate(over="ignore"):
        return finite(name, np.array(on_host(name, x, (*FLOATS, "float64")), np.float32))


def multiplier_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Of one scale for everything, for each matrix, or for each row."""
    stack, rows = shape[:-2], shape[:-1]
    return [(), (1,), (1, 1), stack, (*stack, 1), (*stack, 1, 1), rows, (*rows, 1)]


def row_multipliers(name: str, scales: Host, shape: tuple[int, ...]) -> Host:
    if scales.shape not in multiplier_shapes(shape):
        each = f"one for each matrix {shape[:1]}, " if len(shape) == 3 else ""
        raise ValueError(
            f"{name} has shape {scales.shape}, but needs one value, {each}or one for each row {shape[:-1]}"
        )
    return np.broadcast_to(scales.reshape((*scales.shape, 1, 1)[: len(shape) - 1]), shape[:-1])


def read_group_size(group_size: object, multiple: int) -> int:
    """As `Kind.group`."""
    size = integer("group_size", group_size, -1, 2**30)
    if size == 0 or (size > 0 and size % multiple):
        raise ValueError(f"group_size is {size}, but must be a multiple of {multiple}, or -1 for whole rows")
    return max(size, 0)


def find_group_size(group_size: int | None, columns: int, groups: int, multiple: int) -> int:
    """As `Kind.group`. The last group can be short, so the number of groups does not always settle their size."""
    if group_size is not None:
        group = read_group_size(group_size, multiple)
        if (needed := group_count(columns, group)) != groups:
            raise ValueError(f"scales has {groups} groups, but K = {columns} with group_size {group_size} has {needed}")
        return group
    if groups == 1:
        return 0
    even, rest = divmod(columns, groups)
    if not rest and even % multiple == 0 and even.bit_count() == 1:
        return even
    sizes = range(round_up(max(even, 1), multiple), columns // (groups - 1) + 1, multiple)
    fitting = [size for size in sizes if group_count(columns, size) == groups]
    if len(fitting) == 1:
        return fitting[0]
    problem = "several sizes fit; pass group_size" if fitting else f"their size must be a multiple of {multiple}"
    raise ValueError(f"scales has {groups} groups for K = {columns}, but {problem}")
