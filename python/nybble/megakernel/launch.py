"""Launching the megakernel, and the host's side of it while it runs."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble._checks import NonFiniteLogitsError
from nybble.layers import Sampling
from nybble.megakernel.plan import Plan
from nybble.megakernel.records import HOST_FLAGS, LAUNCH, Fields, fill, kernel, round_up
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Buffer, Device, Event, pauses

_PATIENCE = 1 << 25  # polls of a few hundred nanoseconds each
_WATCHED_SECONDS = 0.05  # for one launch, where a display's watchdog ends kernels after a few seconds


class Megakernel:
    """A plan on a GPU."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.gpu = plan, device
        self.phases = plan.phases(lambda vector: vector.array.address)
        self._phases, self._ranges = self.place(self.phases, "the plan"), self.place(plan.ranges(), "the plan")
        # Launches take turns on the device's stream, so all sequences share this scratch.
        self._exchange = device.allocate(4 * plan.exchange_words, "scratch")
        self._residual = device.allocate(4 * round_up(plan.hidden_size, kernel.TILE_ROWS), "scratch")
        self._launch = np.zeros(1, LAUNCH)
        fields = {
            "phases": self._phases.address,
            "ranges": self._ranges.address,
            "exchange": self._exchange.address,
            "residual": self._residual.address,
            "phase_count": len(self.phases),
            "vocabulary": plan.vocab_size,
            "input_bytes": plan.input_bytes,
            "slots": plan.slots,
            "laps_per_slot": -(-(1 << 16) // plan.slots),
            "patience": _PATIENCE,
            "pages": plan.pages,
            "options": plan.options,
        }
        fill(self._launch[0], fields)

    def launch(self, fields: Fields) -> None:
        """Enqueue the kernel, given the fields of Launch that belong to a sequence and a call."""
        launch = self._launch.copy()
        fill(launch[0], fields)
        with self.gpu.lock, self.gpu.current():
            self.gpu.zero(self._exchange.address, self._exchange.nbytes)
            self.gpu.kernels.decode(launch.tobytes(), self.plan.blocks, self.gpu.stream)

    def reload(self) -> None:
        """After the weights have been overwritten, since the plan holds each matrix's gain."""
        self.phases = self.plan.phases(lambda vector: vector.array.address)
        self.gpu.upload(self._phases.address, self.phases)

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


class Place(NamedTuple):
    """Where a sequence's caches are."""

    pages: list[int]
    window_pages: list[int] | None
    state: int  # an address
    is_long: bool  # it has outgrown LongRoPE's short length


class Stepper:
    """Runs one sequence at a time in the megakernel."""

    def __init__(self, megakernel: Megakernel, capacity: int, pages: int, logits: int, purpose: str) -> None:
        """For up to `capacity` tokens in one call, of a sequence with up to so many `pages`. `logits` is an address."""
        self._megakernel, self._gpu = megakernel, megakernel.gpu
        vocabulary = round_up(megakernel.plan.vocab_size, kernel.TILE_ROWS)
        self._tables = [self._gpu.allocate(4 * pages, purpose) for _ in range(1 + megakernel.plan.has_windows)]
        self._seen = self._gpu.allocate(vocabulary, purpose)
        self._ids = self._gpu.allocate(4 * max(capacity, vocabulary), purpose)  # a prompt, or the stop tokens
        pinned = self._gpu.allocate_pinned(HOST_FLAGS.itemsize + 4 * capacity)
        self._host_flags = pinned.host_view()[: HOST_FLAGS.itemsize].view(HOST_FLAGS)
        self._appended = pinned.host_view()[HOST_FLAGS.itemsize :].view(np.int32)
        self._fields: dict[str, Any] = {
            "pages": {"table": self._tables[0].address},
            "options": {"window_pages": {"table": self._tables[-1].address}},
            "logits": logits,
            "seen": self._seen.address,
            "host_flags": pinned.address,
            "appended": pinned.address + HOST_FLAGS.itemsize,
        }
        self._uploaded: list[list[int]] = [[], []]
        self._running = False
        self._end: Event | None = None
        self.reset()

    def attach(self, tokens: list[int], place: Place) -> None:
        """To the sequence whose caches hold `tokens`. It appends to that very list."""
        self._tokens = tokens
        self.move_to(place)
        self.reset()

    def move_to(self, place: Place) -> None:
        self._fields["state"], self._fields["options"]["is_long"] = place.state, place.is_long
        for i, pages in enumerate((place.pages, place.window_pages)):
            if pages is not None and pages != self._uploaded[i]:
                self._gpu.upload(self._tables[i].address, np.array(pages, np.int32))
                self._uploaded[i] = pages.copy()

    @property
    def status(self) -> int:
        return int(self._host_flags["status"][0])

    def reset(self, status: int = kernel.Status.OK) -> None:
        self._host_flags["status"] = status

    def raise_for_status(self) -> None:
        """A failed step leaves nonsense in the caches, so its status stands until a reset."""
        if (status := self.status) == kernel.Status.NON_FINITE:
            raise NonFiniteLogitsError
        if status == kernel.Status.TIMED_OUT:
            raise RuntimeError("the megakernel gave up waiting for one of its blocks; reset the context")

    def feed(self, tokens: list[int], rows: NDArray[np.float32] | None) -> None:
        """Append `tokens`, and fill `rows` with the logits of each."""
        self._gpu.upload(self._ids.address, np.array(tokens, np.int32))
        scratch = None if rows is None else self._gpu.allocate(rows.nbytes, "the logits")
        for first, steps in self._launches(len(tokens)):
            logits = scratch.address + 4 * first * self._megakernel.plan.vocab_size if scratch else 0
            with closing(self._run(steps, {"prompt": self._ids.address + 4 * first, "all_logits": logits})) as appended:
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
        self._megakernel.launch({**self._fields, "prompt": prompt, "position": position, "steps": 1})

    def decode(self, n: int, sampling: Sampling, stop_tokens: frozenset[int]) -> Generator[int, None, None]:
        if sampling.repetition_penalty != 1:
            seen = np.zeros(self._seen.nbytes, np.uint8)
            seen[self._tokens] = 1
            self._gpu.upload(self._seen.address, seen)
        self._gpu.upload(self._ids.address, np.array(list(stop_tokens), np.int32))
        options = {name: getattr(sampling, name) or 0 for name in LAUNCH["sampling"].names or ()}
        fields = {"sampling": options, "stop_tokens": self._ids.address, "stop_count": len(stop_tokens)}
        for _, steps in self._launches(n):
            yield from self._run(steps, fields)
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

    def _run(self, steps: int, fields: Fields) -> Generator[int, None, None]:
        """Launch the kernel, and yield each token as its step begins."""
        self.raise_for_status()
        self._appended[:steps] = -1
        self._host_flags["cancel"] = 0
        self._start, self._steps, read = len(self._tokens), steps, 0
        self._running = True  # first, since Ctrl-C can come between the launch and the next line
        try:
            with self._gpu.lock:
                self._megakernel.launch({**self._fields, **fields, "position": self._start, "steps": steps})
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
