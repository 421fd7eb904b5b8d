"""Timing kernels by the replay of a CUDA graph, which leaves the host out."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def replay_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of one of the calls."""
    for _ in range(2):  # compiling and tuning cannot be captured
        calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(9):
        time.sleep(0.01)  # so that every kernel meets the same clocks, and none is held back by the power limit
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)
