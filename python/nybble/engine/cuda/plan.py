"""The decode plan: for each phase of a step, what each block reads, waits for and writes.

It depends on the model, the grid and the shared memory, and not on the context.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.engine.cuda.limits import check_sizes
from nybble.engine.cuda.operands import Matrix, Read, Table
from nybble.engine.cuda.records import PHASE, SHARE, Fields, fill, kernel, round_up
from nybble.models.description import Architecture, Attention, DeltaNet, Mlp, Norm

Kind, Prologue, Epilogue = kernel.Kind, kernel.Prologue, kernel.Epilogue
Shares = NDArray[np.void]

_LINE_WORDS = 32  # buffers start on their own 128-byte lines
_MIN_SLOTS = 4

# Chunks in flight per block. Polls queue behind them, so only the head, which nobody waits beside, goes deep.
_QUEUE, _HEAD_QUEUE = 4, 8


@dataclass(frozen=True)
class _Input:
    """A product's input: where it comes from, and the fields that describe its prologue."""

    port: Fields
    prologue: Fields
    side: Fields | None = None


class Plan:
    def __init__(self, architecture: Architecture, blocks: int, shared_memory: int) -> None:
        check_sizes(architecture)
        self.blocks = blocks
        self.exchange_words = _LINE_WORDS  # the first line holds the flag that ends all waits
        self.state_floats = 0
        self.caches = 0
        self.page_tokens = self.page_bytes = 1
        self._phases: list[Fields] = []
        self._shares: list[Shares] = []
        self._buffers: dict[tuple[str, int], tuple[int, int]] = {}
        self._load = np.zeros(blocks, np.int64)

        widest = max(tensor.shape[1] for tensor in architecture.tensors() if len(tensor.shape) == 2)
        self.input_bytes = max(round_up(widest, kernel.COLUMN_MULTIPLE) * 2, kernel.QUERY_BYTES)
        spare = shared_memory - kernel.CONTROL_BYTES - self.input_bytes
        self.slots = min(spare // kernel.SLOT_BYTES, kernel.MAX_SLOTS)
        if self.slots < _MIN_SLOTS or widest > kernel.BATCH_CHUNKS * kernel.CHUNK_COLUMNS:
            raise ValueError(f"a layer has {widest} inputs, which is too wide for this GPU's shared memory")
        self._add_model(architecture)

    def operands(self) -> list[Matrix | Table]:
        """Everything that `phases` needs an address for."""
        found: dict[Matrix | Table, int] = {}
        self.phases(lambda operand: found.setdefault(operand, 0))
        return list(found)

    def phases(self, address: Callable[[Matrix | Table], int]) -> NDArray[np.void]:
        records = np.zeros(len(self._phases), PHASE)
        for record, fields in zip(records, self._phases, strict=True):
            fill(record, fields, lambda value: address(value) if isinstance(value, Matrix | Table) else value)
        return records

    def shares(self) -> Shares:
        """``[blocks, phases]``."""
        return np.stack(self._shares, axis=1)

    def _add_model(self, architecture: Architecture) -> None:
        head = Matrix((architecture.head,))
        logit_shares = self._share(head.tiles, head.tile_bytes)
        ballots = self._port("ballots", self.blocks * kernel.BALLOT_WORDS, rounds=2)
        counts = self._port("counts", self.blocks * kernel.BINS, rounds=2)
        self._add(Kind.SAMPLE, logit_shares, sample={"ballots": ballots, "counts": counts})

        # A block owns the same rows of the residual stream in every phase.
        self._hidden = architecture.hidden_size
        self._stream_shares = self._share(-(-self._hidden // kernel.TILE_ROWS))
        x = self._port("layer input", self._hidden)
        embed = {"table": Matrix((architecture.embedding,)), "columns": self._hidden}
        self._add(Kind.EMBED, self._stream_shares, output=x, embed=embed)

        for layer in architecture.layers:
            mixer, normed = layer.mixer, _normed(x, layer.mixer_norm)
            mixed = self._attention(mixer, normed) if isinstance(mixer, Attention) else self._delta_net(mixer, normed)
            x = self._residual(Matrix((mixer.output,)), mixed, "mlp input")
            x = self._mlp(layer.mlp, _normed(x, layer.mlp_norm))
        self._product(head, _normed(x, architecture.final_norm), {}, Epilogue.LOGITS, logit_shares)

    def _mlp(self, mlp: Mlp, x: _Input) -> Fields:
        hidden = self._port("mlp hidden", mlp.gate.shape[0])
        self._product(Matrix((mlp.gate, mlp.up), interleaved=True), x, hidden, Epilogue.SWIGLU)
        return self._residual(Matrix((mlp.down,)), _Input(hidden, {"prologue": Prologue.PLAIN}), "layer input")

    def _attention(self, mixer: Attention, x: _Input) -> _Input:
        matrix, dim = Matrix((mixer.query, mixer.key, mixer.value)), mixer.head_dim
        qkv = self._port("qkv", matrix.rows)
        self._product(matrix, x, qkv, Epilogue.PUBLISH)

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
            "round_pages": min(kernel.ROUND_TOKENS >> page_shift, self.slots // 4),  # the ring holds two rounds
            "scale": mixer.scale * math.log2(math.e),
        }
        self.caches += caches
        partials = self._port("partials", mixer.heads * splits * (dim + kernel.PARTIAL_EXTRA), copied=False)
        self._add(Kind.ATTENTION, self._share(caches * splits), input=qkv, output=partials, attention=fields)
        merged = self._port("attended", mixer.heads * dim)
        units = self._share(mixer.heads * dim // kernel.UNIT)
        self._add(Kind.MERGE, units, input=partials, side=qkv, output=merged, attention=fields)
        return _Input(merged, {"prologue": Prologue.PLAIN})

    def _delta_net(self, mixer: DeltaNet, x: _Input) -> _Input:
        matrix = Matrix((mixer.qkv, mixer.gate, mixer.decay, mixer.beta))
        channels, values = mixer.qkv.shape[0], mixer.gate.shape[0]
        projected = self._port("qkvzab", matrix.rows)
        self._product(
            matrix,
            x,
            projected,
            Epilogue.PUBLISH,
            taps=Table(lambda read: np.pad(read(mixer.conv)[:, 0], ((0, 0), (kernel.TAPS - mixer.conv.shape[2], 0)))),
            history=self._state(channels * kernel.TAPS),
            filtered_rows=channels,
            activated_rows=channels + values,
        )
        fields = {
            "decay": Table(lambda read: np.stack([-np.exp(read(mixer.a_log)), read(mixer.dt_bias)], axis=1)),
            "key_heads": mixer.key_heads,
            "value_heads": mixer.value_heads,
            "key_dim": mixer.key_dim,
            "value_dim": mixer.value_dim,
            "state": self._state(values * mixer.key_dim),
        }
        recalled = self._port("recalled", values)
        self._add(Kind.DELTA, self._share(values // kernel.UNIT), input=projected, output=recalled, delta=fields)
        prologue = {
            "prologue": Prologue.GATED_NORM,
            "norm": _scales(mixer.norm, mixer.value_heads),
            "norm_width": mixer.value_dim,
            "eps": mixer.norm.eps,
        }
        return _Input(recalled, prologue, side={**projected, "offset": projected["offset"] + channels})

    def _residual(self, matrix: Matrix, x: _Input, role: str) -> Fields:
        output = self._port(role, self._hidden)
        self._load += self._stream_shares["count"] * np.int64(matrix.tile_bytes)
        self._product(matrix, x, output, Epilogue.RESIDUAL, self._stream_shares)
        return output

    def _product(
        self, matrix: Matrix, x: _Input, output: Fields, epilogue: int, shares: Shares | None = None, **extras: Any
    ) -> None:
        chunks_per_tile = -(-matrix.columns // kernel.CHUNK_COLUMNS)
        fields = {
            "weights": matrix,
            "rows": matrix.rows,
            "columns": matrix.columns,
            "batch_tiles": min(kernel.BATCH_CHUNKS // chunks_per_tile, kernel.CONSUMERS // kernel.TILE_ROWS),
            "tiles_per_chunk": -(-(1 << 16) // chunks_per_tile),
            "epilogue": epilogue,
            **x.prologue,
            **extras,
        }
        shares = self._share(matrix.tiles, matrix.tile_bytes) if shares is None else shares
        queue = _HEAD_QUEUE if epilogue == Epilogue.LOGITS else _QUEUE
        self._add(Kind.PRODUCT, shares, queue, input=x.port, side=x.side or {}, output=output, product=fields)

    def _add(self, kind: int, shares: Shares, queue: int = _QUEUE, **fields: Fields) -> None:
        self._phases.append({"kind": kind, "queue": min(queue, self.slots), **fields})
        self._shares.append(shares)

    def _share(self, items: int, item_bytes: int = 0) -> Shares:
        """Consecutive runs of items. The remainder goes to the blocks that have had the least to read."""
        shares = np.zeros(self.blocks, SHARE)
        shares["count"] = items // self.blocks
        shares["count"][np.argsort(self._load, kind="stable")[: items % self.blocks]] += 1
        shares["first"] = np.cumsum(shares["count"]) - shares["count"]
        self._load += shares["count"] * np.int64(item_bytes)
        return shares

    def _port(self, role: str, words: int, *, copied: bool = True, rounds: int = 1) -> Fields:
        """The next use of a buffer of the exchange. All layers use the same few, which therefore stay in L2."""
        stride = round_up(words, _LINE_WORDS)
        offset, uses = self._buffers.get((role, words), (self.exchange_words, 0))
        if not uses:
            self.exchange_words += stride * (kernel.COPIES if copied else 1) * rounds
        self._buffers[role, words] = offset, uses + 1
        return {"offset": offset, "stride": stride if copied else 0, "tag": 1 + uses % 127}

    def _state(self, floats: int) -> int:
        offset = self.state_floats
        self.state_floats += round_up(floats, _LINE_WORDS)
        return offset


def _scales(norm: Norm, repeats: int = 1) -> Table:
    def make(read: Read) -> NDArray[np.float32]:
        return np.tile(read(norm.weight) + np.float32(norm.offset), repeats)

    return Table(make)


def _normed(x: Fields, norm: Norm) -> _Input:
    return _Input(x, {"prologue": Prologue.NORM, "norm": _scales(norm), "eps": norm.eps})
