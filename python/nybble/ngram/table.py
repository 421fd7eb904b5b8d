"""`nybble.NgramTable`."""

import os
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from nybble import _core, frameworks
from nybble._checks import integer, show
from nybble.dispatch.options import flag
from nybble.frameworks import Array, pinned
from nybble.frameworks.numpy import view
from nybble.ngram import shards
from nybble.ngram.ids import Integers, hash_of
from nybble.ngram.server import NgramServer

File = str | os.PathLike[str]


class NgramTable:
    """A table of embeddings that stays in its files, with a cache of rows in memory. Threads may share it.

    Args:
        files: Raw files of rows, in order. With `tensor`: safetensors or GGUF files, or their folder.
        tensor: The matrix's name, or that of its shards with a * for their numbers, which count from 0.
        format: "fp8" (E4M3), "IQ4_NL", "bfloat16", "float16" or "float32".
        width: The values in a row.
        rows: Those of all files together. Raw files need all three of these; a tensor is checked against any given.
        cache_rows: The capacity of the cache.
    """

    def __init__(
        self,
        files: File | Sequence[File],
        *,
        tensor: str | None = None,
        format: str | None = None,
        width: int | None = None,
        rows: int | None = None,
        cache_rows: int = 2**18,
    ) -> None:
        cache_rows, paths = integer("NgramTable: cache_rows", cache_rows, 0, 2**32), shards.paths_of(files)
        parts = shards.raw_shards(paths, format, width, rows) if tensor is None else shards.tensor_shards(paths, tensor)
        self._format, self._shape = parts[0].format, (sum(part.rows for part in parts), parts[0].width)
        stated = {"format": format, "rows": rows, "width": width}
        for (name, value), found in zip(stated.items(), (self._format, *self._shape), strict=True):
            if value is not None and value != found:
                raise ValueError(f"NgramTable: {name} is {show(value)}, but the files have {found!r}")
        places = [(os.fsencode(part.path), part.offset, part.rows) for part in parts]
        kind = list(shards.BLOCKS).index(self._format)
        self._native = _core.NgramTable(places, kind, self._shape[1], _levels(self._format), cache_rows)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, and values in a row."""
        return self._shape

    @property
    def format(self) -> str:
        return self._format

    def gather(self, ids: Array, *, dequantize: bool = False) -> Array:
        """The rows of host integers ``ids``, in their framework: uint8 ``[..., bytes of a row]``, or with `dequantize`
        float32 ``[..., width]``."""
        kind = frameworks.kind(ids, "gather: ids")
        if (index := frameworks.cuda_device(ids)) is not None:
            raise ValueError(f"gather: ids is on cuda:{index}, but must be on the host; from a GPU use serve")
        host = frameworks.to_numpy(ids)
        if host.dtype.kind not in "iu" or not np.can_cast(host.dtype, np.int64):
            raise TypeError(f"gather: ids is {host.dtype.name}, but must be integers that fit in int64")
        columns, dtype = self._row("gather", dequantize)
        rows = np.empty((*host.shape, columns), dtype)
        flat = host.astype(np.int64, order="C").ravel()  # a copy, which nobody changes once it has been checked
        self._native.gather(view(flat), view(rows.ravel()))
        if kind == "torch":
            from nybble.frameworks.torch import share

            return share(rows)
        return frameworks.like(rows, ids) if kind == "jax" else rows

    def serve(
        self,
        *,
        multipliers: Integers,
        sizes: Integers,
        eos: int,
        max_tokens: int,
        max_sequences: int = 1,
        dequantize: bool = False,
        device: str = "auto",
    ) -> NgramServer:
        """Start a thread that does `ngram_ids` and `gather` for requests in pinned memory.

        Args:
            multipliers, sizes, eos: As for `ngram_ids`.
            max_tokens, max_sequences: The most that a request holds.
            dequantize: As for `gather`.
            device: As for `pinned_array`.
        """
        hash = hash_of("serve", multipliers, sizes, eos)
        tokens = integer("serve: max_tokens", max_tokens, 1, 2**24)
        sequences = integer("serve: max_sequences", max_sequences, 1, 2**24)
        row = self._row("serve", dequantize)
        return NgramServer(self._native, hash, tokens, sequences, row, pinned.gpu_named("serve", device))

    def __repr__(self) -> str:
        return f"<NgramTable {self._format}{list(self._shape)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an NgramTable holds open files and cannot be pickled or copied; open it again")

    def _row(self, op: str, dequantize: object) -> tuple[int, str]:
        if flag(f"{op}: dequantize", dequantize):
            return self._shape[1], "float32"
        return shards.row_bytes(self._format, self._shape[1]), "uint8"


def _levels(format: str) -> Sequence[float]:
    if format != "IQ4_NL":
        return [0] * 16
    from gguf.quants import IQ4_NL

    return IQ4_NL.kvalues
