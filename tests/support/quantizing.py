"""Running `nybble quantize`, and small models for it."""

import ml_dtypes
import numpy as np
import pytest

import nybble
from nybble.cli import main
from support.checkpoints import CHATML, write_model, write_tokenizer
from support.models import TINY, arrays_of, random_model

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "int4", "int8"]
ERRORS = {"nvfp4": 0.1, "mxfp4": 0.13, "mxfp8": 0.03, "fp8": 0.03, "int4": 0.13, "int8": 0.008}

# Every K is a multiple of 32, and the greatest group that divides them all is 128, 64 and 32 in turn.
CONFIGS = {
    "llama": TINY["llama3"] | {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4},
    "qwen3": TINY["qwen3"] | {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32},
    "qwen3_5": TINY["qwen3_5-ratio1"] | {"hidden_size": 96, "intermediate_size": 160},
}


def bf16_arrays(config):
    return {name: array.bfloat16() for name, array in arrays_of(random_model(config)).items()}


def extreme_matrices(dtype, limit):
    """A stack with a peak at every power of two that `dtype` has up to `limit`, at the limit itself, and at 0."""
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    top = min(float(info.max), limit * (1 if float(dtype(min(limit, float(info.max)))) <= limit else 1 - 2**-7))
    peaks = np.array([0, *np.exp2(np.arange(np.log2(float(info.smallest_subnormal)), np.log2(top))), top])
    matrices = rng.uniform(-1, 1, (len(peaks), 6, 64))
    matrices[:, 0], matrices[:, 1], matrices[:, 2] = 1, -1, 0
    matrices[:, 3:5] *= np.exp2(-rng.integers(0, 280, (len(peaks), 2, 4))).repeat(16, axis=-1)
    return (matrices * peaks[:, None, None]).astype(dtype)


def write_source(folder, config, arrays=None, shards=None):
    write_model(folder, config, bf16_arrays(config) if arrays is None else arrays, shards)
    return write_tokenizer(folder, chat_template=CHATML)


def exit_status(source, output, format, *flags):
    """Without calibration, unless a flag asks for it."""
    options = ["--format", format, "-o", output, "--device", "cpu", "--calibration", "none", *flags]
    with pytest.raises(SystemExit) as ending:
        main(["quantize", str(source), *map(str, options)])
    return ending.value.code


def quantized(source, output, format, *flags):
    assert exit_status(source, output, format, *flags) == 0
    return output


def values_of(tensor):
    return nybble.dequantize(tensor) if isinstance(tensor, nybble.Weight) else tensor.astype(np.float32)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
