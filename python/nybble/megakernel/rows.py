"""The host's side of the megakernel while it runs several sequences, or one with drafts."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nybble.layers import Sampling
from nybble.megakernel.launch import Megakernel
from nybble.megakernel.plan import Drafter
from nybble.megakernel.records import HOST_FLAGS, Fields, kernel
from nybble.megakernel.sequences import Ids, Place, SequenceBuffers
from nybble.megakernel.stepper import error_of
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device, pauses

_PURPOSE = "decoding"


class Row(NamedTuple):
    tokens: Sequence[int]  # the caches hold all but the last
    place: Place
    sampling: Sampling
    stop_tokens: frozenset[int]


class Drafts(NamedTuple):
    states: Sequence[int]  # for each draft, the address of a spare slot of recurrent state
    mtp_length: int = 0  # the entries in the MTP head's cache
    hidden: int = 0  # for that head, the address of a residual stream whose first row is that of the last token run


class Report(NamedTuple):
    """Of a token that the kernel has drawn."""

    row: int
    token: int
    was_drafted: bool


class RowStepper:
    """Its buffers serve one launch after another, of up to `capacity` tokens for each sequence."""

    def __init__(self, device: Device, vocab_size: int, capacity: int, logits: int) -> None:
        """`logits` is an address."""
        self._gpu, count = device, kernel.MAX_TOKENS
        self._buffers = [SequenceBuffers(device, vocab_size, 0, _PURPOSE) for _ in range(count)]
        self._first_tokens, self._history = device.allocate(4 * count, _PURPOSE), Ids(device, _PURPOSE)
        pinned = device.allocate_pinned(HOST_FLAGS.itemsize + 4 * count * (1 + capacity))
        pinned.host_view()[:] = 0
        self._host_flags = pinned.host_view()[: HOST_FLAGS.itemsize].view(HOST_FLAGS)
        reports = pinned.host_view()[HOST_FLAGS.itemsize :].view(np.int32).reshape(count, -1)
        self._statuses, self._appended = reports[:, 0], reports[:, 1:]
        for buffers, own in zip(self._buffers, reports, strict=True):
            buffers.fields |= {"status": own.ctypes.data, "appended": own[1:].ctypes.data}
        self._fields = {"logits": logits, "host_flags": pinned.address, "prompt": self._first_tokens.address}

    def enqueue_step(
        self,
        megakernel: Megakernel,
        tokens: Sequence[int],
        drawn: Iterable[tuple[int, DeviceArray]],
        places: Sequence[tuple[int, Place]],
    ) -> None:
        """One token of each sequence, at its position and place. Runs of them, from an index on, may be `drawn`."""
        self._gpu.upload(self._first_tokens.address, np.array(tokens, np.int32))
        for index, ids in drawn:
            self._gpu.copy(self._first_tokens.address + 4 * index, ids.address, ids.nbytes)
        sequences = [self._sequence(i, *place) for i, place in enumerate(places)]
        megakernel.launch({**self._fields, "sequences": sequences, "steps": 1})

    def decode(
        self, megakernel: Megakernel, rows: Sequence[Row], steps: int, drafts: Drafts | None = None
    ) -> Generator[Report, None, None]:
        """Runs each row's last token, and draws and runs more, up to `steps` in all or until any row stops."""
        self._appended[: len(rows), :steps] = -1
        self._host_flags["cancel"], self._statuses[:] = 0, kernel.Status.OK
        with self._gpu.lock:
            self._launch(megakernel, rows, steps, drafts)
            end = self._gpu.record()
        counts = [1] * len(rows)
        try:
            for _ in pauses():
                ended = end.done()
                for i, appended in enumerate(self._appended[: len(rows)]):
                    while counts[i] < steps and (word := int(appended[counts[i]])) >= 0:
                        counts[i] += 1
                        yield Report(i, word & ~kernel.WAS_DRAFTED, word >= kernel.WAS_DRAFTED)
                if ended:
                    break
        finally:
            self.cancel()
            end.wait()
        self.check()

    def cancel(self) -> None:
        """Makes the next step of `decode` its last."""
        self._host_flags["cancel"] = 1

    def error(self, index: int) -> RuntimeError | None:
        """Of a row of the last `decode` alone."""
        return error_of(int(self._statuses[index]))

    def check(self) -> None:
        """Raises, once, if a launch that has ended failed as a whole."""
        if error := error_of(int(self._host_flags["status"][0])):
            self._host_flags["status"] = kernel.Status.OK
            raise error

    def _launch(self, megakernel: Megakernel, rows: Sequence[Row], steps: int, drafts: Drafts | None) -> None:
        self._gpu.upload(self._first_tokens.address, np.array([row.tokens[-1] for row in rows], np.int32))
        sequences, fields, drafter = [], dict[str, Any](self._fields), megakernel.plan.rows.drafter
        for i, (tokens, place, sampling, stop_tokens) in enumerate(rows):
            sampler = self._buffers[i].sampler(tokens, sampling, stop_tokens)
            sequences.append({**self._sequence(i, len(tokens) - 1, place), **sampler})
        if drafts:
            sequences += [{**sequences[0], "state": state} for state in drafts.states]
        if drafts and drafter == Drafter.MTP:
            fields |= {"residual": drafts.hidden, "drafting": {"mtp_offset": drafts.mtp_length - (len(tokens) - 1)}}
        elif drafts:
            fields["drafting"] = {"history": self._place_history(tokens, steps)}
        megakernel.launch({**fields, "sequences": sequences, "steps": steps})

    def _place_history(self, tokens: Sequence[int], steps: int) -> int:
        self._gpu.upload(address := self._history.reserve(len(tokens) + steps), np.asarray(tokens, np.int32))
        return address

    def _sequence(self, index: int, position: int, place: Place) -> Fields:
        self._buffers[index].move_to(place)
        return {**self._buffers[index].fields, "position": position}
