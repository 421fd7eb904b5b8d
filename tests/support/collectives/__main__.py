"""Runs scenarios in a fresh process, which forks its ranks: SETUP RANKS SCENARIO,... [the emulator's library]

Each rank prints a line of JSON for each scenario, with a traceback if it failed.
"""

import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from multiprocessing.connection import wait

from support.collectives import scenarios, worlds

setup, ranks, names = sys.argv[1], int(sys.argv[2]), sys.argv[3].split(",")
forks = multiprocessing.get_context("fork")


def run(module, argument):
    """Processes are out of step after a failure, so they stop there."""
    faulthandler.enable()
    for name in names:
        start, failure = time.monotonic(), None
        try:
            getattr(module, name)(argument)
        except Exception:
            failure = traceback.format_exc()[-3000:]
        os.write(1, f"{json.dumps([name, failure, round(time.monotonic() - start, 1)])}\n".encode())
        if failure and setup != "streams":
            os._exit(1)


def fork(work):
    processes = [forks.Process(target=work, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    while alive := [process for process in processes if process.is_alive()]:
        wait([process.sentinel for process in alive], 0.1)
        if any(process.exitcode not in (None, 0, -signal.SIGKILL) for process in processes):
            for process in alive:
                process.kill()


def all_gather(rank, item):
    for peer in range(ranks):
        queues[rank][peer].put(item)
    return [queues[peer][rank].get() for peer in range(ranks)]


def join_gloo(store, rank):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    run(over_gloo, setup.removeprefix("gloo-"))


queues = [[forks.SimpleQueue() for _ in range(ranks)] for _ in range(ranks)]
if setup == "streams":
    run(scenarios, worlds.World(ranks))
elif setup == "processes":
    fork(lambda rank: run(scenarios, worlds.World(ranks, rank, partial(all_gather, rank))))
elif setup == "emulated":
    shared = worlds.EmulatedWorld.shared_memory(ranks)
    fork(lambda rank: run(scenarios, worlds.EmulatedWorld(ranks, rank, partial(all_gather, rank), sys.argv[4], shared)))
else:
    import torch

    from support.collectives import over_gloo

    with tempfile.TemporaryDirectory() as folder:
        fork(partial(join_gloo, f"{folder}/store"))
