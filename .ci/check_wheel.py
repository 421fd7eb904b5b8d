"""Checks a release wheel, which must be installed: python check_wheel.py WHEEL. It needs no GPU."""

import sys
import zipfile
from pathlib import Path

from nybble import _core

TIERS = ["sm_120f", "sm_90a", "sm_80", "sm_75", "sm_70"]
MOST_BYTES = 60_000_000


def faults(wheel: Path, tiers: list[str]) -> list[str]:
    size = wheel.stat().st_size
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    missing = sorted({"nybble/_core.abi3.so", "nybble/_core.pyi", "nybble/py.typed"} - set(names))
    bundled = [name for name in names if name.startswith("nybble.libs/") and not name.endswith("/")]
    checks = {
        f"it has {size:,} bytes, but must stay under {MOST_BYTES:,}": size < MOST_BYTES,
        "it is not tagged cp312-abi3-manylinux": "-cp312-abi3-manylinux" in wheel.name,
        f"it has the tiers {tiers}, but needs {TIERS}": tiers == TIERS,
        f"it lacks {missing}": not missing,
        f"auditwheel had to bundle {bundled}": not bundled,
    }
    return [fault for fault, holds in checks.items() if not holds]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    if found := faults(path, [tier.name for tier in _core.built_tiers()]):
        sys.exit(f"{path.name}: {'; '.join(found)}")
    print(f"{path.name}: {path.stat().st_size / 1e6:.1f} MB")
