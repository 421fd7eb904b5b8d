"""An encoder's attention, without a mask or a cache. Its input is quantized to FP8 once, for three GEMMs."""

import numpy as np

import nybble

TOKENS, HEADS, HIDDEN = 100, 4, 256

rng = np.random.default_rng(0)
projections = [nybble.quantize(rng.standard_normal((HIDDEN, HIDDEN), np.float32) / 16, "fp8") for _ in "qkv"]
x = rng.standard_normal((TOKENS, HIDDEN)).astype(np.float16)

packed = nybble.quantize_activations(x, "fp8")
q, k, v = (nybble.linear(packed, w).reshape(TOKENS, HEADS, -1) for w in projections)
y = nybble.attention(q, k, v, causal=False)
print(f"{x.nbytes} bytes of input became {packed.codes.nbytes + packed.scales.nbytes}, and the result is {y.shape}")
