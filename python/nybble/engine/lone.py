"""A request that runs alone decodes in the megakernel."""

from collections.abc import Generator

from nybble.engine.batching import Drawn, Segment
from nybble.engine.pools import DevicePool
from nybble.layers import Sampling
from nybble.layers.parameters import TILE_ROWS
from nybble.megakernel.launch import Megakernel, Place, Stepper
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device


class MegakernelDecoder:
    """A `LoneDecoder`. Its buffers serve one request after another."""

    most_steps = 1024  # this bounds only the pages that are taken in advance, since the host can end a launch

    def __init__(self, megakernel: Megakernel, most_pages: int, states: DevicePool) -> None:
        self.logits = logits_buffer(megakernel.gpu, megakernel.plan.vocab_size, "decoding")[None]
        self._stepper = Stepper(megakernel, self.most_steps, most_pages, self.logits.address, "decoding")
        self._states = states

    def decode(
        self, tokens: list[int], segment: Segment, length: int, sampling: Sampling, stops: frozenset[int]
    ) -> Generator[int, None, None]:
        last = tokens.pop()
        self._stepper.attach(tokens, place_of(segment, self._states))
        try:
            self._stepper.feed([last], None)
            if length > len(tokens):
                yield from self._stepper.decode(length - len(tokens), sampling, stops)
        finally:
            self.check()  # also after an early close, since a failed step leaves nonsense in the caches and the logits

    def step(self, segment: Segment, drawn: list[Drawn]) -> DeviceArray:
        token = drawn[0].tokens if drawn else segment.tokens[0]
        self._stepper.enqueue_step(token, segment.start, place_of(segment, self._states))
        return self.logits

    def check(self) -> None:
        """Raises, once, if a launch that has ended failed."""
        if self._stepper.status:
            try:
                self._stepper.raise_for_status()
            finally:
                self._stepper.reset()


def place_of(segment: Segment, states: DevicePool) -> Place:
    return Place(segment.pages, segment.window_pages, states.address_of(segment.state_slot), segment.rotary_offset > 0)


def logits_buffer(gpu: Device, vocab_size: int, purpose: str) -> DeviceArray:
    """``[V]``, with room after it for the rest of the megakernel's last tile."""
    memory = gpu.allocate(4 * -(-vocab_size // TILE_ROWS) * TILE_ROWS, purpose)
    return DeviceArray(memory.address, (vocab_size,), "float32", gpu.index, memory)
