import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import nybble
from support.errors import refused
from support.frameworks import in_each
from support.ngram import FORMATS, oracle, random_batch, store

pytestmark = pytest.mark.timeout(120)
READY, STATUS = 0, 1


@pytest.fixture
def stored(tmp_path):
    return store(tmp_path)


def serve(table, **options):
    return table.serve(**oracle().hash | {"max_tokens": 12, "max_sequences": 3, "device": "cpu"} | options)


def fill(request_buffer, batch):
    for target, source in zip(request_buffer, batch, strict=True):
        target[: len(source)] = source
    request_buffer.offsets[len(batch[1]) :] = batch[1][-1]


def ask(server, batch):
    fill(server.request, batch)
    server.submit()
    server.wait()
    return server.rows[: len(batch[0])]


def eventually(condition):
    while not condition():
        time.sleep(1e-3)


def threads():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # it has just ended
            names.append(path.read_text())
    return names.count("nybble-ngram\n")


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_requests(tmp_path, format, dequantize):
    stored = store(tmp_path, format)
    with serve(stored.open(cache_rows=200), dequantize=dequantize) as server:
        for seed, lengths in enumerate([[5], [4, 0, 8], [], [1, 1], [12]]):
            batch = random_batch(lengths, seed)
            expected = (stored.values if dequantize else stored.raw)[oracle().ids(*batch)]
            assert_array_equal(ask(server, batch), expected, strict=True)


def test_a_client_that_uses_only_the_flags_after_the_thread_has_begun_to_nap(stored):
    with serve(stored.open(), max_sequences=1) as server:
        time.sleep(0.3)
        server.request.tokens[:2], server.request.offsets[1] = (5, 6), 2
        server.flags[READY] = 0
        eventually(lambda: server.flags[:4].view(np.int32)[0] > 0)
        assert_array_equal(server.rows[:2], stored.raw[oracle().ids([5, 6])])


def test_statistics(stored):
    batch = random_batch([5])
    with serve(stored.open()) as server:
        assert server.stats() == (0, 0, 0, 0, 0, 0)
        for _ in range(3):
            ask(server, batch)
    stats = server.stats()
    assert (stats.requests, stats.hits, stats.misses, stats.prefetched) == (3, 160, 80, 0)
    assert stats.seconds > 0


def evict(paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_rows_that_are_only_on_the_disk(stored):
    batch = random_batch([12])
    # A read that may not wait still starts the transfer, and succeeds if a fast disk ends that before the kernel looks.
    for _ in range(1000):
        evict(stored.paths)
        with serve(stored.open()) as server:
            assert_array_equal(ask(server, batch), stored.raw[oracle().ids(*batch)])
            stats = server.stats()
        if stats.cold:
            break
    assert 0 < stats.cold <= stats.misses


def test_a_full_set_gives_up_the_row_that_was_used_longest_ago(stored):
    hits = []
    with stored.open(cache_rows=8).serve(multipliers=[1, 0], sizes=[100], eos=0, max_tokens=1, device="cpu") as server:
        for row in [*range(8), 0, 8, 0, 2, 1]:
            before = server.stats().hits
            assert_array_equal(ask(server, ([row], [0, 1], [[0]]))[0, 0], stored.raw[row])
            hits.append(server.stats().hits - before)
    assert hits == [0] * 8 + [1, 0, 1, 1, 0]


def test_drafts_are_prefetched_and_malformed_ones_ignored(stored):
    batch = random_batch([2, 3])
    with serve(stored.open()) as server:
        server.draft.offsets[:] = 0, 99, -5, 2**31 - 1
        server.prefetch()
        eventually(lambda: server.flags[4])
        ask(server, random_batch([]))  # by now the thread is done with that draft
        fill(server.draft, batch)
        server.prefetch()
        eventually(lambda: server.stats().prefetched)
        assert not server.rows.any()
        for path in stored.paths:
            os.truncate(path, 0)
        assert_array_equal(ask(server, batch), stored.raw[oracle().ids(*batch)])
        assert server.stats()[:5] == (2, 80, 0, 0, 80)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2, 2, 2], "starts at 1"),
        ([0, 5, 0, 0], "must not fall"),
        ([0, 0, 0, -4], "must not fall"),
        ([0, 5, 5, 13], "ends at 13, but tokens has only 12"),
    ],
)
def test_a_malformed_request_ends_the_server(stored, offsets, message):
    with serve(stored.open()) as server:
        assert ask(server, random_batch([5])).any()
        server.request.offsets[:] = offsets
        server.submit()
        for call in (server.wait, server.submit, server.prefetch):
            with refused(message):
                call()
    assert (server.flags[READY], server.flags[STATUS], server.stats().requests) == (0, 2, 1)
    assert not server.rows.any()


def test_a_truncated_shard_ends_the_server_and_stop_reports_that_once(stored):
    server = serve(stored.open())
    os.truncate(stored.paths[1], 1)
    fill(server.request, random_batch([12]))
    server.submit()
    eventually(lambda: server.flags[STATUS])
    with refused("shard700.bin was truncated"):
        server.close()
    server.close()
    assert not server.rows.any()


@pytest.fixture
def slow_server(tmp_path):
    """Its request and its draft are eight million reads each."""
    stored, tokens = store(tmp_path, width=1), 2**19
    with serve(stored.open(cache_rows=0), max_tokens=tokens, max_sequences=1) as server:
        server.request.offsets[1] = server.draft.offsets[1] = tokens
        yield server


def test_a_stop_while_a_request_waits(slow_server):
    slow_server.submit()
    with refused("not answered yet", RuntimeError):
        slow_server.submit()
    with ThreadPoolExecutor(3) as pool:
        waiting = pool.submit(slow_server.wait)
        eventually(slow_server.rows[:4].any)
        for stopping in [pool.submit(slow_server.close) for _ in range(2)]:
            stopping.result()
        with refused("has been stopped", RuntimeError):
            waiting.result()
    assert (slow_server.flags[READY], slow_server.flags[STATUS], slow_server.stats().requests) == (0, 1, 0)
    assert not slow_server.rows.any()


def test_a_draft_gives_way_to_a_request(slow_server):
    slow_server.prefetch()
    eventually(lambda: slow_server.flags[4])
    ask(slow_server, random_batch([1]))
    assert slow_server.stats().prefetched < 2**23


def test_an_answer_outlives_a_stop_but_nothing_more_is_asked(stored):
    batch = random_batch([3])
    with serve(stored.open()) as server:
        ask(server, batch)
    server.wait()
    assert_array_equal(server.rows[:3], stored.raw[oracle().ids(*batch)])
    with refused("has been stopped", RuntimeError):
        server.submit()


def test_a_server_keeps_its_table_and_ends_as_garbage(stored):
    server, batch = serve(stored.open()), random_batch([3])
    gc.collect()
    rows, flags, server.cycle = ask(server, batch), server.flags, server
    assert threads() == 1
    del server
    gc.collect()
    assert flags[STATUS] == 1
    eventually(lambda: not threads())
    assert_array_equal(rows, stored.raw[oracle().ids(*batch)])


def test_bad_input(stored):
    table = stored.open()
    with refused("sizes add up to 2501 rows, but the table has only 2500"):
        serve(table, sizes=[2500, 1])
    for name, value in {"max_tokens": 0, "max_sequences": 2**40, "eos": -1, "device": "gpu", "sizes": [3]}.items():
        with refused(name):
            serve(table, **{name: value})
    with serve(table) as server, refused("not pinned"):
        server.wait(stream=0)


class Client:
    """One step on a stream: a draft and a request from GPU arrays, and the rows back into one."""

    def __init__(self, framework, server):
        self.framework, self.server = framework, server
        library = getattr(framework, "cupy", torch)
        self.stream, self.handle = framework.new_stream()
        pinned = [*server.request, *server.draft, server.rows]
        *self.request_buffers, self.reply = (library.from_dlpack(nybble.device_view(array)) for array in pinned)
        self.inputs, self.rows = framework.put_all(server.request), framework.put(server.rows)

    def step(self):
        for target, source in zip(self.request_buffers, self.inputs * 2, strict=True):
            target[...] = source
        self.server.prefetch(stream=self.handle)
        self.server.submit(stream=self.handle)
        self.server.wait(stream=self.handle)
        self.rows[...] = self.reply

    def run(self, step, batch):
        for target, source in zip(self.inputs, batch, strict=True):
            target[...] = self.framework.put(source)
        self.framework.get(self.inputs[0])  # which waits for the copies
        self.framework.run_on(self.stream, step)
        return self.framework.get(self.rows)


@pytest.fixture
def client(framework, stored):
    """Should the stream wait for ever, a timer stops the server, and then sets every bit that it could wait for."""
    gc.collect()  # freeing an earlier test's pinned memory would end a capture
    server = serve(stored.open(cache_rows=200), device="cuda")

    def release():
        with suppress(ValueError):
            server.close()
        server.flags[:3] = 1

    timer = threading.Timer(60, release)
    timer.start()
    yield Client(framework, server)
    timely = timer.is_alive()
    timer.cancel()
    release()
    assert timely


@in_each(["torch-gpu", "cupy"])
@pytest.mark.parametrize("in_graph", [False, True])
def test_requests_from_a_stream(framework, client, stored, in_graph):
    client.run(client.step, random_batch([4, 4, 4]))
    step = framework.capture(client.stream, client.step) if in_graph else client.step
    for seed in range(100):
        batch = random_batch([5, 0, 7], seed)
        assert_array_equal(client.run(step, batch), stored.raw[oracle().ids(*batch)])
    assert client.server.stats().requests == 101


@in_each(["torch-gpu", "cupy"])
@pytest.mark.parametrize("status", [1, 2], ids=["stopped", "failed"])
def test_a_graph_goes_on_once_the_server_has_ended(framework, client, status):
    tokens, offsets, history = random_batch([4, 4, 4])
    client.run(client.step, (tokens, offsets, history))
    replay = framework.capture(client.stream, client.step)
    if status == 1:
        client.server.close()
    for _ in range(3):
        client.run(replay, (tokens, -offsets, history))
    assert (client.server.flags[READY], client.server.flags[STATUS]) == (0, status)
