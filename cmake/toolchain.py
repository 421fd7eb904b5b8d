"""Chooses the CUDA compiler, and the tiers for it to build.

backend.py asks whether nvcc must come from PyPI. CMake runs this file with NYBBLE_ARCHS and any compiler that the user
named, and reads the compiler and the tiers from its output.
"""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

Version = tuple[int, int]

TIERS = ("sm_120f", "sm_90a", "sm_80", "sm_75", "sm_70")  # best first; Tiers.cmake says what each one is
TEST_TIERS = ("sm_120f_emulated",)
_OLDEST_NVCC = (12, 5)  # the first whose runtime has cudaGetDriverEntryPointByVersion
_ADVICE = (
    "Set CUDACXX to an nvcc that fits, such as 12.9 from conda-forge's cuda-nvcc, which builds every tier and runs on "
    "any CUDA 12 driver. NYBBLE_ARCHS=none builds for the CPU alone"
)


@dataclass(frozen=True)
class Nvcc:
    version: Version
    path: str | None = None  # None if it comes from PyPI
    requirement: str | None = None
    fault: str | None = None  # why it cannot compile anything here

    def __str__(self) -> str:
        return self.path or f"nvcc {_dotted(self.version)} from PyPI"

    def builds(self, tier: str) -> bool:
        return {"sm_70": self.version < (13, 0), "sm_120f": self.version >= (12, 9)}.get(tier, True)


def choose(archs: str, named: str | None = None) -> tuple[Nvcc | None, list[str]]:
    """The compiler and the tiers for a value of NYBBLE_ARCHS. Exits with the reason if nothing would work."""
    words = archs.replace(",", " ").replace(";", " ").split() or ["auto"]
    if words == ["none"]:
        return None, []
    if words != ["auto"] and (unknown := set(words) - {"all", *TIERS, *TEST_TIERS}):
        sys.exit(f"NYBBLE_ARCHS has {min(unknown)!r}. Use auto, all, none, or some of: {', '.join(TIERS)}")
    named = named or os.environ.get("CUDACXX")
    own = named or shutil.which("nvcc")
    compilers = ([_installed(own)] if own else []) + ([] if named else [_from_pypi()])
    gpus = _gpus() if words == ["auto"] else []

    # A compiler that has every GPU's own tier comes before one that serves a GPU through PTX.
    compilers.sort(key=lambda nvcc: not all(nvcc.builds(_tuned_tier(gpu)) for gpu in gpus))
    faults = []
    for nvcc in compilers:
        wanted = {_tier_for(gpu, nvcc) for gpu in gpus} or ({"sm_80"} if words == ["auto"] else set(words) - {"all"})
        if fault := nvcc.fault or _tier_fault(nvcc, wanted) or _driver_fault(nvcc, gpus):
            faults.append(f"{nvcc} {fault}")
            continue
        wanted |= set(filter(nvcc.builds, TIERS)) if "all" in words else set()
        return nvcc, [tier for tier in (*TIERS, *TEST_TIERS) if tier in wanted]
    sys.exit(f"nybble cannot be built: {'; '.join(faults)}. {_ADVICE}")


def _installed(command: str) -> Nvcc:
    """Distributions patch their toolkits, so only a trial tells whether one accepts this GCC and glibc."""
    release = re.search(r"release (\d+)\.(\d+)", _run(*command.split(), "--version").stdout)
    if not release:
        return Nvcc((0, 0), command, fault="does not run")
    version = int(release[1]), int(release[2])
    if version < _OLDEST_NVCC:
        return Nvcc(version, command, fault=f"is of CUDA {_dotted(version)}, but {_dotted(_OLDEST_NVCC)} is the oldest")
    flags = os.environ.get("CUDAFLAGS", "").split()
    flags += ["-ccbin", host] if (host := os.environ.get("CUDAHOSTCXX")) else []
    trial = _run(*command.split(), *flags, "-std=c++20", "-x", "cu", "-ptx", os.devnull, "-o", os.devnull)
    error = next((line.strip() for line in trial.stderr.splitlines() if "error" in line), trial.stderr.strip())
    return Nvcc(version, command, fault=f"cannot compile an empty file ({error})" if trial.returncode else None)


def _from_pypi() -> Nvcc:
    """The oldest that works, since its PTX suits the most drivers. PyPI has no nvcc before CUDA 13."""
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    release = "13.2.2" if glibc >= (2, 42) else "13.0.2"  # glibc 2.42 declares rsqrt, and older headers contradict it
    major, minor, _ = map(int, release.split("."))
    # Pinned as a set: ptxas refuses the output of a newer NVVM.
    return Nvcc((major, minor), requirement=f"cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]=={release}")


def _gpus() -> list[Version]:
    """The compute capabilities of this machine's GPUs, without those that no tier supports."""
    listed = _run("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").stdout
    found = [(int(major), int(minor)) for major, minor in re.findall(r"^(\d+)\.(\d)$", listed, re.MULTILINE)]
    return [gpu for gpu in found if gpu >= (7, 0)]


def _driver() -> Version:
    """The newest CUDA that the driver runs."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _tuned_tier(gpu: Version) -> str:
    if gpu[0] == 7:
        return "sm_75" if gpu == (7, 5) else "sm_70"
    return "sm_90a" if gpu == (9, 0) else "sm_120f" if gpu[0] == 12 else "sm_80"


def _tier_for(gpu: Version, nvcc: Nvcc) -> str:
    return _tuned_tier(gpu) if nvcc.builds(_tuned_tier(gpu)) or gpu < (8, 0) else "sm_80"


def _tier_fault(nvcc: Nvcc, tiers: set[str]) -> str | None:
    missing = sorted(tier for tier in tiers if not nvcc.builds(tier))
    return f"cannot compile {' or '.join(missing)}" if missing else None


def _driver_fault(nvcc: Nvcc, gpus: list[Version]) -> str | None:
    """Machine code needs a driver of the compiler's major version, and PTX needs its minor version too."""
    needs_ptx = any(gpu[0] > 8 and _tier_for(gpu, nvcc) == "sm_80" for gpu in gpus)
    needed = nvcc.version if needs_ptx else (nvcc.version[0], 0)
    if gpus and _driver() < needed:
        return f"needs a driver for CUDA {_dotted(needed)}, but this one runs {_dotted(_driver())}"
    return None


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError:
        return subprocess.CompletedProcess(command, 1, "", "")


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


if __name__ == "__main__":
    compiler, tiers = choose(*sys.argv[1:])
    if compiler and "all" in sys.argv[1] and (omitted := [tier for tier in TIERS if tier not in tiers]):
        print(f"{compiler} cannot compile {', '.join(omitted)}; nvcc 12.9 builds every tier", file=sys.stderr)
    print("installed" if compiler and compiler.path else "pypi", *tiers, sep=";", end="")
