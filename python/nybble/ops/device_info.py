"""`nybble.device_info`."""

import re
from dataclasses import dataclass

from nybble._checks import integer, show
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


def device_info(device: int | str = 0) -> DeviceInfo:
    """Describe a GPU, given by index or as "cuda:N". Raises RuntimeError, with the cause, if it cannot be used."""
    from nybble.runtime.driver import Device

    if isinstance(device, str):
        if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
            raise ValueError(f"device is {show(device)}, but must be an index, 'cuda' or 'cuda:N'")
        device = int(match[1] or 0)
    gpu = Device.get(integer("device", device, 0))
    formats = tuple(exports._formats())  # every tier has a kernel for every layout
    return DeviceInfo(gpu.name, gpu.capability, gpu.tier, gpu.multiprocessors, gpu.shared_memory, formats)
