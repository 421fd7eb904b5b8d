"""Arrays of no known framework, and any GPU arrays on a stream that the caller names.

The caller answers for order and lifetime, so here arrays of several frameworks may meet.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from nybble import _core, frameworks
from nybble.dispatch import choices
from nybble.dispatch.adapters import numpy as host
from nybble.dispatch.declared import OPS, STATES
from nybble.frameworks import Array, dlpack
from nybble.frameworks.dlpack import dtype_name as dtype_name
from nybble.runtime.arena import SCOPE, Launch, Scope
from nybble.runtime.arrays import DeviceArray


def zeros(x: Array, shape: tuple[int, ...]) -> Array:
    return dlpack.like(np.zeros(shape, np.float32), x)


def update(
    name: str, arrays: list[Array], integers: Sequence[int], out: Array | None, stream: Any
) -> tuple[Array, ...]:
    return *run(name, arrays, integers, out, stream), *arrays[-STATES[name] :]


def run(name: str, arrays: list[Array], integers: Sequence[int], out: Array | None, stream: Any) -> tuple[Array, ...]:
    if (scope := SCOPE.get()) and (out is None or stream is None) and isinstance(arrays[0], DeviceArray):
        return _run_in_scope(scope, name, arrays, integers, [] if out is None else [out])
    device = frameworks.cuda_device(arrays[0])
    if device is None:
        return _run_on_host(name, arrays, integers, out, stream)
    from nybble.frameworks import streams

    if out is not None and stream is None:
        raise ValueError(f"{name}: the current stream of these arrays is unknown; pass stream= along with out=")
    if out is None and frameworks.kind(arrays[0]) != "dlpack":
        raise ValueError(f"{name}: stream= needs out=; or leave both out, and make the stream the current one")
    op, handle = OPS[name], 0 if stream is None else streams.handle_of(stream)
    views = _views_of(name, arrays, handle)
    outputs, outs = ([], []) if out is None else ([out], [view_of(name, out, handle, written="out")])
    if choices.TUNED:
        integers = choices.tuned(name, views[0].shape, integers)
    planned = op.plan(views, integers, outs)[len(outs) : op.outputs] if len(outs) < op.outputs else []
    made = [DeviceArray.empty(shape, dtype, device) for shape, dtype in planned]
    with streams.Scratch(device, handle) as scratch:
        op.run(views, integers, outs + [array.view for array in made], scratch.allocate, handle)
    if made:
        streams.synchronize(device, handle)
    return (*outputs, *made)


def _run_in_scope(
    scope: Scope, name: str, arrays: list[DeviceArray], integers: Sequence[int], outs: list[DeviceArray]
) -> tuple[Array, ...]:
    """The results and the scratch come from the scope's arena, so nothing allocates or waits."""
    op, views = OPS[name], [array.view for array in arrays]
    if choices.TUNED:
        integers = choices.tuned(name, views[0].shape, integers)
    planned = op.plan(views, integers, [out.view for out in outs])[len(outs) :]
    results = [*outs, *(scope.arena.empty(shape, dtype) for shape, dtype in planned)]
    scope.launch(Launch(op, views, integers, [result.view for result in results]))
    return tuple(results[: op.outputs])


def _run_on_host(
    name: str, arrays: list[Array], integers: Sequence[int], out: Array | None, stream: Any
) -> tuple[Array, ...]:
    views = _views_of(name, arrays, None)
    outs = [] if out is None else [view_of(name, out, None, written="out")]
    OPS[name].plan(views, integers, outs)  # nothing may be fetched from a GPU
    target = dlpack.to_numpy(outs[0], writes=True) if outs else None
    first_state = len(views) - OPS[name].states
    shared = [dlpack.to_numpy(view, writes=i >= first_state) for i, view in enumerate(views)]
    outputs = host.run(name, shared, integers, target, stream)
    return outputs if out is None else (out, *outputs[1:])


def _views_of(name: str, arrays: list[Array], stream: int | None) -> list[_core.View]:
    first_state = len(arrays) - OPS[name].states
    return [view_of(name, x, stream, written="state" if i >= first_state else None) for i, x in enumerate(arrays)]


def view_of(name: str, x: Array, stream: int | None, *, written: str | None = None) -> _core.View:
    """`written` is the name of `x`, if the op writes to it."""
    kind = frameworks.kind(x, f"{name}: {written or 'an input'}")
    if written and (kind == "jax" or (kind == "numpy" and not x.flags.writeable)):
        raise ValueError(f"{name}: {written} is read-only; give it an array that can be written")
    if kind in ("dlpack", "jax"):
        return dlpack.view(x, stream, writes=bool(written))
    view: _core.View = import_module(f"nybble.frameworks.{kind}").view(x)
    return view
