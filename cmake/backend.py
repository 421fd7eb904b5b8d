"""scikit-build-core's build backend, which also asks for nvcc from PyPI when no installed toolkit fits."""

import os

import toolchain
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None


def _compiler(settings: Settings) -> list[str]:
    archs = (settings or {}).get("cmake.define.NYBBLE_ARCHS", os.environ.get("NYBBLE_ARCHS", "auto"))
    nvcc, _ = toolchain.choose(str(archs), str((settings or {}).get("cmake.define.CMAKE_CUDA_COMPILER", "")))
    return [nvcc.requirement] if nvcc and nvcc.requirement else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler(config_settings)
