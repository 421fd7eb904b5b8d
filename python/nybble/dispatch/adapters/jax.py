"""JAX arrays, traced or not: an XLA custom call on a GPU, and a callback on the CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.dispatch import choices
from nybble.dispatch.adapters import check_framework
from nybble.dispatch.adapters import numpy as host
from nybble.dispatch.declared import OPS, TRAITS, find_gradient, plan_outputs
from nybble.frameworks.jax import cuda_device
from nybble.frameworks.jax import dtype_name as dtype_name
from nybble.runtime.dtypes import dtype_named

Arrays = tuple[jax.Array, ...]

_TARGET = "nybble"
jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(), platform="CUDA")


def run(name: str, arrays: list[jax.Array], integers: Sequence[int], out: object, stream: Any) -> Arrays:
    check_framework(name, arrays, None, jax.Array)
    if out is not None or stream is not None:
        raise TypeError(f"{name}: JAX takes no out= or stream=; use the result, which XLA places and orders")
    # Checked here so that the error is an ordinary one. Where a traced array will be is known only when XLA runs.
    _plan(name, arrays, integers, None if isinstance(arrays[0], jax.core.Tracer) else cuda_device(arrays[0]))
    return tuple(_compiled(name, tuple(integers), frozenset(choices.TUNED.items()), *arrays))


update = run  # the new states are results like any other, and XLA gives them the old ones' memory where it may


def zeros(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)  # bound to no device, so it goes where x is


def _plan(name: str, arrays: Sequence[jax.Array], integers: Sequence[int], device: int | None) -> list[Any]:
    planned = plan_outputs(name, [(array.shape, dtype_name(array)) for array in arrays], integers, device)
    return [jax.ShapeDtypeStruct(shape, dtype_named(dtype)) for shape, dtype in planned]


def _launch(name: str, integers: tuple[int, ...], *arrays: jax.Array) -> Arrays:
    results, count = _plan(name, arrays, integers, None), OPS[name].outputs
    first_state = len(arrays) - OPS[name].states
    states = [jax.ShapeDtypeStruct(state.shape, state.dtype) for state in arrays[first_state:]]

    def on_gpu(*arrays: jax.Array) -> Arrays:
        aliases = {first_state + i: len(results) + i for i, state in enumerate(states) if state.size}
        call = jax.ffi.ffi_call(_TARGET, results + states, input_output_aliases=aliases)
        tuned = choices.tuned(name, arrays[0].shape, integers)  # only here is the shape that of the whole vmap
        made = call(*arrays, op=name, integers=np.array(tuned, np.int64))
        return *made[:count], *made[len(results) :]

    def callback(*arrays: jax.Array) -> tuple[NDArray[Any], ...]:
        copies = [np.array(state, order="C") for state in arrays[first_state:]]
        return *host.run(name, [*map(np.asarray, arrays[:first_state]), *copies], integers, None, None), *copies

    def on_cpu(*arrays: jax.Array) -> Arrays:
        return tuple(jax.pure_callback(callback, (*results[:count], *states), *arrays))

    outputs = jax.lax.platform_dependent(*arrays, cpu=on_cpu, cuda=on_gpu)
    return tuple(_varying_with(arrays, y) if jax.sharding.get_abstract_mesh().manual_axes else y for y in outputs)


def _varying_with(arrays: Arrays, y: jax.Array) -> jax.Array:
    """shard_map takes a foreign call's result to be the same on all devices. This ties its type to that of the inputs,
    and compiles to nothing."""
    for array in arrays:
        y = jnp.where(True, y, array.ravel()[:0].sum().astype(y.dtype))
    return y


def _batchable(name: str, integers: tuple[int, ...], *arrays: jax.Array) -> Arrays:
    single = jax.custom_batching.custom_vmap(partial(_launch, name, integers))

    def batch(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[Arrays, tuple[bool, ...]]:
        def one(mapped: list[jax.Array | None]) -> Arrays:
            return _batchable(name, integers, *(a if m is None else m for a, m in zip(arrays, mapped, strict=True)))

        if TRAITS[name].rowwise and not any(batched[1:]):
            outputs = _batchable(name, integers, *arrays)
        else:
            outputs = jax.lax.map(one, [array if is_in else None for array, is_in in zip(arrays, batched, strict=True)])
        return outputs, (True,) * len(outputs)

    single.def_vmap(batch)
    return tuple(single(*arrays))


class _Algebra:
    cast = staticmethod(jnp.astype)
    concatenate = staticmethod(jnp.concatenate)
    sigmoid = staticmethod(jax.nn.sigmoid)


def _forward(name: str, integers: tuple[int, ...], *primals: Any) -> tuple[Arrays, Arrays]:
    find_gradient(name, [primal.perturbed for primal in primals])
    arrays = tuple(primal.value for primal in primals)
    return _differentiable(name, integers, *arrays), arrays


def _backward(name: str, integers: tuple[int, ...], arrays: Arrays, gradients: Arrays) -> tuple[Any, ...]:
    if isinstance(gradients[0], jax.custom_derivatives.SymbolicZero):
        return (None,) * len(arrays)
    gradient = find_gradient(name, [True])
    return gradient(_Algebra, list(arrays), integers, gradients[0]), *[None] * (len(arrays) - 1)


_differentiable = jax.custom_vjp(_batchable, nondiff_argnums=(0, 1))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(name: str, integers: tuple[int, ...], tuned: object, *arrays: jax.Array) -> Arrays:
    """`tuned` holds the tuned choices, so that a new one is not hidden by an old trace."""
    return tuple(_differentiable(name, integers, *arrays))
