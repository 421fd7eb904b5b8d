"""`nybble info`."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, Annotated

from typer import Argument

import nybble
from nybble import _core
from nybble.cli import options
from nybble.cli.model_info import model_info

if TYPE_CHECKING:
    from nybble.runtime.driver import Device

_OLDEST_DRIVER = 12_000  # CUDA's versions are 1000 * major + 10 * minor


def info(model: Annotated[str | None, Argument(help=options.SOURCES, show_default=False)] = None) -> None:
    """Describe a model, or without one the build and the GPUs."""
    if model is None:
        _machine_info()
    else:
        model_info(model)


def _machine_info() -> None:
    """Show the kernels that were built, the driver and the GPUs, which kernels each will use, and what is amiss."""
    from nybble.runtime import driver

    tiers, version = _core.built_tiers(), _driver_version()
    built = f"{', '.join(tier.name for tier in tiers)}, with CUDA {_dotted(tiers[0].cuda_version)}" if tiers else "none"
    print(f"nybble {nybble.__version__}, Python {platform.python_version()}")
    print(f"Built tiers: {built}")
    if forced := os.environ.get("NYBBLE_TIER", ""):
        print(f"Forced tier: {forced}, by NYBBLE_TIER")
    print(f"CUDA driver: {_dotted(version) if version else 'none'}")
    for note in _driver_notes(version):
        print(f"  {note}")

    gpus = [_identify(index) for index in range(driver.device_count())]
    wanted = sorted({tier for _, capability in gpus if (tier := _tuned_tier(capability))})
    for index, (name, (major, minor)) in enumerate(gpus):
        heading = f"cuda:{index}: {name}, compute capability {major}.{minor}"
        try:
            gpu = driver.Device.get(index)
            free, total = gpu.memory()
        except (RuntimeError, MemoryError) as error:
            print(f"{heading}\n  Cannot be used: {error}")
            continue
        print(
            f"{heading}, {gpu.multiprocessors} multiprocessors, {gpu.shared_memory // 1024} KiB shared memory, "
            f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        )
        for note in _tier_notes(gpu, version, wanted):
            print(f"  {note}")
    if not gpus:
        print("No GPU: models run on the CPU")


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _driver_version() -> int:
    """0 without a driver. The library is asked directly, since cuda-bindings takes one that is too old for none."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def _driver_notes(version: int) -> Iterator[str]:
    from nybble.runtime import driver

    if fault := driver.fault():
        yield f"Cannot be used: {fault}; see whether nvidia-smi works"
    bindings = int(metadata.version("cuda-bindings").partition(".")[0])
    if 0 < version < _OLDEST_DRIVER:
        yield f"Too old: update it to one that runs CUDA {_dotted(_OLDEST_DRIVER)} or newer"
    elif 0 < version // 1000 < bindings:
        yield f'Older than cuda-bindings {bindings}: update it, or run pip install "cuda-bindings=={version // 1000}.*"'


def _identify(index: int) -> tuple[str, tuple[int, int]]:
    """The name and compute capability, also of a GPU that cannot be opened."""
    from cuda.bindings import driver as cu

    from nybble.runtime.driver import _call

    handle, keys = _call(cu.cuDeviceGet, index), cu.CUdevice_attribute
    major = _call(cu.cuDeviceGetAttribute, keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = _call(cu.cuDeviceGetAttribute, keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    return _call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode(), (major, minor)


def _tuned_tier(capability: tuple[int, int]) -> str | None:
    if capability < (7, 0):
        return None
    if capability < (8, 0):
        return "sm_70" if capability < (7, 5) else "sm_75"
    if capability == (9, 0):
        return "sm_90a"
    return "sm_120f" if capability[0] == 12 else "sm_80"


def _tier_notes(gpu: "Device", driver_version: int, wanted: list[str]) -> Iterator[str]:
    """`wanted` has the tuned tiers of all GPUs, so that a new build serves each of them."""
    from nybble.runtime import driver

    # Machine code runs within its major version, and beyond that the driver compiles the tier's PTX.
    own = re.fullmatch(r"sm_(\d+)\d", gpu.tier)
    through_ptx = own is not None and int(own[1]) != gpu.capability[0]
    tuned = _tuned_tier(gpu.capability)
    if through_ptx and driver_version < gpu.kernels.cuda_version:
        yield (
            f"Cannot be used: the driver is too old for the PTX of {gpu.tier}; update it to one that runs CUDA "
            f"{_dotted(gpu.kernels.cuda_version)}, or build with an older toolkit"
        )
    else:
        yield f"Uses {gpu.tier}{', whose PTX the driver compiles at first use' if through_ptx else ''}"
    if gpu.tier == tuned:
        return
    unset = ["unset NYBBLE_TIER"] if os.environ.get("NYBBLE_TIER") else []
    missing = [] if tuned in driver.built_tiers() else [f"reinstall nybble with NYBBLE_ARCHS={','.join(wanted)}"]
    if missing and "sm_70" in wanted:
        missing.append("CUDACXX naming nvcc 12.9")
    yield f"Its tuned tier is {tuned}{', which was not built' if missing else ''}: {' and '.join(unset + missing)}"
