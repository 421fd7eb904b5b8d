import copy
import functools
import gc

import pytest

import emulator
from nybble import _core
from nybble.runtime import driver
from support import kernels, tiers

# sm_80 also runs with more shared memory than its least, as it does on an A100.
GPUS = {name: (name, size << 10) for name, size in tiers.SHARED_MEMORY.items()} | {"sm_80-roomy": ("sm_80", None)}
_GPU_PARAMS = [pytest.param(name, marks=pytest.mark.gpu) for name in GPUS]


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the tests that would be skipped for lack of a GPU"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a real GPU")


def pytest_collection_finish():
    """Or each full collection of garbage would walk through the frameworks' modules, and through all of the tests."""
    gc.collect()
    gc.freeze()


def _real_device(request, monkeypatch, tier=None, shared_memory=None):
    if tier:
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
def emulated_tiers(request, tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(request.config, "workerinput") else own  # among the workers of one run
    return functools.cache(lambda version: emulator.load(shared / f"emulator-{version}", version))


@pytest.fixture
def emulate(emulated_tiers):
    """Gives a function that puts the emulated tier of a compute capability in charge, and returns its kernels."""
    yield lambda version: _core.override_tier(emulated_tiers(version))
    _core.override_tier(0)


@pytest.fixture(params=_GPU_PARAMS)
def gpu(request, monkeypatch):
    """Makes "cuda" mean a real GPU, on each tier in turn."""
    return _install(_real_device(request, monkeypatch, *GPUS[request.param]), monkeypatch)


@pytest.fixture(params=[pytest.param("default", marks=pytest.mark.gpu)])
def any_gpu(request, monkeypatch):
    """A real GPU, on the tier that it would use anyway."""
    return _real_device(request, monkeypatch)


def _device(request, monkeypatch, emulate):
    if request.param.startswith("emulated"):
        version = int(request.param.partition("-")[2] or 90)
        shared_memory = tiers.SHARED_MEMORY.get(f"sm_{version}", 227) << 10
        return _install(emulator.EmulatedDevice(emulate(version), shared_memory=shared_memory), monkeypatch)
    return _install(_real_device(request, monkeypatch, *GPUS[request.param]), monkeypatch)


@pytest.fixture(params=["emulated", *_GPU_PARAMS])
def device(request, monkeypatch, emulate):
    """Like `gpu`, and first an emulated one."""
    return _device(request, monkeypatch, emulate)


@pytest.fixture(params=["cpu", "emulated", *_GPU_PARAMS])
def where(request, monkeypatch, emulate):
    """What `load` takes for the CPU, and then for each `device`."""
    return "cpu" if request.param == "cpu" else _device(request, monkeypatch, emulate) and "cuda"


def _tier(request, monkeypatch, emulate):
    if request.param.startswith("emulated"):
        return emulator.EmulatedDevice(emulate(int(request.param.removeprefix("emulated-"))))
    return _real_device(request, monkeypatch, request.param)


_TIERS = ["emulated-90", "emulated-80", *_GPU_PARAMS[:-1]]


@pytest.fixture(params=_TIERS)
def tier(request, monkeypatch, emulate):
    """A device for ops to run on: of each tier, emulated and real. Their tiles fit the tier's smallest GPU."""
    return _tier(request, monkeypatch, emulate)


@pytest.fixture(params=["host", *_TIERS])
def anywhere(request, monkeypatch, emulate):
    """Like `tier`, and first the host, so that the tests of an op's kernels also test its reference."""
    return kernels.HOST if request.param == "host" else _tier(request, monkeypatch, emulate)


@pytest.fixture(params=[*_TIERS, "emulated-120"])
def fp4_tier(request, monkeypatch, emulate):
    """Like `tier`, and also an emulated one with FP4 tensor cores."""
    return _tier(request, monkeypatch, emulate)
