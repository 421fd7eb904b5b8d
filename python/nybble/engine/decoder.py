"""The megakernel in the engine's terms: segments and pools rather than addresses."""

from collections.abc import Generator, Sequence

from nybble.engine.batching import Drawn, Segment
from nybble.engine.gpu_drafter import DeviceMtpDrafter
from nybble.engine.pools import DevicePool
from nybble.engine.requests import Request
from nybble.layers import Sampling
from nybble.layers.batch import PAGE_TOKENS
from nybble.layers.parameters import TILE_ROWS
from nybble.megakernel.launch import Megakernel
from nybble.megakernel.plan import Drafter, Rows
from nybble.megakernel.records import kernel
from nybble.megakernel.rows import Drafts, Report, Row, RowStepper
from nybble.megakernel.sequences import Place
from nybble.megakernel.stepper import Stepper
from nybble.runtime.arrays import DeviceArray
from nybble.runtime.driver import Device

_DRAFTERS = {None: Drafter.NONE, "ngram": Drafter.NGRAM, "mtp": Drafter.MTP}
_MOST_IDLE_BYTES = 256 << 20  # of reading, which is about the least that the megakernel gains over a graph
_MOST_TURNS = 2  # so few requests share few experts, and a launch for each is faster than a graph for all


class Decoder:
    """Its buffers serve one launch after another.

    Attributes:
        logits: Row ``i`` follows the last token that the last launch appended to its sequence ``i``. After the step's
            tokens come the rows of the MTP head's passes.
    """

    most_steps = 1024  # this bounds only the pages that are taken in advance, since the host can end a launch

    def __init__(
        self, megakernel: Megakernel, pages: int, page_bytes: int, states: DevicePool, mtp: DeviceMtpDrafter | None
    ) -> None:
        gpu, vocab_size = megakernel.gpu, megakernel.plan.vocab_size
        self.logits = logits_buffer(gpu, (3 if mtp else 1) * kernel.MAX_TOKENS, vocab_size, "decoding")
        self._megakernel, self._page_bytes, self._states, self._mtp = megakernel, page_bytes, states, mtp
        stream = {"residual": mtp.hidden.address} if mtp else {}  # so that drafts can begin after any lone token
        self._one = Stepper(megakernel, self.most_steps, pages, {"logits": self.logits.address, **stream}, "decoding")
        self.several = RowStepper(gpu, vocab_size, self.most_steps, self.logits.address)
        rows = range(_MOST_TURNS if megakernel.plan.has_experts else 0)
        self._turns = [Stepper(megakernel, 1, pages, {"logits": self.logits[row].address}, "decoding") for row in rows]

    def takes(self, tokens: int, drafter: str | None = None) -> bool:
        """So many in a step: of as many sequences, or with a drafter of one."""
        return tokens == 1 or self._megakernel.for_rows(Rows(tokens, _DRAFTERS[drafter])) is not None

    def suits(self, lengths: Sequence[int]) -> bool:
        """Whether it is the faster path for a step of these sequences. Each gets as many blocks for its attention."""
        idle_bytes = (len(lengths) * max(lengths) - sum(lengths)) * self._page_bytes // PAGE_TOKENS
        return idle_bytes <= _MOST_IDLE_BYTES and self.takes(len(lengths))

    def takes_turns(self, sequences: int) -> bool:
        """Whether a `step` of so many is best as a launch for each."""
        return 1 < sequences <= len(self._turns)

    def step(self, segments: list[Segment], drawn: list[Drawn]) -> DeviceArray:
        """`Backend.forward` for one token of each segment, which leaves the sampling to the caller."""
        places = [(segment.start, place_of(segment, self._states)) for segment in segments]
        tokens = [segment.tokens[0] for segment in segments]
        if len(segments) == 1:
            self._one.enqueue_step(drawn[0].tokens if drawn else tokens[0], *places[0])
        elif self.takes_turns(len(segments)):
            on_device = {row + i: ids[i : i + 1] for row, ids in drawn for i in range(len(ids))}
            for row, (token, place) in enumerate(zip(tokens, places, strict=True)):
                self._turns[row].enqueue_step(on_device.get(row, token), *place)
        else:
            self.several.enqueue_step(self._planned(len(segments)), tokens, drawn, places)
        return self.logits

    def continue_from(self, logits: DeviceArray) -> None:
        """The next `decode` draws from the first row of these."""
        if logits is not self.logits:
            self._megakernel.gpu.copy(self.logits.address, logits.address, 4 * self.logits.shape[1])

    def decode(
        self, tokens: list[int], segment: Segment, length: int, sampling: Sampling, stops: frozenset[int]
    ) -> Generator[int, None, None]:
        """Draws tokens and appends them, up to `length`.

        The segment's caches hold all `tokens` but the last, or all after `continue_from`. It runs ahead of the reader:
        after an early ``close``, `tokens` may hold more than was yielded.
        """
        unread = tokens[segment.start :]
        del tokens[segment.start :]
        self._one.attach(tokens, place_of(segment, self._states))
        try:
            if unread:
                self._one.feed(unread, None)
            if length > len(tokens):
                yield from self._one.decode(length - len(tokens), sampling, stops)
        finally:
            self.check()  # also after an early close, since a failed step leaves nonsense in the caches and the logits

    def decode_together(
        self, requests: list[Request], segments: list[Segment], steps: int
    ) -> Generator[Report, None, None]:
        """As `RowStepper.decode`."""
        rows = [self._row(*pair) for pair in zip(requests, segments, strict=True)]
        return self.several.decode(self._planned(len(rows)), rows, steps)

    def decode_with_drafts(
        self, request: Request, segment: Segment, steps: int, spares: Sequence[int], mtp_pages: list[int] | None
    ) -> Generator[Report, None, None]:
        """With as many drafts in a round as there are `spares`, which are slots of state. By default of n-grams."""
        drafts = Drafts([self._states.address_of(slot) for slot in spares])
        if self._mtp and mtp_pages:
            drafts = drafts._replace(mtp_length=self._mtp.length, hidden=self._mtp.hidden.address)
        megakernel = self._planned(1 + len(spares), "mtp" if mtp_pages else "ngram")
        return self.several.decode(megakernel, [self._row(request, segment, mtp_pages)], steps, drafts)

    def check(self) -> None:
        """Raises, once, if a launch that has ended failed."""
        self.several.check()
        if failed := [stepper for stepper in (self._one, *self._turns) if stepper.status]:
            try:
                failed[0].raise_for_status()
            finally:
                for stepper in failed:
                    stepper.reset()

    def _planned(self, tokens: int, drafter: str | None = None) -> Megakernel:
        megakernel = self._megakernel.for_rows(Rows(tokens, _DRAFTERS[drafter]))
        assert megakernel
        return megakernel

    def _row(self, request: Request, segment: Segment, mtp_pages: list[int] | None = None) -> Row:
        options = request.options
        return Row(request.tokens, place_of(segment, self._states, mtp_pages), options.sampling, options.stop_tokens)


def place_of(segment: Segment, states: DevicePool, mtp_pages: list[int] | None = None) -> Place:
    tables = segment.pages, segment.window_pages, mtp_pages
    return Place(tables, states.address_of(segment.state_slot), segment.rotary_offset > 0)


def logits_buffer(gpu: Device, rows: int, vocab_size: int, purpose: str) -> DeviceArray:
    """``[rows, V]``, with room after each row for the rest of the megakernel's last tile."""
    stride = -(-vocab_size // TILE_ROWS) * TILE_ROWS
    memory = gpu.allocate(4 * rows * stride, purpose)
    return DeviceArray(memory.address, (rows, stride), "float32", gpu.index, memory)[:, :vocab_size]
