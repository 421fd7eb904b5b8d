"""`nybble info` on machines that are made up below the driver API. Tiers are chosen by the module's own source."""

import ctypes
import functools
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

import nybble
from nybble import _core
from nybble.cli import main
from nybble.runtime import driver

ROOT = Path(__file__).parents[2]
RANGES = {"sm_120f": (120, 129), "sm_90a": (90, 90), "sm_80": (80, 9999), "sm_75": (75, 9999), "sm_70": (70, 9999)}
OK = cu.CUresult.CUDA_SUCCESS


@pytest.fixture(scope="module")
def chooser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers")
    (folder / "built_tiers.inc").touch()
    subprocess.run([sys.executable, ROOT / "cmake/tables.py", folder / "tables.h"], check=True)
    includes = [f"-I{path}" for path in (ROOT / "cpp", ROOT / "cuda", folder)]
    source = Path(__file__).with_name("tier_choice.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++20", *includes, source, "-o", folder / "choose"], check=True)
    return folder / "choose"


def fake_api(capabilities, version, start):
    def initialize(flags):
        if version < 12_000:
            raise RuntimeError("the library, or one of its functions, was not found")
        return (start,)

    def attribute(key, index):
        major, minor = divmod(capabilities[index], 10)
        return OK, {"MAJOR": major, "MINOR": minor, "COUNT": 132, "OPTIN": 232_448, "TIMEOUT": 0}[
            key.name.rpartition("_")[2]
        ]

    return SimpleNamespace(
        cuInit=initialize,
        cuDriverGetVersion=lambda: (OK, version),
        cuDeviceGetCount=lambda: (OK, len(capabilities)),
        cuDeviceGet=lambda index: (OK, index),
        cuDeviceGetName=lambda size, index: (OK, f"Card {index}\0junk".encode()),
        cuDeviceGetPCIBusId=lambda size, index: (OK, b"0000:01:00.0\0"),
        cuDeviceGetAttribute=attribute,
        cuDevicePrimaryCtxRetain=lambda index: (OK, 1),
        cuStreamCreate=lambda flags: (OK, 1),
        cuMemGetInfo=lambda: (OK, 2**30, 2**33),
    )


@pytest.fixture
def info(chooser, monkeypatch, capsys):
    """Gives the lines that the command prints. A `version` of 0 is a machine without a driver."""

    def run(*capabilities, built=RANGES, toolkit=12_090, version=13_000, bindings="13.0.1", forced="", start=OK):
        tiers = {name: SimpleNamespace(name=name, cuda_version=toolkit) for name in RANGES if name in built}

        def choose(capability, forced):
            arguments = [capability, forced, *(value for name in tiers for value in (name, *RANGES[name]))]
            result = subprocess.run([chooser, *map(str, arguments)], capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(result.stdout)
            return tiers[result.stdout]

        def library(name):
            if not version:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=lambda pointer: setattr(pointer._obj, "value", version))

        with monkeypatch.context() as patch:
            patch.setenv("NYBBLE_TIER", forced)
            patch.setattr(_core, "built_tiers", lambda: list(tiers.values()))
            patch.setattr(_core, "choose_tier", choose)
            patch.setattr(ctypes, "CDLL", library)
            patch.setattr(metadata, "version", {"cuda-bindings": bindings}.get)
            for name, function in vars(fake_api(capabilities, version, start)).items():
                patch.setattr(cu, name, function)
            patch.setattr(driver, "_obstacle", functools.cache(driver._obstacle.__wrapped__))
            patch.setattr(driver, "_open", driver.Device)
            patch.setattr(driver, "_brief", lambda name, count: lambda *arguments: OK.value)
            with pytest.raises(SystemExit) as ending:
                main(["info"])
        out, error = capsys.readouterr()
        assert (ending.value.code, error) == (0, "")
        return out.splitlines()

    return run


def test_a_healthy_machine(info):
    first, *others = info(90, built=["sm_90a", "sm_80"])
    assert first.startswith(f"nybble {nybble.__version__}, Python 3.")
    assert others == [
        "Built tiers: sm_90a, sm_80, with CUDA 12.9",
        "CUDA driver: 13.0",
        "cuda:0: Card 0, compute capability 9.0, 132 multiprocessors, 227 KiB shared memory, 1.0 of 8.0 GiB free",
        "  Uses sm_90a",
    ]


@pytest.mark.parametrize(
    ("tier", "capabilities"),
    [("sm_70", [70, 72]), ("sm_75", [75]), ("sm_80", [80, 86, 87, 89]), ("sm_90a", [90]), ("sm_120f", [120, 121])],
)
def test_a_full_build_has_each_gpus_tuned_tier(info, tier, capabilities):
    assert [line for line in info(*capabilities) if line[0] == " "] == [f"  Uses {tier}"] * len(capabilities)


@pytest.mark.parametrize("capability", [100, 103, 110, 130])
def test_other_gpus_take_the_ptx_and_need_nothing_else(info, capability):
    assert info(capability)[-1] == "  Uses sm_80, whose PTX the driver compiles at first use"


@pytest.mark.parametrize(
    ("capability", "built", "tuned"),
    [(90, "sm_80", "sm_90a"), (121, "sm_80", "sm_120f"), (86, "sm_75", "sm_80"), (75, "sm_70", "sm_75")],
)
def test_a_missing_tuned_tier(info, capability, built, tuned):
    uses, advice = info(capability, built=[built])[-2:]
    assert uses.startswith(f"  Uses {built}")
    assert ("PTX" in uses) == (capability != 75)
    assert advice == f"  Its tuned tier is {tuned}, which was not built: reinstall nybble with NYBBLE_ARCHS={tuned}"


def test_the_advice_serves_every_gpu_of_the_machine(info):
    lines = info(61, 70, 90, built=["sm_80"])
    assert [line[:14] for line in lines if line.startswith("cuda:")] == [f"cuda:{i}: Card {i}" for i in range(3)]
    assert lines[-1].endswith("NYBBLE_ARCHS=sm_70,sm_90a and CUDACXX naming nvcc 12.9")


@pytest.mark.parametrize("forced", ["", "sm_90a"])
@pytest.mark.parametrize(("capability", "built"), [(70, ["sm_75"]), (72, []), (75, ["sm_80"]), (89, ["sm_90a"])])
def test_no_built_tier_runs(info, capability, built, forced):
    line = info(capability, built=built, forced=forced)[-1]
    assert line.startswith("  Cannot be used: no tier was built")
    assert f"(built: {', '.join(built) or 'none'}); reinstall nybble with NYBBLE_ARCHS=all" in line
    assert ("nvcc 12.9" in line) == (capability < 75)


@pytest.mark.parametrize("forced", ["", "sm_70"])
def test_an_unsupported_gpu(info, forced):
    heading, line = info(61, forced=forced)[-2:]
    assert heading == "cuda:0: Card 0, compute capability 6.1"
    assert line.endswith("it needs 7.0 or newer; use the device 'cpu'")


def test_a_forced_tier(info):
    lines = info(90, forced="sm_75")
    assert "Forced tier: sm_75, by NYBBLE_TIER" in lines
    assert lines[-2].startswith("  Uses sm_75, whose PTX")
    assert lines[-1] == "  Its tuned tier is sm_90a: unset NYBBLE_TIER"
    assert info(90, forced="sm_90a")[-1] == "  Uses sm_90a"
    assert "unset NYBBLE_TIER and reinstall" in info(90, built=["sm_80"], forced="sm_80")[-1]


@pytest.mark.parametrize(
    ("forced", "cause"),
    [("sm_80", "cannot run on a GPU of compute capability 7.5"), ("75", f"was not built (built: {', '.join(RANGES)})")],
)
def test_a_forced_tier_that_cannot_run(info, forced, cause):
    expected = f"  Cannot be used: NYBBLE_TIER={forced} {cause}; unset it, or set it to sm_75 or sm_70"
    assert info(75, forced=forced)[-1] == expected


def test_a_driver_of_an_older_major_version(info):
    line = info(90, toolkit=13_000, version=12_040)[-1]
    assert line.startswith("  Cannot be used:")
    assert all(words in line for words in ("CUDA 12.4", "CUDA 13", "update the driver"))


def test_a_driver_of_an_older_minor_version_runs_machine_code_but_no_ptx(info):
    old = {"version": 12_040, "bindings": "12.9.4"}
    assert [line for line in info(90, **old) if line[0] == " "] == ["  Uses sm_90a"]
    line = info(100, **old)[-1]
    assert line.startswith("  Cannot be used: the driver is too old for the PTX of sm_80")
    assert "CUDA 12.9" in line
    assert info(100, version=12_090)[-1].startswith("  Uses sm_80")


def test_a_driver_that_is_older_than_the_bindings(info):
    assert info(70, version=12_020)[3].endswith('update it, or run pip install "cuda-bindings==12.*"')


def test_a_driver_that_is_too_old_to_start(info):
    assert info(70, version=11_040)[2:] == [
        "CUDA driver: 11.4",
        "  Too old: update it to one that runs CUDA 12.0 or newer",
        "No GPU: models run on the CPU",
    ]


def test_a_broken_driver(info):
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in info(90, start=cu.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)[3]


def test_no_gpu(info):
    assert info(built=[], version=0)[1:] == ["Built tiers: none", "CUDA driver: none", "No GPU: models run on the CPU"]
    assert info(start=cu.CUresult.CUDA_ERROR_NO_DEVICE)[2:] == ["CUDA driver: 13.0", "No GPU: models run on the CPU"]


def test_a_real_gpu(any_gpu, capsys):
    with pytest.raises(SystemExit):
        main(["info"])
    out = capsys.readouterr().out
    assert f"CUDA driver: {driver.version()}\n" in out
    assert f"cuda:0: {any_gpu.name}, compute capability {any_gpu.capability[0]}." in out
    assert f"  Uses {any_gpu.tier}" in out
