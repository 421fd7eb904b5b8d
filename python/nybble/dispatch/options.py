"""The checks of the ops' arguments, and their options as integers."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nybble._checks import number, show
from nybble.dispatch import adapter_of
from nybble.dispatch.adapters import Adapter
from nybble.frameworks import Array
from nybble.frameworks.imports import IMPORTED
from nybble.runtime.dtypes import name_of

DTYPES = ("bfloat16", "float16", "float32")
_LARGEST = 1e30
_CODES = {name: code for code, name in enumerate(DTYPES)}


def checked(op: str, **arrays: Array) -> list[Array]:
    """The arrays, once an error has had the chance to name whatever is not one."""
    for name, array in arrays.items():
        adapter_of(array, f"{op}: {name}")
    return list(arrays.values())


def given(op: str, **arrays: Array | None) -> list[Array]:
    """As `checked`, for arrays that may be left out."""
    return checked(op, **{name: array for name, array in arrays.items() if array is not None})


def flag(name: str, value: object) -> int:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is {show(value)}, but must be True or False")
    return 1 if value else 0


def choice(name: str, value: object, choices: Sequence[str | None]) -> int:
    """The place of a value among the choices."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        *most, last = map(repr, choices)
        raise ValueError(f"{name} is {show(value)}, but must be {', '.join(most)} or {last}")
    return choices.index(value)


def float_bits(value: float) -> int:
    torch = IMPORTED["torch"]
    if torch is not None and torch.compiler.is_dynamo_compiling():
        # Dynamo makes a symbol of a float that has changed between calls, and a symbol has no bits.
        value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    bits: int = struct.unpack("I", struct.pack("f", value))[0]
    return bits


def eps_bits(op: str, eps: object) -> int:
    return float_bits(number(f"{op}: eps", eps, 0, _LARGEST))


def offset_bits(op: str, offset: object) -> int:
    return float_bits(number(f"{op}: offset", offset, -_LARGEST, _LARGEST))


@lru_cache
def float_from(bits: int) -> float:
    return float(np.uint32(bits).view(np.float32))


def dtype_code(op: str, out_dtype: Any, out: Array | None, x: Array, adapter: Adapter | None = None) -> int:
    """The result's place in DTYPES: that of `out_dtype`, or else of `out`, or else of `x`, which is known to be an
    array. Other dtypes of theirs give bfloat16, and are for the op to refuse. The `adapter` of `x` saves a search."""
    if out_dtype is None:
        like = x if out is None else out
        if adapter is None or type(like) is not type(x):
            adapter = adapter_of(like, f"{op}: out")
        return _CODES.get(adapter.dtype_name(like), 0)
    is_numpy = isinstance(out_dtype, (type, np.dtype))
    name = name_of(np.dtype(out_dtype)) if is_numpy else str(out_dtype).removeprefix("torch.")
    if name not in _CODES:
        raise TypeError(f"{op}: out_dtype is {show(out_dtype)}, but must be bfloat16, float16 or float32")
    return _CODES[name]
