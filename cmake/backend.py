"""scikit-build-core's build backend, which also asks for nvcc from PyPI when no toolkit is installed."""

import os
import shutil

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# Pinned as a set: ptxas refuses the output of a newer NVVM.
TOOLKIT = "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.2"

Settings = dict[str, str | list[str]] | None


def _compiler(settings: Settings) -> list[str]:
    archs = (settings or {}).get("cmake.define.NYBBLE_ARCHS", os.environ.get("NYBBLE_ARCHS"))
    return [] if archs == "none" or os.environ.get("CUDACXX") or shutil.which("nvcc") else [TOOLKIT]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler(config_settings)
