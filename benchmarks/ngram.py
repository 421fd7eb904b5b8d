"""The time from submitting a request of 5 tokens to an n-gram server until its 80 rows are there.

Run from the repository's root: python -m benchmarks.ngram
It writes a random table of 0.4 GB to the temporary folder. With a GPU and CuPy it also times requests from a graph.
"""

import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import nybble
from nybble.ngram.server import NgramServer
from nybble.runtime import driver

TOKENS, HEADS, WIDTH, REQUESTS = 5, 16, 160, 1000
SIZES = [150_001 + 2 * head for head in range(HEADS)]
HASH = {"multipliers": [23703573157769, 20109073645365, 8052911324071], "sizes": SIZES, "eos": 0}
ROW_BYTES = {"fp8": WIDTH, "IQ4_NL": WIDTH // 32 * 18}
TARGET = 50


def write_table(path: Path, format: str) -> None:
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for size in SIZES:
            file.write(rng.integers(0, 0x40, size * ROW_BYTES[format], np.uint8).tobytes())  # finite in both formats
        file.flush()
        os.fsync(file.fileno())


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_host(
    server: NgramServer, requests: Iterable[np.ndarray], before: Callable[[], None] = lambda: None
) -> list[float]:
    times = []
    for tokens in requests:
        before()
        server.request.tokens[:] = tokens
        began = time.perf_counter()
        server.submit()
        server.wait()
        times.append((time.perf_counter() - began) * 1e6)
    return times


def from_graph(server: NgramServer, requests: np.ndarray) -> list[float]:
    """Each time is the mean of 50 requests in one graph, with the copies of their tokens out and their rows back."""
    import cupy

    request, reply = (cupy.from_dlpack(nybble.device_view(array)) for array in (server.request.tokens, server.rows))
    tokens, rows, times = cupy.asarray(requests[:50]), cupy.empty_like(reply), []
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for each in tokens:
            request[...] = each
            server.submit(stream=stream)
            server.wait(stream=stream)
            rows[...] = reply
        graph = stream.end_capture()
        for _ in range(41):
            began = time.perf_counter()
            graph.launch(stream)
            stream.synchronize()
            times.append((time.perf_counter() - began) * 1e6 / len(tokens))
    return times[1:]


def measure(path: Path, format: str, dequantize: bool) -> None:
    table = nybble.NgramTable(path, format=format, width=WIDTH, rows=sum(SIZES))
    first, second = np.random.default_rng(1).integers(1, 248320, (2, REQUESTS, TOKENS), np.int32)
    with table.serve(**HASH, max_tokens=TOKENS, dequantize=dequantize) as server:
        server.request.offsets[1] = TOKENS

        def report(label: str, run: Callable[[], list[float]]) -> None:
            before, times, after = server.stats(), run(), server.stats()
            requests, hits, misses, cold, _, seconds = np.subtract(after, before)
            print(
                f"{format:<7}{server.rows.dtype.name:<8}{label:<20}{np.median(times):>8.1f}"
                f"{np.percentile(times, 99):>9.1f}{seconds * 1e6 / requests:>9.1f}"
                f"{hits / (hits + misses):>7.0%}{cold / (hits + misses):>6.0%}"
            )

        path.read_bytes()
        report("page cache", lambda: from_host(server, first))
        report("cached", lambda: from_host(server, first))
        if driver.device_count() and importlib.util.find_spec("cupy"):
            report("cached, in a graph", lambda: from_graph(server, first))
        report("disk", lambda: from_host(server, second[:100], lambda: evict(path)))


def main() -> None:
    print(f"{nybble.device_info().name if driver.device_count() else 'No GPU'}, {os.cpu_count()} cores")
    print(f"Microseconds; a cached request should take at most {TARGET}. `thread` is the server's own mean.")
    print(f"{'table':<7}{'reply':<8}{'rows from':<20}{'median':>8}{'99%':>9}{'thread':>9}{'hits':>7}{'cold':>6}")
    with tempfile.TemporaryDirectory() as folder:
        for format in ROW_BYTES:
            write_table(path := Path(folder) / "table.bin", format)
            for dequantize in (False, True):
                measure(path, format, dequantize)


if __name__ == "__main__":
    main()
