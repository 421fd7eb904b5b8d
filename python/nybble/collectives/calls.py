"""What the ways of running a collective share: the sizes of its arrays, its checks, and its results."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from nybble import _core, frameworks
from nybble.dispatch.adapters import check_framework
from nybble.dispatch.adapters.dlpack import view_of
from nybble.dispatch.declared import OPS, Shape
from nybble.frameworks import Array, is_traced
from nybble.frameworks.imports import IMPORTED
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.dtypes import dtype_named

MOST_BYTES = 128 << 20  # of max_bytes

Outline = tuple[Sequence[int], int, int | None]
"""An array's shape, the bytes of an element, and its GPU."""

_OUTLINERS: dict[type, Callable[[Array], Outline]] = {}


class Call(NamedTuple):
    """A native op, without the integers that name the peers. `outs` is empty, or has an array for each output."""

    name: str
    arrays: list[Array]
    integers: tuple[int, ...]
    outs: Sequence[Array]
    stream: Any


Work = Callable[[list[_core.View], list[_core.View], int], None]
"""(inputs and states, outputs, the stream's handle)"""


def outline(x: Array, name: str) -> Outline:
    """`name` is what an error calls `x`."""
    outliner = _OUTLINERS.get(type(x))
    if outliner is None:
        if is_traced(x):
            raise TypeError(f"{name} is traced by JAX; inside shard_map, use jax.lax.psum or jax.lax.all_gather")
        quick = {"torch": _outline_of_torch, "cupy": _outline_of_cupy}
        outliner = _OUTLINERS[type(x)] = quick.get(frameworks.kind(x, name), _outline_of_any)
    return outliner(x)


def _outline_of_torch(x: Array) -> Outline:
    return x.shape, x.itemsize, x.get_device() if x.is_cuda else None


def _outline_of_cupy(x: Array) -> Outline:
    return x.shape, x.itemsize, x.data.device_id


def _outline_of_any(x: Array) -> Outline:
    return frameworks.shape(x), dtype_named(frameworks.dtype_name(x)).itemsize, frameworks.cuda_device(x)


def nbytes(view: _core.View) -> int:
    return prod(view.shape) * dtype_named(view.dtype).itemsize


def plan(call: Call, views: list[_core.View], outs: list[_core.View], ranks: int) -> list[tuple[Shape, str]]:
    """Checks a call of any size among any number of ranks as the kernels' op would, and describes its outputs."""
    name, x, is_gather = call.name, views[0], call.name == "all_gather"
    try:
        planned = OPS[name].plan(views, (0, 1, MOST_BYTES, 0, 0, 0, *call.integers), [] if is_gather else outs)
    except ValueError as error:
        if "max_bytes" not in str(error):  # which the op looks at last
            raise
        like = views[1] if name == "all_argmax" else x
        parts = views[:: len(views) // 2] if name == "sharded_rms_norm_pair" else [like]
        planned = [(part.shape, part.dtype) for part in parts]
    if is_gather:
        planned = [(tuple(n * ranks if i == call.integers[0] else n for i, n in enumerate(x.shape)), x.dtype)]
    for out, (shape, dtype) in zip(outs, planned, strict=False):
        if out.dtype != dtype:
            raise TypeError(f"{name}: out is {out.dtype}, but must be {dtype}")
        if out.shape != shape:
            raise ValueError(f"{name}: out has shape {list(out.shape)}, but needs {list(shape)}")
        if "norm" not in name and not _is_contiguous(out):
            raise ValueError(f"{name}: out has strides {list(out.strides)}, but must be contiguous")
    if any(view.device != x.device for view in (*views, *outs)):
        raise ValueError(f"{name}: the arrays are on several devices; move them to one")
    return planned


def _is_contiguous(view: _core.View) -> bool:
    shape = view.shape
    return 0 in shape or all(n == 1 or view.strides[i] == prod(shape[i + 1 :]) for i, n in enumerate(shape))


def tell_autograd(call: Call) -> None:
    """torch cannot see what is done with a tensor's memory."""
    if (torch := IMPORTED["torch"]) is None:
        return
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in call.arrays):
        raise TypeError(f"{call.name} has no gradient; call it under torch.no_grad(), or detach its inputs")
    for x in (*call.outs, *states_of(call)):
        if isinstance(x, torch.Tensor):
            torch._C._increment_version((x,))


def states_of(call: Call) -> list[Array]:
    return call.arrays[len(call.arrays) - OPS[call.name].states :]


def check_one_framework(call: Call) -> None:
    if (kind := frameworks.kind(call.arrays[0])) != "dlpack":
        for out in call.outs or [None]:
            check_framework(call.name, call.arrays, out, getattr(IMPORTED[kind], frameworks._ARRAY_CLASSES[kind]))


def run_on_gpu(call: Call, gpu: int, ranks: int, work: Work) -> tuple[Array, ...]:
    """Does the work on the caller's stream, with outputs from the caller's framework."""
    from nybble.frameworks import streams

    name, x, kind = call.name, call.arrays[0], frameworks.kind(call.arrays[0])
    if kind == "jax":
        raise TypeError(f"{name}: only the kernels take JAX arrays on a GPU, and with no out=; use jax.lax.psum")
    if call.stream is not None:
        if not call.outs and kind != "dlpack":
            raise ValueError(f"{name}: stream= needs out=; or leave both out, and make the stream the current one")
        stream = streams.handle_of(call.stream)
    elif kind == "dlpack" and call.outs:
        raise ValueError(f"{name}: the current stream of these arrays is unknown; pass stream= along with out=")
    else:
        check_one_framework(call)
        stream = _current_stream(kind, gpu)
    tell_autograd(call)
    first_state = len(call.arrays) - OPS[name].states
    views = [view_of(name, a, stream, written="state" if i >= first_state else None) for i, a in enumerate(call.arrays)]
    outs = [view_of(name, out, stream, written="out") for out in call.outs]
    planned = plan(call, views, outs, ranks)
    outputs = call.outs or [_empty(kind, x, gpu, *output) for output in planned]
    work(views, outs or [view_of(name, output, stream) for output in outputs], stream)
    if kind == "dlpack" and not call.outs:
        streams.synchronize(gpu, stream)
    return *outputs, *states_of(call)


def _current_stream(kind: str, gpu: int) -> int:
    if kind == "dlpack":
        return 0
    cuda = IMPORTED[kind].cuda
    return int(cuda.current_stream(gpu).cuda_stream if kind == "torch" else cuda.get_current_stream(gpu).ptr)


def _empty(kind: str, x: Array, gpu: int, shape: Shape, dtype: str) -> Array:
    if kind == "dlpack":
        return DeviceArray.empty(shape, dtype, gpu)
    if kind == "torch":
        return x.new_empty(shape, dtype=getattr(IMPORTED["torch"], dtype))
    with x.device:
        return IMPORTED["cupy"].empty(shape, dtype_named(dtype))
