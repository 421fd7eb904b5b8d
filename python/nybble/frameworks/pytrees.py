"""Makes classes pytrees of JAX and of torch, as soon as each is imported."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def register_pytree(cls: Any) -> None:
    """`cls` has its leaves in `_arrays` and the rest in `_meta`, and `_assemble(meta, arrays)` puts them together."""
    _when_imported("jax", partial(_register_with_jax, cls))
    _when_imported("torch", partial(_register_with_torch, cls))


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


def _when_imported(name: str, action: Callable[[], None]) -> None:
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher(MetaPathFinder):
    """Lets the other finders find one module, and acts once it has run. Finding it without importing it, as libraries
    do to see whether it is installed, changes nothing."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    spec.loader = _NotifyingLoader(spec.loader, self._finish)
                return spec
        return None

    def _finish(self) -> None:
        # The watcher stays in the list, through which other threads may be iterating.
        if self._name:
            self._name = ""
            self._action()


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader, notify: Callable[[], None]) -> None:
        self._loader, self._notify = loader, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify()
