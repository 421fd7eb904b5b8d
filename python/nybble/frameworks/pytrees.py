"""Makes classes pytrees of JAX and of torch, as soon as each is imported."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from nybble.frameworks.imports import when_imported

Unflatten = Callable[[Any, tuple[Any, ...]], Any]
Read = Callable[[Any, tuple[int, ...]], NDArray[Any]]
"""(an array, indices of its leading axes) -> that part of it, on the host"""


def register_pytree(cls: Any) -> None:
    """`cls` has its leaves in `_arrays` and the rest in `_meta`, and `_assemble(meta, arrays)` puts them together."""
    when_imported("jax", partial(_register_with_jax, cls))
    when_imported("torch", partial(_register_with_torch, cls, cls._assemble))


def register_weight(cls: Any) -> None:
    """As `register_pytree`, but leaves may come from a file: where they have values, `_check(read)` looks at them."""
    when_imported("jax", partial(_register_weight_with_jax, cls))
    when_imported("torch", partial(_register_weight_with_torch, cls))
    # torch's own layers look for this before they take a fused path that reads their sublayers' weights.
    cls.__torch_function__ = classmethod(_refuse_torch_function)


def _register_with_jax(cls: Any) -> None:
    from jax.tree_util import register_pytree_node

    register_pytree_node(cls, lambda w: (w._arrays, w._meta), lambda meta, arrays: cls._assemble(meta, tuple(arrays)))


class _Traced(tuple[Any]):
    """Holds the `_meta` of a Weight that a traced function returns. It equals a plain tuple, so that trees match."""


def _register_weight_with_jax(cls: Any) -> None:
    import jax

    # Libraries such as Equinox rebuild a tree around the same arrays for every call, and one look at them is enough.
    checked: WeakValueDictionary[tuple[Any, int], Any] = WeakValueDictionary()

    def has_values(x: object) -> bool:
        if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
            return isinstance(x, np.ndarray)
        return not x.is_deleted() and (x.is_fully_addressable or x.is_fully_replicated)

    def read(x: Any, index: tuple[int, ...]) -> NDArray[Any]:
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            return np.asarray(x[index] if index else x)

    def flatten(w: Any) -> tuple[tuple[Any, ...], tuple[Any]]:
        # jit flattens its first result once more, and builds later results from that tree. Only the caller's name
        # tells this from a user's call. Should JAX rename it, results get checked too, which only costs a wait.
        caller = sys._getframe().f_back
        is_result = caller is not None and caller.f_code.co_name == "reflatten_outputs_for_dispatch"
        return w._arrays, _Traced((w._meta,)) if is_result or isinstance(w._arrays[0], jax.core.Tracer) else (w._meta,)

    def unflatten(static: tuple[Any], arrays: Iterable[Any]) -> Any:
        weight = cls._assemble(static[0], arrays)
        data, factors = weight._arrays[:2]
        if has_values(data) and has_values(factors) and (key := (weight._meta, id(factors))) not in checked:
            if not isinstance(static, _Traced):  # to read a result of jit would be to wait for it
                weight._check(read)
            if isinstance(factors, jax.Array):  # which never changes
                checked[key] = factors
        return weight

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


def _register_weight_with_torch(cls: Any) -> None:
    import torch

    def has_values(x: Any) -> bool:
        """Not on a GPU, where reading would break a graph's capture and `empty_like` brings old weights back."""
        if type(x) not in (torch.Tensor, torch.nn.Parameter):  # subclasses include the fake tensors of tracing
            return isinstance(x, np.ndarray)
        return bool(x.is_cpu) and not torch._C._functorch.is_functorch_wrapped_tensor(x)

    def read(x: Any, index: tuple[int, ...]) -> NDArray[Any]:
        return np.asarray(x[index] if isinstance(x, np.ndarray) else x[index].numpy(force=True))

    def unflatten(meta: Any, arrays: tuple[Any, ...]) -> Any:
        weight = cls._assemble(meta, arrays)
        if not torch.compiler.is_compiling() and all(map(has_values, arrays[:2])):
            weight._check(read)
        return weight

    _register_with_torch(cls, unflatten)


def _register_with_torch(cls: Any, unflatten: Unflatten) -> None:
    from torch.utils._pytree import SequenceKey, register_pytree_node

    register_pytree_node(
        cls,
        lambda w: (list(w._arrays), w._meta),
        lambda arrays, meta: unflatten(meta, tuple(arrays)),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=lambda w: ([(SequenceKey(i), array) for i, array in enumerate(w._arrays)], w._meta),
    )


def _refuse_torch_function(cls: type, function: Callable[..., Any], /, *_: object, **__: object) -> None:
    name = getattr(function, "__name__", function)
    raise TypeError(f"torch's {name} takes no {cls.__name__}; use nybble.linear, or nybble.dequantize for a tensor")
