"""The decode plan: for each phase of a step, what each block reads, waits for and writes.

It depends on the model's layers, their layouts, the grid and the shared memory, and not on the context.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.layers import Architecture, Attention, Cache, DeltaNet, Experts, Linear, Mlp, Norm, Rotary, Vector, find
from nybble.layers.parameters import Read
from nybble.loading.matrices import BF16, Matrices, Matrix
from nybble.megakernel.limits import check_layers, check_matrices, input_bytes, ring_slots, too_wide
from nybble.megakernel.options import options
from nybble.megakernel.records import PHASE, WORK_RANGE, Fields, fill, kernel, round_up

Kind, Prologue, Epilogue = kernel.Kind, kernel.Prologue, kernel.Epilogue
WorkRanges = NDArray[np.void]

_LINE_WORDS = kernel.LINE_WORDS  # buffers start on their own 128-byte lines

# Slots in flight for each producer. Polls queue behind them, so only what everyone waits for goes deep: the head, and
# experts, which cannot be fetched ahead.
_QUEUE, _DEEP_QUEUE = 2, 4
_AHEAD = 3  # slots of a producer's queue and of its prefetch to L2, together; polls do not wait behind the latter
_LIGHT_BYTES = 32 << 10  # with less for a block in the mean GEMV, hand-offs are the limit and one slot is enough


class Pools(NamedTuple):
    """Where the engine keeps the layers' caches."""

    starts: Mapping[Cache, int]  # within an entry of a cache's pool, in elements
    pages: tuple[int, int]  # the address of their pool, and the most that there can be
    window_pages: tuple[int, int]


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
        self, architecture: Architecture, blocks: int, shared_memory: int, matrices: Matrices, pools: Pools
    ) -> None:
        check_layers(architecture, shared_memory)
        check_matrices(matrices)
        self.blocks, self.hidden_size, self.vocab_size = blocks, architecture.hidden_size, architecture.vocab_size
        self.exchange_words = _LINE_WORDS  # the first line holds the flag that ends all waits
        self.pages = _pages(architecture, pools.pages, slides=False)
        self.options = {**options(architecture), "window_pages": _pages(architecture, pools.window_pages, slides=True)}
        self.has_windows = architecture.window is not None
        self._matrices, self._starts = matrices, pools.starts
        self._phases: list[Fields] = []
        self._ranges: list[WorkRanges] = []
        self._buffers: dict[tuple[str, int], tuple[int, int]] = {}
        self._load = np.zeros(blocks, np.int64)

        self.input_bytes = input_bytes(architecture, matrices)
        self.slots = ring_slots(self.input_bytes, shared_memory)
        body = [
            sum(m.tiles * m.storage.tile_bytes for m in run)
            for linear, run in matrices.items()
            if linear not in (architecture.embed_tokens, architecture.lm_head) and not run[0].experts
        ]
        self._gemv_queue = 1 if np.mean(body) < _LIGHT_BYTES * blocks else _QUEUE
        self._add_model(architecture)

    def vectors(self) -> list[Vector]:
        """Everything that `phases` needs an address for."""
        records = (record for phase in self._phases for record in phase.values() if isinstance(record, dict))
        return [value for record in records for value in record.values() if isinstance(value, Vector)]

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
        visited = np.where(
            (ranges["count"] > 0) | (phases < 2), phases, end
        )  # all blocks sample, and meet after embedding
        ranges["next"][:, :-1] = np.minimum.accumulate(visited[:, :0:-1], axis=1)[:, ::-1] % end
        return ranges

    def _add_model(self, architecture: Architecture) -> None:
        (head,), (embedding,) = self._matrices[architecture.lm_head], self._matrices[architecture.embed_tokens]
        logit_ranges = self._divide(head.tiles, head.storage.tile_bytes)
        partials = self._buffer("partial results", self.blocks * kernel.PARTIAL_RESULT_WORDS, rounds=2)
        counts = self._buffer("counts", self.blocks * kernel.BINS, rounds=2)
        self._add(Kind.SAMPLE, logit_ranges, sample={"partials": partials, "counts": counts})

        # A block owns the same rows of the residual stream in every phase. As in `Residual`, its unit is the branches'.
        self._stream_ranges = self._divide(-(-self.hidden_size // kernel.TILE_ROWS))
        x, unit = self._buffer("layer input", self.hidden_size), architecture.branch_scale
        embed = {**_located(embedding), "scale": architecture.embedding_scale / unit}
        self._add(Kind.EMBED, self._stream_ranges, output=x, embed=embed)

        first, *later = (layer.mixer_norm for layer in architecture.layers)
        normed = _normed(x, first, unit)
        for layer, next_norm in zip(architecture.layers, (*later, architecture.final_norm), strict=True):
            mixer, mlp = layer.mixer, layer.mlp
            if isinstance(mixer, Attention):
                mixed, bias = self._attention(mixer, normed), mixer.out_bias
            else:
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
        normed = _scaled(normed._replace(stream=_Buffer()), architecture.logit_scale, self.hidden_size)
        self._gemv(head, normed, _Buffer(), Epilogue.LOGITS, logit_ranges, rows=architecture.vocab_size)

    def _sandwich(self, stream: _Buffer, branch: _Buffer, post_norm: Norm, norm: Norm | None, role: str) -> _Input:
        assert norm
        padding = 0, -self.hidden_size % 4
        scales = Vector(
            lambda read: np.concatenate([np.pad(each.scales.make(read), padding) for each in (norm, post_norm)])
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
        batch = _selected_batch(gate_up.tiles, tiles, _batch_tiles(gate_up), self.blocks)
        ranges = self._divide(tiles, gate_up.storage.tile_bytes, together=batch)
        routing = np.zeros(self.blocks, WORK_RANGE)
        routing["count"] = (ranges["count"] > 0) | (self._stream_ranges["count"] > 0)
        selected = {"phase": len(self._phases), "width": width, "chunks": -(-width // kernel.CHUNK_COLUMNS)}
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
        batch = min(_batch_tiles(joined), kernel.SELECTED_CHUNKS * kernel.CHUNK_COLUMNS // columns)
        extras = {"selected": of(down), "columns": columns}
        output = self._buffer("layer input", self.hidden_size)
        self._gemv(joined, hidden, output, Epilogue.SELECTED_SUM, self._stream_ranges, batch, **extras)
        return output

    def _attention(self, mixer: Attention, x: _Input) -> _Input:
        qkv, dim = self._publish(mixer.in_proj, x, "qkv", bias=mixer.in_bias), mixer.head_dim

        # Where a KV head has too many query heads for one pass over it, they form several groups.
        ratio = mixer.heads // mixer.kv_heads
        group = max(size for size in range(1, kernel.MAX_GROUP + 1) if ratio % size == 0)
        groups = mixer.heads // group
        splits = min(max(self.blocks // groups, 1), kernel.MAX_SPLITS)
        splits = min(splits, max(mixer.window >> self.pages["tile_shift"], 1)) if mixer.window else splits
        most_tiles = max(self.slots // 4, 1)  # the ring holds the keys and values of two rounds
        fields = {
            "query_norm": mixer.query_norm.scales if mixer.query_norm else 0,
            "key_norm": mixer.key_norm.scales if mixer.key_norm else 0,
            "eps": mixer.query_norm.eps if mixer.query_norm else 0,
            "turns": _turns(mixer.rotary),
            "rotating_pairs": len(mixer.rotary.frequencies),
            "head_dim": dim,
            "group": group,
            "groups_per_kv_head": ratio // group,
            "query_stride": 2 * dim if mixer.gated else dim,
            "key_offset": mixer.in_proj.starts[1],
            "value_offset": mixer.in_proj.starts[2],
            "key_row": self._starts[mixer.keys] // dim,
            "value_row": self._starts[mixer.values] // dim,
            "splits": splits,
            "round_tiles": min(kernel.ROUND_TOKENS >> self.pages["tile_shift"], most_tiles),
            "scale": (mixer.soft_cap or mixer.scale) * math.log2(math.e),
            "window": mixer.window or 0,
            "rotary_scale": mixer.rotary.scale,
            "tanh_scale": mixer.scale / mixer.soft_cap if mixer.soft_cap else 0,
        }
        partials = self._buffer("partials", mixer.heads * splits * (dim + kernel.PARTIAL_EXTRA), copied=False)
        self._add(Kind.ATTENTION, self._divide(groups * splits), input=qkv, output=partials, attention=fields)
        merged = self._buffer("attended", mixer.heads * dim)
        units = self._divide(mixer.heads * dim // kernel.UNIT)
        self._add(Kind.MERGE, units, input=partials, side=qkv, output=merged, attention=fields)
        return _Input(merged, {"prologue": Prologue.PLAIN})

    def _delta_net(self, mixer: DeltaNet, x: _Input) -> _Input:
        (channels, values, *_), (_, gate_offset, b_offset, a_offset) = mixer.in_proj.widths, mixer.in_proj.starts
        convolution = {"conv_state": self._starts[mixer.conv_state], "conv_rows": channels}
        projected = self._publish(mixer.in_proj, x, "qkvzba", b_offset, conv=(mixer.taps, convolution))
        fields = {
            "decay": Vector(lambda read: np.stack([-np.exp(read(mixer.a_log)), read(mixer.dt_bias)], axis=1)),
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
            "norm": Vector(lambda read: np.tile(mixer.norm.scales.make(read), mixer.value_heads)),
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
        for matrix, among in zip(matrices, _allot(blocks or self.blocks, sizes), strict=True):
            ranges = self._divide(matrix.tiles, matrix.storage.tile_bytes, among)
            own: dict[str, Any] = {"published": {"activated_rows": activated_rows - row}}
            if conv and not row:
                own["taps"], own["published"]["conv"] = conv
            if bias:
                own["bias"] = _from_row(bias, row)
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
        batch = batch or _batch_tiles(
            matrix, kernel.LOGIT_ROWS if epilogue == Epilogue.LOGITS else kernel.EPILOGUE_THREADS
        )
        fields = {
            **_located(matrix),
            "order": matrix.order,
            "gain": matrix,  # read when the records are made, since new weights change it
            "rows": matrix.tiles * kernel.TILE_ROWS,
            "block_bytes": matrix.storage.block_bytes,
            "tiling": _tiling(matrix, batch),
            "epilogue": epilogue,
            **x.prologue,
            **extras,
        }
        if x.stream.tag:
            fields["published"] = {**fields.get("published", {}), "stream": x.stream}
        queue = _DEEP_QUEUE if epilogue == Epilogue.LOGITS or matrix.experts else self._gemv_queue
        self._add(Kind.GEMV, ranges, queue, input=x.buffer, side=x.side, output=output, gemv=fields)

    def _add(self, kind: int, ranges: WorkRanges, queue: int = _QUEUE, **fields: Fields | _Buffer) -> None:
        depths = {
            "queue": min(queue, self.slots // kernel.PRODUCERS),
            "ahead": 0 if queue == _DEEP_QUEUE else _AHEAD - queue,
        }
        follows_few = bool(self._phases) and self._phases[-1]["kind"] in (Kind.DELTA, Kind.MERGE)
        self._phases.append({"kind": kind, "index": len(self._phases), "follows_few": follows_few} | depths | fields)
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


def _pages(architecture: Architecture, pool: tuple[int, int], *, slides: bool) -> Fields:
    if not (mixers := find(Attention, architecture)):
        return {}
    (address, pages), dim = pool, mixers[0].head_dim
    page_rows = sum(2 * mixer.kv_heads for mixer in mixers if bool(mixer.window) == slides) * kernel.PAGE_TOKENS
    tile_tokens = min(kernel.SLOT_BYTES // (2 * round_up(dim, 64)), kernel.PAGE_TOKENS)
    rows = {"pool_rows": pages * page_rows, "page_rows": page_rows, "head_dim": dim}
    return {"pool": address, **rows, "tile_shift": tile_tokens.bit_length() - 1}


def _normed(x: _Buffer, norm: Norm | None, unit: float) -> _Input:
    assert norm
    return _Input(x, {"prologue": Prologue.NORM, "norm": norm.scales, "eps": norm.eps / unit**2})


def _scaled(x: _Input, factor: float, columns: int) -> _Input:
    """Of a normalized input."""

    def scales(read: Read) -> NDArray[np.float32]:
        values: NDArray[np.float32] = x.prologue["norm"].make(read).copy()
        values[:columns] *= np.float32(factor)
        return values

    return x if factor == 1 else x._replace(prologue={**x.prologue, "norm": Vector(scales)})


def _from_row(vector: Vector, row: int) -> Vector:
    return Vector(lambda read: vector.make(read)[row:]) if row else vector


def _turns(rotary: Rotary) -> Vector:
    """The ops hold frequencies in float32, and so this rounds them alike; but not LongRoPE's, which come as a table."""
    radians = (
        np.array(rotary.frequencies + rotary.long.frequencies) if rotary.long else np.array(rotary.frequencies, "f")
    )
    return Vector(lambda _: radians.astype(np.float64) / math.tau)


def _tiling(matrix: Matrix, batch_tiles: int) -> Fields:
    storage = matrix.storage
    chunk_blocks = storage.blocks * kernel.CHUNK_COLUMNS // storage.columns
    tile_chunks, chunk_bytes = -(-storage.blocks // chunk_blocks), chunk_blocks * storage.block_bytes
    slot_chunks = min(kernel.SLOT_BYTES // chunk_bytes, kernel.MAX_SLOT_CHUNKS)
    return {
        "tiles_per_chunk": -(-(1 << 15) // tile_chunks),
        "slots_per_chunk": -(-(1 << 15) // slot_chunks),
        "chunk_bytes": chunk_bytes,
        "shortfall": tile_chunks * chunk_bytes - storage.tile_bytes,
        "tile_chunks": tile_chunks,
        "slot_chunks": slot_chunks,
        "batch_tiles": batch_tiles,
        "last_blocks": storage.blocks - (tile_chunks - 1) * chunk_blocks,
    }


def _batch_tiles(matrix: Matrix, rows: int = kernel.EPILOGUE_THREADS) -> int:
    chunks, step = -(-matrix.storage.columns // kernel.CHUNK_COLUMNS), 2 if matrix.interleaved else 1
    if not (tiles := min(kernel.BATCH_CHUNKS // chunks, rows // kernel.TILE_ROWS) // step * step):
        raise too_wide(matrix.columns)
    return int(tiles)


def _selected_batch(expert_tiles: int, tiles: int, most: int, blocks: int) -> int:
    """A batch lies within one expert, and costs about two tiles more than it has."""
    sizes = [size for size in range(2, most + 1, 2) if expert_tiles % size == 0]
    return min(sizes, key=lambda size: -(-tiles // size // blocks) * (size + 2))


def _located(matrix: Matrix) -> Fields:
    storage = matrix.storage
    place = {"weights": matrix.data, "factors": 0 if storage.layout == BF16 else matrix.factors}  # bf16's are all 1
    return {**place, "layout": storage.layout, "blocks": storage.blocks, "columns": matrix.columns}


@lru_cache  # most layers are alike
def _allot(blocks: int, sizes: tuple[int, ...]) -> list[slice]:
    """Runs of blocks for jobs of these sizes, such that the busiest block has little. Too few blocks share all."""
    if blocks < 2 * len(sizes):
        return [slice(blocks)] * len(sizes)
    counts = np.ones(len(sizes), int)
    for _ in range(blocks - len(sizes)):
        counts[np.argmax(np.divide(sizes, counts))] += 1
    return [slice(*ends) for ends in pairwise([0, *np.cumsum(counts)])]
