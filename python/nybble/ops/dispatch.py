"""Runs any declared op on arrays of any framework."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, cast

from nybble import frameworks
from nybble.frameworks import Array
from nybble.frameworks.imports import IMPORTED
from nybble.ops.declared import STATES
from nybble.ops.routes import Route

_ROUTES: dict[type, Route] = {}


def call(
    name: str, arrays: Sequence[Array], integers: Sequence[int], *, out: Array | None = None, stream: Any = None
) -> tuple[Array, ...]:
    """The op's outputs and states, as arrays of the kind of `arrays[0]`. If `out` is given, it is the first."""
    route = route_of(arrays[0], name)
    return (route.update if name in STATES else route.run)(name, list(arrays), integers, out, stream)


def route_of(x: object, name: str) -> Route:
    """`name` is what an error calls `x`."""
    torch = IMPORTED["torch"]
    if torch is not None and torch.compiler.is_dynamo_compiling() and isinstance(x, torch.Tensor):
        # Dynamo can follow an import statement, but not import_module, and would recompile whenever the cache grew.
        import nybble.ops.routes.torch as traced

        return traced
    route = _ROUTES.get(type(x))
    if route is None:
        route = _ROUTES[type(x)] = cast(Route, import_module(f"nybble.ops.routes.{frameworks.kind(x, name)}"))
    return route
