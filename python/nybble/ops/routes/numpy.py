"""Host arrays. The other routes bring theirs here too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks.numpy import dtype_name as dtype_name
from nybble.frameworks.numpy import dtype_named, to_numpy, view
from nybble.ops.declared import OPS, TRAITS
from nybble.ops.routes import check_framework


def run(
    name: str, arrays: list[NDArray[Any]], integers: Sequence[int], out: NDArray[Any] | None, stream: Any
) -> tuple[NDArray[Any], ...]:
    check_framework(name, arrays, out, np.ndarray)
    if stream is not None:
        raise ValueError(f"{name}: got a stream, but the arrays are on the CPU; leave it out")
    if out is not None and not (out.flags.writeable and out.dtype.isnative):
        raise ValueError(f"{name}: out is read-only or byte-swapped; give it an ordinary array")
    op, reference = OPS[name], TRAITS[name].reference
    arrays = [np.require(to_numpy(array), requirements="A") for array in arrays]
    views = [view(array) for array in arrays]
    results = [] if out is None else [out]
    planned = op.plan(views, integers, [view(result) for result in results])
    needed = planned[len(results) : op.outputs if reference else None]
    results += [np.empty(shape, dtype_named(dtype)) for shape, dtype in needed]
    if reference:
        with np.errstate(all="ignore"):  # as on a GPU, infinities and NaN pass through in silence
            for result, values in zip(results, reference(arrays, integers), strict=True):
                result[...] = values
    else:
        op.run(views, integers, [view(result) for result in results], None, 0)
    return tuple(results[: op.outputs])
