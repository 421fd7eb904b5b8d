"""A plan on a GPU, and its launch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.megakernel.limits import DeclinedError, check_tier
from nybble.megakernel.plan import Plan, Rows
from nybble.megakernel.records import LAUNCH, Fields, fill, kernel, round_up
from nybble.runtime.driver import Buffer, Device

_PATIENCE = 1 << 25  # polls of a few hundred nanoseconds each


class _Exchange:
    """Launches take turns on the device's stream, so all plans and sequences of a model share this scratch."""

    def __init__(self, device: Device) -> None:
        self._gpu, self._memory = device, device.allocate(4, "scratch")

    def reserve(self, nbytes: int) -> None:
        with self._gpu.lock:  # a context in another thread may be between zeroing the old memory and its launch
            if nbytes > self._memory.nbytes:
                self._memory = self._gpu.allocate(nbytes, "scratch")

    def zeroed(self, nbytes: int) -> int:
        self._gpu.zero(self._memory.address, nbytes)
        return self._memory.address


class Megakernel:
    """A plan on a GPU."""

    def __init__(self, plan: Plan, device: Device, exchange: _Exchange | None = None) -> None:
        self.plan, self.gpu = plan, device
        self.phases = plan.phases(lambda vector: vector.array.address)
        self._phases, self._ranges = self.place(self.phases, "the plan"), self.place(plan.ranges(), "the plan")
        self._exchange, self._exchange_bytes = (
            exchange or _Exchange(device),
            4 * plan.exchange_words * plan.rows.capacity,
        )
        self._exchange.reserve(self._exchange_bytes)
        stride = round_up(plan.hidden_size, kernel.TILE_ROWS)
        self._residual = device.allocate(4 * stride * plan.rows.capacity, "scratch")
        self._others: dict[Rows, Megakernel | None] = {}
        self._launch = np.zeros(1, LAUNCH)
        fields = {
            "phases": self._phases.address,
            "ranges": self._ranges.address,
            "residual": self._residual.address,
            "tokens": plan.rows.tokens,
            "residual_stride": stride,
            "phase_count": len(self.phases),
            "vocabulary": plan.vocab_size,
            "input_bytes": plan.input_bytes,
            "slots": plan.slots,
            "laps_per_slot": -(-(1 << 16) // plan.slots),
            "patience": _PATIENCE,
            "pages": plan.pages,
            "options": plan.options,
            "only_layout": plan.only_layout,
            "drafting": {"drafter": plan.rows.drafter},
        }
        fill(self._launch[0], fields)

    def for_rows(self, rows: Rows) -> "Megakernel | None":
        """The same model with several tokens in a step, if the megakernel can do that here. It is planned once."""
        if rows not in self._others and rows.tokens <= kernel.MAX_TOKENS:
            self._others[rows] = None
            with suppress(DeclinedError, MemoryError):
                check_tier(self.gpu)
                self._others[rows] = Megakernel(self.plan.for_rows(rows), self.gpu, self._exchange)
        return self._others.get(rows)

    def launch(self, fields: Fields) -> None:
        """Enqueue the kernel, given the fields of Launch that belong to a call."""
        launch = self._launch.copy()
        fill(launch[0], fields)
        with self.gpu.lock, self.gpu.current():
            launch["exchange"] = self._exchange.zeroed(self._exchange_bytes)
            self.gpu.kernels.decode(launch.tobytes(), self.plan.blocks, self.gpu.stream)

    def reload(self) -> None:
        """After the weights have been overwritten, since the plan holds each matrix's gain."""
        self.phases = self.plan.phases(lambda vector: vector.array.address)
        self.gpu.upload(self._phases.address, self.phases)
        for other in filter(None, self._others.values()):
            other.reload()

    @contextmanager
    def recording(self, timeline: Buffer) -> Iterator[None]:
        self._launch["timeline"] = timeline.address
        try:
            yield
        finally:
            self._launch["timeline"] = 0

    def place(self, array: NDArray[Any], purpose: str) -> Buffer:
        buffer = self.gpu.allocate(array.nbytes, purpose)
        self.gpu.upload(buffer.address, array)
        return buffer
