"""The host's side of the megakernel while it runs one sequence, a token at a time."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from nybble._checks import NonFiniteLogitsError
from nybble.layers import Sampling
from nybble.megakernel.launch import Megakernel
from nybble.megakernel.records import HOST_FLAGS, Fields, kernel
from nybble.megakernel.sequences import Place, SequenceBuffers
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Event, pauses

_WATCHED_SECONDS = 0.05  # for one launch, where a display's watchdog ends kernels after a few seconds


def error_of(status: int) -> RuntimeError | None:
    if status == kernel.Status.TIMED_OUT:
        return RuntimeError("the megakernel gave up waiting for one of its blocks; reset the context")
    return NonFiniteLogitsError() if status == kernel.Status.NON_FINITE else None


class Stepper:
    """Runs one sequence at a time in the megakernel."""

    def __init__(self, megakernel: Megakernel, capacity: int, pages: int, outputs: Fields, purpose: str) -> None:
        """For up to `capacity` tokens in one call, of a sequence with so many `pages`.

        `outputs` has the address for the logits, and may have one for the residual stream.
        """
        self._megakernel, self._gpu = megakernel, megakernel.gpu
        self._buffers = SequenceBuffers(self._gpu, megakernel.plan.vocab_size, pages, purpose)
        self._ids = self._gpu.allocate(4 * capacity, purpose)
        pinned = self._gpu.allocate_pinned(HOST_FLAGS.itemsize + 4 * capacity)
        self._host_flags = pinned.host_view()[: HOST_FLAGS.itemsize].view(HOST_FLAGS)
        self._appended = pinned.host_view()[HOST_FLAGS.itemsize :].view(np.int32)
        self._fields = {**outputs, "host_flags": pinned.address}
        self._buffers.fields |= {
            "status": self._host_flags["status"].ctypes.data,
            "appended": self._appended.ctypes.data,
        }
        self._running = False
        self._end: Event | None = None
        self.reset()

    def attach(self, tokens: list[int], place: Place) -> None:
        """To the sequence whose caches hold `tokens`. It appends to that very list."""
        self._tokens = tokens
        self.move_to(place)
        self.reset()

    def move_to(self, place: Place) -> None:
        self._buffers.move_to(place)

    @property
    def status(self) -> int:
        return int(self._host_flags["status"][0])

    def reset(self, status: int = kernel.Status.OK) -> None:
        self._host_flags["status"] = status

    def raise_for_status(self) -> None:
        """A failed step leaves nonsense in the caches, so its status stands until a reset."""
        if error := error_of(self.status):
            raise error

    def feed(self, tokens: list[int], rows: NDArray[np.float32] | None) -> None:
        """Append `tokens`, and fill `rows` with the logits of each."""
        self._gpu.upload(self._ids.address, np.array(tokens, np.int32))
        scratch = None if rows is None else self._gpu.allocate(rows.nbytes, "the logits")
        for first, steps in self._launches(len(tokens)):
            logits = scratch.address + 4 * first * self._megakernel.plan.vocab_size if scratch else 0
            with closing(
                self._run(steps, {"prompt": self._ids.address + 4 * first, "all_logits": logits}, {})
            ) as appended:
                for _ in appended:
                    pass
        if rows is not None and scratch:
            self._gpu.download(rows, scratch.address)

    def enqueue_step(self, token: int | DeviceArray, position: int, place: Place) -> None:
        """Of any sequence, and without waiting for it. The token may be one that is still being drawn."""
        self.move_to(place)
        if isinstance(token, int):
            self._gpu.upload(self._ids.address, np.array([token], np.int32))
        prompt = self._ids.address if isinstance(token, int) else token.address
        self._launch(position, 1, {"prompt": prompt}, {})

    def decode(self, n: int, sampling: Sampling, stop_tokens: frozenset[int]) -> Generator[int, None, None]:
        sampler = self._buffers.sampler(self._tokens, sampling, stop_tokens)
        for _, steps in self._launches(n):
            yield from self._run(steps, {}, sampler)
            if self._tokens[-1] in stop_tokens:
                return

    def settle(self) -> None:
        """End the running kernel, if there is one, and take note of what it appended."""
        if not self._running:
            return
        self._host_flags["cancel"] = 1
        (self._end or self._gpu.record()).wait()
        appended = self._appended[: self._steps]
        self._tokens[self._start :] = appended[appended >= 0].tolist()  # after an interrupt, this may run again
        self._running, self._end = False, None

    def _launches(self, steps: int) -> Iterator[tuple[int, int]]:
        """The first step and the number of steps of each launch. Only a GPU with a watchdog needs more than one."""
        first, size = 0, 1 if self._gpu.has_watchdog else steps
        while first < steps:
            count, began = min(size, steps - first), time.perf_counter()
            yield first, count
            fitting = int(count * _WATCHED_SECONDS / (time.perf_counter() - began))
            first, size = first + count, max(1, min(fitting, 2 * count))

    def _launch(self, position: int, steps: int, fields: Fields, sampler: Fields) -> None:
        sequence = {**self._buffers.fields, **sampler, "position": position}
        self._megakernel.launch({**self._fields, **fields, "sequences": [sequence], "steps": steps})

    def _run(self, steps: int, fields: Fields, sampler: Fields) -> Generator[int, None, None]:
        """Launch the kernel, and yield each token as its step begins."""
        self.raise_for_status()
        self._appended[:steps] = -1
        self._host_flags["cancel"] = 0
        self._start, self._steps, read = len(self._tokens), steps, 0
        self._running = True  # first, since Ctrl-C can come between the launch and the next line
        try:
            with self._gpu.lock:
                self._launch(self._start, steps, fields, sampler)
                self._end = event = self._gpu.record()
            for _ in pauses():
                ended = event.done()
                while read < steps and self._appended[read] >= 0:
                    yield int(self._appended[read])
                    read += 1
                if ended:
                    break
        finally:
            self.settle()
        self.raise_for_status()
