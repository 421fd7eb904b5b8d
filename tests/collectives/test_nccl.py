"""How ranks join through NCCL, with a stand-in for the library. tests/ranks/test_gpu.py has the real one."""

import os
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from nybble.collectives import exchanges, nccl
from support.collectives.threads import on_threads
from support.errors import refused

DEVICE = SimpleNamespace(current=nullcontext, index=0, stream_handle=0, synchronize=lambda: None)


class Library:
    """The call `hanging` waits, as for a rank that has died, and `failing` fails."""

    def __init__(self):
        self.hanging = self.failing = None
        self.hangs, self.aborted, self.interfaces = threading.Event(), threading.Event(), {}

    def __getattr__(self, name):
        def call(*_):
            self.interfaces[name] = os.environ.get("NCCL_SOCKET_IFNAME")
            if name == self.hanging:
                self.hangs.set()
                self.aborted.wait(10)
            elif name == "ncclCommAbort":
                self.aborted.set()
            return b"no luck" if name == "ncclGetErrorString" else int(name == self.failing)

        return call


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(nccl, "library", lambda: library)
    monkeypatch.setattr(nccl, "DeviceArray", SimpleNamespace(empty=lambda shape, *_: Scratch(shape, np.float32)))
    monkeypatch.setenv("NYBBLE_COLLECTIVES", "nccl")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    yield library
    library.aborted.set()


class Scratch(np.ndarray):
    address = 0


@pytest.mark.parametrize("call", ["ncclCommInitRank", "ncclAllReduce"])
def test_a_rank_that_dies_meanwhile_ends_the_wait(library, call):
    def gather(item):
        if library.hangs.is_set():
            raise RuntimeError("rank 1 is dead")
        return [item, item]

    library.hanging = call
    with refused("rank 1 is dead", RuntimeError):
        exchanges.connect(0, 2, gather, DEVICE)
    assert "ncclAllGather" not in library.interfaces or library.aborted.is_set()
    assert call == "ncclCommInitRank" or library.aborted.wait(10)  # or its kernel would spin for ever


def test_a_failure_is_raised_without_waiting_for_the_others(library):
    library.failing = "ncclCommInitRank"
    with refused("ncclCommInitRank failed: no luck", RuntimeError):
        exchanges.connect(0, 2, lambda item: [item, False], DEVICE)


@pytest.mark.parametrize("chosen", [None, "eth7"])
def test_it_listens_on_loopback_unless_told_otherwise(library, monkeypatch, chosen):
    if chosen:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", chosen)
    exchanges.connect(0, 2, lambda item: [item, item], DEVICE)
    assert library.interfaces["ncclGetUniqueId"] == library.interfaces["ncclCommInitRank"] == (chosen or "lo")
    assert os.environ.get("NCCL_SOCKET_IFNAME") == chosen


@pytest.mark.parametrize(("size", "is_invariant"), [(2, True), (3, False)])
def test_only_two_terms_have_one_sum_in_any_order(library, size, is_invariant):
    joined = on_threads(size, lambda rank, gather: exchanges.connect(rank, size, gather, DEVICE))
    assert [exchange.is_batch_invariant for exchange in joined] == [is_invariant] * size
