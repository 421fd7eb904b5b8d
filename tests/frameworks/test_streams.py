"""Order, graphs, threads and leaks, in the frameworks whose callers handle streams themselves."""

import gc
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda.bindings import driver as cu

import nybble
from nybble.frameworks.streams import handle_of
from support.errors import refused
from support.frameworks import STREAMED, cuda, error, in_each, normal, product, swiglu
from support.weights import random_weight

N = 384
TOLERANCE = 1e-2
# The second is staged in scratch, and keeps its gate there too.
PRODUCTS = pytest.mark.parametrize(("k", "gated"), [(7168, False), (208, True)], ids=["direct", "scratch"])


class Product:
    def __init__(self, framework, k, gated):
        weights, matrices = zip(*(random_weight("nvfp4", N, k, seed) for seed in range(1 + gated)), strict=True)
        self.framework, self.gated, self.values = framework, gated, np.concatenate(matrices)
        self.weights = [framework.weight(w) for w in weights]

    def launch(self, stream, x, out):
        return self.framework.linear_on(stream, x, self.weights, activation="swiglu" if self.gated else None, out=out)

    def error(self, y, x):
        h = product(x, self.values)
        return error(self.framework.get(y), swiglu(h) if self.gated else h)


@in_each(STREAMED)
@PRODUCTS
def test_a_call_waits_for_its_own_stream_and_no_other(framework, k, gated):
    task, old, new = Product(framework, k, gated), normal(4, k, seed=1), normal(4, k, seed=2)
    x, source = framework.put(old), framework.put(new)
    # Streams share a few hardware queues, so one wrong stream might be held up by chance, but not three.
    (right, handle), *others = (framework.new_stream() for _ in range(4))
    streams = [*(stream for stream, _ in others), right]
    outs, warm = ([framework.poisoned(4, N) for _ in streams] for _ in range(2))
    for stream, out in zip(streams, warm, strict=True):  # loading a kernel may wait for all streams
        task.launch(stream, x, out)
    torch.cuda._sleep(1)
    cuda(cu.cuCtxSynchronize)
    gc.collect()  # and so may freeing memory

    with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
        torch.cuda._sleep(800_000_000)
    cuda(cu.cuMemcpyDtoDAsync, framework.address(x), framework.address(source), new.nbytes, handle)
    for stream, out in zip(streams, outs, strict=True):
        task.launch(stream, x, out)

    assert task.error(outs[-1], new) < TOLERANCE
    assert any(task.error(out, old) < TOLERANCE for out in outs[:-1])


@in_each(STREAMED)
@PRODUCTS
def test_a_graph_replays_with_new_inputs_after_larger_calls(framework, k, gated):
    task, inputs, (stream, handle) = Product(framework, k, gated), normal(100, k), framework.new_stream()
    x, out, xs, ys = (
        framework.poisoned(1, k),
        framework.poisoned(1, N),
        framework.put(inputs),
        framework.poisoned(100, N),
    )
    large, large_out = framework.put(normal(512, k, seed=1)), framework.poisoned(512, N)
    task.launch(stream, x, out)
    cuda(cu.cuCtxSynchronize)
    gc.collect()  # nothing may be freed during a capture
    replay = framework.capture(stream, lambda: task.launch(stream, x, out))

    task.launch(stream, large, large_out)
    # These would be given the graph's scratch, had it gone back to the stream's pool.
    bystanders = [task.launch(stream, large if i else xs, None) for i in range(2)]
    one = framework.put(inputs[:1])
    bystanders += [task.launch(stream, one, None) for _ in range(16)]
    before = [framework.get(array).tobytes() for array in bystanders]
    for i in range(len(inputs)):
        cuda(cu.cuMemcpyDtoDAsync, framework.address(x), framework.address(xs) + i * 2 * k, 2 * k, handle)
        replay()
        cuda(cu.cuMemcpyDtoDAsync, framework.address(ys) + i * 2 * N, framework.address(out), 2 * N, handle)

    assert task.error(ys, inputs) < TOLERANCE
    assert [framework.get(array).tobytes() for array in bystanders] == before


@in_each(STREAMED)
@PRODUCTS
def test_two_threads_on_two_streams_agree_with_serial_calls(framework, k, gated):
    task, inputs = Product(framework, k, gated), [normal(3, k, seed=seed) for seed in range(2)]
    xs, streams = [framework.put(x) for x in inputs], [framework.new_stream()[0] for _ in inputs]
    serial = [task.launch(streams[0], x, framework.poisoned(3, N)) for x in xs]
    outs, start = [[framework.poisoned(3, N) for _ in range(8)] for _ in xs], threading.Barrier(2)

    def work(stream, x, targets):
        start.wait(60)
        for out in targets * 50:
            task.launch(stream, x, out)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, streams, xs, outs))
    for x, expected, targets in zip(inputs, serial, outs, strict=True):
        assert task.error(expected, x) < TOLERANCE
        assert {framework.get(out).tobytes() for out in targets} == {framework.get(expected).tobytes()}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@in_each(STREAMED)
def test_100_000_calls_leak_nothing(framework):
    tasks = [(Product(framework, k, k == 208), framework.put(normal(1, k))) for k in (256, 208)]
    (stream, _), out = framework.new_stream(), framework.poisoned(1, N)

    def usage_after(calls):
        for i in range(calls):
            task, x = tasks[i % 8 == 0]
            task.launch(stream, x, None if i % 1000 == 1 else out)
        cuda(cu.cuCtxSynchronize)
        gc.collect()
        cuda(cu.cuCtxSynchronize)
        references = [sys.getrefcount(a) for a in (out, tasks[0][1], *tasks[0][0].weights[0]._arrays)]
        return framework.bytes_in_use(), references, sys.getallocatedblocks(), resident_bytes()

    before, after = usage_after(4_000), usage_after(100_000)
    assert after[0] <= before[0]
    assert after[1] == before[1]
    assert after[2] - before[2] < 1000
    assert after[3] - before[3] < 3_000_000  # the smallest block of malloc, lost in each call, would be more


@in_each(["numpy", "torch", "dlpack"])
def test_calls_on_the_host_keep_no_objects(framework):
    x, out = framework.put(normal(1, 32)), framework.poisoned(1, 8)
    w = framework.weight(random_weight("nvfp4", 8, 32)[0])

    def usage_after(calls):
        for _ in range(calls):
            nybble.linear(x, w, out=out)
        gc.collect()
        return [sys.getrefcount(array) for array in (x, out, *w._arrays)], sys.getallocatedblocks()

    before, after = usage_after(100), usage_after(2000)
    assert after[0] == before[0]
    assert after[1] - before[1] < 500


@in_each(["torch-gpu", "cupy"])
def test_a_named_stream_comes_before_the_current_one(framework):
    task, x, out = Product(framework, 208, False), normal(2, 208), framework.poisoned(2, N)
    (stream, handle), source = framework.new_stream(), framework.put(x)
    nybble.linear(source, task.weights, out=framework.poisoned(2, N), stream=stream)
    cuda(cu.cuCtxSynchronize)
    gc.collect()
    # Only the named stream is captured, so a launch on any other would fill `out` at once.
    cuda(cu.cuStreamBeginCapture, handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        nybble.linear(source, task.weights, out=out, stream=stream)
    finally:
        graph = cuda(cu.cuStreamEndCapture, handle)
    assert np.isnan(task.error(out, x))
    cuda(cu.cuGraphLaunch, cuda(cu.cuGraphInstantiate, graph, 0), handle)
    assert task.error(out, x) < TOLERANCE
    with refused("stream= needs out="):
        nybble.linear(source, task.weights, stream=stream)


@in_each(["cuda-python"])
def test_out_needs_a_stream_where_none_is_current(framework):
    with refused("pass stream= along with out="):
        nybble.linear(
            framework.put(normal(1, 256)), Product(framework, 256, False).weights, out=framework.poisoned(1, N)
        )


@pytest.mark.parametrize(
    "stream",
    [
        77,
        cu.CUstream(77),
        SimpleNamespace(__cuda_stream__=lambda: (0, 77)),
        SimpleNamespace(__cuda_stream__=(0, 77)),
        SimpleNamespace(cuda_stream=77),
        SimpleNamespace(ptr=77),
    ],
    ids=["handle", "driver", "protocol", "old protocol", "torch", "cupy"],
)
def test_kinds_of_stream(stream):
    assert handle_of(stream) == 77


@pytest.mark.parametrize("stream", [-1, True, "default", 1.0])
def test_what_is_no_stream(stream):
    with refused("must be a CUDA stream", TypeError):
        handle_of(stream)
