"""The memory that a model needs, and how much the host can give it."""

import ctypes
import gc
import re
from collections.abc import Iterator
from contextlib import suppress
from math import inf, prod
from pathlib import Path

from nybble.layers import Architecture, Cache, find

_ROOT = Path("/")  # of /proc and /sys


def parameters(architecture: Architecture) -> int:
    return sum(prod(tensor.shape) for tensor in architecture.tensors())


def cached_values(architecture: Architecture, *, sliding: bool) -> int:
    """The number of elements that each token adds to the KV caches with a window, or to those without."""
    caches = (cache for cache in set(find(Cache, architecture)) if cache.kind == "paged")
    return sum(prod(cache.shape) // cache.ratio for cache in caches if bool(cache.window) == sliding)


def check_host_memory(architecture: Architecture, extra: int = 0) -> None:
    """Refuse a model whose float32 weights, with `extra` bytes that loading holds, cannot fit the host.

    Linux grants such allocations, and kills the process without a word once it has filled them.
    """
    needed = 4 * parameters(architecture) + extra
    if needed <= available():
        return
    gc.collect()  # an earlier model may be garbage, or freed but still in the C library's heap
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    if needed > (room := available()):
        raise MemoryError(
            f"the model needs {size_text(needed)} of memory on the CPU, which holds weights in float32, but only "
            f"{size_text(room)} is available"
        )


def available() -> float:
    """The most bytes that this process could still get, from the machine and within its cgroups' limits.

    This errs on the high side: swap counts, and so does all that is not anonymous memory, which Linux may reclaim.
    """
    host = {key: 1024 * value for key, value in _table(_ROOT / "proc/meminfo").items()}
    swap = host.get("SwapFree", 0)
    machine = host.get("MemTotal", inf) - host.get("Active(anon)", 0) - host.get("Inactive(anon)", 0) + swap
    return max(0, min([machine, *_room_in_cgroups(swap)]))


def size_text(size: float) -> str:
    unit, scale = next((pair for pair in (("GiB", 2**30), ("MiB", 2**20)) if size >= pair[1]), ("KiB", 2**10))
    return f"{size / scale:,.1f} {unit}"


def _room_in_cgroups(swap: int) -> Iterator[float]:
    """For the process's group and each above it. A container may see only its own group, mounted as the root."""
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _read(_ROOT / "proc/self/cgroup"), re.MULTILINE):
        for level in (Path(group), *Path(group).parents):
            if not controllers:  # version 2
                folder = _ROOT / "sys/fs/cgroup" / level
                stat = _table(folder / "memory.stat")
                held = stat.get("active_anon", 0) + stat.get("inactive_anon", 0)
                allowed = _number(folder / "memory.swap.max", inf) - _number(folder / "memory.swap.current", 0)
                yield _number(folder / "memory.max", inf) - held + max(0, min(swap, allowed))
            elif "memory" in controllers.split(","):
                stat = _table(_ROOT / "sys/fs/cgroup/memory" / level / "memory.stat")
                held = stat.get("total_active_anon", 0) + stat.get("total_inactive_anon", 0)
                yield stat.get("hierarchical_memory_limit", inf) - held + swap
                yield stat.get("hierarchical_memsw_limit", inf) - held - stat.get("total_swap", 0)


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"^([\w()]+):? +(\d+)", _read(path), re.MULTILINE)}


def _number(path: Path, default: float) -> float:
    text = _read(path).strip()
    return int(text) if text.isdigit() else default


def _read(path: Path) -> str:
    """Empty where the file is absent or hidden, which then sets no limit."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
