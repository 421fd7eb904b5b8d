"""The decode plan: for each phase of a step, what each block reads, waits for and writes.

It depends on the model, its layouts, the grid and the shared memory, and not on the context. The prefill runs the same
phases, with a matrix in the place of each vector.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.cuda.limits import input_bytes, ring_slots, too_wide
from nybble.engine.cuda.operands import Group, Matrices, Matrix, Read, Table, input_group, router_group, tiled_rows
from nybble.engine.cuda.records import PHASE, ROUTE, SHARE, Fields, fill, kernel, round_up
from nybble.models.description import Architecture, Attention, DeltaNet, Experts, Mlp, Norm, Tensor

Kind, Prologue, Epilogue = kernel.Kind, kernel.Prologue, kernel.Epilogue
Shares = NDArray[np.void]

_BF16, _FP16, _FP32 = range(3)  # Dtype of cuda/portable.h
_LINE_WORDS = kernel.LINE_WORDS  # buffers start on their own 128-byte lines
_ROW_COLUMNS = 128  # the prefill's rows are padded to a whole block of any layout

# Slots in flight for each producer. Polls queue behind them, so only what everyone waits for goes deep: the head, and
# experts, which cannot be fetched ahead.
_QUEUE, _DEEP_QUEUE = 2, 4
_AHEAD = 3  # slots of a producer's queue and of its prefetch to L2, together; polls do not wait behind the latter
_LIGHT_BYTES = 32 << 10  # with less for a block in the mean product, hand-offs are the limit and one slot is enough


@dataclass(frozen=True)
class _Vector:
    """One use of a buffer: a port of the decode kernel's exchange, and a matrix in the prefill's scratch."""

    port: Fields
    start: int = 0  # the 16-bit columns of all earlier matrices of its kind
    is_passing: bool = False  # it lasts for half a layer, and others then take its place
    width: int = 0
    first: int = 0  # the column at which this use begins
    dtype: int = _BF16  # of the matrix

    @property
    def size(self) -> int:
        return 4 if self.dtype == _FP32 else 2

    def from_column(self, column: int) -> "_Vector":
        port = {**self.port, "offset": self.port["offset"] + column} if self.port else {}
        return replace(self, port=port, first=self.first + column)


_NOWHERE = _Vector({})


@dataclass(frozen=True)
class _Input:
    """A product's input: where it comes from, and the fields that describe its prologue."""

    vector: _Vector
    prologue: Fields
    side: _Vector = _NOWHERE


class Plan:
    def __init__(
        self, architecture: Architecture, blocks: int, shared_memory: int, matrices: Matrices, has_bf16: bool = True
    ) -> None:
        self.blocks = blocks
        self._native = _BF16 if has_bf16 else _FP16
        self.exchange_words = _LINE_WORDS  # the first line holds the flag that ends all waits
        self.state_floats = 0
        self.caches = 0
        self.page_tokens = self.page_bytes = 1
        self.spare_bytes = 0  # of the prefill's scratch, for each token
        self._lasting_columns = self._passing_columns = 0
        self._matrices = matrices
        self._phases: list[Fields] = []
        self._routes: list[dict[str, _Vector]] = []
        self._shares: list[Shares] = []
        self._buffers: dict[tuple[str, int], tuple[int, int]] = {}
        self._rows: dict[tuple[str, int], _Vector] = {}
        self._load = np.zeros(blocks, np.int64)

        widest = max(matrix.storage.input_columns for run in matrices.values() for matrix in run)
        self.input_bytes = input_bytes(architecture, widest)
        self.slots = ring_slots(self.input_bytes, shared_memory)
        ends = {Group((architecture.embedding,)), Group((architecture.head,))}
        body = [
            sum(m.tiles * m.storage.tile_bytes for m in run)
            for group, run in matrices.items()
            if group not in ends and not run[0].experts
        ]
        self._product_queue = 1 if np.mean(body) < _LIGHT_BYTES * blocks else _QUEUE
        self._add_model(architecture)

    @property
    def route_columns(self) -> int:
        """Of 16 bits, which a token takes in the prefill's matrices."""
        return self._lasting_columns + self._passing_columns

    def tables(self) -> list[Table]:
        """Everything that `phases` needs an address for."""
        found: dict[Table, int] = {}
        self.phases(lambda table: found.setdefault(table, 0))
        return list(found)

    def phases(self, address: Callable[[Table], int]) -> NDArray[np.void]:
        records = np.zeros(len(self._phases), PHASE)
        for record, fields in zip(records, self._phases, strict=True):
            fill(record, fields, lambda value: address(value) if isinstance(value, Table) else value)
        return records

    def shares(self) -> Shares:
        """``[blocks, phases]``."""
        shares = np.stack(self._shares, axis=1)
        for row in shares:
            visited = np.union1d([0, 1], np.flatnonzero(row["count"]))  # all blocks sample, and meet after embedding
            row["next"][visited] = np.roll(visited, -1)
        return shares

    def routes(self, address: int, tokens: int) -> NDArray[np.void]:
        """For a scratch at `address` with room for this many tokens."""
        records = np.zeros(len(self._routes), ROUTE)
        for record, vectors in zip(records, self._routes, strict=True):
            for name, x in vectors.items():
                first = address + 2 * (x.start + x.is_passing * self._lasting_columns) * tokens + x.size * x.first
                record[name] = first if x.width else 0, x.width, x.dtype
        return records

    def _add_model(self, architecture: Architecture) -> None:
        (head,), (embedding,) = (self._matrices[Group((t,))] for t in (architecture.head, architecture.embedding))
        logit_shares = self._share(head.tiles, head.storage.tile_bytes)
        ballots = self._port("ballots", self.blocks * kernel.BALLOT_WORDS, rounds=2)
        counts = self._port("counts", self.blocks * kernel.BINS, rounds=2)
        self._add(Kind.SAMPLE, logit_shares, {}, sample={"ballots": ballots, "counts": counts})

        # A block owns the same rows of the residual stream in every phase.
        self._hidden = architecture.hidden_size
        self._stream_shares = self._share(-(-self._hidden // kernel.TILE_ROWS))
        x = self._vector("layer input", self._hidden, _BF16)
        # The stream is kept in units of the branches' scale, which only the norms' epsilon notices.
        unit = architecture.branch_scale
        embed = {**_located(embedding), "scale": architecture.embedding_scale / unit}
        self._add(Kind.EMBED, self._stream_shares, {"output": x}, embed=embed)

        for layer in architecture.layers:
            self._forget_passing_matrices()
            mixer, mlp, normed = layer.mixer, layer.mlp, _normed(x, layer.mixer_norm, unit)
            mixed = self._attention(mixer, normed) if isinstance(mixer, Attention) else self._delta_net(mixer, normed)
            normed = _normed(self._residual(mixer.output, mixed, "mlp input"), layer.mlp_norm, unit)
            self._forget_passing_matrices()
            if isinstance(mlp, Experts):
                x = self._experts(mlp, normed)
            else:
                x = self._residual(mlp.down, self._gated(mlp, normed), "layer input")
        normed = _normed(x, architecture.final_norm, unit, architecture.logit_scale)
        self._product(head, normed, _NOWHERE, Epilogue.LOGITS, logit_shares, rows=architecture.vocab_size)

    def _gated(self, mlp: Mlp, x: _Input, among: slice = slice(None)) -> _Input:
        group, rows = input_group(mlp), tiled_rows(mlp.gate)
        matrix = self._matrices[group][0]
        if matrix.interleaved:
            hidden = _Input(self._vector("mlp hidden", rows, _BF16), {"prologue": Prologue.PLAIN})
            shares = self._share(matrix.tiles, matrix.storage.tile_bytes, among, together=2)
            self._product(matrix, x, hidden.vector, Epilogue.SWIGLU, shares)
        else:  # gate and up are in different blocks, and meet in the next prologue
            both = self._publish(group, x, "gate and up", activated_rows=rows)
            hidden = _Input(both.from_column(rows), {"prologue": Prologue.GATED}, side=both)
        return hidden

    def _experts(self, mlp: Experts, x: _Input) -> _Vector:
        """Any shared expert fills the waits: for the logits, and then for the weights of the experts that they pick."""
        (gate_up,), (down,) = self._matrices[input_group(mlp)], self._matrices[Group((mlp.down,))]
        routers = min(sum(each.tiles for each in self._matrices[router_group(mlp)]), -(-self.blocks // 2))
        logits = self._publish(router_group(mlp), x, "router logits", dtype=_FP32, blocks=routers)
        shared = mlp.shared and self._gated(mlp.shared, x, slice(routers % self.blocks, None))

        width, tiles = down.columns, mlp.top_k * gate_up.tiles
        batch = _picked_batch(gate_up.tiles, tiles, _batch_tiles(gate_up), self.blocks)
        shares = self._share(tiles, gate_up.storage.tile_bytes, together=batch)
        routing = np.zeros(self.blocks, SHARE)
        routing["count"] = (shares["count"] > 0) | (self._stream_shares["count"] > 0)
        picked = {"phase": len(self._phases), "width": width, "chunks": -(-width // kernel.CHUNK_COLUMNS)}
        router = {
            "experts": down.experts,
            "top_k": mlp.top_k,
            "renormalize": mlp.renormalize,
            "gate_offset": tiled_rows(mlp.router) if mlp.shared else 0,
        }
        self._add(Kind.ROUTER, routing, {"input": logits}, router=router)
        if mlp.shared and shared:
            (matrix,), output = self._matrices[Group((mlp.shared.down,))], self._matrix("shared", self._hidden, _BF16)
            self._product(matrix, shared, output, Epilogue.SHARED_EXPERT, self._stream_shares)

        def of(matrix: Matrix) -> Fields:
            return {**picked, "tiles": matrix.tiles, "blocks": matrix.storage.blocks}

        columns = mlp.top_k * round_up(width, kernel.CHUNK_COLUMNS)
        prologue = Prologue.PICKS if width % kernel.CHUNK_COLUMNS else Prologue.PLAIN
        hidden = _Input(_Vector(self._port(f"picks of {width}", columns)), {"prologue": prologue})
        extras = {"picked": of(gate_up), "rows": tiles * kernel.TILE_ROWS}
        self._product(gate_up, x, hidden.vector, Epilogue.PICKED_SWIGLU, shares, batch, **extras)

        # To its consumers the down projection is one matrix, with the picks side by side.
        blocks = columns * down.storage.blocks // down.storage.columns
        joined = replace(down, storage=replace(down.storage, blocks=blocks))
        batch = min(_batch_tiles(joined), kernel.PICKED_CHUNKS * kernel.CHUNK_COLUMNS // columns)
        extras = {"picked": of(down), "columns": columns}
        output = self._vector("layer input", self._hidden, _BF16)
        self._product(joined, hidden, output, Epilogue.PICKED_SUM, self._stream_shares, batch, **extras)
        # As in cuda/moe/scratch.h, a route has two rows and three numbers. The rest covers the offsets and alignment.
        route_bytes = 2 * (round_up(width, _ROW_COLUMNS) + round_up(self._hidden, _ROW_COLUMNS)) + 12
        self.spare_bytes = max(self.spare_bytes, mlp.top_k * route_bytes + 32)
        return output

    def _attention(self, mixer: Attention, x: _Input) -> _Input:
        qkv, dim = self._publish(input_group(mixer), x, "qkv"), mixer.head_dim

        # A group too large for one pass is cut up, and each part keeps its own copy of the cache.
        ratio = mixer.heads // mixer.kv_heads
        group = max(size for size in range(1, kernel.MAX_GROUP + 1) if ratio % size == 0)
        caches = mixer.heads // group
        splits = min(max(self.blocks // caches, 1), kernel.MAX_SPLITS)
        page_shift = min(int(math.log2(kernel.SLOT_BYTES // (2 * dim))), 6)
        self.page_tokens, self.page_bytes = 1 << page_shift, 4 * dim << page_shift
        fields = {
            "query_norm": _scales(mixer.query_norm) if mixer.query_norm else 0,
            "key_norm": _scales(mixer.key_norm) if mixer.key_norm else 0,
            "eps": mixer.query_norm.eps if mixer.query_norm else 0,
            "turns": Table(lambda _: np.array(mixer.frequencies, np.float64) / math.tau),
            "rotating_pairs": len(mixer.frequencies),
            "head_dim": dim,
            "group": group,
            "caches_per_kv_head": ratio // group,
            "query_stride": 2 * dim if mixer.gated else dim,
            "key_offset": mixer.query.shape[0],
            "value_offset": mixer.query.shape[0] + mixer.key.shape[0],
            "first_cache": self.caches,
            "splits": splits,
            "page_shift": page_shift,
            "round_pages": min(kernel.ROUND_TOKENS >> page_shift, max(self.slots // 4, 1)),  # the ring holds two rounds
            "scale": mixer.scale * math.log2(math.e),
        }
        self.caches += caches
        partials = _Vector(self._port("partials", mixer.heads * splits * (dim + kernel.PARTIAL_EXTRA), copied=False))
        self._add(Kind.ATTENTION, self._share(caches * splits), {"input": qkv, "output": partials}, attention=fields)
        merged = self._vector("attended", mixer.heads * dim)
        units = self._share(mixer.heads * dim // kernel.UNIT)
        self._add(Kind.MERGE, units, {"input": partials, "side": qkv, "output": merged}, attention=fields)
        return _Input(merged, {"prologue": Prologue.PLAIN})

    def _delta_net(self, mixer: DeltaNet, x: _Input) -> _Input:
        group, channels, values = input_group(mixer), mixer.qkv.shape[0], mixer.gate.shape[0]
        gate_offset, a_offset, b_offset, _ = accumulate(map(tiled_rows, group.parts))
        projected = self._publish(
            group,
            x,
            "qkvzab",
            activated_rows=a_offset,
            taps=Table(lambda read: np.pad(read(mixer.conv)[:, 0], ((0, 0), (kernel.TAPS - mixer.conv.shape[2], 0)))),
            history=self._state(channels * kernel.TAPS),
            filtered_rows=channels,
        )
        fields = {
            "decay": Table(lambda read: np.stack([-np.exp(read(mixer.a_log)), read(mixer.dt_bias)], axis=1)),
            "key_heads": mixer.key_heads,
            "value_heads": mixer.value_heads,
            "key_dim": mixer.key_dim,
            "value_dim": mixer.value_dim,
            "a_offset": a_offset,
            "b_offset": b_offset,
            "tiled": mixer.tiled,
            "state": self._state(values * mixer.key_dim),
        }
        recalled = self._vector("recalled", values)
        route = {"input": projected, "output": recalled, "between": self._matrix("between", channels)}
        self._add(Kind.DELTA, self._share(values // kernel.UNIT), route, delta=fields)
        self.spare_bytes = max(self.spare_bytes, mixer.value_heads * kernel.DELTA_CHUNK_BYTES // kernel.DELTA_CHUNK)
        prologue = {
            "prologue": Prologue.GATED,
            "norm": _scales(mixer.norm, mixer.value_heads),
            "norm_width": mixer.value_dim,
            "eps": mixer.norm.eps,
        }
        return _Input(recalled, prologue, side=projected.from_column(gate_offset))

    def _publish(
        self,
        group: Group,
        x: _Input,
        role: str,
        activated_rows: int = 0,
        dtype: int | None = None,
        blocks: int = 0,
        taps: Table | None = None,
        **filter: int,
    ) -> _Vector:
        """Each matrix of the group gets blocks of its own, so that none has to gather the input twice."""
        matrices, row = self._matrices[group], 0
        output = self._vector(role, sum(map(tiled_rows, group.parts)), dtype, is_padded=False)
        sizes = [each.tiles * each.storage.tile_bytes for each in matrices]
        for matrix, among in zip(matrices, _allot(blocks or self.blocks, sizes), strict=True):
            shares = self._share(matrix.tiles, matrix.storage.tile_bytes, among)
            own = {"activated_rows": activated_rows - row, **({} if row else filter)}
            self._product(matrix, x, output.from_column(row), Epilogue.PUBLISH, shares, taps=taps or 0, filter=own)
            row += matrix.tiles * kernel.TILE_ROWS
        return output

    def _residual(self, tensor: Tensor, x: _Input, role: str) -> _Vector:
        (matrix,), output = self._matrices[Group((tensor,))], self._vector(role, self._hidden, _BF16)
        self._load += self._stream_shares["count"] * np.int64(matrix.storage.tile_bytes)
        self._product(matrix, x, output, Epilogue.RESIDUAL, self._stream_shares)
        return output

    def _product(
        self, matrix: Matrix, x: _Input, output: _Vector, epilogue: int, shares: Shares, batch: int = 0, **extras: Any
    ) -> None:
        storage = matrix.storage
        batch = batch or _batch_tiles(matrix, kernel.LOGIT_ROWS if epilogue == Epilogue.LOGITS else kernel.FINISHERS)
        fields = {
            **_located(matrix),
            "order": matrix.order,
            "gain": matrix.gain,
            "rows": matrix.tiles * kernel.TILE_ROWS,
            "block_bytes": storage.block_bytes,
            "cuts": _cuts(matrix, batch),
            "epilogue": epilogue,
            **x.prologue,
            **extras,
        }
        route = {"input": x.vector, "side": x.side, "output": output}
        if "norm" in x.prologue:
            route["between"] = self._matrix("normed", matrix.columns)
        elif x.prologue["prologue"] == Prologue.GATED:
            route["between"] = self._matrix("gated", matrix.columns, _BF16)
        if storage.order or self._native == _FP16:  # a staged input, and its scale
            self.spare_bytes = max(self.spare_bytes, 2 * round_up(storage.columns, _ROW_COLUMNS) + 4)
        queue = _DEEP_QUEUE if epilogue == Epilogue.LOGITS or matrix.experts else self._product_queue
        self._add(Kind.PRODUCT, shares, route, queue, product=fields)

    def _add(self, kind: int, shares: Shares, route: dict[str, _Vector], queue: int = _QUEUE, **fields: Fields) -> None:
        ports = {name: vector.port for name, vector in route.items() if vector.port}
        depths = {
            "queue": min(queue, self.slots // kernel.PRODUCERS),
            "ahead": 0 if queue == _DEEP_QUEUE else _AHEAD - queue,
        }
        follows_few = bool(self._phases) and self._phases[-1]["kind"] in (Kind.DELTA, Kind.MERGE)
        self._phases.append(
            {"kind": kind, "index": len(self._phases), "follows_few": follows_few} | depths | ports | fields
        )
        self._routes.append(route)
        self._shares.append(shares)

    def _share(self, items: int, item_bytes: int = 0, among: slice = slice(None), together: int = 1) -> Shares:
        """Consecutive runs of items, in multiples of `together`. The rest go to the blocks that have read the least."""
        shares = np.zeros(self.blocks, SHARE)
        counts = shares["count"][among]
        if items >= len(counts) << 15:
            raise ValueError(f"blocks is {self.blocks}, which is too few for a matrix of {8 * items} rows")
        counts[:], remainder = divmod(items // together, len(counts))
        counts[np.argsort(self._load[among], kind="stable")[:remainder]] += 1
        counts *= together
        shares["first"] = np.cumsum(shares["count"], dtype=np.int32) - shares["count"]
        self._load += shares["count"] * np.int64(item_bytes)
        return shares

    def _vector(self, role: str, columns: int, dtype: int | None = None, is_padded: bool = True) -> _Vector:
        return replace(self._matrix(role, columns, dtype, is_padded), port=self._port(role, columns))

    def _matrix(self, role: str, columns: int, dtype: int | None = None, is_padded: bool = True) -> _Vector:
        """A buffer of the prefill alone, by default of the tensor cores' type.

        A product reads its input's padding, which must stay zeros, so such a matrix keeps its place for good.
        """
        if (role, columns) not in self._rows:
            width, dtype = round_up(columns, _ROW_COLUMNS), self._native if dtype is None else dtype
            is_passing = role not in ("layer input", "mlp input") and (width == columns or not is_padded)
            start = sum(x.width * x.size // 2 for x in self._rows.values() if x.is_passing == is_passing)
            self._rows[role, columns] = matrix = _Vector({}, start, is_passing, width, dtype=dtype)
            if is_passing:
                self._passing_columns = max(self._passing_columns, start + width * matrix.size // 2)
            else:
                self._lasting_columns = start + width * matrix.size // 2
        return self._rows[role, columns]

    def _forget_passing_matrices(self) -> None:
        self._rows = {key: matrix for key, matrix in self._rows.items() if not matrix.is_passing}

    def _port(self, role: str, words: int, *, copied: bool = True, rounds: int = 1) -> Fields:
        """The next use of a buffer of the exchange. All layers use the same few, which therefore stay in L2."""
        stride = round_up(words, _LINE_WORDS)
        offset, uses = self._buffers.get((role, words), (self.exchange_words, 0))
        if not uses:
            self.exchange_words += stride * (kernel.COPIES if copied else 1) * rounds
        self._buffers[role, words] = offset, uses + 1
        return {"offset": offset, "lines": stride // _LINE_WORDS if copied else 0, "tag": 1 + uses % 127}

    def _state(self, floats: int) -> int:
        offset = self.state_floats
        self.state_floats += round_up(floats, _LINE_WORDS)
        return offset


def _scales(norm: Norm, repeats: int = 1, factor: float = 1) -> Table:
    def make(read: Read) -> NDArray[np.float32]:
        return np.tile(read(norm.weight) + np.float32(norm.offset), repeats) * np.float32(factor)

    return Table(make)


def _normed(x: _Vector, norm: Norm, unit: float, factor: float = 1) -> _Input:
    return _Input(x, {"prologue": Prologue.NORM, "norm": _scales(norm, factor=factor), "eps": norm.eps / unit**2})


def _cuts(matrix: Matrix, batch_tiles: int) -> Fields:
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


def _batch_tiles(matrix: Matrix, rows: int = kernel.FINISHERS) -> int:
    chunks, step = -(-matrix.storage.columns // kernel.CHUNK_COLUMNS), 2 if matrix.interleaved else 1
    if not (tiles := min(kernel.BATCH_CHUNKS // chunks, rows // kernel.TILE_ROWS) // step * step):
        raise too_wide(matrix.columns)
    return int(tiles)


def _picked_batch(expert_tiles: int, tiles: int, most: int, blocks: int) -> int:
    """A batch lies within one expert, and costs about two tiles more than it has."""
    sizes = [size for size in range(2, most + 1, 2) if expert_tiles % size == 0]
    return min(sizes, key=lambda size: -(-tiles // size // blocks) * (size + 2))


def _located(matrix: Matrix) -> Fields:
    storage = matrix.storage
    place = {"weights": matrix.data, "factors": matrix.factors}
    return {**place, "layout": storage.layout, "blocks": storage.blocks, "columns": matrix.columns}


def _allot(blocks: int, sizes: list[int]) -> list[slice]:
    """Runs of blocks for jobs of these sizes, such that the busiest block has little. Too few blocks share all."""
    if blocks < 2 * len(sizes):
        return [slice(blocks)] * len(sizes)
    counts = np.ones(len(sizes), int)
    for _ in range(blocks - len(sizes)):
        counts[np.argmax(sizes / counts)] += 1
    return [slice(*ends) for ends in pairwise([0, *np.cumsum(counts)])]
