"""Host arrays. The other routes bring theirs here too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks.numpy import dtype_name as dtype_name
from nybble.frameworks.numpy import dtype_named, to_numpy, view
from nybble.ops.declared import OPS, STATES, TRAITS
from nybble.ops.routes import check_framework


def zeros(x: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.float32]:
    return np.zeros(shape, np.float32)


def update(
    name: str, arrays: list[NDArray[Any]], integers: Sequence[int], out: NDArray[Any] | None, stream: Any
) -> tuple[NDArray[Any], ...]:
    return *run(name, arrays, integers, out, stream), *arrays[-STATES[name] :]


def run(
    name: str, arrays: list[NDArray[Any]], integers: Sequence[int], out: NDArray[Any] | None, stream: Any
) -> tuple[NDArray[Any], ...]:
    check_framework(name, arrays, out, np.ndarray)
    if stream is not None:
        raise ValueError(f"{name}: got a stream, but the arrays are on the CPU; leave it out")
    if out is not None and not (out.flags.writeable and out.dtype.isnative):
        raise ValueError(f"{name}: out is read-only or byte-swapped; give it an ordinary array")
    op, reference = OPS[name], TRAITS[name].reference
    inputs, states = arrays[: len(arrays) - op.states], arrays[len(arrays) - op.states :]
    if not all(state.flags.writeable and state.dtype.isnative for state in states):
        raise ValueError(f"{name}: state is read-only or byte-swapped, but is updated in place; pass a plain copy")
    arrays = [*(np.require(to_numpy(array), requirements="A") for array in inputs), *map(np.asarray, states)]
    views = [view(array) for array in arrays]
    results = [] if out is None else [out]
    planned = op.plan(views, integers, [view(result) for result in results])
    if check := TRAITS[name].check:
        check(arrays, integers)
    needed = planned[len(results) : op.outputs if reference else None]
    results += [np.empty(shape, dtype_named(dtype)) for shape, dtype in needed]
    if reference:
        with np.errstate(all="ignore"):  # as on a GPU, infinities and NaN pass through in silence
            for result, values in zip(results + states, reference(arrays, integers), strict=True):
                result[...] = values
    else:
        op.run(views, integers, [view(result) for result in results], None, 0)
    return tuple(results[: op.outputs])
