"""nybble on the oldest driver that it supports, for which a small library stands in."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nybble

# As a driver of CUDA 12.0 does, it withholds each function's variants from later versions. All calls succeed.
DRIVER = """
#include <string.h>
static int succeed() { return 0; }
int cuDriverGetVersion(int* version) { *version = 12000; return 0; }
int cuEventDestroy_v2(long event) { return 0; }
int cuEventElapsedTime(float* milliseconds, long start, long end) { *milliseconds = end - start; return 0; }
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* status) {
  *function = version > 12000 ? 0 : strcmp(name, "cuDriverGetVersion") ? (void*)succeed : (void*)cuDriverGetVersion;
  return !*function;
}
"""
PROGRAM = """
import sys
from nybble.runtime.driver import Event

print(Event(1600).seconds_since(Event(100)))
try:
    from cuda.bindings._internal.driver import _inspect_function_pointers
except ImportError:
    from cuda.bindings._bindings.cydriver import _inspect_function_pointers
for name in sys.argv[1:]:
    variants = sorted(key for key in _inspect_function_pointers() if key.partition("_v")[0] == f"__{name}")
    if not _inspect_function_pointers()[f"__{name}" if f"__{name}" in variants else variants[-1]]:
        print(name)
"""


def test_every_call_exists_in_cuda_12_0(tmp_path):
    library = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-"]
    subprocess.run([*library, "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    sources = "".join(path.read_text() for path in Path(nybble.__file__).parent.rglob("*.py"))
    names = sorted(set(re.findall(r"\bcu\.(cu[A-Z]\w+)", sources) + re.findall(r'"(cu[A-Z]\w+?)(?:_v2)?"', sources)))
    names[names.index("cuGraphInstantiate")] += "WithFlags"  # which is what cuda-bindings calls for it
    too_new = "cuGreenCtxCreate"
    command = [sys.executable, "-c", PROGRAM, *names, too_new]
    printed = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, text=True)
    assert len(names) > 20
    assert printed.split() == ["1.5", too_new]
