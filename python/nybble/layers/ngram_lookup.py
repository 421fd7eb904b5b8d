"""How a model's forward gets the rows of its n-gram table, on the CPU and within a CUDA graph."""

from typing import Any, NamedTuple

import numpy as np

from nybble.dispatch.adapters.numpy import perform
from nybble.frameworks import Array, pinned
from nybble.ngram.ids import ngram_ids
from nybble.ngram.server import NgramServer
from nybble.ngram.table import NgramTable
from nybble.ops.gather import gather_rows
from nybble.runtime.arena import launch_in_scope
from nybble.runtime.arrays import DeviceArray

_LEAST_CAPACITY, _CAPACITY_STEP = 64, 8  # a server reads its whole request buffer, so decoding gets a small one


class _Served(NamedTuple):
    server: NgramServer
    rows: DeviceArray  # these two lie in pinned memory
    ids: DeviceArray  # 0, 1, 2 and so on


class Lookup:
    """On a GPU the host does not know a step's tokens when it launches it. So the step itself sends them to a server's
    thread, and runs the layers that do not need the rows while that reads them."""

    def __init__(self, table: NgramTable, multipliers: list[int], sizes: list[int], eos: int, scale: float) -> None:
        self._table, self._scale = table, scale
        self._hash: dict[str, Any] = {"multipliers": multipliers, "sizes": sizes, "eos": eos}
        self._served: dict[int, _Served] = {}

    def request(self, tokens: Array, offsets: Array, history: Array) -> None:
        """The arguments are those of `ngram_ids`, and contiguous."""
        if not isinstance(tokens, DeviceArray):
            return
        server = self._serving(tokens, history).server
        gpu, (own_tokens, own_offsets, own_history) = server.gpu, server.request
        assert gpu

        def enqueue(stream: int) -> None:
            """The step's sequences come last, so that the unused ones have the offset 0."""
            gpu.clear_bytes(own_offsets.ctypes.data, own_offsets.nbytes, stream)
            targets = own_tokens, own_offsets[-len(offsets) :], own_history[-len(history) :]
            for target, source in zip(targets, (tokens, offsets, history), strict=True):
                gpu.copy_on(target.ctypes.data, source.address, source.nbytes, stream)
            server.submit(stream=stream)

        launch_in_scope(enqueue)

    def rows(self, tokens: Array, offsets: Array, history: Array, dtype: str) -> Array:
        """``[T, heads * width]``, after `request`. Those of padding are finite, and mean nothing."""
        if isinstance(tokens, DeviceArray):
            server, rows, ids = self._serving(tokens, history)
            launch_in_scope(lambda stream: server.wait(stream=stream))
            return gather_rows(rows, ids[: len(tokens)], scale=self._scale, out_dtype=dtype)
        found = ngram_ids(tokens, offsets=offsets, history=history, **self._hash)
        result = np.empty((*found.shape, self._table.shape[1]), np.float32)
        perform(lambda: np.multiply(self._table.gather(found, dequantize=True), self._scale, out=result))
        return result.reshape(len(tokens), -1)

    def check(self) -> None:
        """Raises if a server has failed, since steps then go on with wrong rows."""
        for served in list(self._served.values()):
            served.server.check()

    def _serving(self, tokens: DeviceArray, history: DeviceArray) -> _Served:
        capacity, device = _LEAST_CAPACITY, f"cuda:{tokens.device}"
        while capacity < max(len(tokens), len(history)):
            capacity *= _CAPACITY_STEP
        if capacity not in self._served:
            server = self._table.serve(
                **self._hash, max_tokens=capacity, max_sequences=capacity, dequantize=True, device=device
            )
            ids = pinned.pinned_array(capacity, "int32", device=device)
            ids[:] = range(capacity)
            rows_there, ids_there = (
                DeviceArray(array.ctypes.data, array.shape, array.dtype.name, tokens.device, array)
                for array in (server.rows.reshape(capacity, -1), ids)
            )
            self._served[capacity] = _Served(server, rows_there, ids_there)
        return self._served[capacity]
