"""The machine code of every tier that was built, most of which no test can run on its own GPUs."""

import functools
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from nybble import _core

BUILT = [tier.name for tier in _core.built_tiers()]
WARP_PRODUCTS = {"sm_70": "HMMA.884.F32.F32", "sm_75": "HMMA.1688.F32"}
# The kernels that use the tensor cores, and whether they do so by warpgroups on Hopper.
PRODUCTS = {
    "linear_kernel": True,
    "grouped_kernel": True,
    "attention_kernel": True,
    "decode_kernel": False,
    "direct_kernel": False,
    "paged_kernel": False,
    "listed_kernel": False,  # the first by name is the narrow form
    "delta_prepare_kernel": False,
    "delta_scan_kernel": False,
}


@pytest.fixture(params=["sm_120f", "sm_90a", "sm_80", "sm_75", "sm_70"])
def built(request):
    if request.param not in BUILT:
        pytest.skip(f"the {request.param} tier was not built")
    return request.param


def cuobjdump(*arguments):
    """That of the toolkit in use, or else that of the test extra. Only CUDA 12's can read sm_70."""
    beside = shutil.which("cuobjdump", path=Path(os.environ["CUDACXX"]).parent) if os.environ.get("CUDACXX") else None
    program = beside or shutil.which("cuobjdump")
    program = program or next(f.locate() for f in metadata.files("nvidia-cuda-cuobjdump") if f.name == "cuobjdump")
    result = subprocess.run([program, *arguments, _core.__file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def stack_bytes():
    found = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", cuobjdump("--dump-resource-usage"))
    return {name: int(size) for name, size in found}


def kernels(tier, family, pattern=""):
    return [name for name in stack_bytes() if re.search(rf"nybble\d+{tier}\d.*{family}.*{pattern}", name)]


def products_in(names):
    """For each kernel."""
    listings = cuobjdump("--dump-sass", "--function", ",".join(names)).split("Function : ")[1:]
    assert len(listings) == len(names)
    return {text.split()[0]: set(re.findall(r"\b[A-Z]+MMA[.\w]*", text)) for text in listings}


def test_a_build_of_all_tiers_has_each_that_its_compiler_knows():
    if os.environ.get("NYBBLE_ARCHS") != "all":
        pytest.skip("NYBBLE_ARCHS is not 'all'")
    volta = ["sm_70"] if _core.built_tiers()[0].cuda_version < 13000 else []
    assert ["sm_120f", "sm_90a", "sm_80", "sm_75", *volta] == BUILT


def test_no_hot_kernel_spills(built):
    """Nor has any array in local memory. A weight is quantized once, and a collective's time is that of its links."""
    assert all(kernels(built, family) for family in PRODUCTS)
    hot = [name for name in kernels(built, "_kernel") if not re.search("job_kernel|all_reduce_norm_kernel", name)]
    assert [name for name in hot if stack_bytes()[name]] == []


@pytest.mark.parametrize("built", ["sm_90a"], indirect=True)
def test_the_decode_kernel_is_known_not_to_diverge(built):
    """Where ptxas cannot prove that, it puts a BRA.DIV before each shuffle, and there are hundreds."""
    listing = cuobjdump("--dump-sass", "--function", ",".join(kernels(built, "decode_kernel")))
    assert listing.count("SHFL") > 100
    assert listing.count("BRA.DIV") < 10


def test_products_use_the_tensor_cores_of_their_tier(built):
    """One of each family: all layouts and types share the code that multiplies."""
    samples = {min(name for name in kernels(built, each) if "Input" not in name): each for each in PRODUCTS}
    for name, found in products_in(list(samples)).items():
        is_wide = built == "sm_90a" and PRODUCTS[samples[name]]
        wanted = "HGMMA.64x" if is_wide else WARP_PRODUCTS.get(built, "HMMA.16816.F32")
        assert found, name
        assert all(instruction.startswith(wanted) for instruction in found), (name, found)


@pytest.mark.parametrize(
    ("built", "marker", "families", "wanted"),
    [
        ("sm_120f", "Fp4Input", ["linear_kernel", "grouped_kernel"], r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X"),
        ("sm_90a", "Fp8Input", ["linear_kernel"], r"QGMMA\.64x\d+x32\.F32\.E4M3\.E4M3"),
    ],
    indirect=["built"],
    ids=["fp4", "fp8"],
)
def test_low_bit_inputs_use_their_own_instruction(built, marker, families, wanted):
    names = [kernels(built, family, marker) for family in families]
    assert all(names)
    for name, found in products_in([name for family in names for name in family]).items():
        assert found, name
        assert all(re.fullmatch(wanted, instruction) for instruction in found), (name, found)
