"""A single rank's large messages, which need no process group."""

from collections.abc import Sequence
from math import prod

from nybble import _core
from nybble.collectives.calls import Call
from nybble.dispatch.declared import OPS
from nybble.dispatch.options import DTYPES
from nybble.runtime.dtypes import dtype_named


def run(peers: Sequence[int], call: Call, views: list[_core.View], outs: list[_core.View], stream: int) -> None:
    name, max_bytes = call.name, peers[2]
    if name.endswith(("norm", "pair")):
        op, each = OPS["add_rms_norm" if name == "all_reduce_norm" else "rms_norm"], len(views) // len(outs)
        for i, out in enumerate(outs):
            op.run(views[i * each : (i + 1) * each], (*call.integers, 0, DTYPES.index(out.dtype)), [out], None, stream)
        return
    # The others work element by element, so the kernels take them a piece at a time.
    integers = (*peers, *((0,) if name == "all_gather" else call.integers))
    size = prod(views[0].shape)
    step = max_bytes // (16 if name == "all_argmax" else dtype_named(views[0].dtype).itemsize)
    for start in range(0, size, step):
        *inputs, out = (_piece(view, start, min(step, size - start)) for view in (*views, *outs))
        OPS[name].run(inputs, integers, [out], None, stream)


def _piece(view: _core.View, start: int, count: int) -> _core.View:
    """`view` is a vector, or contiguous."""
    stride = dtype_named(view.dtype).itemsize * (view.strides[0] if len(view.shape) == 1 else 1)
    return _core.View.from_address(view.address + start * stride, (count,), view.dtype, view.device, (stride,))
