"""`nybble info`."""

import platform

import nybble


def info() -> None:
    """Show the version, the kernels that were built, and the GPUs."""
    from nybble.runtime import driver

    print(f"nybble {nybble.__version__}, Python {platform.python_version()}")
    print(f"Built tiers: {', '.join(driver.built_tiers()) or 'none'}")
    print(f"CUDA driver: {driver.version() or driver.fault() or 'none'}")
    count = driver.device_count()
    for index in range(count):
        try:
            gpu = driver.Device.get(index)
            free, total = gpu.memory()
        except (RuntimeError, MemoryError) as error:
            print(f"cuda:{index}: {error}")
            continue
        major, minor = gpu.capability
        print(
            f"cuda:{index}: {gpu.name}, compute capability {major}.{minor}, tier {gpu.tier}, "
            f"{gpu.multiprocessors} multiprocessors, {gpu.shared_memory // 1024} KiB shared memory, "
            f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        )
    if count == 0:
        print("No GPU: models run on the CPU")
