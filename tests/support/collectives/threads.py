"""Ranks as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import nybble


def on_threads(ranks, work):
    """The results of work(rank, all_gather) for each rank."""
    barrier, items = threading.Barrier(ranks, timeout=60), [None] * ranks

    def all_gather(rank, item):
        barrier.wait()
        items[rank] = item
        barrier.wait()
        return list(items)

    def run(rank):
        try:
            return work(rank, partial(all_gather, rank))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank) for rank in range(ranks)]
    errors = [error for future in futures if (error := future.exception())]
    if errors:  # those that the first one caused come last
        raise min(errors, key=lambda error: isinstance(error.__cause__ or error, threading.BrokenBarrierError))
    return [future.result() for future in futures]


def on_host_ranks(ranks, work):
    """The results of work(communicator) for each rank."""
    return on_threads(ranks, lambda _, all_gather: work(nybble.Communicator(all_gather, device="cpu")))
