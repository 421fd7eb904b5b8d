"""The check that cibuildwheel runs on each wheel."""

import runpy
import zipfile
from pathlib import Path

import pytest

CHECK = runpy.run_path(str(Path(__file__).parents[1] / ".ci/check_wheel.py"))
FILES = ["nybble/_core.abi3.so", "nybble/_core.pyi", "nybble/py.typed"]


def faults(folder, tag="cp312-abi3-manylinux_2_28_aarch64", files=FILES, size=0, tiers=CHECK["TIERS"]):
    wheel = folder / f"nybble-1.0-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in files:
            archive.writestr(name, bytes(size))
    return CHECK["faults"](wheel, tiers)


def test_a_good_wheel(tmp_path):
    assert faults(tmp_path, size=19_900_000) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"size": 20_000_000}, "under 60,000,000"),
        ({"tag": "cp312-cp312-manylinux_2_28_x86_64"}, "tagged"),
        ({"tag": "cp312-abi3-linux_x86_64"}, "tagged"),
        ({"tiers": CHECK["TIERS"][:-1]}, "sm_70"),
        ({"files": FILES[:-1]}, "py.typed"),
        ({"files": [*FILES, "nybble.libs/libcudart.so.12"]}, "libcudart"),
    ],
)
def test_a_bad_wheel(tmp_path, change, words):
    (fault,) = faults(tmp_path, **change)
    assert words in fault
