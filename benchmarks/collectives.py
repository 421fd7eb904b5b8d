"""The collectives beside NCCL, on a host with a GPU for each process:

    torchrun --standalone --nproc-per-node 8 benchmarks/collectives.py

Each time is that of one call among many in a CUDA graph, on the slowest rank. Results are first checked against NCCL's.
With --cpu it runs over gloo and without graphs, which shows only that the script works.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

import nybble

HIDDEN = 5120
Work = Callable[[], torch.Tensor]


class Case(NamedTuple):
    name: str
    ours: Work
    theirs: Work
    timed: Work | None = None  # in place of theirs
    tolerance: float = 0.02


def cases(communicator: nybble.Communicator, tokens: int) -> Iterator[Case]:
    ranks = communicator.size
    x, weight = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), torch.ones(HIDDEN, dtype=torch.bfloat16)
    ours_residual, their_residual, zeros = torch.zeros(x.shape), torch.zeros(x.shape), torch.zeros_like(x)
    part = x[:, : HIDDEN // ranks].contiguous()
    values, ids = torch.randn(tokens), torch.arange(tokens) * ranks + communicator.rank

    def summed(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x)
        return x

    def gathered(x: torch.Tensor) -> torch.Tensor:
        whole = x.new_empty(ranks * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(whole, x)
        return whole

    def sharded_norm() -> torch.Tensor:
        squares = summed(part.float().square().sum(-1, keepdim=True))
        return part * torch.rsqrt(squares / (ranks * part.shape[1]) + 1e-6).to(part.dtype)

    def argmax() -> torch.Tensor:
        pairs = gathered(torch.stack([values, ids.float()])[None])
        return pairs[:, 1].gather(0, pairs[:, 0].argmax(0, keepdim=True))[0]

    # NCCL sums in place, so it is timed on zeros, which spares it a copy.
    for codec, tolerance in {None: 0.02, "int8": 0.03, "int6": 0.06, "int4": 0.2}.items():
        yield Case(
            f"all_reduce {codec or ''}",
            lambda codec=codec: communicator.all_reduce(x, codec=codec),
            lambda: summed(x.clone()),
            lambda: summed(zeros),
            tolerance,
        )
    yield Case(
        "all_reduce_norm",
        lambda: communicator.all_reduce_norm(x, weight, residual=ours_residual)[0],
        lambda: nybble.rms_norm(summed(x.clone()), weight, residual=their_residual)[0],
        lambda: nybble.rms_norm(summed(zeros), weight, residual=their_residual)[0],
    )
    yield Case("sharded_rms_norm", lambda: communicator.sharded_rms_norm(part), sharded_norm)
    yield Case("all_gather", lambda: communicator.all_gather(part, axis=0), lambda: gathered(part), tolerance=0)
    yield Case("all_argmax", lambda: communicator.all_argmax(values, ids), argmax, tolerance=0)


def microseconds(work: Work, calls: int, on_gpu: bool) -> float:
    def repeat() -> None:
        for _ in range(calls):
            work()

    run, wait = repeat, torch.cuda.synchronize if on_gpu else lambda: None
    work()
    if on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            repeat()
        run = graph.replay
    times = []
    for _ in range(7):
        dist.barrier()
        run()  # which brings the ranks into step
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    slowest = torch.tensor(statistics.median(times))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024], help=f"rows of {HIDDEN}")
    parser.add_argument("--calls", type=int, default=500, help="in each timed run")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    device, backend = ("cpu", "gloo") if options.cpu else (f"cuda:{os.environ['LOCAL_RANK']}", "nccl")
    if not options.cpu:
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    torch.manual_seed(dist.get_rank())
    report = print if dist.get_rank() == 0 else lambda line: None

    max_bytes = 2 * HIDDEN * max(options.tokens)  # so that no size goes to NCCL on both sides
    with (
        nybble.Communicator(dist.group.WORLD, device=device, max_bytes=max_bytes) as communicator,
        torch.device(device),
    ):
        report(f"{communicator}{'' if options.cpu else f', {torch.cuda.get_device_name()}'}, torch {torch.__version__}")
        report(f"{'op':<18}{'tokens':>7}{'nybble us':>12}{backend + ' us':>12}{'ratio':>8}")
        for tokens in options.tokens:
            for case in cases(communicator, tokens):
                result, expected = case.ours().double(), case.theirs().double()
                if not (result - expected).norm() <= case.tolerance * expected.norm():
                    raise SystemExit(f"{case.name} differs from {backend} at {tokens} tokens")
                ours, theirs = (
                    microseconds(work, options.calls, not options.cpu)
                    for work in (case.ours, case.timed or case.theirs)
                )
                communicator.check()
                report(f"{case.name:<18}{tokens:>7}{ours:>12.1f}{theirs:>12.1f}{theirs / ours:>8.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
