"""torch tensors. A plain eager call goes straight to the kernel; whatever torch must see goes through a custom op."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from nybble.dispatch import choices
from nybble.dispatch.adapters import check_framework, dlpack
from nybble.dispatch.adapters import numpy as host
from nybble.dispatch.declared import OPS, STATES, TRAITS, Shape, find_gradient, plan_outputs
from nybble.frameworks import torch as adapter

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype
}


def dtype_name(x: torch.Tensor) -> str:
    return _DTYPE_NAMES[x.dtype]


def run(
    name: str, arrays: list[torch.Tensor], integers: Sequence[int], out: torch.Tensor | None, stream: Any
) -> tuple[torch.Tensor, ...]:
    if torch.compiler.is_dynamo_compiling() or not _is_plain(arrays, out):
        return _run_visibly(name, arrays, integers, out, stream)
    if out is not None:
        torch._C._increment_version((out,))  # so that autograd notices if it had saved the old values
    if stream is not None:
        return dlpack.run(name, arrays, integers, out, stream)
    return _launch(name, arrays, integers, out)


def update(
    name: str, arrays: list[torch.Tensor], integers: Sequence[int], out: torch.Tensor | None, stream: Any
) -> tuple[torch.Tensor, ...]:
    outputs, states = run(name, arrays, integers, out, stream), arrays[-STATES[name] :]
    if not torch.compiler.is_dynamo_compiling():
        torch._C._increment_version(states)
    return *outputs, *states


def zeros(x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return x.new_zeros(shape, dtype=torch.float32)


def _is_plain(arrays: list[torch.Tensor], out: torch.Tensor | None) -> bool:
    """Whether no tracer, transform or subclass, nor autograd, has to see a call on these."""
    for tensor in arrays:
        if type(tensor) not in _PLAIN:
            return False
    return not (
        (out is not None and type(out) not in _PLAIN)
        or (torch._C._any_requires_grad(*arrays, out) and torch.is_grad_enabled())
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or arrays[0].is_meta
    )


def _launch(
    name: str, arrays: list[torch.Tensor], integers: Sequence[int], out: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    x = arrays[0]
    if not x.is_cuda:
        return _run_on_host(name, arrays, integers, out)
    op, results = OPS[name], [] if out is None else [out]
    if choices.TUNED:
        integers = choices.tuned(name, x.shape, integers)

    def allocate(shape: tuple[int, ...], dtype: str) -> object:
        results.append(x.new_empty(shape, dtype=getattr(torch, dtype)))
        return results[-1] if adapter.HAS_EXCHANGE_API else adapter.view(results[-1])

    if adapter.HAS_EXCHANGE_API:
        op.run(arrays, integers, results[:], allocate, None)
    else:
        stream = torch.cuda.current_stream(x.device).cuda_stream
        op.run(list(map(adapter.view, arrays)), integers, list(map(adapter.view, results)), allocate, stream)
    return tuple(results[: op.outputs])


def _run_on_host(
    name: str, arrays: list[torch.Tensor], integers: Sequence[int], out: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    _check_devices(name, arrays if out is None else [*arrays, out])
    if not arrays[0].is_cpu:
        raise ValueError(f"{name}: the tensors are on {arrays[0].device}, but must be on the CPU or a CUDA device")
    target = None if out is None else adapter.to_numpy(out)
    results = host.run(name, [adapter.to_numpy(array) for array in arrays], integers, target, None)
    return tuple(out if result is target else adapter.share(result) for result in results)


def _check_devices(name: str, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"{name}: arrays are on both {tensors[0].device} and {tensor.device}; move them to one device, a "
                "Weight with w.to(x)"
            )


def _run_visibly(
    name: str, arrays: list[torch.Tensor], integers: Sequence[int], out: torch.Tensor | None, stream: Any
) -> tuple[torch.Tensor, ...]:
    check_framework(name, arrays, out, torch.Tensor)
    if stream is not None:
        raise ValueError(f"{name}: stream= cannot be traced or differentiated; make the stream the current one instead")
    # A custom op would drop the tangents without a word.
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(array).tangent is not None for array in arrays):
        raise TypeError(f"{name} has no forward-mode derivative; use reverse mode")
    if name in STATES:
        outputs = [_update_visibly(name, arrays, integers, out)]
    elif not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        outputs = _Transformed.apply(_Call(name, list(integers)), *arrays)
    else:
        outputs = torch.ops.nybble.call(name, arrays, list(integers))
    if out is None:
        return tuple(outputs)
    _check_out(name, out, outputs[0], outputs[0].shape, outputs[0].dtype)
    return (out.copy_(outputs[0]), *outputs[1:])


def _check_out(name: str, out: torch.Tensor, neighbor: torch.Tensor, shape: Shape, dtype: torch.dtype) -> None:
    _check_devices(name, [neighbor, out])
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(f"{name}: out is {out.dtype}{list(out.shape)}, but must be {dtype}{list(shape)}")


def _described(name: str, arrays: list[torch.Tensor], integers: Sequence[int]) -> list[tuple[Shape, torch.dtype]]:
    """The outputs, if the op's traits tell them without a plan."""
    like, sizes = TRAITS[name].like, TRAITS[name].sizes
    if like is not None:
        return [(arrays[like].shape, arrays[like].dtype)]
    outputs = [] if sizes is None else sizes([tuple(array.shape) for array in arrays], integers)
    return [(shape, arrays[0].dtype if dtype is None else getattr(torch, dtype)) for shape, dtype in outputs]


def _update_visibly(
    name: str, arrays: list[torch.Tensor], integers: Sequence[int], out: torch.Tensor | None
) -> torch.Tensor:
    # Autograd does not follow the update, so a gradient through the state would be lost without a word.
    if torch.is_grad_enabled() and any(array.requires_grad for array in arrays):
        raise TypeError(f"{name} has no gradient; call it under torch.no_grad(), or detach its inputs")
    if out is not None and (described := _described(name, arrays, integers)):
        _check_out(name, out, arrays[0], *described[0])  # while the state is still as it was
    return torch.ops.nybble.update(name, arrays[: -STATES[name]], arrays[-STATES[name] :], list(integers))


def _call(name: str, arrays: list[torch.Tensor], integers: list[int]) -> list[torch.Tensor]:
    return list(_launch(name, arrays, integers, None))


def _fake_call(name: str, arrays: list[torch.Tensor], integers: list[int]) -> list[torch.Tensor]:
    _check_devices(name, arrays)
    x, is_symbolic = arrays[0], not all(isinstance(size, int) for array in arrays for size in array.shape)
    # The plan needs numbers, and asking a symbolic size for its number would fix it. The run checks them anyway.
    if is_symbolic and (outputs := _described(name, arrays, integers)):
        return [x.new_empty(shape, dtype=dtype) for shape, dtype in outputs]
    # Batch sizes stay free.
    batch = x.shape[:-1] if TRAITS[name].rowwise else ()
    first = [*(size if isinstance(size, int) else 1 for size in batch), *x.shape[len(batch) :]]
    shapes = [first, *(array.shape for array in arrays[1:])]
    described = [(tuple(map(int, shape)), dtype_name(array)) for shape, array in zip(shapes, arrays, strict=True)]
    planned = plan_outputs(name, described, list(map(int, integers)), adapter.cuda_device(x))[: OPS[name].outputs]
    return [x.new_empty((*batch, *shape[len(batch) :]), dtype=getattr(torch, dtype)) for shape, dtype in planned]


def _update(name: str, inputs: list[torch.Tensor], states: list[torch.Tensor], integers: list[int]) -> torch.Tensor:
    """torch cannot compile an op that both writes to its arguments and returns a list, so there is one output."""
    (output,) = _launch(name, [*inputs, *states], integers, None)
    return output


def _fake_update(
    name: str, inputs: list[torch.Tensor], states: list[torch.Tensor], integers: list[int]
) -> torch.Tensor:
    return _fake_call(name, [*inputs, *states], integers)[0]


class _Algebra:
    cast = staticmethod(torch.Tensor.to)
    concatenate = staticmethod(torch.cat)
    sigmoid = staticmethod(torch.sigmoid)


def _save(ctx: Any, inputs: tuple[str, list[torch.Tensor], list[int]], output: object) -> None:
    ctx.op, arrays, ctx.integers = inputs
    ctx.wanted = [array.requires_grad for array in arrays]
    ctx.save_for_backward(*arrays)


def _backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[None, list[torch.Tensor | None], None]:
    gradient, arrays = find_gradient(ctx.op, ctx.wanted), list(ctx.saved_tensors)
    return None, [gradient(_Algebra, arrays, ctx.integers, gradients[0]), *[None] * (len(arrays) - 1)], None


@dataclass(frozen=True)
class _Call:
    """One argument, which torch.func does not take apart."""

    name: str
    integers: list[int]


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """The custom op for torch.func, which cannot differentiate one whose tensors come in a list."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ops.nybble.call(call.name, list(arrays), call.integers))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        call, *arrays = inputs
        _save(ctx, (call.name, arrays, call.integers), output)
        ctx.wanted = ctx.needs_input_grad[1:]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *_backward(ctx, list(gradients))[1]


def _batch(
    info: Any, dims: tuple[Any, list[int | None], Any], name: str, arrays: list[torch.Tensor], integers: list[int]
) -> tuple[list[torch.Tensor], list[int]]:
    moved = [(a, False) if dim is None else (a.movedim(dim, 0), True) for a, dim in zip(arrays, dims[1], strict=True)]
    if TRAITS[name].rowwise and not any(mapped for _, mapped in moved[1:]):
        outputs = torch.ops.nybble.call(name, [array for array, _ in moved], integers)
    else:
        each = ([a[i].contiguous() if mapped else a for a, mapped in moved] for i in range(info.batch_size))
        outputs = list(
            map(torch.stack, zip(*(torch.ops.nybble.call(name, one, integers) for one in each), strict=True))
        )
    return outputs, [0] * len(outputs)


def _batch_update(
    info: Any,
    dims: tuple[Any, list[int | None], list[int | None], Any],
    name: str,
    inputs: list[torch.Tensor],
    states: list[torch.Tensor],
    integers: list[int],
) -> tuple[torch.Tensor, int]:
    if None in dims[2]:
        raise ValueError(f"{name}: state is updated in place, so vmap must map over it too")

    def one(i: int, arrays: list[torch.Tensor], dims: list[int | None]) -> list[torch.Tensor]:
        return [array if dim is None else array.select(dim, i) for array, dim in zip(arrays, dims, strict=True)]

    each = ((one(i, inputs, dims[1]), one(i, states, dims[2])) for i in range(info.batch_size))
    return torch.stack([torch.ops.nybble.update(name, *arrays, integers) for arrays in each]), 0


_op = torch.library.custom_op("nybble::call", _call, mutates_args=())
_op.register_fake(_fake_call)
_op.register_autograd(_backward, setup_context=_save)
_op.register_vmap(_batch)

_op_with_state = torch.library.custom_op("nybble::update", _update, mutates_args=("states",))
_op_with_state.register_fake(_fake_update)
_op_with_state.register_vmap(_batch_update)
