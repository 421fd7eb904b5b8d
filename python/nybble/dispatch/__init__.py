"""Runs any declared op on arrays of any framework."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, cast

from nybble import frameworks
from nybble.dispatch.adapters import Adapter
from nybble.dispatch.declared import STATES
from nybble.frameworks import Array
from nybble.frameworks.imports import IMPORTED

_ADAPTERS: dict[type, Adapter] = {}


def call(
    name: str, arrays: Sequence[Array], integers: Sequence[int], *, out: Array | None = None, stream: Any = None
) -> tuple[Array, ...]:
    """The op's outputs and states, as arrays of the kind of `arrays[0]`. If `out` is given, it is the first."""
    adapter = adapter_of(arrays[0], name)
    return (adapter.update if name in STATES else adapter.run)(name, list(arrays), integers, out, stream)


def adapter_of(x: object, name: str) -> Adapter:
    """`name` is what an error calls `x`."""
    torch = IMPORTED["torch"]
    if torch is not None and torch.compiler.is_dynamo_compiling() and isinstance(x, torch.Tensor):
        # Dynamo can follow an import statement, but not import_module, and would recompile whenever the cache grew.
        import nybble.dispatch.adapters.torch as traced

        return traced
    adapter = _ADAPTERS.get(type(x))
    if adapter is None:
        adapter = _ADAPTERS[type(x)] = cast(
            Adapter, import_module(f"nybble.dispatch.adapters.{frameworks.kind(x, name)}")
        )
    return adapter
