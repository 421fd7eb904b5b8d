"""The ranks of a tensor-parallel model on GPUs. Each replays its own graphs, which meet in the collectives."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from nybble.collectives.exchanges import Exchange
from nybble.dispatch import choices
from nybble.engine import graphs
from nybble.engine.batching import BatchShape, Drawn, Segment
from nybble.engine.gpu import GpuBackend
from nybble.engine.leader import Leader
from nybble.frameworks import Array
from nybble.layers import Architecture, Batch
from nybble.loading.values import Advance, Value
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device


class _Graphs(graphs.Graphs):
    """A capture can run out of memory, which all ranks must know before any of them begins the step."""

    def has(self, segments: list[Segment], all_logits: bool) -> bool:
        return self._padded(BatchShape.of(segments, all_logits)) in self._captured

    def prepare(self, segments: list[Segment], all_logits: bool) -> None:
        if (shape := self._padded(BatchShape.of(segments, all_logits))) not in self._captured:
            self._captured[shape] = self._capture(shape)
            if len(self._captured) > graphs._MOST_GRAPHS:
                self._captured.popitem(last=False)


class GpuRank(GpuBackend):
    graphs: _Graphs
    declined = "the megakernel runs on one GPU"

    def __init__(
        self,
        architecture: Architecture,
        arrays: Mapping[str, Value],
        advance: Advance,
        device: Device,
        cache_memory: int | None,
        exchange: Exchange,
    ) -> None:
        self.exchange = exchange
        super().__init__(architecture, arrays, advance, device, None, cache_memory)

    def verifies_exactly(self) -> bool:
        return self.exchange.is_batch_invariant and super().verifies_exactly()

    def check_results(self) -> None:
        self.exchange.check()
        super().check_results()

    def _new_graphs(self, table_width: int) -> _Graphs:
        forward = partial(_forward, self.architecture, self.exchange)
        return _Graphs(forward, self.memory.arrays, table_width, self.gpu, self.architecture.history)


def _forward(model: Architecture, exchange: Exchange, batch: Batch) -> tuple[Array, Array]:
    """A step is launched before the host knows its tokens, which only rank 0's GPU then has."""
    return model.forward(replace(batch, tokens=exchange.gather(batch.tokens[None])[0, : len(batch.tokens)]))


class GpuLeader(Leader, GpuRank):
    def forward(self, segments: list[Segment], all_logits: bool, drawn: Iterable[Drawn] = ()) -> DeviceArray:
        if not self.graphs.has(segments, all_logits):
            try:
                self._prepare(segments, all_logits)
            except MemoryError:
                if not self.memory.reclaim():
                    raise
                self._prepare(segments, all_logits)
        with self.team.in_step():
            self.team.tell("forward", segments, all_logits, [])
            return super().forward(segments, all_logits, drawn)

    def check_results(self) -> None:
        try:
            super().check_results()
        except RuntimeError as error:
            self.team.end(f"{str(error).partition(';')[0]}; load the model again")
        self.team.check()

    def check_health(self) -> None:
        super().check_health()
        if self.fault:
            self.team.end(self.fault)

    def _prepare(self, segments: list[Segment], all_logits: bool) -> None:
        self.team.ask("prepare", segments, all_logits, dict(choices.TUNED))
        self.graphs.prepare(segments, all_logits)
