"""The structs of cuda/megakernel/plan.h, as NumPy records."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nybble import _core

kernel = _core.plan
"""The kernel's constants and enums."""

PHASE = np.dtype(kernel.Phase)
WORK_RANGE = np.dtype(kernel.WorkRange)
HOST_FLAGS = np.dtype(kernel.HostFlags)
LAUNCH = np.dtype(kernel.Launch)

Fields = Mapping[str, Any]
"""Values for some fields of a record. Those of a nested struct are a dict in turn, and those of an array a list."""


def fill(record: Any, fields: Fields | list[Any], convert: Callable[[Any], Any] = lambda value: value) -> None:
    for name, value in enumerate(fields) if isinstance(fields, list) else fields.items():
        if isinstance(value, (dict, list)):
            fill(record[name], value, convert)
        else:
            record[name] = convert(value)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
