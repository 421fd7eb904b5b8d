"""A GPU that exists only on the CPU, so that a machine without one still runs the kernels' own sources."""

import ctypes
import mmap
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nybble.runtime.driver import Buffer

HERE = Path(__file__).parent
_DTYPES = ["bfloat16", "float16", "float32"]
_libc = ctypes.CDLL(None)
_stream = ThreadPoolExecutor(1)  # runs kernels one at a time and beside the caller, as a GPU does


def build(folder):
    library = folder / "emulator.so"
    flags = "-std=c++20 -O2 -shared -fPIC -fvisibility-inlines-hidden -fno-strict-aliasing -U_FORTIFY_SOURCE"
    checks = "-fsanitize=alignment,bounds,shift -fsanitize-undefined-trap-on-error"
    tier = "-DNYBBLE_TIER=emulated -DNYBBLE_TIER_VERSION=90"
    includes = [f"-I{HERE}", f"-I{HERE.parents[1] / 'cuda'}"]
    options = f"{flags} {checks} {tier}".split()
    subprocess.run([os.environ.get("CXX", "c++"), *options, *includes, *HERE.glob("*.cpp"), "-o", library], check=True)
    return ctypes.CDLL(library)


class EmulatedDevice:
    """Stands in for `nybble.runtime.driver.Device`. New memory is full of NaN, and ends at a guard page."""

    index, name, tier = 0, "an emulated GPU", "emulated"
    stream = stream_handle = None

    def __init__(self, library, multiprocessors=3, shared_memory=227 * 1024):
        self.multiprocessors, self.shared_memory = multiprocessors, shared_memory
        self.lock = threading.RLock()
        self.kernels = SimpleNamespace(pack=self._pack, decode=self._decode)
        self._library = library

    def allocate(self, nbytes, purpose=None):
        padded = -(-nbytes // 16) * 16
        size = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        memory[:] = 0xFF
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + size), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return Buffer(memory.ctypes.data + size - padded, nbytes, lambda: _stream.submit(len, memory))

    allocate_pinned = allocate

    def upload(self, address, array):
        data = np.ascontiguousarray(array).tobytes()
        _stream.submit(ctypes.memmove, address, data, len(data))

    def download(self, array, address):
        _stream.submit(ctypes.memmove, array.ctypes.data, address, array.nbytes).result()

    def zero(self, buffer):
        _stream.submit(ctypes.memset, buffer.address, 0, buffer.nbytes)

    def copy(self, target, source):
        _stream.submit(ctypes.memmove, target.address, source.address, source.nbytes)

    def record(self):
        return _stream.submit(int)

    def synchronize(self):
        self.record().result()

    def _pack(self, view, target, first_row, row_step, stream):
        arguments = (view.address, _DTYPES.index(view.dtype), *view.shape, *view.strides, target, first_row, row_step)
        _stream.submit(self._library.pack, *map(ctypes.c_int64, arguments))

    def _decode(self, launch, blocks, stream):
        _stream.submit(self._library.decode, launch, blocks)
