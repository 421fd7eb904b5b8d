"""Host arrays. The other adapters bring theirs here too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.dispatch.adapters import check_framework
from nybble.dispatch.declared import OPS, STATES, TRAITS
from nybble.frameworks.numpy import dtype_name as dtype_name
from nybble.frameworks.numpy import to_numpy, view
from nybble.runtime.dtypes import dtype_named

Call = Callable[[], object]
_OBSERVER: ContextVar[Callable[[Call], object] | None] = ContextVar("observer", default=None)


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
    results = [] if out is None else [out]
    planned = op.plan([view(array) for array in arrays], integers, [view(result) for result in results])
    if check := TRAITS[name].check:
        check(arrays, integers)
    needed = planned[len(results) : op.outputs if reference else None]
    results += [np.empty(shape, dtype_named(dtype)) for shape, dtype in needed]
    if reference:
        compute = partial(_fill, results + states, reference, arrays, integers)
    else:
        compute = partial(_run_natively, op, arrays, integers, results)
    perform(compute)
    return tuple(results[: op.outputs])


def perform(call: Call) -> None:
    """Run something that works on arrays in place, as an op."""
    replay([call])
    if observer := _OBSERVER.get():
        observer(call)


@contextmanager
def observing(observer: Callable[[Call], object]) -> Iterator[None]:
    """Shows each op that has run in this block. A list of those is the host's counterpart of a CUDA graph."""
    token = _OBSERVER.set(observer)
    try:
        yield
    finally:
        _OBSERVER.reset(token)


@np.errstate(all="ignore")  # as on a GPU, infinities and NaN pass through in silence
def replay(calls: list[Call]) -> None:
    token = _OBSERVER.set(None)  # a reference may call ops of its own
    try:
        for call in calls:
            call()
    finally:
        _OBSERVER.reset(token)


def _fill(targets: list[NDArray[Any]], reference: Callable[..., Sequence[NDArray[Any]]], *arguments: object) -> None:
    for target, values in zip(targets, reference(*arguments), strict=True):
        if values is not target:
            target[...] = values


def _run_natively(
    op: _core.Op, arrays: list[NDArray[Any]], integers: Sequence[int], results: list[NDArray[Any]]
) -> None:
    op.run([view(array) for array in arrays], integers, [view(result) for result in results], None, 0)
