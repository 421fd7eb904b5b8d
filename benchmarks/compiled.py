"""A table of ops beside torch.compile of their formulas, and one of their speeds at sizes that memory limits.

A time is the median over replays of a CUDA graph, whose calls take turns among copies of random inputs. They are cold:
the copies are several times the size of the L2 cache, or else the graph starts by evicting them, and the time of that
is taken off. The ratio is nybble's time over torch's. The difference is the largest relative L2 distance between their
results. TB/s counts the bytes that must be read and written, once.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from benchmarks.graphs import replay_microseconds
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import nybble

DEVICE = "cuda"
COLD_BYTES, LEAST_CALLS, MOST_COPIES = 250e6, 8, 512


def relative_l2(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours.float() - theirs.float()).norm() / theirs.float().norm()


class Row(NamedTuple):
    """`ours` and `formula` take `inputs`, and return their results and then any states.

    `nbytes` is what a call moves, by default its inputs and its results. `values` makes results comparable. `turns`
    makes the inputs of each of the graph's calls, in place of the cold copies.
    """

    ours: Callable[..., Any]
    formula: Callable[..., Any] | None
    inputs: tuple[Any, ...]
    nbytes: int | None = None
    values: Callable[[Any], list[Tensor]] = tree_leaves
    distance: Callable[[Tensor, Tensor], Tensor] = relative_l2
    turns: Callable[[], list[tuple[Any, ...]]] | None = None


Rows = Sequence[tuple[str, Callable[[], Row]]]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def size_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def cloned(inputs: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, inputs)


def microseconds(function: Callable[..., Any], row: Row, nbytes: int) -> float:
    if row.turns:
        return replay_microseconds([partial(function, *inputs) for inputs in row.turns()])
    count = min(int(COLD_BYTES // nbytes) + 2, MOST_COPIES)
    results: list[Any] = [None] * count  # kept, or every call would write to the same memory

    def run(i: int, copy: tuple[Any, ...]) -> None:
        results[i] = None
        results[i] = function(*copy)

    calls = [partial(run, i, cloned(row.inputs)) for i in range(count)]
    if count < MOST_COPIES:
        return replay_microseconds(calls * -(-LEAST_CALLS // count))
    evict = torch.zeros(int(COLD_BYTES // 8), device=DEVICE).sum
    return (replay_microseconds([evict, *calls]) * (count + 1) - replay_microseconds([evict])) / count


def compiled(row: Row) -> Callable[..., Any]:
    torch.compiler.reset()  # rows share their formulas, and torch compiles one only so many times
    return torch.compile(row.formula, dynamic=False, fullgraph=True)


def warm(row: Row) -> str:
    compiled(row)(*cloned(row.inputs))
    return "compiled"


def beside(peer_of: Callable[[Row], Any], row: Row) -> str:
    result = row.ours(*cloned(row.inputs))
    nbytes = row.nbytes or size_of((row.inputs, result))
    ours, peer = microseconds(row.ours, row, nbytes), peer_of(row)
    pairs = zip(row.values(result), row.values(peer(*cloned(row.inputs))), strict=True)
    distances = [row.distance(a, b) for a, b in pairs]
    theirs = microseconds(peer, row, nbytes)
    return f"{ours:>9.2f} {theirs:>9.2f} {ours / theirs:>6.2f} {torch.stack(distances).max():>11.1e}"


def throughput(row: Row) -> str:
    nbytes = row.nbytes or size_of((row.inputs, row.ours(*row.inputs)))
    elapsed = microseconds(row.ours, row, nbytes)
    return f"{elapsed:>9.1f} {nbytes / elapsed / 1e6:>9.2f}"


def report(rows: Rows, measure: Callable[[Row], str], heading: str) -> list[str]:
    """Returns the labels of the rows that failed."""
    failed = []
    if rows:
        print(f"\n{'':<62} {heading}")
    for label, make in rows:
        try:
            line = measure(make())
        except Exception as error:  # the other rows are still worth having
            line = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            failed.append(label)
        print(f"{label:<62} {line}", flush=True)
    return failed


@torch.no_grad()
def main(description: str | None, small: Rows, large: Rows = (), uncompiled: Rows = ()) -> None:
    """The formulas of `uncompiled` are other ops, and run as they are."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--warm", metavar="N/M", help="only compile the N-th of M shares of torch's side, from 1 to M")
    parser.add_argument("--no-torch", action="store_true", help="skip torch's side, which takes a while to compile")
    parser.add_argument("--only", default="", help="the rows whose labels hold this")
    options = parser.parse_args()
    small, large, uncompiled = ([row for row in rows if options.only in row[0]] for rows in (small, large, uncompiled))
    torch.manual_seed(0)
    if options.warm:
        share, shares = map(int, options.warm.split("/"))
        failed = report(small[(share - 1) % shares :: shares], warm, "torch")
    else:
        info = nybble.device_info()
        print(f"{info.name}, tier {info.tier}, torch {torch.__version__}")
        heading = "nybble us {:>6} us  ratio  difference"
        failed = report(large, throughput, f"{'us':>9} {'TB/s':>9}")
        failed += report(uncompiled, partial(beside, lambda row: row.formula), heading.format("peer"))
        failed += report([] if options.no_torch else small, partial(beside, compiled), heading.format("torch"))
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")
