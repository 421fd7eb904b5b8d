"""How the planner cuts a matrix into chunks and batches, and deals matrices out to blocks."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from nybble.loading.matrices import BF16, Matrix
from nybble.megakernel.limits import too_wide
from nybble.megakernel.records import Fields, kernel


def tiling(matrix: Matrix, batch: int) -> Fields:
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
        "batch_tiles": batch,
        "last_blocks": storage.blocks - (tile_chunks - 1) * chunk_blocks,
    }


def batch_tiles(matrix: Matrix, rows: int = kernel.EPILOGUE_THREADS, tokens: int = 1) -> int:
    """For at most so many `rows`, in a kernel that keeps the sums of so many `tokens`."""
    chunks, step = -(-matrix.storage.columns // kernel.CHUNK_COLUMNS), 2 if matrix.interleaved else 1
    if not (tiles := min(kernel.BATCH_CHUNKS // tokens // chunks, rows // kernel.TILE_ROWS) // step * step):
        raise too_wide(matrix.columns)
    return int(tiles)


def selected_batch(expert_tiles: int, tiles: int, most: int, blocks: int) -> int:
    """A batch lies within one expert, and costs about two tiles more than it has."""
    sizes = [size for size in range(2, most + 1, 2) if expert_tiles % size == 0]
    return min(sizes, key=lambda size: -(-tiles // size // blocks) * (size + 2))


def located(matrix: Matrix) -> Fields:
    storage = matrix.storage
    place = {"weights": matrix.data, "factors": 0 if storage.layout == BF16 else matrix.factors}  # bf16's are all 1
    return {**place, "layout": storage.layout, "blocks": storage.blocks, "columns": matrix.columns}


@lru_cache  # most layers are alike
def allot(blocks: int, sizes: tuple[int, ...]) -> list[slice]:
    """Runs of blocks for jobs of these sizes, such that the busiest block has little. Too few blocks share all."""
    if blocks < 2 * len(sizes):
        return [slice(blocks)] * len(sizes)
    counts = np.ones(len(sizes), int)
    for _ in range(blocks - len(sizes)):
        counts[np.argmax(np.divide(sizes, counts))] += 1
    return [slice(*ends) for ends in pairwise([0, *np.cumsum(counts)])]
