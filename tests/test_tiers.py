"""The machine code of the tier that no test can run without its GPU."""

import re
import shutil
import subprocess
from importlib import metadata

import pytest

from nybble import _core


def cuobjdump(*arguments):
    """A toolkit's, or else that of the test extra, which has nvdisasm beside it."""
    program = shutil.which("cuobjdump") or next(
        file.locate() for file in metadata.files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump"
    )
    result = subprocess.run([program, *arguments, _core.__file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_sm_120f_multiplies_nvfp4_with_the_block_scaled_instruction():
    if "sm_120f" not in [tier.name for tier in _core.built_tiers()]:
        pytest.skip("the sm_120f tier was not built; NYBBLE_ARCHS=all builds it")
    (kernel,) = set(re.findall(r"_ZN6nybble7sm_120f14grouped_kernel\w+Fp4Input\w+", cuobjdump("--list-text")))
    products = re.findall(r"\b[A-Z]+MMA[.\w]*", cuobjdump("--dump-sass", "--function", kernel))
    assert set(products) == {"OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"}
