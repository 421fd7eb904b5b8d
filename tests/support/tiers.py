"""The tiers that a Hopper GPU can run, each with the shared memory of the least of its own GPUs."""

import ml_dtypes
import numpy as np

SHARED_MEMORY = {"sm_90a": 227, "sm_80": 99, "sm_75": 64, "sm_70": 96, "sm_120f_emulated": 99}  # KB
REAL = list(SHARED_MEMORY)


def native(device):
    return np.dtype(ml_dtypes.bfloat16 if device.kernels.has_bf16 else np.float16)
