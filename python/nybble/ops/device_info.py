"""`nybble.device_info`."""

from dataclasses import dataclass

from nybble._checks import integer
from nybble.weights import exports


@dataclass(frozen=True)
class DeviceInfo:
    """
    Attributes:
        name: Such as "NVIDIA H100 80GB HBM3".
        capability: The compute capability, major and minor.
        tier: The set of kernels that runs here, such as "sm_90a".
        multiprocessors: The number of SMs.
        shared_memory: The most bytes that one block may have.
        formats: Each `Weight.format` that `linear` takes here.
    """

    name: str
    capability: tuple[int, int]
    tier: str
    multiprocessors: int
    shared_memory: int
    formats: tuple[str, ...]


def device_info(device: int = 0) -> DeviceInfo:
    """Describe the GPU of this index. Raises RuntimeError, with the cause, if nybble cannot use it."""
    from nybble.runtime.driver import Device

    gpu = Device.get(integer("device", device, 0))
    formats = tuple(exports._formats())  # every tier has a kernel for every layout
    return DeviceInfo(gpu.name, gpu.capability, gpu.tier, gpu.multiprocessors, gpu.shared_memory, formats)
