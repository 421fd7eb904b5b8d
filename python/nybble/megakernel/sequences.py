"""What the megakernel is told of one sequence."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nybble.layers import Sampling
from nybble.megakernel.records import LAUNCH, kernel, round_up
from nybble.runtime.driver import Buffer, Device

_SAMPLING = LAUNCH["sequences"].base["sampling"].names or ()


class Place(NamedTuple):
    """Where a sequence's caches are."""

    tables: Sequence[list[int] | None]  # of each pool of pages
    state: int  # an address
    is_long: bool  # it has outgrown LongRoPE's short length


class Ids:
    """A list of integers on the device, whose memory grows with it."""

    def __init__(self, device: Device, purpose: str, room: int = 0) -> None:
        self._gpu, self._purpose, self._uploaded = device, purpose, list[int]()
        self._memory: Buffer | None = device.allocate(4 * room, purpose) if room else None

    def reserve(self, count: int) -> int:
        """The address of room for so many, which the caller fills."""
        if self._memory is None or self._memory.nbytes < 4 * count:
            self._memory = self._gpu.allocate(8 * max(count, 256), self._purpose)
        self._uploaded = []
        return self._memory.address

    def upload(self, ids: list[int]) -> int:
        """Their address. Nothing is copied if they are there already."""
        if self._memory and ids == self._uploaded:
            return self._memory.address
        self._gpu.upload(address := self.reserve(len(ids)), np.array(ids, np.int32))
        self._uploaded = ids.copy()
        return address


class SequenceBuffers:
    """Device memory for one sequence after another.

    Attributes:
        fields: Of the kernel's Sequence.
    """

    def __init__(self, device: Device, vocab_size: int, pages: int, purpose: str) -> None:
        self._gpu, self._seen = device, device.allocate(round_up(vocab_size, kernel.TILE_ROWS), purpose)
        self._tables = Ids(device, purpose, pages), Ids(device, purpose), Ids(device, purpose)
        self._stop_tokens = Ids(device, purpose)
        self.fields: dict[str, Any] = {"seen": self._seen.address}

    def move_to(self, place: Place) -> None:
        tables = [ids.upload(pages) if pages else 0 for ids, pages in zip(self._tables, place.tables, strict=False)]
        self.fields |= {"tables": tables, "state": place.state, "is_long": place.is_long}

    def sampler(self, tokens: Sequence[int], sampling: Sampling, stop_tokens: frozenset[int]) -> dict[str, Any]:
        """The further fields for a launch that draws the tokens after these."""
        if sampling.repetition_penalty != 1:
            seen = np.zeros(self._seen.nbytes, np.uint8)
            seen[tokens] = 1
            self._gpu.upload(self._seen.address, seen)
        return {
            "sampling": {name: getattr(sampling, name) or 0 for name in _SAMPLING},
            "stop_tokens": self._stop_tokens.upload(list(stop_tokens)),
            "stop_count": len(stop_tokens),
        }
