"""Collectives of host arrays. Every rank gathers the parts of all, and runs the reference on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble.collectives import calls
from nybble.collectives.calls import Call
from nybble.dispatch.adapters.dlpack import view_of
from nybble.dispatch.declared import TRAITS
from nybble.dispatch.options import DTYPES, float_from
from nybble.frameworks import Array, dlpack
from nybble.reference import collectives as reference
from nybble.runtime.dtypes import dtype_named

Host = NDArray[Any]
Exchange = Callable[[str, Any], list[Any]]
"""(what all ranks must agree on, this rank's part) -> the parts of all"""


def run(call: Call, ranks: int, gather: Callable[[Any], list[Any]]) -> tuple[Array, ...]:
    name, x, states = call.name, call.arrays[0], calls.states_of(call)
    if call.stream is not None:
        raise ValueError(f"{name}: got a stream, but the arrays are on the CPU; leave it out")
    calls.check_one_framework(call)
    calls.tell_autograd(call)
    is_jax = frameworks.kind(x) == "jax"  # whose states are returned as new arrays
    if not all(array.dtype.isnative for array in (*call.arrays, *call.outs) if isinstance(array, np.ndarray)):
        raise ValueError(f"{name}: an array is byte-swapped; convert it to the machine's order first")
    views = [view_of(name, array, None) for array in call.arrays]
    outs = [view_of(name, out, None, written="out") for out in call.outs]
    updated = [] if is_jax else [view_of(name, state, None, written="state") for state in states]
    dtypes = [dtype for _, dtype in calls.plan(call, views, outs, ranks)]

    def exchange(form: str, part: Any) -> list[Any]:
        own = f"{name} {form}"
        forms, parts = zip(*gather((own, part)), strict=True)
        for peer, other in enumerate(forms):
            if other != own:
                raise RuntimeError(f"rank {peer} made another call than this rank: {other}, and not {own}")
        return list(parts)

    with np.errstate(all="ignore"):
        results = _COLLECTIVES[name](exchange, [dlpack.to_numpy(view) for view in views], call.integers)
        outputs = [np.asarray(y).astype(dtype_named(dtype)) for y, dtype in zip(results, dtypes, strict=False)]
    for view, values in (*zip(outs, outputs, strict=False), *zip(updated, results[len(outputs) :], strict=False)):
        dlpack.to_numpy(view, writes=True)[...] = values
    if is_jax:
        states = [frameworks.like(state, x) for state in results[len(outputs) :]]
    return *(call.outs or [frameworks.like(output, x) for output in outputs]), *states


def _form(x: Host) -> str:
    return f"of {x.dtype.name}{list(x.shape)}"


def _floats(arrays: Sequence[Host]) -> list[Host]:
    return [array.astype(np.float32) for array in arrays]


def _all_reduce(exchange: Exchange, arrays: list[Host], integers: Sequence[int]) -> Sequence[Host]:
    x, own, bits = arrays[0], reference.all_reduce(_floats(arrays)), integers[1]
    part = reference.coded(own, bits) if bits else own.astype(x.dtype)
    return [reference.all_reduce(_floats(exchange(_form(x) + (f" as int{bits}" if bits else ""), part)))]


def _all_reduce_norm(exchange: Exchange, arrays: list[Host], integers: Sequence[int]) -> Sequence[Host]:
    x, *others, residual = arrays
    (total,) = _all_reduce(exchange, [x], (0, 0))
    add_rms_norm = TRAITS["add_rms_norm"].reference
    assert add_rms_norm
    return add_rms_norm([total.astype(x.dtype), *others, residual.copy()], (*integers, 0, DTYPES.index(x.dtype.name)))


def _sharded_rms_norm(exchange: Exchange, arrays: list[Host], integers: Sequence[int]) -> Sequence[Host]:
    eps, offset, has_weights = float_from(integers[0]), float_from(integers[1]), integers[2]
    floats = _floats(arrays)
    xs, weights = (floats[::2], floats[1::2]) if has_weights else (floats, [None] * len(floats))
    own = [(reference.sum_of_squares(x), x.shape[-1]) for x in xs]
    of_each_x = zip(*exchange(f"of rows {list(xs[0].shape[:-1])}", own), strict=True)
    return [
        reference.sharded_rms_norm(x, weight, *zip(*parts, strict=True), eps=eps, offset=offset)
        for x, weight, parts in zip(xs, weights, of_each_x, strict=True)
    ]


def _all_gather(exchange: Exchange, arrays: list[Host], integers: Sequence[int]) -> Sequence[Host]:
    (x,), (axis,) = arrays, integers
    return [np.concatenate(exchange(f"{_form(x)} along axis {axis}", x.copy()), axis)]


def _all_argmax(exchange: Exchange, arrays: list[Host], integers: Sequence[int]) -> Sequence[Host]:
    values, ids = arrays
    parts = exchange(f"of {len(ids)} rows", (values.astype(np.float32), ids.copy()))
    return [reference.all_argmax(*zip(*parts, strict=True))]


_COLLECTIVES = {
    "all_reduce": _all_reduce,
    "all_reduce_norm": _all_reduce_norm,
    "sharded_rms_norm": _sharded_rms_norm,
    "sharded_rms_norm_pair": _sharded_rms_norm,
    "all_gather": _all_gather,
    "all_argmax": _all_argmax,
}
