"""A model's weights and plan on a GPU."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.backend import Advance
from nybble.engine.cuda.limits import can_prefill, check_gpu_limits
from nybble.engine.cuda.plan import Plan
from nybble.engine.cuda.prefill import Prefill
from nybble.engine.cuda.records import LAUNCH, Fields, fill, kernel, round_up
from nybble.engine.cuda.sequence import CudaSequence
from nybble.engine.cuda.upload import Uploader
from nybble.engine.values import Value
from nybble.models.description import Architecture
from nybble.runtime.driver import Buffer, Device, Event

_PATIENCE = 1 << 25  # polls of a few hundred nanoseconds each


class CudaBackend:
    blocks: int | None
    max_blocks: int | None

    def __init__(
        self,
        architecture: Architecture,
        arrays: Mapping[str, Value],
        advance: Advance,
        device: Device,
        blocks: int | None,
    ) -> None:
        # A block takes all of a multiprocessor's shared memory, and all blocks must be resident at once.
        self.max_blocks = device.multiprocessors
        self.blocks = self.max_blocks if blocks is None else blocks
        if self.blocks > self.max_blocks:
            raise ValueError(f"blocks is {blocks}, but at most {self.max_blocks} can be resident on {device.name}")
        self.device = f"cuda:{device.index}"
        self.gpu = device
        self.vocab_size = architecture.vocab_size
        check_gpu_limits(architecture, device.shared_memory)
        self.can_prefill = can_prefill(architecture)

        uploader = Uploader(arrays, device, advance)
        matrices = uploader.matrices(architecture)
        self.plan = plan = Plan(architecture, self.blocks, device.shared_memory, matrices, device.kernels.has_bf16)
        self.phases = phases = plan.phases(uploader.tables(plan.tables()).__getitem__)
        self._weights = uploader.buffers
        self.prefill = cache(partial(Prefill, plan, phases, architecture.hidden_size, device))  # made at its first use
        self._phases, self._shares = self._place(phases), self._place(plan.shares())
        # Launches take turns on the device's stream, so all contexts share this scratch.
        self._exchange = device.allocate(4 * plan.exchange_words, "scratch")
        self._residual = device.allocate(4 * round_up(architecture.hidden_size, kernel.TILE_ROWS), "scratch")
        self._launch = np.zeros(1, LAUNCH)
        fields = {
            "phases": self._phases.address,
            "shares": self._shares.address,
            "exchange": self._exchange.address,
            "residual": self._residual.address,
            "phase_count": len(phases),
            "vocabulary": self.vocab_size,
            "input_bytes": plan.input_bytes,
            "slots": plan.slots,
            "laps_per_slot": -(-(1 << 16) // plan.slots),
            "patience": _PATIENCE,
        }
        fill(self._launch[0], fields)

    def sequence(self, capacity: int) -> CudaSequence:
        return CudaSequence(self, capacity)

    def launch(self, fields: Fields) -> Event:
        """Enqueue the kernel, given the fields of Launch that belong to a sequence and a call."""
        launch = self._launch.copy()
        fill(launch[0], fields)
        with self.gpu.lock, self.gpu.current():
            self.gpu.zero(self._exchange)
            self.gpu.kernels.decode(launch.tobytes(), self.plan.blocks, self.gpu.stream)
            return self.gpu.record()

    @contextmanager
    def recording(self, timeline: Buffer) -> Iterator[None]:
        self._launch["timeline"] = timeline.address
        try:
            yield
        finally:
            self._launch["timeline"] = 0

    def _place(self, records: NDArray[Any]) -> Buffer:
        buffer = self.gpu.allocate(records.nbytes, "the plan")
        self.gpu.upload(buffer.address, records)
        return buffer
