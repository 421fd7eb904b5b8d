"""The decode plan: for each phase of a step, what each block reads, waits for and writes.

It depends on the model's layers, their layouts, the grid, the shared memory and the step's `Rows`, and not on the
context.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.layers import (
    Architecture,
    Attention,
    Cache,
    DeltaNet,
    Experts,
    Layer,
    Linear,
    Mlp,
    Norm,
    Rotary,
    Vector,
    find,
)
from nybble.layers.mtp import Mtp, draft_vocabulary
from nybble.layers.parameters import Read
from nybble.loading.matrices import BF16, Matrices, Matrix
from nybble.megakernel.limits import (
    LEAST_SLOTS_OF_ROWS,
    DeclinedError,
    check_layers,
    check_matrices,
    check_rows,
    input_bytes,
    ring_slots,
)
from nybble.megakernel.options import options
from nybble.megakernel.records import PHASE, WORK_RANGE, Fields, fill, kernel, round_up
from nybble.megakernel.tiling import allot, batch_tiles, located, selected_batch, tiling

Kind, Prologue, Epilogue, Drafter = kernel.Kind, kernel.Prologue, kernel.Epilogue, kernel.Drafter
WorkRanges = NDArray[np.void]

_FULL_POOL, _WINDOW_POOL, _MTP_POOL = range(3)
_LINE_WORDS = kernel.LINE_WORDS  # buffers start on their own 128-byte lines

# Slots in flight for each producer. Polls queue behind them, so only what everyone waits for goes deeper: experts,
# which cannot be fetched ahead, and the head.
_QUEUE, _EXPERT_QUEUE, _HEAD_QUEUE = 2, 3, 4
_AHEAD = 3  # slots of a producer's queue and of its prefetch to L2, together; polls do not wait behind the latter
_LIGHT_BYTES = 32 << 10  # with less for a block in the mean GEMV, or several tokens, hand-offs favor one slot


class Pools(NamedTuple):
    """Where the engine keeps the layers' caches."""

    starts: Mapping[Cache, int]  # within an entry of a cache's pool, in elements
    pages: Sequence[tuple[int, int]]  # the address of each pool of pages, and the most that it can hold


class Rows(NamedTuple):
    """The tokens of a step: one of each of so many sequences, or one and its drafts."""

    tokens: int = 1
    drafter: int = Drafter.NONE

    @property
    def capacity(self) -> int:
        """Of the kernel's instantiation."""
        return 1 if self.tokens == 1 else round_up(self.tokens, kernel.MMA_TOKENS)


class _Buffer(NamedTuple):
    """One use of a buffer of the exchange, through which blocks hand each other a vector."""

    offset: int = 0
    lines: int = 0  # from one copy to the next
    tag: int = 0  # tells this use from the earlier ones

    def from_column(self, column: int) -> "_Buffer":
        return self._replace(offset=self.offset + column)


class _Input(NamedTuple):
    """A GEMV's input: where it comes from, and the fields that describe its prologue."""

    buffer: _Buffer
    prologue: Fields
    side: _Buffer = _Buffer()
    stream: _Buffer = _Buffer()  # where a sandwich's first reader publishes the new residual stream


class Plan:
    """Raises `DeclinedError` for a model that the megakernel cannot run."""

    def __init__(
        self,
        architecture: Architecture,
        blocks: int,
        shared_memory: int,
        matrices: Matrices,
        pools: Pools,
        derived_from: "tuple[Plan, Rows] | None" = None,
    ) -> None:
        base, self.rows = derived_from or (None, Rows())
        self._arguments = architecture, blocks, shared_memory, matrices, pools
        mtp = architecture.mtp if self.rows.drafter == Drafter.MTP else None
        self._matrices = {linear: matrices[linear] for linear in find(Linear, architecture) + find(Linear, mtp)}
        if base:
            check_rows(architecture, shared_memory, bool(mtp))
        else:
            check_layers(architecture, shared_memory)
        check_matrices(self._matrices)
        self.blocks, self.hidden_size, self.vocab_size = blocks, architecture.hidden_size, architecture.vocab_size
        self.exchange_words = _LINE_WORDS  # for one token; the first line holds the flag that ends all waits
        self.pages, self.options = _pages(architecture, pools), options(architecture)
        self._starts, self._tokens = pools.starts, self.rows.tokens
        self._phases: list[Fields] = []
        self._ranges: list[WorkRanges] = []
        self._buffers: dict[tuple[str, int], tuple[int, int]] = {}
        self._vectors: dict[tuple[str, int], Vector] = base._vectors if base else {}
        self._load = np.zeros(blocks, np.int64)

        self.input_bytes = input_bytes(architecture, self._matrices, self.rows.tokens)
        self.slots = ring_slots(self.input_bytes, shared_memory)
        # The ring holds the keys and values of two rounds. Drafts must have the rounds of one token, for its bits.
        self._round_tiles: int = min(kernel.ROUND_TOKENS >> self._tile_shift, max(self.slots // 4, 1))
        if base and self.rows.drafter != Drafter.NONE:
            self._round_tiles = base._round_tiles
        if base and self.slots < max(2 * self._round_tiles, base.slots / 3, LEAST_SLOTS_OF_ROWS):
            raise DeclinedError(f"the inputs of {self.rows.tokens} tokens leave too little shared memory for the ring")
        body = [
            sum(m.tiles * m.storage.tile_bytes for m in run)
            for linear, run in self._matrices.items()
            if linear not in (architecture.embed_tokens, architecture.lm_head) and not run[0].experts
        ]
        self._gemv_queue = 1 if base or np.mean(body) < _LIGHT_BYTES * blocks else _QUEUE
        for mixer in find(Attention, architecture.mtp):  # for the plans that are derived once the tensors are gone
            self._turns(mixer.rotary)
        self._add_model(architecture, mtp)

    def for_rows(self, rows: Rows) -> "Plan":
        """It needs no other `vectors` than this one."""
        return Plan(*self._arguments, (self, rows))

    @property
    def has_experts(self) -> bool:
        return any(phase["kind"] == Kind.ROUTER for phase in self._phases)

    @property
    def only_layout(self) -> int:
        """That of all low-bit weights, or else bf16."""
        layouts = {matrix.storage.layout for run in self._matrices.values() for matrix in run} - {BF16}
        return layouts.pop() if len(layouts) == 1 else BF16

    def vectors(self) -> list[Vector]:
        """What `phases` needs an address for, besides the layers' own."""
        return list(self._vectors.values())

    def phases(self, address: Callable[[Vector], int]) -> NDArray[np.void]:
        def resolved(value: object) -> object:
            return address(value) if isinstance(value, Vector) else value.gain if isinstance(value, Matrix) else value

        records = np.zeros(len(self._phases), PHASE)
        for record, fields in zip(records, self._phases, strict=True):
            fill(record, fields, resolved)
        return records

    def ranges(self) -> WorkRanges:
        """``[blocks, phases]``."""
        ranges = np.stack(self._ranges, axis=1)
        phases, end = np.arange(ranges.shape[1]), ranges.shape[1]
        for_all = [phase["kind"] in (Kind.SAMPLE, Kind.DRAFT, Kind.EMBED) for phase in self._phases]
        visited = np.where((ranges["count"] > 0) | for_all, phases, end)
        ranges["next"][:, :-1] = np.minimum.accumulate(visited[:, :0:-1], axis=1)[:, ::-1] % end
        return ranges

    @property
    def _tile_shift(self) -> int:
        return int(self.pages[_FULL_POOL]["tile_shift"])

    def _add_model(self, architecture: Architecture, mtp: Mtp | None) -> None:
        (head,), unit = self._matrices[architecture.lm_head], architecture.branch_scale
        logit_ranges = self._divide(head.tiles, head.storage.tile_bytes)
        partials = self._buffer("partial results", self.blocks * kernel.PARTIAL_RESULT_WORDS, rounds=2)
        sample = {"partials": partials, "counts": self._buffer("counts", self.blocks * kernel.BINS, rounds=2)}
        self._add(Kind.SAMPLE, logit_ranges, sample=sample)

        # A block owns the same rows of the residual stream in every phase. As in `Residual`, its unit is the branches'.
        self._stream_ranges = self._divide(-(-self.hidden_size // kernel.TILE_ROWS))
        if mtp:
            self._add_drafts(architecture, mtp, sample)
        x = self._embed(architecture, self._buffer("layer input", self.hidden_size))
        normed = self._layers(architecture.layers, x, architecture.final_norm, unit)
        normed = self._scaled(normed._replace(stream=_Buffer()), architecture.logit_scale)
        self._gemv(head, normed, _Buffer(), Epilogue.LOGITS, logit_ranges, rows=self.vocab_size)

    def _add_drafts(self, architecture: Architecture, mtp: Mtp, sample: Fields) -> None:
        """The head's first pass takes all tokens that the last round may have accepted, and the others one draft."""
        (head,), halves = self._matrices[architecture.lm_head], 2 * self.hidden_size
        logit_ranges, row = self._draft_ranges(head), self._tokens
        for draft in range(1, self.rows.tokens):
            both = self._embed(architecture, self._buffer("embedding and stream", halves), feeds_mtp=True)
            join = {
                "embedding_norm": mtp.embedding_norm.scales,
                "last_norm": (architecture.final_norm if draft == 1 else mtp.norm).scales,
                "hidden_norm": mtp.hidden_norm.scales,
                "columns": self.hidden_size,
                "eps": mtp.norm.eps,
            }
            joined = self._buffer("joined", halves)
            self._add(Kind.JOIN, self._divide(self._tokens), input=both, output=joined, join=join)
            x = self._residual(mtp.fc, _Input(joined, {"prologue": Prologue.PLAIN}), "layer input")
            normed = self._layers([mtp.layer], x, mtp.norm, 1.0, _MTP_POOL)
            self._gemv(head, normed, _Buffer(), Epilogue.LOGITS, logit_ranges, rows=self.vocab_size, logits_row=row)
            self._add(Kind.DRAFT, logit_ranges, sample={**sample, "draft": draft, "logits_row": row})
            row, self._tokens = row + self._tokens, 1
        self._tokens = self.rows.tokens

    def _draft_ranges(self, head: Matrix) -> WorkRanges:
        """A block has one run of tiles, so the smallest grids draft only from the vocabulary's first part."""
        parts, ranges = draft_vocabulary(self.vocab_size), np.zeros(self.blocks, WORK_RANGE)
        parts = parts if self.blocks >= 2 * len(parts) else parts[:1]
        for ids, among in zip(parts, allot(self.blocks, tuple(map(len, parts))), strict=True):
            ranges[among] = self._divide(-(-len(ids) // kernel.TILE_ROWS), head.storage.tile_bytes, among)[among]
            ranges["first"][among] += ids.start // kernel.TILE_ROWS
        return ranges

    def _embed(self, architecture: Architecture, output: _Buffer, feeds_mtp: bool = False) -> _Buffer:
        (embedding,) = self._matrices[architecture.embed_tokens]
        fields = {"scale": architecture.embedding_scale / architecture.branch_scale, "feeds_mtp": feeds_mtp}
        self._add(Kind.EMBED, self._stream_ranges, output=output, embed={**located(embedding), **fields})
        return output

    def _layers(self, layers: Sequence[Layer], x: _Buffer, last: Norm, unit: float, pool: int = _FULL_POOL) -> _Input:
        """From the residual stream before them, to that after them with its `last` norm."""
        first, *later = (layer.mixer_norm for layer in layers)
        normed = _normed(x, first, unit)
        for layer, next_norm in zip(layers, (*later, last), strict=True):
            mixer, mlp = layer.mixer, layer.mlp
            if isinstance(mixer, Attention):
                mixed, bias = self._attention(mixer, normed, _WINDOW_POOL if mixer.window else pool), mixer.out_bias
            else:
                assert isinstance(mixer, DeltaNet)
                mixed, bias = self._delta_net(mixer, normed), None
            if layer.post_mixer_norm and layer.post_mlp_norm and isinstance(mlp, Mlp):
                branch = self._publish(mixer.out_proj, mixed, "mixer output", bias=bias)
                normed = self._sandwich(x, branch, layer.post_mixer_norm, layer.mlp_norm, "mlp input")
                branch = self._publish(mlp.out_proj, self._gated(mlp, normed), "mlp output")
                normed = self._sandwich(normed.stream, branch, layer.post_mlp_norm, next_norm, "next layer's input")
                x = normed.stream
                continue
            normed = _normed(self._residual(mixer.out_proj, mixed, "mlp input", bias), layer.mlp_norm, unit)
            if isinstance(mlp, Experts):
                x = self._experts(mlp, normed)
            else:
                x = self._residual(mlp.out_proj, self._gated(mlp, normed), "layer input")
            normed = _normed(x, next_norm, unit)
        return normed

    def _sandwich(self, stream: _Buffer, branch: _Buffer, post_norm: Norm, norm: Norm | None, role: str) -> _Input:
        assert norm
        padding = 0, -self.hidden_size % 4
        both = norm.scales, post_norm.scales
        scales = self._vector(
            "sandwich", norm, lambda read: np.concatenate([np.pad(v.make(read), padding) for v in both])
        )
        prologue = {"prologue": Prologue.SANDWICH, "norm": scales, "eps": norm.eps}
        return _Input(branch, prologue, side=stream, stream=self._buffer(role, round_up(self.hidden_size, 4)))

    def _gated(self, mlp: Mlp, x: _Input, among: slice = slice(None)) -> _Input:
        matrix, rows = self._matrices[mlp.in_proj][0], round_up(mlp.down.shape[1], kernel.TILE_ROWS)
        if matrix.interleaved:
            hidden = _Input(self._buffer("mlp hidden", rows), {"prologue": Prologue.PLAIN})
            ranges = self._divide(matrix.tiles, matrix.storage.tile_bytes, among, together=2)
            self._gemv(matrix, x, hidden.buffer, Epilogue.SWIGLU, ranges)
        else:  # gate and up are in different blocks, and meet in the next prologue
            both = self._publish(mlp.in_proj, x, "gate and up", activated_rows=rows)
            hidden = _Input(both.from_column(rows), {"prologue": Prologue.GATED}, side=both)
        return hidden

    def _experts(self, mlp: Experts, x: _Input) -> _Buffer:
        """Any shared expert fills the waits: for the logits, and then for the selected experts' weights."""
        (gate_up,), (down,) = self._matrices[mlp.in_proj], self._matrices[mlp.out_proj]
        routers = min(sum(each.tiles for each in self._matrices[mlp.routing]), -(-self.blocks // 2))
        logits = self._publish(mlp.routing, x, "router logits", blocks=routers)
        shared = mlp.shared and self._gated(mlp.shared, x, slice(routers % self.blocks, None))

        width, tiles = down.columns, mlp.router.top_k * gate_up.tiles
        batch = selected_batch(gate_up.tiles, tiles, batch_tiles(gate_up), self.blocks)
        ranges = self._divide(tiles, gate_up.storage.tile_bytes, together=batch)
        routing = np.zeros(self.blocks, WORK_RANGE)
        routing["count"] = (ranges["count"] > 0) | (self._stream_ranges["count"] > 0)
        selected = {"width": width, "chunks": -(-width // kernel.CHUNK_COLUMNS)}
        router = {
            "experts": down.experts,
            "top_k": mlp.router.top_k,
            "renormalize": mlp.router.renormalize,
            "gate_offset": mlp.routing.offsets[1] if mlp.shared else 0,
        }
        self._add(Kind.ROUTER, routing, input=logits, router=router)
        if mlp.shared and shared:
            (matrix,) = self._matrices[mlp.shared.out_proj]
            self._gemv(matrix, shared, _Buffer(), Epilogue.SHARED_EXPERT, self._stream_ranges)

        def of(matrix: Matrix) -> Fields:
            return {**selected, "tiles": matrix.tiles, "blocks": matrix.storage.blocks}

        columns = mlp.router.top_k * round_up(width, kernel.CHUNK_COLUMNS)
        prologue = Prologue.SELECTED if width % kernel.CHUNK_COLUMNS else Prologue.PLAIN
        hidden = _Input(self._buffer(f"selection of {width}", columns), {"prologue": prologue})
        extras = {"selected": of(gate_up), "rows": tiles * kernel.TILE_ROWS}
        self._gemv(gate_up, x, hidden.buffer, Epilogue.SELECTED_SWIGLU, ranges, batch, **extras)

        # To its consumers the down projection is one matrix, with the selected experts side by side.
        blocks = columns * down.storage.blocks // down.storage.columns
        joined = replace(down, storage=replace(down.storage, blocks=blocks))
        batch = min(batch_tiles(joined), kernel.SELECTED_CHUNKS * kernel.CHUNK_COLUMNS // columns)
        extras = {"selected": of(down), "columns": columns}
        output = self._buffer("layer input", self.hidden_size)
        self._gemv(joined, hidden, output, Epilogue.SELECTED_SUM, self._stream_ranges, batch, **extras)
        return output

    def _attention(self, mixer: Attention, x: _Input, pool: int) -> _Input:
        qkv, dim = self._publish(mixer.in_proj, x, "qkv", bias=mixer.in_bias), mixer.head_dim

        # Where a KV head has too many query heads for one pass over it, they form several groups.
        ratio = mixer.heads // mixer.kv_heads
        group = max(size for size in range(1, kernel.MAX_GROUP + 1) if ratio % size == 0)
        groups = mixer.heads // group
        # Sequences divide the blocks among them. Drafts share passes, and keep the splits of one token for its bits.
        sequences = self._tokens if self.rows.drafter == Drafter.NONE else 1
        pass_tokens = 1 if sequences > 1 else kernel.MAX_GROUP // group
        passes = -(-self._tokens // pass_tokens)
        splits = min(max(self.blocks // (groups * sequences), 1), kernel.MAX_SPLITS)
        splits = min(splits, max(mixer.window >> self._tile_shift, 1)) if mixer.window else splits
        fields = {
            "query_norm": mixer.query_norm.scales if mixer.query_norm else 0,
            "key_norm": mixer.key_norm.scales if mixer.key_norm else 0,
            "eps": mixer.query_norm.eps if mixer.query_norm else 0,
            "turns": self._turns(mixer.rotary),
            "rotating_pairs": len(mixer.rotary.frequencies),
            "head_dim": dim,
            "group": group,
            "groups_per_kv_head": ratio // group,
            "pass_tokens": pass_tokens,
            "passes": passes,
            "query_stride": 2 * dim if mixer.gated else dim,
            "key_offset": mixer.in_proj.starts[1],
            "value_offset": mixer.in_proj.starts[2],
            "key_row": self._starts[mixer.keys] // dim,
            "value_row": self._starts[mixer.values] // dim,
            "splits": splits,
            "round_tiles": self._round_tiles,
            "scale": (mixer.soft_cap or mixer.scale) * math.log2(math.e),
            "window": mixer.window or 0,
            "rotary_scale": mixer.rotary.scale,
            "tanh_scale": mixer.scale / mixer.soft_cap if mixer.soft_cap else 0,
        }
        partials = self._buffer("partials", mixer.heads * splits * (dim + kernel.PARTIAL_EXTRA), copied=False)
        ranges = self._divide(groups * splits * passes)
        self._add(Kind.ATTENTION, ranges, input=qkv, output=partials, pool=pool, attention=fields)
        merged = self._buffer("attended", mixer.heads * dim)
        units = self._divide(mixer.heads * dim // kernel.UNIT)
        self._add(Kind.MERGE, units, input=partials, side=qkv, output=merged, attention=fields)
        return _Input(merged, {"prologue": Prologue.PLAIN})

    def _delta_net(self, mixer: DeltaNet, x: _Input) -> _Input:
        (channels, values, *_), (_, gate_offset, b_offset, a_offset) = mixer.in_proj.widths, mixer.in_proj.starts
        convolution = {"conv_state": self._starts[mixer.conv_state], "conv_rows": channels}
        projected = self._publish(mixer.in_proj, x, "qkvzba", b_offset, conv=(mixer.taps, convolution))
        a_log, dt_bias, scales = mixer.a_log, mixer.dt_bias, mixer.norm.scales
        fields = {
            "decay": self._vector("decay", mixer, lambda read: np.stack([-np.exp(read(a_log)), read(dt_bias)], axis=1)),
            "key_heads": mixer.key_heads,
            "value_heads": mixer.value_heads,
            "key_dim": mixer.key_dim,
            "value_dim": mixer.value_dim,
            "a_offset": a_offset,
            "b_offset": b_offset,
            "tiled": mixer.tiled,
            "state": self._starts[mixer.state],
        }
        recalled = self._buffer("recalled", values)
        self._add(Kind.DELTA, self._divide(values // kernel.UNIT), input=projected, output=recalled, delta=fields)
        prologue = {
            "prologue": Prologue.GATED,
            "norm": self._vector("norm", mixer, lambda read: np.tile(scales.make(read), mixer.value_heads)),
            "norm_width": mixer.value_dim,
            "eps": mixer.norm.eps,
        }
        return _Input(recalled, prologue, side=projected.from_column(gate_offset))

    def _publish(
        self,
        linear: Linear,
        x: _Input,
        role: str,
        activated_rows: int = 0,
        blocks: int = 0,
        conv: tuple[Vector, Fields] | None = None,
        bias: Vector | None = None,
    ) -> _Buffer:
        """Each matrix gets blocks of its own, so that none has to gather the input twice."""
        matrices, output, row = self._matrices[linear], self._buffer(role, linear.offsets[-1]), 0
        sizes = tuple(each.tiles * each.storage.tile_bytes for each in matrices)
        for matrix, among in zip(matrices, allot(blocks or self.blocks, sizes), strict=True):
            ranges = self._divide(matrix.tiles, matrix.storage.tile_bytes, among)
            own: dict[str, Any] = {"published": {"activated_rows": activated_rows - row}}
            if conv and not row:
                own["taps"], own["published"]["conv"] = conv
            if bias:
                own["bias"] = self._from_row(bias, row)
            self._gemv(matrix, x, output.from_column(row), Epilogue.PUBLISH, ranges, **own)
            x = x._replace(stream=_Buffer())
            row += matrix.tiles * kernel.TILE_ROWS
        return output

    def _residual(self, linear: Linear, x: _Input, role: str, bias: Vector | None = None) -> _Buffer:
        (matrix,), output = self._matrices[linear], self._buffer(role, self.hidden_size)
        self._load += self._stream_ranges["count"] * np.int64(matrix.storage.tile_bytes)
        self._gemv(matrix, x, output, Epilogue.RESIDUAL, self._stream_ranges, bias=bias or 0)
        return output

    def _gemv(
        self,
        matrix: Matrix,
        x: _Input,
        output: _Buffer,
        epilogue: int,
        ranges: WorkRanges,
        batch: int = 0,
        **extras: Any,
    ) -> None:
        most_rows = kernel.LOGIT_ROWS if epilogue == Epilogue.LOGITS else kernel.EPILOGUE_THREADS
        batch = batch or batch_tiles(matrix, most_rows, self.rows.capacity)
        fields = {
            **located(matrix),
            "order": matrix.order,
            "gain": matrix,  # read when the records are made, since new weights change it
            "rows": matrix.tiles * kernel.TILE_ROWS,
            "block_bytes": matrix.storage.block_bytes,
            "tiling": tiling(matrix, batch),
            "epilogue": epilogue,
            **x.prologue,
            **extras,
        }
        if x.stream.tag:
            fields["published"] = {**fields.get("published", {}), "stream": x.stream}
        queue = _HEAD_QUEUE if epilogue == Epilogue.LOGITS else _EXPERT_QUEUE if matrix.experts else self._gemv_queue
        self._add(Kind.GEMV, ranges, queue, input=x.buffer, side=x.side, output=output, gemv=fields)

    def _add(self, kind: int, ranges: WorkRanges, queue: int = _QUEUE, **fields: Fields | _Buffer | int) -> None:
        depths = {
            "queue": min(queue, self.slots // kernel.PRODUCERS),
            "ahead": max(_AHEAD - queue, 0),
        }
        follows_few = bool(self._phases) and self._phases[-1]["kind"] in (Kind.DELTA, Kind.MERGE)
        header = {"kind": kind, "index": len(self._phases), "tokens": self._tokens, "follows_few": follows_few}
        self._phases.append(header | depths | fields)
        self._ranges.append(ranges)

    def _divide(self, items: int, item_bytes: int = 0, among: slice = slice(None), together: int = 1) -> WorkRanges:
        """Consecutive runs of items, in multiples of `together`. The rest go to the blocks that have read the least."""
        ranges = np.zeros(self.blocks, WORK_RANGE)
        counts = ranges["count"][among]
        if items >= len(counts) << 15:
            raise ValueError(f"blocks is {self.blocks}, which is too few for a matrix of {8 * items} rows")
        counts[:], remainder = divmod(items // together, len(counts))
        counts[np.argsort(self._load[among], kind="stable")[:remainder]] += 1
        counts *= together
        ranges["first"] = np.cumsum(ranges["count"], dtype=np.int32) - ranges["count"]
        self._load += ranges["count"] * np.int64(item_bytes)
        return ranges

    def _buffer(self, role: str, words: int, *, copied: bool = True, rounds: int = 1) -> _Buffer:
        """The next use of a buffer of the exchange. All layers use the same few, which therefore stay in L2."""
        stride = round_up(words, _LINE_WORDS)
        offset, uses = self._buffers.get((role, words), (self.exchange_words, 0))
        if not uses:
            self.exchange_words += stride * (kernel.COPIES if copied else 1) * rounds
        self._buffers[role, words] = offset, uses + 1
        return _Buffer(offset, stride // _LINE_WORDS if copied else 0, 1 + uses % 127)

    def _vector(self, role: str, owner: object, make: Callable[[Read], NDArray[Any]]) -> Vector:
        """One for all plans of the model."""
        return self._vectors.setdefault((role, id(owner)), Vector(make))

    def _scaled(self, x: _Input, factor: float) -> _Input:
        """Of a normalized input."""
        norm, columns = x.prologue["norm"], self.hidden_size

        def scales(read: Read) -> NDArray[np.float32]:
            values: NDArray[np.float32] = norm.make(read).copy()
            values[:columns] *= np.float32(factor)
            return values

        return x if factor == 1 else x._replace(prologue={**x.prologue, "norm": self._vector("scaled", norm, scales)})

    def _from_row(self, vector: Vector, row: int) -> Vector:
        return self._vector(f"from row {row}", vector, lambda read: vector.make(read)[row:]) if row else vector

    def _turns(self, rotary: Rotary) -> Vector:
        """The ops hold frequencies in float32, and so this rounds them alike; but not LongRoPE's, which are a table."""
        long = rotary.long
        radians = np.array(rotary.frequencies + long.frequencies) if long else np.array(rotary.frequencies, "f")
        return self._vector("turns", rotary, lambda _: radians.astype(np.float64) / math.tau)


def _pages(architecture: Architecture, pools: Pools) -> list[Fields]:
    mixers = find(Attention, architecture)
    dim = mixers[0].head_dim if mixers else 16
    tile_shift = min(kernel.SLOT_BYTES // (2 * round_up(dim, 64)), kernel.PAGE_TOKENS).bit_length() - 1
    users = [m for m in mixers if not m.window], [m for m in mixers if m.window], find(Attention, architecture.mtp)
    page_rows = (sum(2 * mixer.kv_heads for mixer in own) * kernel.PAGE_TOKENS for own in users)
    return [
        {"pool": address, "pool_rows": pages * rows, "page_rows": rows, "head_dim": dim, "tile_shift": tile_shift}
        for (address, pages), rows in zip(pools.pages, page_rows, strict=False)
    ]


def _normed(x: _Buffer, norm: Norm | None, unit: float) -> _Input:
    assert norm
    return _Input(x, {"prologue": Prologue.NORM, "norm": norm.scales, "eps": norm.eps / unit**2})
