"""A GPU that exists only on the CPU, so that a machine without one still runs the kernels' own sources."""

import ctypes
import fcntl
import mmap
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np

from nybble import _core
from nybble.runtime.driver import Buffer, Device

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
_libc = ctypes.CDLL(None)


class _Stream:
    """Runs kernels one at a time and beside the caller, as a GPU does.

    Finalizers submit work, and the collector may call one within `submit`, which would deadlock an executor.
    """

    def __init__(self):
        self._start()
        os.register_at_fork(after_in_child=self._start)  # the ranks of a collective are forked

    def _start(self):
        self._jobs = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, function, *arguments):
        self._jobs.put((future := Future(), partial(function, *arguments)))
        return future

    def _work(self):
        while True:
            self._run(*self._jobs.get())

    @staticmethod
    def _run(future, job):
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)


_stream = _Stream()

# These tiers have tests only of what is particular to them, so they compile no more. The others have every family.
_FAMILIES = {
    70: [
        "calibration",
        "compression",
        "heads",
        "indexer",
        "linear",
        "listed",
        "megakernel",
        "moe",
        "ngram",
        "rows",
        "sequences",
        "serving",
        "weights",
    ],
    75: ["sampling"],
    120: ["linear", "moe", "rows"],
}


def load(folder, version):
    """The address of the table of launchers for this compute capability. The first process to ask compiles it."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "emulator.so").exists():
            _build(folder, version)
    table = ctypes.CDLL(folder / "emulator.so").emulated_tier
    table.restype = ctypes.c_void_p
    return table()


def _optimization(family, version):
    """-O1 takes twice as long to compile as -Og. That pays only for the tiers and families with long tests."""
    if family == "scheduler":
        return "-O2"
    is_brief = version in _FAMILIES or family in ("rows", "sampling", "serving", "tier", "weights")
    return "-Og" if is_brief else "-O1"


def _build(folder, version):
    subprocess.run([sys.executable, ROOT / "cmake/tables.py", folder / "tables.h"], check=True)
    flags = "-std=c++20 -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off"
    checks = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
    versions = " ".join(f"-DNYBBLE_TIER_{name}={version}" for name in ("VERSION", "OLDEST", "NEWEST"))
    tier = f"-DNYBBLE_TIER=emulated {versions} -DNYBBLE_EMULATE_FP4"
    includes = [f"-I{path}" for path in (HERE, ROOT / "cuda", folder)]
    command = [os.environ.get("CXX", "c++"), *f"{flags} {checks} {tier}".split(), *includes]

    def compile_one(family):
        level = _optimization(family, version)
        subprocess.run([*command, level, "-c", HERE / f"{family}.cpp", "-o", folder / f"{family}.o"], check=True)
        return folder / f"{family}.o"

    everything = sorted(source.stem for source in HERE.glob("*.cpp"))
    families = [*_FAMILIES[version], "scheduler", "tier"] if version in _FAMILIES else everything
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        link = [*command, "-shared", *pool.map(compile_one, families), "-o"]
    stubs = _stubs(link, folder / "partial.so") if version in _FAMILIES else []
    subprocess.run([*link, folder / "emulator.so", *stubs], check=True)


def _stubs(link, trial):
    """The linker's flags that make each missing launcher raise an error."""
    subprocess.run([*link, trial], check=True)
    missing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", trial], text=True).split()
    return [f"-Wl,--defsym={name}=left_out" for name in missing if "nybble" in name]


def _protect(address, nbytes, access):
    assert _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), access) == 0


class EmulatedDevice:
    """Stands in for `nybble.runtime.driver.Device`. New memory is full of NaN, and ends at a guard page."""

    index, name, tier, has_watchdog = 0, "an emulated GPU", "emulated", False
    stream, stream_handle = _core.Stream(0, 0), 0
    granularity, out_of_memory = mmap.PAGESIZE, Device.out_of_memory

    def __init__(self, kernels, multiprocessors=3, shared_memory=227 * 1024):
        self.multiprocessors, self.shared_memory = multiprocessors, shared_memory
        self.lock = threading.RLock()
        self.kernels = SimpleNamespace(
            decode=partial(_stream.submit, kernels.decode),
            linear_tiles=kernels.linear_tiles,
            has_bf16=kernels.has_bf16,
        )

    def allocate(self, nbytes, purpose=None):
        padded = -(-nbytes // 16) * 16
        size = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        memory[:] = 0xFF
        _protect(memory.ctypes.data + size, mmap.PAGESIZE, 0)
        return Buffer(memory.ctypes.data + size - padded, nbytes, lambda: _stream.submit(len, memory))

    allocate_pinned = allocate_shared = allocate

    # Only launches call these three, so they are in the stream's thread already.

    def clear_bytes(self, address, nbytes, stream):
        ctypes.memset(address, 0, nbytes)

    def copy_on(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    def await_nonzero(self, address, stream):
        while not ctypes.c_int32.from_address(address).value:
            os.sched_yield()

    def memory(self):
        return 1 << 32, 1 << 32

    def reserve(self):
        memory = np.frombuffer(mmap.mmap(-1, self.memory()[1], mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
        _protect(memory.ctypes.data, memory.nbytes, 0)
        return Buffer(memory.ctypes.data, memory.nbytes, lambda: _stream.submit(len, memory))

    def map(self, addresses, offset, nbytes, purpose):
        def unmap():
            _stream.submit(lambda: _protect(addresses.address + offset, nbytes, 0))

        _stream.submit(_protect, addresses.address + offset, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)
        _stream.submit(ctypes.memset, addresses.address + offset, 0xFF, nbytes)
        return Buffer(addresses.address + offset, nbytes, unmap)

    def launch(self, launch):
        _stream.submit(launch.enqueue, 0).result()

    def capture(self, launches):
        return SimpleNamespace(replay=lambda: [self.launch(launch) for launch in launches])

    def upload(self, address, array):
        data = np.ascontiguousarray(array).tobytes()
        _stream.submit(ctypes.memmove, address, data, len(data))

    def download(self, array, address):
        _stream.submit(ctypes.memmove, array.ctypes.data, address, array.nbytes).result()

    def zero(self, address, nbytes):
        _stream.submit(ctypes.memset, address, 0, nbytes)

    def copy(self, target, source, nbytes):
        _stream.submit(ctypes.memmove, target, source, nbytes)

    def copy_rows(self, target, pitch, source, width, rows, from_host):
        for row in range(rows):
            _stream.submit(ctypes.memmove, target + row * pitch, source + row * width, width)

    def record(self):
        end = _stream.submit(int)
        return SimpleNamespace(done=end.done, wait=end.result)

    def synchronize(self):
        self.record().wait()

    def current(self):
        return nullcontext()
