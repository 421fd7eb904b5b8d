"""When each block of the megakernel waited and when it worked, in one step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.megakernel.launch import Megakernel
from nybble.megakernel.plan import Epilogue, Kind


class Total(NamedTuple):
    """Of all phases of one name, in microseconds."""

    name: str
    phases: int
    elapsed: float  # from the end of the phase before, to that of the last block
    working: float  # of the mean block that takes part


@dataclass(frozen=True)
class Timeline:
    names: list[str]
    moments: NDArray[np.float64]
    """``[blocks, phases, 3]``: the microseconds at which a block was free for a phase, had its input, and was done. NaN
    where it had no part in one."""

    @classmethod
    def record(cls, megakernel: Megakernel, decode: Callable[[], object]) -> "Timeline":
        """Of the last step that `decode` takes."""
        clocks = np.zeros((megakernel.plan.blocks, len(megakernel.phases), 3), np.int64)
        memory = megakernel.gpu.allocate(clocks.nbytes, "the timeline")
        megakernel.gpu.zero(memory.address, memory.nbytes)
        with megakernel.recording(memory):
            decode()
        megakernel.gpu.download(clocks, memory.address)

        # The embedding waits for nothing. Attention's splits have no input until the sequence reaches them.
        begun, fed, done = np.moveaxis(clocks, 2, 0)
        embeds = megakernel.phases["kind"] == Kind.EMBED
        fed[:, embeds] = begun[:, embeds]
        takes_part = (fed > 0) & (done > 0)
        # A GEMV's epilogue has warps of its own, and so runs into the next phase. That time counts as the GEMV's.
        moments = np.maximum.accumulate(clocks.reshape(len(clocks), -1), axis=1).reshape(clocks.shape)
        moments = (moments - begun[:, 0].min()) / 1e3
        return cls([_name(phase) for phase in megakernel.phases], np.where(takes_part[..., None], moments, np.nan))

    def totals(self) -> list[Total]:
        ends = np.maximum.accumulate(np.nanmax(self.moments[..., 2], axis=0))
        elapsed, working = np.diff(ends, prepend=0), np.nanmean(self.moments[..., 2] - self.moments[..., 1], axis=0)
        groups = {name: np.array(self.names) == name for name in self.names}
        return [Total(name, int(of.sum()), elapsed[of].sum(), working[of].sum()) for name, of in groups.items()]

    def events(self) -> Iterator[dict[str, Any]]:
        """In the Trace Event format, which Perfetto opens. A block is a thread."""
        for block, phases in enumerate(self.moments.tolist()):
            track = {"pid": 0, "tid": block + 1}
            yield {**track, "ph": "M", "name": "thread_name", "args": {"name": f"block {block}"}}
            for phase, (name, (begun, fed, done)) in enumerate(zip(self.names, phases, strict=True)):
                for label, start, end in () if np.isnan(done) else (("waiting", begun, fed), (name, fed, done)):
                    span = {"ts": round(start, 3), "dur": round(end - start, 3)}
                    yield {**track, **span, "ph": "X", "name": label, "args": {"phase": phase}}


def _name(phase: np.void) -> str:
    if phase["kind"] != Kind.GEMV:
        return str(Kind(phase["kind"]).name.lower())
    gemv = phase["gemv"]
    return f"{gemv['rows']} x {gemv['columns']}, {Epilogue(gemv['epilogue']).name.lower().replace('_', ' ')}"
