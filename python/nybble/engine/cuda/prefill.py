"""The scratch and the records with which a plan runs on many tokens at once."""

import numpy as np
from numpy.typing import NDArray

from nybble.engine.cuda.plan import Plan
from nybble.engine.cuda.records import PREFILL, Fields, fill, kernel, round_up
from nybble.runtime.driver import Device, Event

# With fewer, a small model's attention has too few blocks to even out their lengths. More gain little.
_MOST_TOKENS = 4096
_SCRATCH_BYTES = 200 << 20
_TOKEN_MULTIPLE = 256  # the widest tile of `linear`


class Prefill:
    """Launches take turns on the device's stream, so all contexts of a model share one of these."""

    def __init__(self, plan: Plan, phases: NDArray[np.void], hidden_size: int, device: Device) -> None:
        sizes = [2 * plan.route_columns, 4 * round_up(hidden_size, kernel.TILE_ROWS), round_up(plan.spare_bytes, 16)]
        fitting = _SCRATCH_BYTES // sum(sizes) // _TOKEN_MULTIPLE * _TOKEN_MULTIPLE
        self.tokens = min(max(fitting, _TOKEN_MULTIPLE), _MOST_TOKENS)
        self._scratch = device.allocate(sum(sizes) * self.tokens, "the prefill's scratch")
        device.zero(self._scratch)  # no kernel writes a row's padding, and products read it
        rows, residual, spare = (self._scratch.address + self.tokens * np.cumsum([0, *sizes[:2]])).tolist()

        self._device, self._phases, self._routes = device, phases, plan.routes(rows, self.tokens)
        self._call = np.zeros(1, PREFILL)
        records = {"phases": phases.ctypes.data, "routes": self._routes.ctypes.data, "phase_count": len(phases)}
        fill(self._call[0], {**records, "residual": residual, "spare": spare, "spare_bytes": sizes[2] * self.tokens})

    def launch(self, fields: Fields) -> Event:
        """Enqueue the kernels for up to `tokens` tokens, given the fields that belong to a sequence and a call."""
        call, device = self._call.copy(), self._device
        fill(call[0], fields)
        with device.lock, device.current():
            device.kernels.prefill(call.tobytes(), device.stream)
            return device.record()
