"""The choice of compiler and tiers, on machines made up of stand-ins for nvcc, nvidia-smi, the driver and glibc."""

import importlib.util
import platform
from pathlib import Path

import pytest

_spec = importlib.util.spec_from_file_location("toolchain", Path(__file__).parents[1] / "cmake/toolchain.py")
toolchain = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(toolchain)


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives what would compile, as "installed" or a release on PyPI, and the tiers."""

    def program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run(*gpus, archs="auto", nvcc=None, broken=False, named=False, driver=(13, 0), glibc="2.39"):
        if gpus:
            program("nvidia-smi", "".join(f"echo {gpu}\n" for gpu in gpus))
        if nvcc:
            failure = "echo 'mathcalls.h(206): error: rsqrt' >&2; exit 1" if broken else "true"
            program("nvcc", f'if [ "$1" = --version ]; then echo "tools, release {nvcc}, V"; else {failure}; fi')
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc") if named else "")
        monkeypatch.setattr(toolchain, "_driver", lambda: driver)
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
        compiler, tiers = toolchain.choose(archs)
        return compiler and ("installed" if compiler.path else compiler.requirement.rpartition("=")[2]), *tiers

    return run


@pytest.mark.parametrize(
    ("gpus", "machine", "expected"),
    [
        ([], {}, ("13.0.2", "sm_80")),
        (["6.1"], {"driver": (12, 2)}, ("13.0.2", "sm_80")),
        (["9.0"], {"glibc": "2.41"}, ("13.0.2", "sm_90a")),
        (["9.0"], {"glibc": "2.42"}, ("13.2.2", "sm_90a")),
        (["9.0"], {"glibc": "2.42", "nvcc": "13.1", "broken": True}, ("13.2.2", "sm_90a")),
        (["8.9"], {"nvcc": "12.0"}, ("13.0.2", "sm_80")),
        (["8.6", "7.5", "9.0"], {"nvcc": "12.5", "driver": (12, 2)}, ("installed", "sm_90a", "sm_80", "sm_75")),
        (["7.0"], {"nvcc": "12.9"}, ("installed", "sm_70")),
        (["12.0"], {"nvcc": "12.9"}, ("installed", "sm_120f")),
        (["12.0"], {"nvcc": "12.8"}, ("13.0.2", "sm_120f")),
        (["12.0"], {"nvcc": "12.8", "driver": (12, 8)}, ("installed", "sm_80")),
        (["12.0"], {"nvcc": "12.8", "named": True}, ("installed", "sm_80")),
        (["10.0"], {"nvcc": "13.1"}, ("13.0.2", "sm_80")),
        (["9.0"], {"archs": "none", "nvcc": "11.8", "named": True}, (None,)),
        (["9.0"], {"archs": "sm_80, sm_90a", "driver": (12, 4)}, ("13.0.2", "sm_90a", "sm_80")),
        ([], {"archs": "all", "nvcc": "12.8"}, ("installed", "sm_90a", "sm_80", "sm_75", "sm_70")),
        ([], {"archs": "all,sm_120f_emulated"}, ("13.0.2", "sm_120f", "sm_90a", "sm_80", "sm_75", "sm_120f_emulated")),
    ],
)
def test_what_is_built_runs_on_the_machine(build, gpus, machine, expected):
    assert build(*gpus, **machine) == expected


@pytest.mark.parametrize(
    ("gpus", "machine", "cause"),
    [
        (["7.0"], {}, "from PyPI cannot compile sm_70"),
        (["7.0", "9.0"], {"nvcc": "13.0"}, "nvcc cannot compile sm_70"),
        ([], {"archs": "sm_70"}, "cannot compile sm_70"),
        (["8.6"], {"driver": (12, 4)}, "needs a driver for CUDA 13.0, but this one runs 12.4"),
        (["8.6"], {"driver": (12, 4), "nvcc": "12.4"}, "is of CUDA 12.4, but 12.5 is the oldest"),
        (["10.0"], {"glibc": "2.42"}, "needs a driver for CUDA 13.2, but this one runs 13.0"),
        (["9.0"], {"nvcc": "13.0", "broken": True, "named": True}, "error: rsqrt"),
        ([], {"named": True}, "does not run"),
        ([], {"archs": "sm_86"}, "NYBBLE_ARCHS has 'sm_86'"),
    ],
)
def test_a_build_that_could_not_run_stops_with_its_cause(build, gpus, machine, cause):
    with pytest.raises(SystemExit, match=cause):
        build(*gpus, **machine)
