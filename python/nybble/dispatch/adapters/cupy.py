"""CuPy arrays, on the current stream of their device."""

from collections.abc import Sequence
from typing import Any

import cupy

from nybble import _core
from nybble.dispatch import choices
from nybble.dispatch.adapters import check_framework, dlpack
from nybble.dispatch.declared import OPS, STATES
from nybble.frameworks.cupy import dtype_name as dtype_name
from nybble.frameworks.cupy import view
from nybble.frameworks.streams import Scratch
from nybble.runtime.dtypes import dtype_named


def zeros(x: cupy.ndarray, shape: tuple[int, ...]) -> cupy.ndarray:
    with x.device:
        return cupy.zeros(shape, cupy.float32)


def update(
    name: str, arrays: list[cupy.ndarray], integers: Sequence[int], out: cupy.ndarray | None, stream: Any
) -> tuple[cupy.ndarray, ...]:
    return *run(name, arrays, integers, out, stream), *arrays[-STATES[name] :]


def run(
    name: str, arrays: list[cupy.ndarray], integers: Sequence[int], out: cupy.ndarray | None, stream: Any
) -> tuple[cupy.ndarray, ...]:
    if stream is not None:
        return dlpack.run(name, arrays, integers, out, stream)
    check_framework(name, arrays, out, cupy.ndarray)
    op, x = OPS[name], arrays[0]
    device = x.data.device_id
    current = cupy.cuda.get_current_stream(device)
    results, outs = ([], []) if out is None else ([out], [view(out)])
    if choices.TUNED:
        integers = choices.tuned(name, x.shape, integers)

    def allocate(shape: tuple[int, ...], dtype: str) -> _core.View:
        # CuPy's pool knows nothing of graphs, and would hand a captured call's scratch to the next array.
        if len(results) >= op.outputs and current.ptr and current.is_capturing():
            return scratch.allocate(shape, dtype)
        with x.device:
            results.append(cupy.empty(shape, dtype_named(dtype)))
        return view(results[-1])

    with Scratch(device, current.ptr) as scratch:
        op.run([view(array) for array in arrays], integers, outs, allocate, current.ptr)
    return tuple(results[: op.outputs])
