"""The MTP head on a GPU, run from CUDA graphs."""

from nybble.engine.allocator import Allocator
from nybble.engine.batching import Segment
from nybble.engine.drafters import MtpDrafter, Run, caches_of_head, hidden_shape, no_logits
from nybble.engine.graphs import Forward, Graphs, activation_dtype
from nybble.engine.pools import DevicePool
from nybble.frameworks import Array
from nybble.layers import Architecture
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device


class DeviceMtpDrafter(MtpDrafter):
    pool: DevicePool

    def __init__(
        self, model: Architecture, memory: Allocator, chunk_tokens: int, graphs: Graphs, device: Device
    ) -> None:
        """Its own graphs share the arena of the model's `graphs`."""
        self._graphs, self._device = graphs, device

        def persistent(shape: tuple[int, int]) -> DeviceArray:
            buffer = device.allocate(4 * shape[0] * shape[1], "drafting")
            return DeviceArray(buffer.address, shape, "float32", device.index, buffer)

        hidden, logits = persistent(hidden_shape(model, chunk_tokens)), persistent((1, model.vocab_size))
        self._zero(hidden)
        device.upload(logits.address, no_logits(model))
        paged, states = caches_of_head(model)
        pools = DevicePool(paged, activation_dtype(device), device), DevicePool(states, "float32", device)
        super().__init__(model, memory, pools, hidden, logits)

    def _runner(self, forward: Forward) -> Run:
        graphs = self._graphs.beside(forward, self._caches)

        def run(segment: Segment) -> tuple[Array, ...]:
            return graphs.run([segment], all_logits=False)

        return run

    def _copy(self, target: Array, source: Array) -> None:
        if rows := len(source):
            self._device.copy_rows(
                target.address, target.strides[0], source.address, source.nbytes // rows, rows, from_host=False
            )

    def _zero(self, rows: Array) -> None:
        self._device.zero(rows.address, rows.nbytes)
