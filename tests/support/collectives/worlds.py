"""The ranks that one process drives, with bare memory and streams: on a GPU, or on an emulated one."""

import ctypes
import mmap
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import sha256

import numpy as np
from cuda.bindings import driver as cu
from numpy.lib.array_utils import byte_bounds

import emulator
import nybble
from nybble import _core
from nybble.collectives import ipc
from nybble.runtime import driver
from support.collectives import steps
from support.collectives.threads import on_threads


class World:
    """`local` lists this process's ranks: all of them, or one that reaches the others by `all_gather`.

    While one rank's kernel waits, freeing memory or loading another kernel would stall its peers. So everything is put
    in place first, and then each call is issued for all ranks before the next.
    """

    is_emulated, patience = False, 1.0  # the timeout when a peer is to be found dead

    def __init__(self, ranks, rank=None, all_gather=None):
        self.ranks, self.local = ranks, range(ranks) if rank is None else [rank]
        self.all_gather = all_gather
        self.device, self.memory = driver.Device.get(0), []
        self.streams = {rank: self.new_stream() for rank in self.local}

    def new_stream(self):
        return int(self.device._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def synchronize(self):
        ipc.finish_work(self.device)

    def capture(self, rank, work):
        """A function that replays the work."""
        call, stream = self.device._call, self.streams[rank]
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        finally:
            graph = call(cu.cuStreamEndCapture, stream)
        executable = call(cu.cuGraphInstantiate, graph, 0)
        call(cu.cuGraphUpload, executable, stream)
        return partial(call, cu.cuGraphLaunch, executable, stream)

    def meet(self):
        """Waits for the GPU, and for the other processes."""
        self.synchronize()
        if self.all_gather:
            self.all_gather(None)

    @contextmanager
    def communicators(self, timeout=20, **options):
        make = partial(nybble.Communicator, timeout=timeout, **options)
        made = [make(self.all_gather)] if self.all_gather else on_threads(self.ranks, lambda _, gather: make(gather))
        assert [(each.rank, each.size) for each in made] == [(rank, self.ranks) for rank in self.local]
        with ExitStack() as stack:
            yield {each.rank: stack.enter_context(each) for each in made}
        self.memory.clear()

    def put(self, array):
        """With the strides and the alignment of the array."""
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        self.memory.append(self.device.allocate(low % 16 + high - low, "a test"))
        address = self.memory[-1].address + low % 16
        self.device.upload(address, np.frombuffer(ctypes.string_at(low, high - low), np.uint8))
        return _core.View.from_address(address, array.shape, array.dtype.name, 0, array.strides)

    def get(self, view):
        array = np.empty(view.shape, view.dtype)
        if array.size:
            self.device.download(array, view.address)
        return array

    def prepare(self, communicator, step):
        """The call as a function, and the views of its results."""
        rank = communicator.rank
        arguments, options = steps.mapped(self.put, (step.arguments[rank], step.options[rank]))
        outs = [self.put(np.full(y.shape, 99, y.dtype)) for y in step.outputs[rank]]
        options |= {"out": outs[0] if len(outs) == 1 else outs, "stream": self.streams[rank]}
        call = partial(getattr(communicator, step.method), *arguments, **options)
        return call, [*outs, options["residual"]] if "residual" in options else outs

    def prepare_all(self, communicators, some_steps):
        """For each step, what `prepare` gives for each rank."""
        prepared = [{rank: self.prepare(each, step) for rank, each in communicators.items()} for step in some_steps]
        self.meet()
        return prepared

    def verify(self, communicators, some_steps, prepared):
        self.synchronize()
        for communicator in communicators.values():
            communicator.check()
        for step, of_ranks in zip(some_steps, prepared, strict=True):
            digests = set()
            for rank, (_, views) in of_ranks.items():
                results = list(map(self.get, views))
                digest = sha256(steps.shared_bits(step, results)).digest()
                if digest not in digests or step.method == "sharded_rms_norm":
                    steps.check(step, rank, results)
                digests |= set(self.all_gather(digest)) if self.all_gather else {digest}
            assert len(digests) == 1, f"the ranks disagree on {step}"

    def run(self, communicators, some_steps):
        prepared = self.prepare_all(communicators, some_steps)
        for of_ranks in prepared:
            for call, _ in of_ranks.values():
                call()
        self.verify(communicators, some_steps, prepared)


class EmulatedWorld(World):
    """A kernel runs within its call, so a process has one rank. Their buffers lie in memory from before the fork."""

    is_emulated, patience = True, 3.0
    SLOT, SLOTS = 9 << 20, 20

    @classmethod
    def shared_memory(cls, ranks):
        return np.frombuffer(mmap.mmap(-1, ranks * cls.SLOTS * cls.SLOT), np.uint8).reshape(ranks, cls.SLOTS, -1)

    def __init__(self, ranks, rank, all_gather, library, shared):
        table = ctypes.CDLL(library).emulated_tier
        table.restype = ctypes.c_void_p
        device, slots = emulator.EmulatedDevice(_core.override_tier(table())), iter(shared[rank])
        for slot in shared.reshape(-1, self.SLOT):  # each ends with a guard page
            guard = ctypes.c_void_p(slot[-mmap.PAGESIZE :].ctypes.data)
            assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0

        def allocate(device, nbytes):
            memory = next(slots)[: -mmap.PAGESIZE][-nbytes // 16 * 16 :]
            return driver.Buffer(memory.ctypes.data, nbytes, lambda: None)

        driver.Device.get, driver.device_count, driver.fault = lambda index: device, lambda: 1, lambda: None
        ipc.current_gpu, ipc.allocate = lambda: 0, allocate
        ipc.fill = lambda device, address, byte, nbytes: ctypes.memset(address, byte, nbytes)
        ipc.finish_work = lambda device: device.synchronize()
        ipc.export = lambda device, buffer: buffer.address.to_bytes(8)
        ipc.attach, ipc.detach = lambda device, handle: int.from_bytes(handle), lambda device, address: None
        super().__init__(ranks, rank, all_gather)

    def new_stream(self):
        return 0

    def capture(self, rank, work):
        return work
