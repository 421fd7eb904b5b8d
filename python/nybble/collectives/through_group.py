"""What the kernels cannot take goes to torch.distributed, as tensors over the caller's memory."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

import torch
import torch.distributed as dist

from nybble import _core, dispatch
from nybble.collectives.calls import Call, nbytes
from nybble.dispatch.options import dtype_code, float_from

Tensors = list[torch.Tensor]


def run(group: dist.ProcessGroup, call: Call, views: list[_core.View], outs: list[_core.View], stream: int) -> None:
    gpu, x = views[0].device, views[0]
    if any(stride < 0 for view in (*views, *outs) for stride in view.strides):
        raise ValueError(f"{call.name}: an array runs backwards, which torch.distributed cannot take; copy it first")
    if call.name == "all_gather":  # as bytes, since a backend knows few dtypes
        rows = prod(x.shape[: call.integers[0]])
        views, outs = (
            [_core.View.from_address(view.address, (rows, nbytes(view) // max(rows, 1)), "uint8", gpu)]
            for view in (x, outs[0])
        )
    with _on_stream(gpu, stream), torch.no_grad():
        _COLLECTIVES[call.name](group, list(map(_tensor, views)), list(map(_tensor, outs)), call.integers)


def _on_stream(gpu: int | None, handle: int) -> Any:
    if gpu is None:
        return nullcontext()
    if handle == (current := torch.cuda.current_stream(gpu)).cuda_stream:
        return torch.cuda.stream(current)
    is_default = handle in (0, 1)  # for the first of these, ExternalStream would make a new stream
    return torch.cuda.stream(torch.cuda.default_stream(gpu) if is_default else torch.cuda.ExternalStream(handle, gpu))


def _tensor(view: _core.View) -> torch.Tensor:
    if 0 in view.shape:  # which may have no address
        device = "cpu" if view.device is None else f"cuda:{view.device}"
        return torch.empty(view.shape, dtype=getattr(torch, view.dtype), device=device)
    return torch.from_dlpack(view.to_capsule(view))


def _gathered(group: dist.ProcessGroup, x: torch.Tensor) -> torch.Tensor:
    parts = x.new_empty((dist.get_world_size(group), *x.shape))
    dist.all_gather(list(parts), x, group)
    return parts


def _all_reduce(group: dist.ProcessGroup, arrays: Tensors, outs: Tensors, integers: Sequence[int]) -> None:
    (y,) = outs
    dist.all_reduce(torch.add(*arrays, out=y) if len(arrays) == 2 else y.copy_(arrays[0]), group=group)


def _all_reduce_norm(group: dist.ProcessGroup, arrays: Tensors, outs: Tensors, integers: Sequence[int]) -> None:
    total = arrays[0].clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    options = *integers, 0, dtype_code("all_reduce_norm", None, outs[0], total)
    dispatch.call("add_rms_norm", [total, *arrays[1:]], options, out=outs[0])


def _sharded_rms_norm(group: dist.ProcessGroup, arrays: Tensors, outs: Tensors, integers: Sequence[int]) -> None:
    eps, offset, has_weights = float_from(integers[0]), float_from(integers[1]), integers[2]
    xs = [x.float() for x in arrays[:: 1 + has_weights]]
    squares = [x.square().sum(-1, keepdim=True) for x in xs]
    sums = torch.stack([*squares, *(torch.full_like(squares[0], x.shape[-1]) for x in xs)])
    dist.all_reduce(sums, group=group)
    for i, (x, out) in enumerate(zip(xs, outs, strict=True)):
        y = x * torch.rsqrt(sums[i] / sums[len(xs) + i] + eps)
        out.copy_(y * (offset + arrays[2 * i + 1].float()) if has_weights else y)


def _all_gather(group: dist.ProcessGroup, arrays: Tensors, outs: Tensors, integers: Sequence[int]) -> None:
    parts = _gathered(group, arrays[0]).transpose(0, 1)
    outs[0].view(parts.shape).copy_(parts)


def _all_argmax(group: dist.ProcessGroup, arrays: Tensors, outs: Tensors, integers: Sequence[int]) -> None:
    values, ids = _gathered(group, arrays[0].float().contiguous()), _gathered(group, arrays[1].long().contiguous())
    counts = ids >= 0
    is_number = counts & ~values.isnan()
    best = values.where(is_number, -torch.inf).amax(0)
    wins = torch.where(is_number.any(0), is_number & (values == best), counts)
    outs[0].copy_(ids.where(wins, torch.iinfo(torch.int64).max).amin(0).where(wins.any(0), -1))


_COLLECTIVES = {
    "all_reduce": _all_reduce,
    "all_reduce_norm": _all_reduce_norm,
    "sharded_rms_norm": _sharded_rms_norm,
    "sharded_rms_norm_pair": _sharded_rms_norm,
    "all_gather": _all_gather,
    "all_argmax": _all_argmax,
}
