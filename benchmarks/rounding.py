"""How far `nybble.quantize` moves a real model's projection matrices, in each format: the relative L2 error.

Run from the repository's root: python -m benchmarks.rounding
"""

import numpy as np

import nybble
from nybble.checkpoint.compressed import FORMATS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    tensors = nybble.open_checkpoint(MODEL)
    matrices = [tensors[name].astype(np.float32) for name in tensors if name.endswith("_proj.weight")]
    total = sum(np.square(m).sum(dtype=float) for m in matrices)
    print(f"{MODEL}, {len(matrices)} matrices")
    for format in (*FORMATS, "fp4"):
        error = sum(np.square(nybble.dequantize(nybble.quantize(m, format)) - m).sum(dtype=float) for m in matrices)
        print(f"{format:<6} {np.sqrt(error / total):.4f}", flush=True)


if __name__ == "__main__":
    main()
