import copy

import pytest

import emulator
from nybble.runtime import driver

# The sm_80 tier also runs within the 99 KB of shared memory that most of its GPUs have.
GPUS = {"sm_90a": ("sm_90a", None), "sm_80": ("sm_80", None), "sm_80-99KB": ("sm_80", 99 * 1024)}
_GPU_PARAMS = [pytest.param(name, marks=pytest.mark.gpu) for name in GPUS]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the tests that would be skipped for lack of a GPU"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a real GPU")


def _real_device(request, monkeypatch):
    tier, shared_memory = GPUS[request.param]
    monkeypatch.setenv("NYBBLE_TIER", tier)
    try:
        device = copy.copy(driver.Device.get(0))
    except RuntimeError as error:
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(str(error))
    device.shared_memory = shared_memory or device.shared_memory
    return device


def _install(device, monkeypatch):
    monkeypatch.setattr(driver.Device, "get", lambda index: device)
    return device


@pytest.fixture(scope="session")
def emulator_library(tmp_path_factory):
    return emulator.build(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(params=_GPU_PARAMS)
def gpu(request, monkeypatch):
    """Makes "cuda" mean a real GPU, on each tier in turn."""
    return _install(_real_device(request, monkeypatch), monkeypatch)


@pytest.fixture(params=["emulated", *_GPU_PARAMS])
def device(request, monkeypatch):
    """Like `gpu`, and first an emulated one."""
    if request.param == "emulated":
        return _install(emulator.EmulatedDevice(request.getfixturevalue("emulator_library")), monkeypatch)
    return _install(_real_device(request, monkeypatch), monkeypatch)
