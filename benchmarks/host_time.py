"""The time that one eager call keeps the host busy, beside each framework's own matmul.

Run from the repository's root: python -m benchmarks.host_time
"""

import statistics
import time
from collections.abc import Callable

import cupy
import torch

import nybble

SIZE = 256
CALLS = 300  # few enough that the queue of launches never fills


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(31):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - began) * 1e6 / CALLS)
    return statistics.median(times)


def main() -> None:
    matrix = torch.randn(SIZE, SIZE, device="cuda", dtype=torch.float16)
    x, y, w = matrix[:1].clone(), matrix[:1].clone(), nybble.quantize(matrix, "nvfp4")
    cupy_matrix, cupy_x, cupy_y = map(cupy.from_dlpack, (matrix, x, y))
    cupy_w = w.to(cupy_x)
    calls = {
        "nybble from torch, out=": lambda: nybble.linear(x, w, out=y),
        "nybble from torch": lambda: nybble.linear(x, w),
        "torch.mm, out=": lambda: torch.mm(x, matrix, out=y),
        "nybble from CuPy, out=": lambda: nybble.linear(cupy_x, cupy_w, out=cupy_y),
        "nybble from CuPy": lambda: nybble.linear(cupy_x, cupy_w),
        "cupy.matmul, out=": lambda: cupy.matmul(cupy_x, cupy_matrix, out=cupy_y),
    }
    print(nybble.device_info().name)
    for label, call in calls.items():
        print(f"{label:<24} {microseconds(call):>5.1f} us")


if __name__ == "__main__":
    main()
