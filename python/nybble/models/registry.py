"""The architectures that nybble knows. Each file of this folder adds its own."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from nybble.layers import Architecture
from nybble.models.decoder import Decoder
from nybble.models.gguf_keys import GgufKeys

_Describe = TypeVar("_Describe", bound=Callable[[Decoder], Architecture])


class GgufNames(NamedTuple):
    """What llama.cpp's converter does differently for an architecture."""

    architecture: str  # general.architecture
    settings: Callable[[GgufKeys], Mapping[str, Any]] = lambda _: {}  # of config.json, beyond the usual
    adjacent_pairs: bool = False  # it reorders the rows of q and k, so that those which turn together are neighbours
    tiled_heads: bool = False  # it reorders DeltaNet's value heads
    modules: Mapping[str, str] = {}  # the file's names, where they are not the usual ones


class Family(NamedTuple):
    describe: Callable[[Decoder], Architecture]
    classes: tuple[str, ...]  # of transformers, as config.json's `architectures` names them
    gguf: GgufNames | None


FAMILIES: dict[str, Family] = {}
"""By config.json's `model_type`."""


def register(
    *model_types: str, classes: tuple[str, ...], gguf: GgufNames | None = None
) -> Callable[[_Describe], _Describe]:
    def add(describe: _Describe) -> _Describe:
        FAMILIES.update(dict.fromkeys(model_types, Family(describe, classes, gguf)))
        return describe

    return add
