"""Notices when a framework is imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each is None until it is imported. Code that torch.compile may trace looks here: Dynamo would walk all of sys.modules,
# and some versions fail when the walk itself imports something.
IMPORTED: dict[str, Any] = dict.fromkeys(("numpy", "torch", "cupy", "jax"))


def when_imported(name: str, action: Callable[[], object]) -> None:
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher(MetaPathFinder):
    """Lets the other finders find one module, and acts once it has run. Finding it without importing it, as libraries
    do to see whether it is installed, changes nothing."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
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
    def __init__(self, loader: Loader, notify: Callable[[], object]) -> None:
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


def refresh() -> bool:
    """Brings IMPORTED up to date, and says whether that changed it."""
    found = {name: module for name in IMPORTED if IMPORTED[name] is None and (module := sys.modules.get(name))}
    IMPORTED.update(found)
    return bool(found)


for _name in IMPORTED:
    when_imported(_name, refresh)
