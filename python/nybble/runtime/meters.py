"""Measurements of a GPU itself: how fast it can read, and how much energy it has used."""

import statistics

import numpy as np
import pynvml

from nybble.runtime.driver import Device


def read_limit(device: Device) -> float:
    """Bytes per second of a kernel that only reads random data, many times the size of L2."""
    piece = np.random.default_rng(0).integers(2**63, size=2**23, dtype=np.int64)
    pieces = max(1, min(64, device.memory()[0] // 2 // piece.nbytes))
    buffer = device.allocate(pieces * piece.nbytes, "measuring the read limit")
    for index in range(pieces):
        device.upload(buffer.address + index * piece.nbytes, piece)

    def seconds() -> float:
        start = device.record()
        with device.current():
            device.kernels.read(buffer.address, buffer.nbytes, device.stream)
        return device.record().seconds_since(start)

    return buffer.nbytes / statistics.median(seconds() for _ in range(9))


def joules(device: Device) -> float | None:
    """The card's energy counter, if NVML has one for it. It moves about ten times a second."""
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(device.pci_address)
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
