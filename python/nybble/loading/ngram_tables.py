"""Opens a model's n-gram tables, which stay in their files."""

import re
import tempfile
from collections.abc import Mapping
from itertools import accumulate, count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import frameworks
from nybble.checkpoint.quantized import QuantizedTensors
from nybble.layers import Architecture, find
from nybble.layers.ngram import NgramEmbedding
from nybble.layers.ngram_lookup import Lookup
from nybble.loading.values import Value
from nybble.ngram import NgramTable

_FORMATS = {"float8_e4m3fn": "fp8", "bfloat16": "bfloat16", "float16": "float16", "float32": "float32"}
_HASH = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
_SCALE = "ngram_embedding.weight_scale"


def open_tables(architecture: Architecture, arrays: Mapping[str, Value]) -> None:
    stored = arrays.stored if isinstance(arrays, QuantizedTensors) else arrays
    for embedding in find(NgramEmbedding, architecture):
        at, names = embedding.module, _shard_names(embedding.module, stored)
        known = {*names, *(at + name for name in (*_HASH, _SCALE))}
        if others := {name for name in stored if name.startswith(at)} - known:
            raise ValueError(
                f"there is a tensor {min(others)}, but an n-gram table must be shards of floats that count from 0 "
                "without a gap, and have at most one scale"
            )
        lengths = embedding.order, embedding.heads, embedding.heads
        multipliers, sizes, offsets = (_integers(stored, at + name, n) for name, n in zip(_HASH, lengths, strict=True))
        if offsets != list(accumulate(sizes[:-1], initial=0)):
            raise ValueError(f"tensor {at}{_HASH[2]} is {offsets}, but each head's rows must follow those before it")

        shards = [_shard(stored, name, embedding.width) for name in names]
        if (rows := sum(map(len, shards))) < sum(sizes):
            raise ValueError(f"the n-gram table of {at}* has {rows} rows, but needs {sum(sizes)}; is a shard missing?")
        if isinstance(arrays, QuantizedTensors):
            files = list(dict.fromkeys(map(arrays.file_of, names)))
            table = NgramTable(files, tensor=re.sub(r"shard_0(?=\.weight$)", "shard_*", names[0]), rows=rows)
        else:
            table = _copied_to_a_file(shards)
        scale = _scale(stored, at + _SCALE) if at + _SCALE in stored or table.format == "fp8" else 1.0
        embedding.open(Lookup(table, multipliers, sizes, embedding.eos, scale))


def _shard_names(at: str, stored: Mapping[str, Any]) -> list[str]:
    shards = list(takewhile(stored.__contains__, (f"{at}ngram_embedding.shard_{i}.weight" for i in count())))
    return shards or [f"{at}ngram_embedding.weight"]


def _array(stored: Mapping[str, Any], name: str) -> NDArray[Any]:
    if name not in stored:
        raise ValueError(f"tensor {name} is missing, but the config needs it for an n-gram table")
    if not frameworks.is_array(value := stored[name]):
        raise TypeError(f"tensor {name} is a {type(value).__name__}, but must be an array")
    return frameworks.to_numpy(value)


def _unfit(name: str, array: NDArray[Any], needed: str) -> ValueError:
    return ValueError(f"tensor {name} is {array.dtype.name}{list(array.shape)}, but must be {needed}")


def _integers(stored: Mapping[str, Any], name: str, length: int) -> list[int]:
    if (array := _array(stored, name)).shape != (length,) or array.dtype != np.int64:
        raise _unfit(name, array, f"int64[{length}]")
    return list(array.tolist())


def _scale(stored: Mapping[str, Any], name: str) -> float:
    if (array := _array(stored, name)).size != 1 or array.dtype.name not in _FORMATS or not np.isfinite(array).all():
        raise _unfit(name, array, "one finite float")
    return float(array.item())


def _shard(stored: Mapping[str, Any], name: str, width: int) -> NDArray[Any]:
    if (array := _array(stored, name)).shape[1:] != (width,) or array.dtype.name not in _FORMATS:
        raise _unfit(name, array, f"rows of {width} in one of {', '.join(_FORMATS)}")
    return array


def _copied_to_a_file(shards: list[NDArray[Any]]) -> NgramTable:
    """A table keeps its files open, so this one soon needs no name."""
    if len(dtypes := {shard.dtype.name for shard in shards}) > 1:
        raise ValueError(f"the shards of an n-gram table are {' and '.join(sorted(dtypes))}, but must be alike")
    with tempfile.NamedTemporaryFile(prefix="nybble-ngrams-") as file:
        for shard in shards:
            file.write(np.ascontiguousarray(shard).view(np.uint8).data)
        file.flush()
        return NgramTable(
            file.name, format=_FORMATS[dtypes.pop()], width=shards[0].shape[1], rows=sum(map(len, shards))
        )
