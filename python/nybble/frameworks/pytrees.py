"""Makes classes pytrees of JAX and of torch, as soon as each is imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nybble.frameworks.imports import when_imported


def register_pytree(cls: Any) -> None:
    """`cls` has its leaves in `_arrays` and the rest in `_meta`, and `_assemble(meta, arrays)` puts them together."""
    when_imported("jax", partial(_register_with_jax, cls))
    when_imported("torch", partial(_register_with_torch, cls))


def register_weight(cls: Any) -> None:
    register_pytree(cls)
    # torch's own layers look for this before they take a fused path that reads their sublayers' weights.
    cls.__torch_function__ = classmethod(_refuse_torch_function)


def _register_with_jax(cls: Any) -> None:
    from jax.tree_util import register_pytree_node

    register_pytree_node(cls, lambda w: (w._arrays, w._meta), lambda meta, arrays: cls._assemble(meta, tuple(arrays)))


def _register_with_torch(cls: Any) -> None:
    from torch.utils._pytree import SequenceKey, register_pytree_node

    register_pytree_node(
        cls,
        lambda w: (list(w._arrays), w._meta),
        lambda arrays, meta: cls._assemble(meta, tuple(arrays)),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=lambda w: ([(SequenceKey(i), array) for i, array in enumerate(w._arrays)], w._meta),
    )


def _refuse_torch_function(cls: type, function: Callable[..., Any], /, *_: object, **__: object) -> None:
    name = getattr(function, "__name__", function)
    raise TypeError(f"torch's {name} takes no {cls.__name__}; use nybble.linear, or nybble.dequantize for a tensor")
